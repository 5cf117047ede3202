"""Run by release 1's code: stores what its users have on disk, writes down what it saw, and dies by SIGKILL.

Usage: release_one.py ORDERS.json SEEN.json. The private names here are release 1's, so they never change.
"""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import surface

import crucible_hydra
from crucible_hydra.checkpoints.saving import Saver
from crucible_hydra.tracking.recorder import Recorder


def describe(orders):
    conf = Path(crucible_hydra.__file__).parents[1] / "conf"
    presets = [f"{file.parent.name}={file.stem}" for file in sorted(conf.glob("*/*.yaml"))]
    seen = {"package": crucible_hydra.__file__, "names": surface.names(), "flags": surface.flags()}
    seen["defaults"] = surface.settings()
    seen["presets"] = {preset: surface.settings(preset) for preset in presets if not preset.startswith("sweep=")}
    seen["plans"] = {name: surface.reported("plan", *words) for name, words in orders["plans"].items()}
    for words in orders["recorded"].values():
        surface.reported(*words)
    return seen


def finish_a_run_and_a_sweep(orders):
    result = surface.reported(*orders["run"], "name=finished")
    sweep = surface.reported(*orders["sweep"], "name=whole-sweep", "sweep.name=whole")
    ids = {"run": result["run_id"], "trial": sweep["winner"]["run_id"]}
    surface.reported("checkpoints", "download", ids["trial"], "winner")
    surface.reported("checkpoints", "download", result["checkpoints"][0]["name"], "adapter")
    surface.reported("checkpoints", "pin", result["checkpoints"][-1]["name"])
    questions = [question.format(**ids) for question in orders["questions"]]
    answers = {question: surface.reported(*question.split()) for question in questions}
    return {"result": result, "sweep": sweep, "answers": answers}


def die_in_a_run_and_a_sweep(orders):
    """The run loses MLflow after its first save and stalls after its third. The sweep dies in its second trial."""
    offer, flush = Saver.offer, Recorder.flush
    saves, unreachable, stalled = {}, set(), threading.Event()

    def counted_offer(saver, *args, **options):
        checkpoint = offer(saver, *args, **options)
        saves[saver] = saves.get(saver, 0) + 1
        if stalled.is_set():
            if len(saves) == 3 and saves[saver] == 2:
                os.kill(os.getpid(), signal.SIGKILL)
        elif saves[saver] == 1:
            saver._recorder.flush()
            unreachable.add(saver._recorder)
        elif saves[saver] == 3:
            stalled.set()
            threading.Event().wait()
        return checkpoint

    Saver.offer = counted_offer
    Recorder.flush = lambda recorder: recorder not in unreachable and flush(recorder)
    config = crucible_hydra.load_config(*orders["run"], "name=killed")
    threading.Thread(target=crucible_hydra.train, args=(config,), daemon=True).start()
    assert stalled.wait(300)
    surface.reported(*orders["sweep"], "name=killed-sweep", "sweep.name=killed")


if __name__ == "__main__":
    orders = json.loads(Path(sys.argv[1]).read_text())
    seen = describe(orders) | finish_a_run_and_a_sweep(orders)
    Path(sys.argv[2]).write_text(json.dumps(seen))
    die_in_a_run_and_a_sweep(orders)
