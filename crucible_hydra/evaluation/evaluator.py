"""Measures a model on one split: the loss from a forward pass, and scores from greedy generations."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from crucible_hydra.data.chat.chat_format import ChatFormat
from crucible_hydra.data.split import Case, Split
from crucible_hydra.evaluation.loss import to_datum, weighted_losses
from crucible_hydra.evaluation.results import ExampleResult
from crucible_hydra.evaluation.scorers import Answer, Scorer, Scores
from crucible_hydra.prices import Usage
from crucible_hydra.tinker.session import Sampler, Session
from crucible_hydra.tinker.values import Datum, SampledSequence, SamplingParams


@dataclass(frozen=True)
class Evaluation:
    metrics: Mapping[str, float]
    """By bare name, such as `loss` or `exact_match`."""
    examples: Sequence[ExampleResult]
    tables: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    """By scorer, for those that give one."""

    def named(self, prefix: str) -> dict[str, float]:
        return {f"{prefix}/{name}": value for name, value in self.metrics.items()}


@dataclass(frozen=True)
class Generations:
    sequences: Sequence[SampledSequence]
    answers: Sequence[Answer]
    scores: Mapping[str, Scores]

    @property
    def tokens(self) -> int:
        return sum(len(sequence.tokens) for sequence in self.sequences)

    @property
    def metrics(self) -> dict[str, float]:
        metrics = {"cut_off": float(sum(sequence.stop_reason == "length" for sequence in self.sequences))}
        for name, scores in self.scores.items():
            metrics |= {name: scores.value, **scores.details}
        return metrics


class Evaluator:
    def __init__(self, split: Split, chat: ChatFormat, scorers: Sequence[Scorer], max_tokens: int) -> None:
        self.split, self.scorers = split, scorers
        self._chat = chat
        self._params = SamplingParams(max_tokens=max_tokens, temperature=0.0, top_p=1.0, stop=list(chat.stop_tokens))

    @cached_property
    def cases(self) -> Sequence[Case]:
        return self.split.cases()

    @cached_property
    def loss_usage(self) -> Usage:
        return Usage(forward=int(self.split.sent_tokens.sum()))

    @cached_property
    def generation_usage(self) -> Usage:
        """At the longest that the generations can be."""
        cases = self.cases if self.scorers else []
        prompts = sum(len(case.prompt_tokens) for case in cases)
        return Usage(prefill=prompts, sample=len(cases) * self._params.max_tokens)

    @property
    def usage(self) -> Usage:
        return self.loss_usage + self.generation_usage

    def problems(self) -> list[str]:
        if not self.scorers:
            return []
        if not self.cases:
            return ["eval.scorers need prompts and answers, but these rows are plain text. Set 'eval.scorers=[]'."]
        references = [Answer("", case.reference, case.tool_calls) for case in self.cases]
        return [problem for scorer in self.scorers if (problem := scorer.problem(references))]

    def queue_loss(self, session: Session) -> Callable[[], Evaluation]:
        """Returns a function that waits for the result."""
        rows = [[to_datum(example) for example in self.split.examples(row)] for row in range(len(self.split))]
        data = [datum for row in rows for datum in row]
        output = session.forward(data)
        return lambda: self._loss_evaluation(rows, weighted_losses(data, output.result()))

    def queue_generations(self, session: Session, sampler: Future[Sampler]) -> Future[Generations]:
        """Generates and scores on a thread of its own, so that neither holds up training."""
        result: Future[Generations] = Future()

        def work() -> None:
            try:
                result.set_result(self._generate(session, sampler.result()))
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=work, name="generation", daemon=True).start()
        return result

    def with_generations(self, evaluation: Evaluation, generations: Generations) -> Evaluation:
        examples = list(evaluation.examples)
        for index, case in enumerate(self.cases):
            examples[case.row] = replace(
                examples[case.row],
                answer=generations.answers[index].text,
                cut_off=generations.sequences[index].stop_reason == "length",
                scores={name: scores.per_example[index] for name, scores in generations.scores.items()},
            )
        tables = {name: scores.table for name, scores in generations.scores.items() if scores.table}
        return Evaluation({**evaluation.metrics, **generations.metrics}, examples, tables)

    def evaluate(self, session: Session, sampler_path: str | None = None) -> tuple[Evaluation, int]:
        """The whole evaluation of the session's model, and the number of tokens generated."""
        loss = self.queue_loss(session)
        if not self.scorers:
            return loss(), 0
        generations = self._generate(session, session.create_sampler(sampler_path).result())
        return self.with_generations(loss(), generations), generations.tokens

    def _loss_evaluation(self, rows: Sequence[Sequence[Datum]], losses: Sequence[float]) -> Evaluation:
        remaining = iter(losses)
        texts = {case.row: (case.prompt, case.reference) for case in self.cases}
        examples = []
        for row, data in enumerate(rows):
            weight = sum(float(datum.loss_inputs["weights"].sum()) for datum in data)
            total = sum(next(remaining) for _ in data)
            examples.append(ExampleResult(row, total / weight, weight, *texts.get(row, (None, None))))
        loss = sum(losses) / sum(example.tokens for example in examples)
        overflows = loss > 700
        return Evaluation({"loss": loss} if overflows else {"loss": loss, "perplexity": math.exp(loss)}, examples)

    def _generate(self, session: Session, sampler: Sampler) -> Generations:
        futures = [session.sample(case.prompt_tokens, self._params, sampler=sampler) for case in self.cases]
        sequences = [future.result()[0] for future in futures]
        answers = [
            Answer(self._chat.decode_answer(sequence.tokens), case.reference, case.tool_calls)
            for sequence, case in zip(sequences, self.cases, strict=True)
        ]
        return Generations(sequences, answers, {scorer.name: scorer.score(answers) for scorer in self.scorers})
