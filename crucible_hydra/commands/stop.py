"""`stop`: ask a live run, on whatever host, to save and end."""

import logging
import time

from crucible_hydra.tracking.run_folder import is_alive
from crucible_hydra.tracking.runs import Run
from crucible_hydra.tracking.store import Store

POLL_S = 0.5

log = logging.getLogger(__name__)


def stop(store: Store, run_id: str) -> Run:
    """Waits until it has ended, and returns it as it is then."""
    run = store.runs.get(run_id)
    store.request_stop(run)
    log.info("Asked run %s to save and end. Waiting for that; Ctrl-C leaves the request standing.", run.id)
    while is_alive(store.runs.get(run.id)):
        time.sleep(POLL_S)
    return store.runs.get(run.id)
