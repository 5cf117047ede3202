"""The process that `LocalService` starts."""

import json
import os
import signal
import socket
import threading
from pathlib import Path

from crucible_hydra.local.launcher import SETTINGS_VARIABLE
from crucible_hydra.local.weights import WeightStore


def _exit_with_parent(parent: int, terminated: threading.Event, store: WeightStore) -> None:
    while os.getppid() == parent and not terminated.wait(0.1):
        pass
    store.close()
    os._exit(0)  # Nothing is worth waiting for: every finished save is already on disk.


def main() -> None:
    settings = json.loads(os.environ.pop(SETTINGS_VARIABLE))
    store = WeightStore(Path(settings["weights_dir"]))
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    threading.Thread(target=_exit_with_parent, args=(settings["parent"], terminated, store), daemon=True).start()

    from crucible_hydra.local.server.app import run_server
    from crucible_hydra.local.server.worker import Worker

    worker = Worker(**settings["worker"], is_private=True)
    run_server(socket.socket(fileno=settings["listener"]), worker, store, settings["api_key"])


if __name__ == "__main__":
    main()
