"""Measures a model on one split, with a forward pass and with generated answers."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from crucible_hydra.chat.reply import Reply
from crucible_hydra.data.split import Case, Split
from crucible_hydra.evaluation.classifier import classifier_tables, confidence
from crucible_hydra.evaluation.results import PASS_AT, Evaluation, ExampleResult, metric_value, row_scores, score_means
from crucible_hydra.evaluation.sampling import sample_each
from crucible_hydra.evaluation.scorers import Answer
from crucible_hydra.evaluation.sets import AppliedScorer, sets_by_row
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.images import images_in
from crucible_hydra.tinker.session import Sampler, Session
from crucible_hydra.tinker.values import SamplingParams


class Evaluator:
    """Runs the scorers on sampled answers. A method's subclass adds its own figures to the pass or to the answers.

    A subclass that builds its results from `blanks` gets each named set's figures with no code of its own.
    """

    pass_metrics: ClassVar[tuple[str, ...]] = ()
    """The metrics that `queue_pass` gives. The others need generations, and arrive later."""
    samples_unscored: ClassVar[bool] = False
    """Whether `generate` follows `samples` and `sampling` even with no scorer."""
    total_steps = 1
    """Of the run whose weights it measures."""

    def __init__(self, setup: Setup, split: Split) -> None:
        self.config, self.chat, self.split, self.sets = setup.config, setup.chat, split, sets_by_row(split)
        settings = self.config.eval
        self.samples, max_tokens = settings.samples, self.chat.max_tokens(settings.max_tokens)
        temperature = float(self.samples > 1) if settings.temperature is None else settings.temperature
        self.sampling = SamplingParams(max_tokens, temperature, top_p=1.0, stop=list(self.chat.stop_tokens))
        configured = [scorer.configured(self.config, max_tokens) for scorer in setup.scorers]
        self.scorers = [AppliedScorer(scorer, split, self.cases, "eval.scorers") for scorer in configured]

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
        return Usage(prefill=prefill, sample=len(cases) * self.sampling.max_tokens) * self.samples + self.scoring_usage

    @property
    def scoring_usage(self) -> Usage:
        """The most that `score` can use."""
        return sum((scorer.usage(self.cases) for scorer in self.scorers), Usage()) * self.samples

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
        problems = [problem for scorer in self.scorers for problem in scorer.problems()]
        if self.samples > 1 and not self.sampling.temperature:
            problems.append("At eval.temperature=0 all of eval.samples would be the same answer. Remove one of them.")
        if self.sampling.temperature and not (self.scorers or self.samples_unscored):
            problems.append("eval.samples and eval.temperature have no effect without eval.scorers. Add one.")
        return problems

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
        scorers = [scorer for scorer in self.scorers if scorer.name == metric.partition(f"/{PASS_AT}")[0]]
        return all(scorer.judges(set_name) and set_name not in self._plain_text_sets() for scorer in scorers)

    def queue_pass(self, session: Session, budget: Budget) -> Callable[[], Evaluation]:
        """Queues the forward pass, and returns a function that waits for its result."""
        return lambda: Evaluation({}, self.blanks)

    def generate(self, session: Session, sampler: Sampler, tally: Budget, step: int) -> Evaluation:
        """Samples answers to each case and scores them. It waits for the service, and may run on any thread.

        `tally` is charged for all that is sent, also if this raises. `step` is that of the sampler's weights.
        """
        cases = [case for case in self.cases for _ in range(self.samples)]
        requests = [(case.prompt_tokens, self._seeded(number)) for number, case in enumerate(cases)]
        sampled = sample_each(session, sampler, requests, tally.charge)
        # Where no row has a tool or a call, text that looks like a call is part of the answer.
        no_tools: list[Any] | None = [] if any(case.tools or case.tool_calls for case in self.cases) else None
        replies = [
            self.chat.reply(case.prompt_tokens, x.tokens, case.tools or no_tools, finished=x.stop_reason == "stop")
            for case, x in zip(cases, sampled, strict=True)
        ]
        are_labels = any(scorer.name in ("exact_match", "macro_f1") for scorer in self.scorers)
        # A server may report the probabilities after its temperature, which at 0 are all 1.
        if are_labels and not self.sampling.temperature and any(any(x.logprobs or ()) for x in sampled):
            confidences = {
                case.row: confidence(self.chat, case.prompt_tokens, x, reply)
                for case, x, reply in zip(cases, sampled, replies, strict=True)
            }
            return self.score(session, replies, tally, confidences)
        return self.score(session, replies, tally)

    def generate_and_settle(self, session: Session, sampler: Future[Sampler], budget: Budget, step: int) -> Evaluation:
        """`generate`, for a budget that holds `generation_usage`. It is left paying only for what was sent."""
        tally = Budget()
        try:
            budget.confirm()  # Its turn may come long after the hold.
            return self.generate(session, sampler.result(), tally, step)
        finally:
            budget.settle(self.generation_usage, tally.used)

    def score(
        self,
        session: Session,
        replies: Sequence[Reply | None],
        tally: Budget,
        confidences: Mapping[int, float | None] | None = None,
    ) -> Evaluation:
        """The scorers' verdicts on `samples` replies for each case in turn. None stands for an episode that failed."""
        cases = [case for case in self.cases for _ in range(self.samples)]
        answers = [Answer.of(case, reply) for case, reply in zip(cases, replies, strict=True) if reply]
        scores = {scorer.name: scorer.score(answers, session, tally) for scorer in self.scorers}
        places: dict[int, list[int]] = defaultdict(list)
        for index, answer in enumerate(answers):
            places[answer.row].append(index)
        examples = list(self.blanks)
        for row, indices in places.items():
            values = {name: [found.per_example[index] for index in indices] for name, found in scores.items()}
            examples[row] = replace(
                examples[row],
                answer=answers[indices[0]].reply.text,
                cut_off=not all(answers[index].reply.finished for index in indices),
                scores={key: x for name in values for key, x in row_scores(name, values[name], self.samples).items()},
                confidence=(confidences or {}).get(row),
            )
        metrics = {"cut_off": float(sum(bool(example.cut_off) for example in examples)), **score_means(examples)}
        if "macro_f1" in metrics:  # It is no mean over rows.
            metrics["macro_f1"] = metric_value(examples, "macro_f1")
        for name, found in scores.items():
            for fault, faulty in found.faults.items():
                counts = Counter(self.sets.get(answers[index].row) for index in faulty)
                metrics[fault] = len(faulty)
                metrics |= {f"{at}/{fault}": counts[at] for at in self.split.sets if self.measures(at, name)}
        wrong = (case for case in self.cases if any(examples[case.row].scores.get(name, 1) < 1 for name in scores))
        pictures = {case.row: image for case in wrong for image in images_in(case.prompt_tokens)}
        return Evaluation(metrics, examples, classifier_tables(examples), pictures)

    def evaluate(self, session: Session, budget: Budget, sampler_path: str | None = None, step: int = 0) -> Evaluation:
        """The pass and the generations together, on the session's model."""
        passed = self.queue_pass(session, budget)
        if not self.generation_usage:
            return passed()
        budget.hold(self.generation_usage)
        generated = self.generate_and_settle(session, session.create_sampler(sampler_path), budget, step)
        return passed().joined(generated)

    def _seeded(self, number: int) -> SamplingParams:
        """The same seeds serve every step, so that a difference between two is the weights'."""
        digest = hashlib.sha256(f"evaluation {self.config.seed} {number}".encode()).digest()
        return replace(self.sampling, seed=int.from_bytes(digest[:4]) >> 1 if self.sampling.temperature else None)

    def _plain_text_sets(self) -> list[str]:
        asked = {self.sets.get(case.row) for case in self.cases} if self.scorers else self.split.sets
        return [name for name in self.split.sets if name not in asked]
