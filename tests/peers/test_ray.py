import json
import socket

import pytest

pytestmark = pytest.mark.peers


@pytest.fixture(autouse=True)
def isolated():
    # Ray probes cloud metadata addresses when it starts.
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == [], "use `make test-peers`"


def test_ray_runs_and_prunes_trials(lab):
    space = ("optimizer.learning_rate=1e-5,1e-4,1e-3,1e-2", "sweep=asha", "sweep.parallel=2", "service=local")
    ray = (
        "hydra/launcher=ray",
        "+hydra.launcher.ray.init.include_dashboard=false",
        "+hydra.launcher.ray.init.num_cpus=2",
    )
    process = lab.start("-m", "--json", *lab.base, "trainer.epochs=2", *space, *ray)
    out, errors = process.communicate()
    assert process.returncode == 0, errors
    report = json.loads(out)
    assert report["winner"]["value"] == lab.train("trainer.epochs=2").best.metrics["eval/loss"]
    assert {trial["state"] for trial in report["trials"]} == {"finished", "pruned"}


def test_a_ray_cluster_is_refused_with_a_store_on_one_host(lab):
    cluster = ("hydra/launcher=ray", "hydra.launcher.ray.init.address=127.0.0.1:9")
    process = lab.start("-m", *lab.base, "lora.rank=2,4", *cluster)
    assert "MLflow server" in process.communicate()[1] and process.returncode == 2
