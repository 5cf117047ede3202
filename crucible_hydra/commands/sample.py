"""`sample`: one reply from a checkpoint or from the base model."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from crucible_hydra.checkpoints.sampling import check_sampling, load_checkpoint, on_service
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.checkpoints.targets import Target
from crucible_hydra.data.prompts import messages_for_prompt, read_messages
from crucible_hydra.errors import ConfigError


def sample(
    services: Services,
    target: Target,
    prompt: str | None,
    messages_file: Path | None,
    *,
    temperature: float,
    top_p: float,
    max_tokens: int,
) -> dict[str, Any]:
    if (prompt is None) == (messages_file is None):
        raise ConfigError("Give either a PROMPT or --messages FILE.")
    check_sampling(temperature, top_p, max_tokens)
    data = target.config.data
    messages, tools = (
        read_messages(messages_file, data) if messages_file else (messages_for_prompt(prompt or "", data), None)
    )
    if target.checkpoint:
        loading = load_checkpoint(services, target.checkpoint, target.config)
    else:
        loading = on_service(target.client(services), target.config, None)
    with loading as model:
        reply = model.sample(messages, tools=tools, temperature=temperature, top_p=top_p, max_tokens=max_tokens)
    return {"checkpoint": target.name, **asdict(reply)}
