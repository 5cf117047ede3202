import shutil

import pandas as pd
import pytest

from crucible_hydra import ConfigError, open_checkpoints
from crucible_hydra.tracking.runs import Tag

PROMPTS = ["Which animal is number 1", "007"]


def test_every_checkpoint_loads_as_a_pyfunc_model_even_from_a_moved_folder(lab, monkeypatch):
    import mlflow.pyfunc

    earlier, latest = sorted(lab.train("trainer.max_steps=4").checkpoints, key=lambda found: found.step)
    files = {
        found.step: lab.outputs / "artifacts/models" / found.record_id / "artifacts" for found in (earlier, latest)
    }
    assert not any(lab.service.api_key in file.read_text() for file in files[4].iterdir())
    shutil.rmtree(files[2])  # As release 1 left it.
    lab.store.records.update(earlier.record_id, **{Tag.NOTE: None})
    with lab.checkpoints() as manager:
        for name, alias in (("a/b", None), ("", None), ("router", "latest"), ("router", "a b")):
            with pytest.raises(ConfigError):
                manager.register(earlier.name, name, alias)
        assert manager.register(earlier.name, "it's mine") == "models:/it's mine/1"
        for _ in range(2):
            assert manager.register(earlier.name, "router", "champion") == "models:/router/1"
        assert manager.get("models:/router@champion").pinned and manager.get(earlier.name).expires_at is None
        with manager.load_for_sampling(earlier.name) as model:
            answers = [model.sample(prompt, temperature=0, max_tokens=3).text for prompt in PROMPTS]

    moved = lab.outputs.rename(lab.folder / "moved")
    with open_checkpoints(moved) as manager:
        manager.tidy()
    by_path = mlflow.pyfunc.load_model(str(moved / files[4].relative_to(lab.outputs)))
    assert by_path.predict(pd.DataFrame({"ticket": PROMPTS})) == by_path.predict(PROMPTS)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{moved / 'mlflow.db'}")
    registered = mlflow.pyfunc.load_model("models:/router@champion")
    assert [found[: len(start)] for found, start in zip(registered.predict(PROMPTS), answers, strict=True)] == answers
    assert str(registered.metadata.signature.inputs) == "[string (required)]"
    assert earlier.name in mlflow.get_logged_model(earlier.record_id).tags[Tag.NOTE]
