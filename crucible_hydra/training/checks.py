"""Settings that contradict each other or cannot take effect. These checks are free and read no data."""

from pathlib import Path
from urllib.parse import urlsplit

from crucible_hydra.checkpoints.ranking import natural_mode
from crucible_hydra.config.schema import Config
from crucible_hydra.data.files.sources import missing_sources


def config_problems(config: Config) -> list[str]:
    service, lora, checkpoint = config.service, config.lora, config.checkpoint
    problems = missing_sources(config.data)
    template = config.model.chat_template
    if template and not Path(template).is_file():
        problems.append(f"model.chat_template: there is no file {template}. Correct the path.")
    if service.base_url and service.kind == "local":
        problems.append("service.base_url has no effect on the local service. Add service=tinker.")
    elif service.base_url and not _is_plain_address(service.base_url):
        problems.append("service.base_url must look like https://host:port, with no user name, password or query.")
    if not (lora.train_attn or lora.train_mlp or lora.train_unembed):
        problems.append("No layer would be trained. Set lora.train_attn, lora.train_mlp or lora.train_unembed to true.")
    if checkpoint.mode is None and natural_mode(checkpoint.metric) is None:
        problems.append(f"Is {checkpoint.metric} better when low or high? Set checkpoint.mode=min or max.")
    if config.data.eval and "data.eval_fraction" in config.overridden and config.data.eval_fraction:
        problems.append("data.eval_fraction has no effect while data.eval is set. Add data.eval=null.")
    if config.trainer.patience and (not config.eval.every or checkpoint.every not in (None, config.eval.every)):
        problems.append(
            "trainer.patience keeps the best evaluation, so each one needs a checkpoint. "
            "Set eval.every above 0 and checkpoint.every=null."
        )
    return problems


def _is_plain_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname) and "@" not in parts.netloc and not parts.query
