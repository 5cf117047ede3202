"""Runs the benchmarks in turn, each in a process of its own, and goes on past one that fails."""

import argparse
import subprocess
import sys
import time

from benchmarks.simulated_runs import COOKBOOK_PYTHON


def arguments_by_name(data, full):
    """The lines of the table in docs/performance.md come first."""
    files = ["--data-dir", data]
    usual = {
        "local_generation": files,
        "local_methods": files,
        "service_busy": [],
        "launch": [],
        "best_query": [],
        "client_cpu": [],
        "local_training": files,
        "data_preparation": [],
        "long_run_memory": [],
        "sweep_pruning": files,
        "learning": files,
        "agent_overhead": [],
        "lag_memory": [],
        "local_vision": [],
    }
    shorter = {
        "local_training": ["--messages-steps=2", "--gsm8k-steps=1"],
        "long_run_memory": ["--steps=10000"],
        "sweep_pruning": ["--seeds=1", "--steps=16"],
    }
    return usual if full else {name: [*given, *shorter.get(name, [])] for name, given in usual.items()}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="the benchmarks to run; all by default")
    parser.add_argument("--data-dir", default="../shared/data")
    parser.add_argument("--full", action="store_true", help="run the three longest at their full sizes")
    options = parser.parse_args()
    known, failed, start = arguments_by_name(options.data_dir, options.full), [], time.monotonic()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"there is no benchmark {unknown[0]}. Choose from: {' '.join(known)}")
    for name in options.names or known:
        print("\n====", name, *known[name], flush=True)
        python, began = COOKBOOK_PYTHON if name == "client_cpu" else sys.executable, time.monotonic()
        if subprocess.run([python, "-m", f"benchmarks.{name}", *known[name]]).returncode:
            failed.append(name)
        print(
            f"---- {name} {'FAILED after' if name in failed else 'took'} {time.monotonic() - began:.0f} s", flush=True
        )
    print(f"\nIn all {(time.monotonic() - start) / 60:.1f} minutes.")
    if failed:
        sys.exit(f"Failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
