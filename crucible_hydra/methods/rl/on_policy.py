"""What reinforcement learning and distillation share: a step samples a batch, and trains on the sampled tokens."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.checkpoints.weights import Weights
from crucible_hydra.data.kinds import PROMPTS
from crucible_hydra.data.split import Case
from crucible_hydra.errors import CrucibleError, PluginError
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.methods.method import Method
from crucible_hydra.methods.rl.batches import Batch, State
from crucible_hydra.methods.rl.config import OnPolicyConfig
from crucible_hydra.methods.rl.losses import PolicyLoss
from crucible_hydra.methods.rl.symptoms import Symptoms
from crucible_hydra.methods.rl.traces import Trace
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Sampler, Session
from crucible_hydra.tinker.threads import Workers, gather, resolved, transform
from crucible_hydra.training.learner import Learner, QueuedStep, StepResult, Table

MOST_IDLE_STEPS = 20


class OnPolicy(Method):
    rows = PROMPTS
    loss = PolicyLoss()
    updates = 1
    """A batch is split into so many parts, each with an update of its own."""

    @abstractmethod
    def usages(self, step: int) -> tuple[Usage, Usage]:
        """The most that making the step's batch can cost, and the most that training on it can."""

    @abstractmethod
    def batch(self, session: Session, sampler: Sampler, step: int, tally: Budget) -> Batch:
        """Samples, and gives the tokens their advantages. It waits for the service, on a thread of its own."""

    def cases(self, rows: NDArray[np.int64]) -> list[Case]:
        return [case for row in rows.tolist() if (case := self.data.train.case(row))]

    def usage(self, step: int) -> Usage:
        return sum(self.usages(step), Usage())

    def open(self, session: Session, budget: Budget, state: str | bytes | None) -> Learner:
        return OnPolicyLearner(self, session, budget, State.load(state) if state else State())


@dataclass
class _Pending:
    batch: Future[Batch]
    held: Usage = field(default_factory=Usage)
    tally: Budget = field(default_factory=Budget)


class OnPolicyLearner(Learner):
    """Step N is sampled from the weights after N - 1 - lag steps. Spending is noted on the loop's thread alone."""

    def __init__(self, method: OnPolicy, session: Session, budget: Budget, state: State) -> None:
        self._method, self._session, self._budget = method, session, budget
        self._settings = OnPolicyConfig.of(method.config)
        self._symptoms = Symptoms(self._settings)
        self._pending = {state.step: _Pending(resolved(state.batch))} if state.batch else {}
        self._shown: Table = ()
        self._idle_steps, self._idle_cause = state.idle_steps % MOST_IDLE_STEPS, ""

    def usage(self, step: int) -> Usage:
        return sum((self._method.usages(due)[0] for due in self._due(step)), self._method.usages(step)[1])

    def queue(self, step: int) -> QueuedStep:
        if self._idle_steps == MOST_IDLE_STEPS:
            raise CrucibleError(f"There was nothing to learn for {MOST_IDLE_STEPS} steps in a row: {self._idle_cause}")
        for due in self._due(step):
            self._begin(due)
        pending = self._pending.pop(step)
        try:
            batch = self._collect(pending)
        except Exception:
            for ahead in self._pending.values():
                self._settle(ahead)
            raise
        self._shown, self._idle_cause = batch.shown, batch.idle_cause or ""
        self._idle_steps = self._idle_steps + 1 if batch.idle_cause else 0
        loss, traces, metrics = self._method.loss, batch.traces, batch.metrics
        trained: Future[dict[str, float]] = resolved({})
        if traces:  # The figures are made at once, so that steps which wait to be finished hold no traces.
            trained = transform(gather(self._train(step, traces)), lambda parts: loss.figures(traces, [*chain(*parts)]))

        def result() -> StepResult:
            figures = dict(trained.result())
            found = StepResult(figures.pop("loss", None), {**metrics, **figures})
            self._symptoms.observe(found.metrics, len(self._method.batches.rows(step)))
            return found

        return QueuedStep(loss.usage(sum(len(trace.tokens) - 1 for trace in batch.traces)) + pending.tally.used, result)

    def tables(self) -> Mapping[str, Table]:
        return {"groups": self._shown} if self._shown else {}

    def state(self) -> Callable[[], bytes | None]:
        """At lag 1 the next batch comes from weights that no checkpoint holds, so the batch itself is kept."""
        ahead, idle_steps = list(self._pending.items()), self._idle_steps

        def dump() -> bytes | None:
            for step, pending in ahead:
                try:
                    return State(idle_steps, step, self._collect(pending)).dump()
                except PluginError:  # It stops the run at its own step. Once that is fixed, the batch is sampled anew.
                    pass
            return State(idle_steps).dump() if idle_steps else None

        return dump

    def _train(self, step: int, traces: Sequence[Trace]) -> list[Future[list[NDArray[np.float32]]]]:
        """The loop sends the last part's update."""
        parts, outputs = min(self._method.updates, len(traces)), []
        for start, end in pairwise([0, *(len(traces) * (part + 1) // parts for part in range(parts))]):
            if start:
                self._session.optim_step(self._method.schedule.adam_params(step))
            outputs.append(self._method.loss.queue(self._session, self._budget, traces[start:end]))
        return outputs

    def _due(self, step: int) -> list[int]:
        last = min(step + self._settings.lag, self._method.schedule.total_steps)
        return [due for due in range(step, last + 1) if due not in self._pending]

    def _begin(self, step: int) -> None:
        method, session, most, tally = self._method, self._session, self._method.usages(step)[0], Budget()
        self._budget.hold(most)
        sampler = session.create_sampler()

        def make() -> Batch:
            try:
                return method.batch(session, sampler.result(), step, tally)
            finally:
                session.release(sampler.result())

        self._pending[step] = _Pending(Workers("rollout", 1).submit(make), most, tally)

    def _collect(self, pending: _Pending) -> Batch:
        self._settle(pending)
        return pending.batch.result()

    def _settle(self, pending: _Pending) -> None:
        pending.batch.exception()
        if pending.held:
            self._budget.settle(pending.held, pending.tally.used)
            pending.held = Usage()


def frozen_sampler(weights: Weights, setup: Setup, session: Session) -> tuple[Session, Sampler]:
    """For a teacher or a reference. The first call opens them, for as long as the session lasts."""
    lora = setup.config.lora if weights.state_path and not weights.sampler_path else None
    other = session.companion(weights.base_model, lora, state_path=weights.state_path if lora else None)
    return other, other.shared_sampler(weights.sampler_path)
