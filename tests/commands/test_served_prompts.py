"""How `serve CKPT` writes a client's messages."""

from types import SimpleNamespace

import pytest

from crucible_hydra import Config
from crucible_hydra.chat.template import PICTURE
from crucible_hydra.commands.serve import ServedCheckpoint


@pytest.mark.parametrize(
    ("template", "sent", "written"),
    [
        ("Which part?", "", "Which part?"),
        ("Which part?", "What colour?", "What colour?"),
        ("Question: {prompt}", "Which?", "Question: Which?"),
        ("Question: {prompt}", "Question: Which?", "Question: Which?"),
        (None, "", ""),
    ],
)
def test_a_picture_comes_before_the_prompt_template_as_in_training(template, sent, written):
    config = Config().with_values({"data.prompt_template": template})
    served = ServedCheckpoint(SimpleNamespace(name="parts", config=config, context_length=lambda: None))
    [message] = served.prepared([{"role": "user", "content": PICTURE + sent, "images": ["picture"]}])
    assert message == {"role": "user", "content": PICTURE + written, "images": ["picture"]}
