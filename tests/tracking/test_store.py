import json
import os
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from crucible_hydra import Callback, CrucibleError
from crucible_hydra.tracking import connection
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.tracking.store import Store
from tests.lab import command, reported, wait_until
from tests.tracking.test_outbox import begin

CREATE = "from crucible_hydra.tracking.store import Store; Store('fresh', create=True).runs.create('one', None, {})"


@pytest.mark.peers
def test_a_kill_during_creation_and_then_eight_processes_at_once(lab):
    victim = lab.start(program=["-c", CREATE])
    wait_until(lambda: any(file.stat().st_size > 50_000 for file in lab.folder.glob("fresh/.mlflow-new-*[!l]")))
    victim.kill()
    victim.wait()
    assert not (lab.folder / "fresh" / "mlflow.db").exists()

    processes = [lab.start(program=["-c", CREATE]) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8, [process.stderr.read() for process in processes]
    runs = Store("fresh").runs
    assert sorted(runs.experiments().values()) == ["Default", "one"]
    assert len(list(runs.search(list(runs.experiments())))) == 8


def test_awkward_names_and_values_lose_nothing(lab):
    def scorer(answer, reference):
        return 0.25

    scorer.__name__ = "pass@1"
    long = " " * 10_000
    overrides = (
        f"data.prompt_template='{{prompt}}{long}'",
        "data.completion_field=completion",
        f"tracking.tags.long='{long}'",
        "tracking.tags.ticket=007",
    )
    ranked = ("checkpoint.metric=eval/pass@1", "checkpoint.mode=max", 'name="it\'s 100% mine"')
    result = lab.train(*overrides, *ranked, "trainer.max_steps=2", scorers=[scorer])
    run = lab.run(result.run_id)
    assert lab.history(run.id, "eval/pass@1") == dict.fromkeys([0, 2], 0.25)
    assert lab.store.runs.config(run).data.prompt_template == "{prompt}" + long
    assert lab.store.runs.config(run).tracking.tags["long"] == long and run.tags["ticket"] == "007"
    assert run.params["data.prompt_template"].endswith("(whole in config.yaml)")
    assert reported("best", "--experiment", "it's 100% mine")["metrics"]["eval/pass_at_1"] == 0.25


def test_a_store_in_a_folder_with_url_characters(lab):
    assert reported(*lab.base, "trainer.max_steps=1", "output_dir='odd?a=1 %41#'")["steps"] == 1
    assert reported("best", "--output-dir", "odd?a=1 %41#")["step"] == 1
    assert (lab.folder / "odd?a=1 %41#" / "mlflow.db").stat().st_size > 0


def test_a_run_records_its_commit_and_data(lab):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], [*identity, "commit", "-q", "--allow-empty", "-m", "empty"]):
        subprocess.run(["git", *words], check=True)
    run = lab.run(lab.train("trainer.max_steps=1").run_id)
    assert run.tags[Tag.GIT_COMMIT] == subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert run.tags[Tag.TRAIN_DATA].startswith("22-rows-") and run.params["optimizer.learning_rate"] == "0.01"


def test_a_newer_format_is_refused(lab):
    run_id = lab.train("trainer.max_steps=1").run_id
    lab.store.connection.api.set_tag(run_id, Tag.FORMAT, "2")
    with pytest.raises(CrucibleError, match="newer crucible_hydra"):
        lab.run(run_id)


@pytest.mark.parametrize(("given", "expected"), [(None, "true"), ("false", "false")])
def test_mlflow_telemetry_is_off_unless_asked_for(lab, given, expected):
    # The probe stops at MLflow's import, which is when telemetry would start.
    probe = (
        "import os, sys; from crucible_hydra.tracking.store import Store;"
        "sys.addaudithook(lambda event, found: event == 'import' and found[0] == 'mlflow'"
        " and sys.exit(os.getenv('MLFLOW_DISABLE_TELEMETRY', 'unset'))); Store().connection.open()"
    )
    environment = {name: value for name, value in os.environ.items() if name != "MLFLOW_DISABLE_TELEMETRY"}
    environment |= {"MLFLOW_DISABLE_TELEMETRY": given} if given else {}
    assert lab.start(program=["-c", probe], env=environment).communicate()[1].strip() == expected


def test_queries_on_sqlite_do_not_import_mlflow(lab):
    run_id = lab.train("trainer.max_steps=4").run_id
    commands = [["runs"], ["runs", "--all"], ["best"], ["best", "--run", run_id[:6]], ["summary", "latest"]]
    probe = (
        "import sys; from crucible_hydra.cli.main import main;"
        f"sys.exit(any(map(main, {commands})) or 'mlflow' in sys.modules)"
    )
    process = lab.start(program=["-c", probe])
    out, err = process.communicate()
    assert process.returncode == 0 and run_id in out, err


class Server:
    """`ui` runs a real `mlflow server` on the lab's store."""

    def __init__(self, lab):
        self._lab, self._process = lab, None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def healthy(self):
        try:
            return httpx.get(f"{self.url}/health").is_success
        except httpx.TransportError:
            return False

    def start(self):
        self._process = self._lab.start("ui", "--port", self.port)
        assert self.url in self._process.stdout.readline()
        wait_until(self.healthy)

    def stop(self):
        if self._process.poll() is None:
            self._process.send_signal(signal.SIGTERM)
            assert self._process.wait() == 143
            wait_until(lambda: not self.healthy())


@contextmanager
def size_limited(url, limit):
    """The address of a proxy that answers 413 to a large body."""

    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = httpx.Response(413)
            if len(body) < limit["bytes"]:
                headers = {"Content-Type": self.headers.get("Content-Type", "")}
                reply = httpx.request(self.command, url + self.path, content=body, headers=headers)
            self.send_response(reply.status_code)
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = do_PUT = forward

    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


@pytest.fixture
def server(lab):
    running = Server(lab)
    running.start()
    yield running
    running.stop()


@pytest.mark.peers
def test_records_wait_for_a_stopped_server_and_arrive_once(lab, server, monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE_S", 2.0)

    class Outage(Callback):
        def on_step_end(self, event, control):
            if event.step == 3:
                server.stop()

    def points(run_id, metric):
        return sorted(point.step for point in lab.store.connection.api.get_metric_history(run_id, metric))

    overrides = (f"tracking.uri={server.url}", "trainer.epochs=2", "eval.scorers=[exact_match]")
    ended_first = lab.train(*overrides, callbacks=[Outage()])
    assert ended_first.best.step == 12 and len(points(ended_first.run_id, "train/loss")) < 12
    assert len(lab.on_service(ended_first.run_id)) == 12, "weights must stay while their records cannot be withdrawn"
    assert "cannot be reached" in command("best", "--tracking-uri", server.url).err

    server.start()
    assert [found["run_id"] for found in reported("sync", "--tracking-uri", server.url)] == [ended_first.run_id]
    assert reported("sync", "--tracking-uri", server.url) == []

    class Interruption(Outage):
        def on_epoch_end(self, event, control):
            if event.epoch == 1:
                server.start()

    came_back = lab.train(*overrides, callbacks=[Interruption()])
    for result in (ended_first, came_back):
        assert points(result.run_id, "train/loss") == list(range(1, 13))
        assert points(result.run_id, "eval/exact_match") == list(range(0, 13, 2))
        assert sorted(record.step for record in lab.records(result.run_id)) == [10, 12]
        assert (lab.run(result.run_id).status, lab.run(result.run_id).checkpoints_created) == ("FINISHED", 6)
        tables = [table["path"] for table in json.loads(lab.run(result.run_id).tags["mlflow.loggedArtifacts"])]
        folders = ("eval", "eval/classes", "eval/confusions", "eval/mistakes")
        assert sorted(tables) == sorted(f"{one}/step-{step:06}.json" for one in folders for step in range(0, 13, 2))
        lab.assert_agreement(result.run_id)
    assert reported("compare", "base", "best", "--tracking-uri", server.url)["rows"] == 8

    limit = {"bytes": 10_000}
    with size_limited(server.url, limit) as limited:
        store = Store(uri=limited)
        run, recorder = begin(store)
        recorder.artifact("large.txt", "x" * 20_000)
        recorder.status("FINISHED")
        assert recorder.flush() and lab.run(run.id).finished and store.runs.artifacts(run.id, "") == []
        limit["bytes"] *= 10
        assert reported("sync", "--tracking-uri", limited) == [{"run_id": run.id, "records": 1}]
        assert store.runs.read_artifact(run.id, "large.txt") == "x" * 20_000

    with lab.checkpoints(tracking_uri=server.url, run=came_back.run_id) as manager:
        assert manager.get(manager.register("best", "router")).step == 12
        Store(uri=server.url).records.remove(manager.list()[1].record_id)  # As the UI deletes.
        assert manager.prune(0) == 0 and len(lab.on_service(came_back.run_id)) == 2
