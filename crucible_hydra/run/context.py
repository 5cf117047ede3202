"""Whether a run suits its server: its settings, and its rows and generations within the context length."""

from collections.abc import Iterable

import numpy as np

from crucible_hydra.checkpoints.services import Services
from crucible_hydra.data.split import Split
from crucible_hydra.errors import raise_problems
from crucible_hydra.evaluation.setup import INIT_FROM
from crucible_hydra.methods.method import Method


def require_fit(method: Method, services: Services) -> None:
    """Asking is free. The local service cannot say until its model has loaded, and refuses a long row itself."""
    config = method.config
    if config.service.kind == "local":
        return
    readers = {config.model.name, *(weights.base_model for weights in method.setup.weights.values())}
    with services.connect(config) as client:
        told = {model: client.context_length(model) for model in readers}
        problems = client.setting_problems(config)
        client.require_model(config.model.name, "train")
        for model in _sampled_models(method):
            client.require_model(model, "sample")
    if known := [(length, model) for model, length in told.items() if length]:
        problems += _problems(method, *min(known))
    raise_problems(problems)


def _sampled_models(method: Method) -> list[str]:
    config = method.config
    generates = method.usage(1).sample or any(evaluator.generation_usage for evaluator in method.evaluators)
    others = [weights.base_model for key, weights in method.setup.weights.items() if key != INIT_FROM]
    return [model for model in (config.model.name if generates else None, *others, config.eval.judge.model) if model]


def _problems(method: Method, context: int, model: str) -> list[str]:
    config, data = method.config, method.data
    room, problems = f"this server gives {model} a context of {context:,} tokens", []
    # A row's last token is only a target, and is not sent.
    longest = max(_longest(split, context) for split in (data.train, data.eval, data.test) if split)
    if longest - 1 > context:
        problems.append(f"A row has {longest:,} tokens, but {room}. Set model.max_length={context} or less.")
    generating = [evaluator for evaluator in method.evaluators if evaluator.generation_usage]
    prompts: dict[str, Iterable[int]] = {
        "eval.max_tokens": [len(case.prompt_tokens) for evaluator in generating for case in evaluator.cases]
    }
    settings = config.flatten()
    if "method.max_tokens" in settings:
        sampled = method.chat.max_tokens(settings["method.max_tokens"])
        prompts["method.max_tokens"] = [_longest(data.train, context - sampled)]
    for key, lengths in prompts.items():
        prompt, most = max(lengths, default=None), method.chat.max_tokens(settings[key])
        if prompt is not None and prompt + most > context:
            fix = f"Set {key}={context - prompt} or less, or lower" if prompt < context else f"Lower {key} and"
            problems.append(f"{key}={most} does not fit after a prompt of {prompt:,}: {room}. {fix} model.max_length.")
    return problems


def _longest(split: Split, limit: int) -> int:
    """The longest sequence, if any comes near the limit, and otherwise 0. Only such rows are read."""
    suspects = np.flatnonzero(split.sent_tokens >= limit).tolist()
    return max((len(example.tokens) for row in suspects for example in split.examples(row)), default=0)
