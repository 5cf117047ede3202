"""Agents of two frameworks train unchanged. Run in .venv-agents, which tests/peers/install_agents.sh builds."""

import re

import pytest

from crucible_hydra import load_config, train
from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.tinker.session import Session
from tests.gateway.order_clerk import TEMPLATE, play_the_clerk
from tests.peers import framework_agents

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("framework", ["openai_agents", "langchain"])
def test_each_episode_is_one_sequence_of_a_call_and_an_answer(lab, monkeypatch, framework):
    config = load_config(
        *("+experiment=agent", "service=tinker", f"model.name={lab.model}", TEMPLATE, "trainer.max_steps=2"),
        f"method.agent={framework_agents.__name__}.{framework}",
    )
    chat, real, trained = load_chat_format(config.model), Session.forward_backward, []
    play_the_clerk(monkeypatch, config.model)
    monkeypatch.setattr(Session, "forward_backward", lambda *given: trained.extend(given[1]) or real(*given))
    run_id = train(config).run_id
    assert set(lab.history(run_id, "train/failed_episodes").values()) == {0}
    assert set(lab.history(run_id, "eval/reward/agent").values()) == {1}
    assert all(0 < reward < 1 for reward in lab.history(run_id, "train/reward").values())
    assert len(trained) > 32
    for datum in trained:
        learnt = chat.decode(datum.loss_inputs["target_tokens"][datum.loss_inputs["advantages"] != 0])
        assert re.fullmatch(r'<tool_call>\{"name":"track",.*</tool_call><\|im_end\|>[\w ]+\.<\|im_end\|>', learnt)
