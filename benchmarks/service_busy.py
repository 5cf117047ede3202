"""How busy each method keeps a simulated service, beside tinker-cookbook's loops in their best modes.

    python -m benchmarks.service_busy [rl] [dpo] [sft]

Busy is the share of time in which the trained model runs a pass, an update or a save. Sampling and a reference
model's passes run beside it, and do not count. Needless work would count too, so each line also gives a step's time.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.simulated_runs import BATCH, Sides

TIMES = {"row": 0.25 / BATCH, "save": 0.5, "sample": 1.0, "round_trip": 0.1}
STEPS = {"rl": 7, "dpo": 7, "sft": 30}
CASES = {
    "rl": {
        "lag=1: tinker-cookbook, async": (Sides.peer, "--ahead"),
        "lag=1: tinker-cookbook, async and streaming": (Sides.peer, "--ahead", "--stream"),
        "lag=1: crucible_hydra": (Sides.ours, "method.lag=1"),
        "lag=0: tinker-cookbook": (Sides.peer,),
        "lag=0: tinker-cookbook, streaming": (Sides.peer, "--stream"),
        "lag=0: crucible_hydra": (Sides.ours,),
    },
    "dpo": {"tinker-cookbook": (Sides.peer,), "crucible_hydra": (Sides.ours,)},
    "sft": {
        "tinker-cookbook": (Sides.peer,),
        "crucible_hydra": (Sides.ours,),
        "with a scorer: tinker-cookbook": (Sides.peer, "--scorer"),
        "with a scorer: crucible_hydra": (Sides.ours, "eval.scorers=[exact_match]"),
    },
}


def steady_state(model):
    """The busy share and a step's seconds, without the first two steps and the last, as a queue fills and drains."""
    ends = [work.ended for work in model.done("update")][1:-1]
    return model.busy_share(ends[0], ends[-1]), (ends[-1] - ends[0]) / (len(ends) - 1)


def main():
    print(f"{'':52}{'busy':>8}{'a step':>9}")
    with tempfile.TemporaryDirectory() as folder:
        sides = Sides(Path(folder))
        for method in sys.argv[1:] or CASES:
            for label, (side, *extra) in CASES[method].items():
                share, seconds = steady_state(side(sides, method, STEPS[method], *extra, **TIMES))
                print(f"{method:5}{label:47}{share:8.2%}{seconds:7.2f} s", flush=True)


if __name__ == "__main__":
    main()
