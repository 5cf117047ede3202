import csv
import shlex

import pytest

from tests.lab import Lab, command, reported, rows
from tests.tinker.fault_proxy import Proxy

PRICES = [f"model.price.{kind}=1000" for kind in ("train", "prefill", "sample")]


def write_table(path, header, found):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *found])


def advised(text, verb):
    """The words of the first command in a message that starts with `verb`."""
    lines = [line.partition("python -m crucible_hydra ")[2] for line in text.splitlines()]
    return shlex.split(next(line for line in lines if line.startswith(verb)))


@pytest.fixture(scope="package")
def _router(tmp_path_factory, service, tiny_model, empty_store):
    folder = tmp_path_factory.mktemp("router")
    with Proxy(service.base_url) as proxy, Lab(folder, service, tiny_model, empty_store) as lab:
        lab.proxy = proxy
        with pytest.MonkeyPatch.context() as patch:
            _enter(lab, patch)
            found = [[number, row["prompt"], row["completion"]] for number, row in enumerate(rows(0, 80))]
            write_table(folder / "tickets.csv", ["id", "body", "category"], found)
            lab.cheap = ["service=tinker", f"model.name={tiny_model}", "lora.rank=2", "trainer.max_steps=3", *PRICES]
            starter = advised(command("init", "tickets.csv").out, "+experiment")
            lab.result = reported(*starter, *lab.cheap, "data.system=Route it.", "optimizer.learning_rate=3e-3")
        yield lab


@pytest.fixture
def router(_router, monkeypatch):
    """A lab whose one run went from a CSV through `init`, on a service behind a recording proxy. Tests share it."""
    _enter(_router, monkeypatch)
    _router.proxy.calls.clear()
    return _router


def _enter(lab, patch):
    patch.chdir(lab.folder)
    patch.setenv("TINKER_BASE_URL", lab.proxy.base_url)
    patch.setenv("TINKER_API_KEY", lab.service.api_key)
