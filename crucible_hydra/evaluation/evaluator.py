"""Measures a model on one split: a forward pass in the trainer's queue, and generations beside it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from crucible_hydra.data.split import Case, Split
from crucible_hydra.evaluation.materials import Materials
from crucible_hydra.evaluation.results import Evaluation, ExampleResult
from crucible_hydra.evaluation.scorers import Answer
from crucible_hydra.prices import Meter, Usage
from crucible_hydra.tinker.session import Sampler, Session
from crucible_hydra.tinker.values import SampledSequence, SamplingParams


class Evaluator:
    """Runs the scorers on greedy answers. A method's subclass adds its own figures to either half."""

    pass_metrics: ClassVar[tuple[str, ...]] = ()
    """Those that `queue_pass` gives. The others need generations, and arrive later."""

    def __init__(self, materials: Materials, split: Split) -> None:
        self.config, self.chat, self.scorers, self.split = materials.config, materials.chat, materials.scorers, split
        self.greedy = SamplingParams(self.config.eval.max_tokens, 0.0, top_p=1.0, stop=list(self.chat.stop_tokens))

    @cached_property
    def cases(self) -> Sequence[Case]:
        return self.split.cases()

    @cached_property
    def blanks(self) -> Sequence[ExampleResult]:
        """Each row's texts, with no figure yet."""
        texts = {case.row: case for case in self.cases}
        return [
            ExampleResult(row, prompt=case.prompt, reference=case.reference if case.has_reference else None)
            if (case := texts.get(row))
            else ExampleResult(row)
            for row in range(len(self.split))
        ]

    @cached_property
    def pass_usage(self) -> Usage:
        return Usage()

    @cached_property
    def generation_usage(self) -> Usage:
        """With every answer at its longest; nothing if this evaluator does not generate."""
        cases = self.cases if self.scorers else []
        return Usage(prefill=sum(len(case.prompt_tokens) for case in cases), sample=len(cases) * self.greedy.max_tokens)

    @property
    def usage(self) -> Usage:
        return self.pass_usage + self.generation_usage

    @property
    def next_usage(self) -> Usage:
        return sum(self.once().values(), self.usage)

    def once(self) -> Mapping[Hashable, Usage]:
        """Work that only the first evaluation pays for, by its identity."""
        return {}

    def problems(self) -> list[str]:
        if not self.scorers:
            return []
        if not self.cases:
            return ["eval.scorers need prompts and answers, but these rows are plain text. Set 'eval.scorers=[]'."]
        if bare := [case.row for case in self.cases if not case.has_reference]:
            return [f"eval.scorers need an answer in every row, and row {bare[0]} has none. Set 'eval.scorers=[]'."]
        references = [Answer.of(case, "") for case in self.cases]
        return [problem for scorer in self.scorers if (problem := scorer.problem(references))]

    def queue_pass(self, session: Session, meter: Meter) -> Callable[[], Evaluation]:
        """Returns a function that waits for the result."""
        return lambda: Evaluation({}, self.blanks)

    def generate(self, session: Session, sampler: Sampler) -> Evaluation:
        """Waits for the service, and may run on any thread."""
        futures = [session.sample(case.prompt_tokens, self.greedy, sampler=sampler) for case in self.cases]
        sequences = [future.result()[0] for future in futures]
        prompts, answers = sum(len(case.prompt_tokens) for case in self.cases), sum(len(s.tokens) for s in sequences)
        return replace(self.score(sequences), usage=Usage(prefill=prompts, sample=answers))

    def score(self, sequences: Sequence[SampledSequence]) -> Evaluation:
        """The scorers' verdicts on one answer for each case."""
        answers = [
            Answer.of(case, self.chat.decode_answer(sequence.tokens))
            for sequence, case in zip(sequences, self.cases, strict=True)
        ]
        scores = {scorer.name: scorer.score(answers) for scorer in self.scorers}
        metrics = {"cut_off": float(sum(sequence.stop_reason == "length" for sequence in sequences))}
        for name, found in scores.items():
            metrics |= {name: found.value, **found.details}
        examples = list(self.blanks)
        for index, case in enumerate(self.cases):
            examples[case.row] = replace(
                examples[case.row],
                answer=answers[index].text,
                cut_off=sequences[index].stop_reason == "length",
                scores={name: found.per_example[index] for name, found in scores.items()},
            )
        return Evaluation(metrics, examples, {name: found.table for name, found in scores.items() if found.table})

    def evaluate(self, session: Session, meter: Meter, sampler_path: str | None = None) -> Evaluation:
        """The whole evaluation of the session's model."""
        passed = self.queue_pass(session, meter)
        if not self.generation_usage:
            return passed()
        meter.hold(self.generation_usage)
        generated = self.generate(session, session.create_sampler(sampler_path).result())
        meter.settle(self.generation_usage, generated.usage)
        return passed().joined(generated)
