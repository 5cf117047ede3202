"""Measures a model on one split, with a forward pass and with generated answers."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from crucible_hydra.chat.reply import Reply
from crucible_hydra.data.split import Case, Split
from crucible_hydra.evaluation.classifier import classifier_tables
from crucible_hydra.evaluation.results import Evaluation, ExampleResult
from crucible_hydra.evaluation.sampling import sample_each
from crucible_hydra.evaluation.scorers import Answer
from crucible_hydra.evaluation.sets import AppliedScorer, sets_by_row
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Sampler, Session
from crucible_hydra.tinker.values import SamplingParams


class Evaluator:
    """Runs the scorers on greedy answers. A method's subclass adds its own figures to the pass or to the answers.

    A subclass that builds its results from `blanks` gets each named set's figures with no code of its own.
    """

    pass_metrics: ClassVar[tuple[str, ...]] = ()
    """The metrics that `queue_pass` gives. The others need generations, and arrive later."""
    total_steps = 1
    """Of the run whose weights it measures."""

    def __init__(self, setup: Setup, split: Split) -> None:
        self.config, self.chat, self.split, self.sets = setup.config, setup.chat, split, sets_by_row(split)
        self.greedy = SamplingParams(self.config.eval.max_tokens, 0.0, top_p=1.0, stop=list(self.chat.stop_tokens))
        configured = [scorer.configured(self.config, self.greedy.max_tokens) for scorer in setup.scorers]
        self.scorers = [AppliedScorer(scorer, self.cases, self.sets, "eval.scorers") for scorer in configured]

    @cached_property
    def cases(self) -> Sequence[Case]:
        return self.split.cases()

    @cached_property
    def blanks(self) -> Sequence[ExampleResult]:
        """Each row's texts and set, with no figure yet."""
        blanks = [ExampleResult(row, set=self.sets.get(row)) for row in range(len(self.split))]
        for case in self.cases:
            reference = case.reference if case.has_reference else None
            blanks[case.row] = replace(blanks[case.row], prompt=case.prompt, reference=reference)
        return blanks

    @cached_property
    def pass_usage(self) -> Usage:
        return Usage()

    @cached_property
    def generation_usage(self) -> Usage:
        """The most that `generate` can use; nothing if this evaluator does not generate."""
        cases = self.cases if self.scorers else []
        prefill = sum(len(case.prompt_tokens) for case in cases)
        return Usage(prefill=prefill, sample=len(cases) * self.greedy.max_tokens) + self.scoring_usage

    @property
    def scoring_usage(self) -> Usage:
        """The most that `score` can use."""
        return sum((scorer.usage(self.cases) for scorer in self.scorers), Usage())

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
        if self.scorers and not self.cases:
            return ["eval.scorers need prompts and answers, but these rows are plain text. Set 'eval.scorers=[]'."]
        return [problem for scorer in self.scorers for problem in scorer.problems()]

    def warnings(self) -> list[str]:
        unasked = [f"eval.scorers leave out the set {name}, which is plain text." for name in self._plain_text_sets()]
        return unasked + [warning for scorer in self.scorers for warning in scorer.warnings()]

    def ranking_problems(self) -> list[str]:
        """Why the set that `checkpoint.metric` names would never get that figure."""
        metric = self.config.checkpoint.metric
        name, _, bare = metric.removeprefix("eval/").partition("/")
        if not bare or name not in self.split.sets or self.measures(name, bare):
            return []
        return [f"checkpoint.metric={metric}: {bare} cannot judge the set {name}. Choose another metric."]

    def measures(self, set_name: str, metric: str) -> bool:
        scorers = [scorer for scorer in self.scorers if scorer.name == metric]
        return all(scorer.judges(set_name) and set_name not in self._plain_text_sets() for scorer in scorers)

    def queue_pass(self, session: Session, budget: Budget) -> Callable[[], Evaluation]:
        """Queues the forward pass, and returns a function that waits for its result."""
        return lambda: Evaluation({}, self.blanks)

    def generate(self, session: Session, sampler: Sampler, tally: Budget, step: int) -> Evaluation:
        """Samples an answer to each case and scores it. It waits for the service, and may run on any thread.

        `tally` is charged for all that is sent, also if this raises. `step` is that of the sampler's weights.
        """
        requests = [(case.prompt_tokens, self.greedy) for case in self.cases]
        sampled = sample_each(
            session, sampler, requests, lambda read, new: tally.charge(Usage(prefill=read, sample=new))
        )
        # Where no row has a tool or a call, text that looks like a call is part of the answer.
        no_tools: list[Any] | None = [] if any(case.tools or case.tool_calls for case in self.cases) else None
        replies = [
            self.chat.reply(case.prompt_tokens, x.tokens, case.tools or no_tools, finished=x.stop_reason == "stop")
            for case, x in zip(self.cases, sampled, strict=True)
        ]
        return self.score(session, replies, tally)

    def generate_and_settle(self, session: Session, sampler: Future[Sampler], budget: Budget, step: int) -> Evaluation:
        """`generate`, for a budget that holds `generation_usage`. It is left paying only for what was sent."""
        tally = Budget()
        try:
            budget.confirm()  # Its turn may come long after the hold.
            return self.generate(session, sampler.result(), tally, step)
        finally:
            budget.settle(self.generation_usage, tally.used)

    def score(self, session: Session, replies: Sequence[Reply | None], tally: Budget) -> Evaluation:
        """The scorers' verdicts on one reply for each case. A case whose episode failed has None, and is left out."""
        answers = [Answer.of(case, reply) for case, reply in zip(self.cases, replies, strict=True) if reply]
        scores = {scorer.name: scorer.score(answers, session, tally) for scorer in self.scorers}
        metrics = {"cut_off": float(sum(not answer.reply.finished for answer in answers))}
        for scorer in self.scorers:
            found = scores[scorer.name]
            metrics |= {} if found.value is None else {scorer.name: found.value}
            for fault, indices in found.faults.items():
                counts = Counter(self.sets.get(answers[index].row) for index in indices)
                metrics[fault] = len(indices)
                metrics |= {f"{at}/{fault}": counts[at] for at in self.split.sets if self.measures(at, scorer.name)}
        examples = list(self.blanks)
        for index, answer in enumerate(answers):
            examples[answer.row] = replace(
                examples[answer.row],
                answer=answer.reply.text,
                cut_off=not answer.reply.finished,
                scores={name: x for name, found in scores.items() if (x := found.per_example[index]) is not None},
            )
        return Evaluation(metrics, examples, classifier_tables(examples))

    def evaluate(self, session: Session, budget: Budget, sampler_path: str | None = None, step: int = 0) -> Evaluation:
        """The pass and the generations together, on the session's model."""
        passed = self.queue_pass(session, budget)
        if not self.generation_usage:
            return passed()
        budget.hold(self.generation_usage)
        generated = self.generate_and_settle(session, session.create_sampler(sampler_path), budget, step)
        return passed().joined(generated)

    def _plain_text_sets(self) -> list[str]:
        asked = {self.sets.get(case.row) for case in self.cases} if self.scorers else self.split.sets
        return [name for name in self.split.sets if name not in asked]
