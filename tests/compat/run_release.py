"""Run on a release's code: carries out the commands in JOBS.json, and leaves each one's JSON in NAME.json.

A job is its words and the save at which SIGKILL ends it, if any. MLflow is cut off one save earlier, so that only the
outbox knows of the last checkpoint. The private names here are those of the releases, and so never change.
"""

import json
import os
import signal
import sys
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path

import mlflow.store.tracking.sqlalchemy_store  # noqa: F401 (slow to import, so once for all jobs)

import crucible_hydra.commands.train
from crucible_hydra.checkpoints.saving import Saver
from crucible_hydra.cli.main import main
from crucible_hydra.tracking.recorder import Recorder


def die_at(fatal_save):
    offer, saves = Saver.offer, count(1)

    def counted_offer(saver, *arguments, **options):
        if (number := next(saves)) == fatal_save:
            os.kill(os.getpid(), signal.SIGKILL)
        if number == fatal_save - 1:
            saver._recorder.flush()
            Recorder.flush = lambda _: False
        return offer(saver, *arguments, **options)

    Saver.offer = counted_offer


def run(name, words):
    with Path(f"{name}.json").open("w") as out, redirect_stdout(out):
        return main([*words, "--json"])


def run_until_killed(name, words, fatal_save):
    if not (child := os.fork()):
        die_at(fatal_save)
        os._exit(run(name, words))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    assert Path(crucible_hydra.__file__).is_relative_to(os.environ["PYTHONPATH"])
    jobs = json.loads(Path(sys.argv[1]).read_text())
    # The forks come first, while this process has no threads.
    statuses = {name: run_until_killed(name, words, fatal) for name, (words, fatal) in jobs.items() if fatal}
    print(json.dumps(statuses | {name: run(name, words) for name, (words, fatal) in jobs.items() if not fatal}))
