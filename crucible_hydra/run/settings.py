"""Settings that contradict each other or cannot take effect. These checks are free and read no data."""

from pathlib import Path
from urllib.parse import urlsplit

from crucible_hydra.config.hosted import hosted_problems
from crucible_hydra.config.method import MethodConfig, classes_with, find_method
from crucible_hydra.config.overrides import suggestion
from crucible_hydra.config.schema import CheckpointConfig, Config
from crucible_hydra.config.stored import is_stated
from crucible_hydra.data.files.sources import missing_sources
from crucible_hydra.errors import ConfigError
from crucible_hydra.tinker.credentials import HOSTED_URL, default_base_url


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
    if service.kind == "tinker" and (service.base_url or default_base_url()).rstrip("/") == HOSTED_URL:
        problems += hosted_problems(config)
    if service.device != "auto" and service.kind != "local":
        problems.append("service.device has no effect on a remote service. Remove it, or add service=local.")
    if service.dtype != "auto" and service.kind != "local" and is_stated(config, "service.dtype"):
        problems.append("service.dtype has no effect on a remote service. Remove it, or add service=local.")
    if not (lora.train_attn or lora.train_mlp or lora.train_unembed):
        problems.append("No layer would be trained. Set lora.train_attn, lora.train_mlp or lora.train_unembed to true.")
    if config.data.eval and "data.eval_fraction" in config.overridden and config.data.eval_fraction:
        problems.append("data.eval_fraction has no effect while data.eval is set. Add data.eval=null.")
    if config.trainer.patience and (not config.eval.every or checkpoint.every not in (None, config.eval.every)):
        problems.append(
            "trainer.patience keeps the best evaluation, so each one needs a checkpoint. "
            "Set eval.every above 0 and checkpoint.every=null."
        )
    return problems + _method_problems(config)


def _method_problems(config: Config) -> list[str]:
    metric = config.checkpoint.metric
    if config.method == MethodConfig() and metric == CheckpointConfig().metric:
        return []  # The methods are slow to import, and most config errors need none of them.
    from crucible_hydra.checkpoints.ranking import natural_mode
    from crucible_hydra.methods.criteria import AUTO, directions_of

    try:
        find_method(config.method.name)
    except ConfigError as error:
        return [str(error)]
    own = [f"method.{key}" for key in type(config.method).model_fields]
    problems = [
        f"method.{key} has no effect with method={config.method.name}. Remove it, or choose another method."
        if classes_with(key)
        else f"method.{key} is not a config key.{suggestion(f'method.{key}', own) or ' --cfg job lists the keys.'}"
        for key in config.method.model_extra or {}
    ]
    if metric != AUTO and config.checkpoint.mode is None and natural_mode(metric, directions_of(config)) is None:
        problems.append(f"Is {metric} better when low or high? Set checkpoint.mode=min or max.")
    return problems


def _is_plain_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname) and "@" not in parts.netloc and not parts.query
