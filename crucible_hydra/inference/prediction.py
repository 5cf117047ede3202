"""One prompt's prediction: a free answer or the likeliest of some choices, and its probability."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

from crucible_hydra.config.predict import PredictOptions
from crucible_hydra.data.prepare import prepare_data
from crucible_hydra.data.split import Case
from crucible_hydra.errors import ConfigError, PluginError
from crucible_hydra.evaluation.classifier import answer_start
from crucible_hydra.inference.model import Model
from crucible_hydra.methods.catalog import method_of
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.values import SamplingParams, TopLogprobs

FAILED = "its episode failed"


class Prediction(NamedTuple):
    text: str | None
    problem: str | None = None
    """Why there is no text."""
    cut_off: bool = False
    confidence: float | None = None
    reasoning: str | None = None

    @property
    def error(self) -> str | None:
        return self.problem or ("the answer was cut off at the limit on its tokens" if self.cut_off else None)


class Predictor:
    """Answers one row. It scores the answer for its confidence, since a sampler's figures may include temperature."""

    def __init__(self, model: Model, options: PredictOptions) -> None:
        self.model, self.options = model, options
        self.params = model.params(options.sampling_temperature, options.top_p, options.max_tokens)
        self._scores = options.confidence or options.min_confidence is not None
        labels = _classes(model) if options.choices == "auto" else options.choices or ()
        self._choices = {label: model.chat.answer_tokens(label) for label in map(str.strip, labels)}
        if model.episodes and self._choices:
            raise ConfigError(f"{model.name} answers with tools or an agent, so it cannot be held to choices.")
        if model.episodes and options.selects:
            raise ConfigError(
                f"{model.name} answers with tools or an agent, and rows to train on would lack its calls. "
                "Remove samples, keep and min_confidence, or train on with method=rl."
            )
        if "" in self._choices:
            raise ConfigError("One of the choices is empty. Remove it.")
        if self._choices:
            self.params = replace(self.params, max_tokens=max(map(len, self._choices.values())))

    @property
    def identity(self) -> str:
        """All but the prompt that decides an answer. Journals hold digests of it, so it must stay as it is."""
        more = [list(self._choices), self._scores, self.options.seed]
        return repr((self.model.name, self.model.config.model.name, self.params)) + (repr(more) if any(more) else "")

    def most(self, prompt: Sequence[int]) -> Usage:
        scored = [*map(len, self._choices.values())] or [self.params.max_tokens] * self._scores
        longest = self.model.episodes.max_length if self.model.episodes else len(prompt)
        return sum((Usage(prefill=longest + n, sample=1) for n in scored), self.model.most(prompt, self.params))

    def __call__(self, model: Model, case: Case, params: SamplingParams) -> Prediction:
        """`model` is this predictor's, with a budget that counts one row."""
        if self._choices:
            return self._likeliest(model, case.prompt_tokens, params)
        try:
            answer = model.answer(case, params)
        except PluginError as error:
            return Prediction(None, f"{FAILED}: {error}")
        found = Prediction(answer.text, None, answer.stop_reason == "length", None, answer.reasoning or None)
        if not self._scores or found.cut_off:
            return found
        # A thought is taken as given: only the answer's own tokens count, with the one that ends it.
        before, ids = answer.prompt_ids, answer.token_ids
        start = answer_start(model.chat, before, ids) if answer.reasoning else 0
        return found._replace(confidence=math.exp(_log_probability(model.score([*before, *ids]), len(ids) - start)))

    def _likeliest(self, model: Model, prompt: Sequence[int], params: SamplingParams) -> Prediction:
        """If the greedy answer is a choice that has over half of the probability, no other need be scored."""
        greedy, found = model.submit(prompt, params).result().tokens, dict[str, float]()
        first = [label for label, tokens in self._choices.items() if tokens == list(greedy)]
        for labels in (first, [label for label in self._choices if label not in first]):
            sent = {label: model.score([*prompt, *self._choices[label]]) for label in labels}
            found |= {label: _log_probability(future, len(self._choices[label])) for label, future in sent.items()}
            if max(found.values(), default=-math.inf) > math.log(0.5):
                break
        best = max(found, key=found.__getitem__)
        return Prediction(best, confidence=math.exp(found[best]))


def _log_probability(scored: Future[TopLogprobs], last: int) -> float:
    return float(scored.result().logprobs[-last:].sum(dtype=float))


def _classes(model: Model) -> list[str]:
    """Of the run's training rows, which its token cache usually holds."""
    config, classes = model.trained_config, list[str]()
    if config.data.train:
        data = config.data.model_copy(update={"test": None})
        rows = method_of(config).rows
        prepared = prepare_data(data, model.chat, config.model.max_length, config.cache_dir, kind=rows)
        classes = sorted(prepared.report.classes)
    if not classes:
        raise ConfigError(f"{model.name} was not trained on a file of class labels. List the choices, as in A,B,C.")
    return classes
