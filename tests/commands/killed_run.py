"""Runs the command line in a fork that has the slow imports behind it, and kills it at a chosen call."""

import importlib
import itertools
import multiprocessing
import os
import signal
import sys

from crucible_hydra.cli.main import main
from crucible_hydra.tracking.recorder import Recorder

PRELOADED = ["crucible_hydra.sweep.sweeper", "crucible_hydra.cli.training", "mlflow.store.tracking.sqlalchemy_store"]


def killed(*words):
    """Takes `module:Class.method`, N, `before` or `after`, and the arguments. Says whether the Nth call killed it."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(PRELOADED)
    process = forks.Process(target=_forked, args=(dict(os.environ), [str(word) for word in words]))
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    return process.exitcode == -signal.SIGKILL


def _forked(environment, words):
    os.environ.clear()
    os.environ.update(environment)
    _run(*words)


def _run(place, fatal_call, moment, *arguments):
    module, _, name = place.partition(":")
    owner = getattr(importlib.import_module(f"crucible_hydra.{module}"), name.split(".")[0])
    real, calls = getattr(owner, name.split(".")[1]), itertools.count(1)

    def dying(*args, **options):
        fatal = next(calls) == int(fatal_call)
        if fatal and moment == "before":
            os.kill(os.getpid(), signal.SIGKILL)
        result = real(*args, **options)
        if fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, name.split(".")[1], dying)
    # So short a run would end before the first delivery. This puts delivery and retention in its midst.
    scores = Recorder.scores
    Recorder.scores = lambda self, *found: (scores(self, *found), self.flush())
    sys.exit(main(arguments))
