from contextlib import contextmanager

import pytest

from crucible_hydra import Session
from crucible_hydra.config.schema import LoraConfig
from crucible_hydra.config.stored import dump_config
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.runs import CONFIG_FILE, Tag


@pytest.fixture
def new_run(lab):
    """Makes an empty run, and yields its id and a function that saves real weights to it with given metrics."""
    config = lab.config(f"service.base_url={lab.service.base_url}")

    @contextmanager
    def make(status="FINISHED", held_out="rows/tokenizer", objective="min eval/loss", tags=None):
        run = lab.store.runs.create("default", None, {Tag.OBJECTIVE: objective, Tag.HELD_OUT: held_out, **(tags or {})})
        lab.store.run_folder(run.id).mkdir(parents=True)
        recorder = Recorder(lab.store.connection, run, lab.store.run_folder(run.id))
        recorder.artifact(CONFIG_FILE, dump_config(config))
        recorder.status(status)
        assert recorder.flush()
        with Session(lab.client, lab.model, LoraConfig(rank=1)) as session, lab.checkpoints(run=run.id) as manager:
            yield run.id, lambda step, metrics=None, name=None: manager.save(session, step, metrics, name)

    return make
