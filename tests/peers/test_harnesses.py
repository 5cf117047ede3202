"""Inspect and lm-eval score a checkpoint through `serve CKPT`, with the commands of docs/agents.md."""

import json
import os
import subprocess
import sys

import pytest

from tests.gateway.test_serve import start_serving
from tests.lab import reported, rows, write_rows

pytestmark = pytest.mark.peers

INSPECT_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import FieldSpec, json_dataset
from inspect_ai.scorer import includes

@task
def animals():
    return Task(json_dataset("asked.jsonl", FieldSpec(input="prompt", target="completion")), scorer=includes())
"""
LM_EVAL_TASK = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "asked.jsonl"}},
    "test_split": "test",
    "doc_to_text": "{{prompt}}",
    "doc_to_target": "{{completion}}",
    "target_delimiter": "",
}


@pytest.fixture
def url(lab, monkeypatch):
    lab.train("trainer.max_steps=2")
    for name in ("OPENAI_API_KEY", "CRUCIBLE_API_KEY"):
        monkeypatch.setenv(name, lab.service.api_key)
    monkeypatch.setenv("XDG_DATA_HOME", str(lab.folder / "data"))
    monkeypatch.setenv("HF_DATASETS_CACHE", str(lab.folder / "datasets"))
    return start_serving(lab, "best")[1]


def run(*words, **variables):
    done = subprocess.run([sys.executable, "-m", *words], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_inspect_scores_the_answers_that_sample_gives(lab, url):
    asked = rows(0, 4)
    answers = [reported("sample", "best", row["prompt"], "--temperature=0", "--max-tokens=4")["text"] for row in asked]
    targets = [*(answer.strip() for answer in answers[:3]), "no model says this"]
    write_rows(lab.folder / "asked.jsonl", [row | {"completion": t} for row, t in zip(asked, targets, strict=True)])
    (lab.folder / "animals.py").write_text(INSPECT_TASK)
    options = ("--temperature=0", "--max-tokens=4", "--log-format=json", "--display=none")
    run("inspect_ai", "eval", "animals.py", "--model=openai-api/crucible/best", *options, CRUCIBLE_BASE_URL=url)
    [log] = (json.loads(path.read_text()) for path in lab.folder.glob("logs/*animals*.json"))
    assert log["status"] == "success", log["error"]
    assert log["results"]["scores"][0]["metrics"]["accuracy"]["value"] == 0.75


def test_lm_eval_gets_the_figures_that_it_computes_from_the_downloaded_adapter(lab, url):
    write_rows(lab.folder / "asked.jsonl", [row | {"completion": f" {row['completion']}"} for row in rows(0, 4)])
    (tasks := lab.folder / "tasks").mkdir()
    generating = {"output_type": "generate_until", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4}}
    for name, kind in {"likely": {"output_type": "loglikelihood"}, "written": generating}.items():
        (tasks / f"{name}.yaml").write_text(json.dumps({"task": name, **LM_EVAL_TASK, **kind}))
    reported("checkpoints", "download", "best", "adapter")

    def answers(model, arguments, *more):
        options = ("--tasks=likely,written", "--include_path=tasks", f"--output_path={model}", "--log_samples")
        run("lm_eval", f"--model={model}", f"--model_args={arguments}", *options, *more)
        logs = sorted(lab.folder.glob(f"{model}/*/samples_*.jsonl"))
        return [[json.loads(line)["filtered_resps"][0] for line in log.read_text().splitlines()] for log in logs]

    served = answers("local-completions", f"base_url={url}/completions,model=best,tokenizer={lab.model}")
    direct = answers("hf", f"pretrained={lab.model},peft=adapter,dtype=float32", "--device=cpu")
    assert [float(logprob) for logprob, _ in served[0]] == pytest.approx([float(x) for x, _ in direct[0]], abs=1e-3)
    assert [is_greedy for _, is_greedy in served[0]] == [is_greedy for _, is_greedy in direct[0]]
    assert len(served[1]) == 4
    assert served[1] == direct[1]
