"""`init`, `plan` and a short run on each public data file, with nothing edited."""

from pathlib import Path

import pytest

from tests.commands.conftest import advised
from tests.lab import command, reported

FILES = sorted(file.name for file in Path(__file__).resolve().parents[3].glob("shared/data/*.[cj]s*"))
TOOLS = f"model.chat_template={Path(__file__).parents[1] / 'compat/tools.jinja'}"


@pytest.mark.peers
@pytest.mark.parametrize("name", FILES)
def test_a_file_goes_through_init_plan_and_a_run(lab, shared_data, name):
    starter = advised(command("init", shared_data / name).out, "+experiment")
    short = ["service=tinker", f"model.name={lab.model}", "trainer.max_steps=1", "eval.max_rows=2"]
    short += [TOOLS] * ("toolcalls" in name)  # SmolLM2's own template cannot write a call.
    plan, result = reported("plan", *starter, *short), reported(*starter, *short)
    assert result["train_tokens"] == plan["train_tokens"] > 0
    assert lab.run(result["run_id"]).params["method.name"] == ("dpo" if "preference" in name else "sft")
