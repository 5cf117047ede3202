"""Runs the command line, and dies by SIGKILL just before or after the Nth call of a function.

Usage: killed_run.py module:Class.method N before|after ARGUMENTS...
"""

import importlib
import itertools
import os
import signal
import sys

from crucible_hydra.cli.main import main
from crucible_hydra.tracking import recorder

if __name__ == "__main__":
    place, fatal_call, moment, *arguments = sys.argv[1:]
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
    recorder.INTERVAL_S = 0.01  # So that delivery and retention happen in the midst of so short a run.
    sys.exit(main(arguments))
