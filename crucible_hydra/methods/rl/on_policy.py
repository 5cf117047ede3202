"""What reinforcement learning and distillation share: a step samples a batch, and trains on the sampled tokens."""

import json
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.checkpoints.weights import Weights
from crucible_hydra.data.kinds import PROMPTS
from crucible_hydra.data.split import Case
from crucible_hydra.errors import PluginError
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.files import check_format
from crucible_hydra.methods.datums import logprobs_of
from crucible_hydra.methods.method import Method
from crucible_hydra.methods.rl.config import OnPolicyConfig
from crucible_hydra.methods.rl.episodes import Episode, Trace
from crucible_hydra.methods.rl.losses import CLIPPING, mean_loss
from crucible_hydra.methods.rl.rollouts import Rollouts
from crucible_hydra.methods.rl.symptoms import Symptoms
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Sampler, Session
from crucible_hydra.tinker.threads import Workers, resolved
from crucible_hydra.training.learner import Learner, QueuedStep, StepResult, Table

STATE_FORMAT = 1
GROUPS_SHOWN = 4


@dataclass(frozen=True)
class Batch:
    """One step's sampled and scored batch."""

    traces: Sequence[Trace]
    metrics: Mapping[str, float]
    shown: Table
    """Some whole groups, for people to read."""


class OnPolicy(Method):
    rows = PROMPTS

    loss = "importance_sampling"
    rollouts: Rollouts

    @abstractmethod
    def scoring_usage(self, cases: Sequence[Case], tokens: int) -> Usage:
        """The most that `score` can cost for these rows, if reading all their sequences takes so many tokens."""

    @abstractmethod
    def score(self, session: Session, groups: Sequence[Sequence[Episode]], step: int, budget: Budget) -> Batch:
        """Gives the sampled tokens their advantages. It waits for the service, on a thread of its own."""

    def cases(self, step: int) -> list[Case]:
        return [case for row in self.batches.rows(step).tolist() if (case := self.data.train.case(row))]

    def usages(self, step: int) -> tuple[Usage, Usage]:
        """The most that making the step's batch can cost, and the most that training on it can."""
        cases = self.cases(step)
        sampling, sequences = self.rollouts.longest(cases)
        tokens = sampling.prefill + sampling.sample
        return sampling + self.scoring_usage(cases, tokens + sequences), Usage(train=tokens - sequences)

    def usage(self, step: int) -> Usage:
        return sum(self.usages(step), Usage())

    def open(self, session: Session, budget: Budget, state: str | None) -> Learner:
        return OnPolicyLearner(self, session, budget, state)


@dataclass
class _Pending:
    batch: Future[Batch]
    held: Usage = field(default_factory=Usage)
    tally: Budget = field(default_factory=Budget)


class OnPolicyLearner(Learner):
    """Step N is sampled from the weights after N - 1 - lag steps. Spending is noted on the loop's thread alone."""

    def __init__(self, method: OnPolicy, session: Session, budget: Budget, state: str | None) -> None:
        self._method, self._session, self._budget = method, session, budget
        self._loss, self._lag = method.loss, OnPolicyConfig.of(method.config).lag
        self._symptoms = Symptoms(OnPolicyConfig.of(method.config))
        self._pending: dict[int, _Pending] = {}
        self._shown: Table = ()
        if state:
            stored = json.loads(state)
            check_format(stored["format"], STATE_FORMAT, "The batch that was sampled ahead")
            batch = Batch([Trace(**trace) for trace in stored["traces"]], stored["metrics"], stored["shown"])
            self._pending[stored["step"]] = _Pending(resolved(batch))

    def usage(self, step: int) -> Usage:
        return sum((self._method.usages(due)[0] for due in self._due(step)), self._method.usages(step)[1])

    def queue(self, step: int) -> QueuedStep:
        for due in self._due(step):
            self._begin(due)
        pending = self._pending.pop(step)
        batch = self._collect(pending)
        self._shown, data = batch.shown, [trace.datum() for trace in batch.traces]
        training = Usage(train=sum(len(datum.tokens) for datum in data))
        self._budget.charge(training)
        output = self._session.forward_backward(data, self._loss, CLIPPING[self._loss]) if data else None

        def result() -> StepResult:
            found = (
                self._result(batch, logprobs_of(data, output.result())) if output else StepResult(None, batch.metrics)
            )
            self._symptoms.observe(found.metrics, len(self._method.batches.rows(step)))
            return found

        return QueuedStep(training + pending.tally.used, result)

    def tables(self) -> Mapping[str, Table]:
        return {"groups": self._shown} if self._shown else {}

    def state(self) -> Callable[[], str | None]:
        """At lag 1 the next batch comes from weights that no checkpoint holds, so the batch itself is kept."""
        ahead = list(self._pending.items())

        def dump() -> str | None:
            for step, pending in ahead:
                try:
                    return json.dumps({"format": STATE_FORMAT, "step": step, **asdict(self._collect(pending))})
                except PluginError:  # It stops the run at its own step. Once that is fixed, the batch is sampled anew.
                    pass
            return None

        return dump

    def _due(self, step: int) -> list[int]:
        last = min(step + self._lag, self._method.schedule.total_steps)
        return [due for due in range(step, last + 1) if due not in self._pending]

    def _begin(self, step: int) -> None:
        method, session, most, tally = self._method, self._session, self._method.usages(step)[0], Budget()
        self._budget.hold(most)
        sampler, cases = session.create_sampler(), method.cases(step)

        def make() -> Batch:
            try:
                groups = method.rollouts.sample(session, sampler.result(), cases, step, tally)
            finally:
                session.release(sampler.result())
            episodes = [episode for group in groups for episode in group]
            batch = method.score(session, groups, step, tally)
            logprobs = [x for episode in episodes for turn in episode.turns for x in turn.answer.logprobs or ()]
            figures = answer_figures(episodes) | ({"entropy": -fmean(logprobs)} if logprobs else {})
            return Batch(batch.traces, {**batch.metrics, **figures}, batch.shown)

        self._pending[step] = _Pending(Workers("rollout", 1).submit(make), most, tally)

    def _collect(self, pending: _Pending) -> Batch:
        pending.batch.exception()
        if pending.held:
            self._budget.settle(pending.held, pending.tally.used)
            pending.held = Usage()
        return pending.batch.result()

    def _result(self, batch: Batch, predictions: Sequence[NDArray[np.float32]]) -> StepResult:
        trained = np.concatenate([t.at_sampled(found) for t, found in zip(batch.traces, predictions, strict=True)])
        sampled = np.concatenate([trace.logprobs for trace in batch.traces])
        loss = mean_loss(self._loss, trained, sampled, np.concatenate([trace.advantages for trace in batch.traces]))
        return StepResult(loss, {**batch.metrics, "sampler_kl": float((sampled - trained).mean())})


def answer_figures(episodes: Sequence[Episode]) -> dict[str, float]:
    return {
        "answer_tokens": fmean(len(episode.answer_tokens) for episode in episodes),
        "cut_off": float(sum(episode.cut_off for episode in episodes)),
    }


def shown_row(step: int, episode: Episode, figures: Mapping[str, Any]) -> dict[str, Any]:
    answer = episode.reply.text if len(episode.completion) == 1 else json.dumps(episode.completion, ensure_ascii=False)
    texts = {"step": step, "row": episode.case.row, "prompt": episode.case.prompt, "answer": answer}
    return {**texts, **figures, "tokens": len(episode.answer_tokens), "cut_off": episode.cut_off}


def drifts_from(weights: Weights, setup: Setup, session: Session, traces: Sequence[Trace]) -> list[NDArray[np.float64]]:
    """For each sampled token, its log-probability less the one that the other weights give it."""
    lora = setup.config.lora if weights.state_path and not weights.sampler_path else None
    other = session.companion(weights.base_model, lora, state_path=weights.state_path if lora else None)
    sampler: Sampler = other.create_sampler(weights.sampler_path).result()
    try:
        asked = [other.logprobs(trace.tokens, sampler=sampler) for trace in traces]
        return [
            trace.logprobs - trace.at_sampled(found.result()[1:]) for trace, found in zip(traces, asked, strict=True)
        ]
    finally:
        other.release(sampler)


def reading_tokens(traces: Sequence[Trace]) -> int:
    """Asking for a sequence's log-probabilities also generates one token."""
    return sum(len(trace.tokens) + 1 for trace in traces)
