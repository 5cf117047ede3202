"""Deleting and expiring weights, in an order that a crash cannot turn into an offered checkpoint without weights."""

import logging
import socket
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from crucible_hydra.checkpoints.pruning import PruningPlan
from crucible_hydra.checkpoints.ranking import best_of, rank
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.config.schema import CheckpointConfig
from crucible_hydra.errors import CheckpointError, CheckpointNotFoundError, CrucibleError
from crucible_hydra.events import CheckpointChanged, EventStream
from crucible_hydra.tinker.paths import parse_path
from crucible_hydra.tracking.checkpoint_records import HOLD, LASTING, LOCAL, Checkpoint, CheckpointRecords
from crucible_hydra.tracking.connection import NotFoundError, UnreachableError
from crucible_hydra.tracking.criterion import Criterion
from crucible_hydra.tracking.runs import Run, Tag

log = logging.getLogger(__name__)


class HeldElsewhereError(CheckpointError):
    """The service at hand is not the one that holds the weights."""


class Retention:
    def __init__(self, records: CheckpointRecords, services: Services, events: EventStream) -> None:
        self._records, self._services, self._events = records, services, events
        self._runs = records.runs
        self._known_models: set[tuple[str, str]] = set()

    def apply(
        self, offered: Sequence[Checkpoint], policy: CheckpointConfig, objective: Criterion | None, *, finished: bool
    ) -> list[Checkpoint]:
        """Bring one run's checkpoints in line with its policy, and return those that are left."""
        newest_first = sorted(offered, key=lambda checkpoint: -checkpoint.step)
        judged = rank([checkpoint for checkpoint in offered if not checkpoint.awaits_scores], objective)
        kept = [*judged[: policy.keep_best], *newest_first[: max(policy.keep_last, 0 if finished else 1)]]
        lasting = [*judged[:1], *newest_first[:1]]
        left = []
        for checkpoint in newest_first:
            if checkpoint.awaits_scores:
                left.append(checkpoint)
            elif checkpoint.pinned or (checkpoint in kept and not checkpoint.expired):
                left.append(self.set_lifetime(checkpoint, None if checkpoint in lasting else policy.ttl_seconds))
            elif not self.remove(checkpoint, "pruned"):
                left.append(self.set_lifetime(checkpoint, None))
        if best := best_of([checkpoint for checkpoint in left if not checkpoint.awaits_scores], objective):
            self._records.mark_best(self._runs.get(best.run_id), best, left)
        return left

    def prune(self, plan: PruningPlan) -> list[Checkpoint]:
        """Returns the live checkpoints that went. One that this machine or key cannot delete stays, with a warning."""
        self.keep_for_good(plan.lasting)
        removed = []
        for checkpoint in (*plan.leftovers, *plan.losers, *plan.stranded):
            try:
                if checkpoint in plan.stranded:
                    self._require_holder(checkpoint)
                    self.delete_weights(checkpoint)
                    self._delete_learner_state(checkpoint)
                    self._records.withdraw(checkpoint)  # Only now: being ready is how it was found.
                elif self.remove(checkpoint, "pruned") and checkpoint not in plan.leftovers:
                    removed.append(checkpoint)
            except HeldElsewhereError as error:
                log.warning("%s", error)
        self.replace_best([*removed, *plan.stranded])
        return removed

    def remove(self, checkpoint: Checkpoint, action: Literal["pruned", "deleted"]) -> bool:
        """Returns False, and keeps it, when it is pinned, registered or held by a run."""
        if checkpoint.live and self._records.protection(checkpoint):
            return False
        self._require_holder(checkpoint)
        withdrawn = self._records.withdraw(checkpoint)
        if checkpoint.live and self._records.protection(withdrawn):  # Since it was read.
            self._records.offer(checkpoint.record_id)
            return False
        self.delete_weights(checkpoint)
        self._delete_learner_state(checkpoint)
        self._records.remove(checkpoint.record_id)
        if checkpoint.state == "offered":
            self.announce(checkpoint, action)
        return True

    def hold(self, checkpoint: Checkpoint, run_id: str, *, lasting: bool = False) -> Checkpoint:
        """Keeps it from deletion and expiry while that run is unfinished, or with `lasting` until `release`.

        Deleting the run ends either. Safe to repeat.
        """
        if not checkpoint.record_id:  # As a run saved it.
            records = self._records.search(self._runs.experiments(), name=checkpoint.name)
            if not (found := next((record for record in records if record.state == "offered"), None)):
                raise CheckpointError(
                    f"The record of {checkpoint.name} has not reached MLflow. Run `sync`, and try again."
                )
            checkpoint = found
        self._records.update(checkpoint.record_id, **{HOLD + run_id: LASTING if lasting else "while unfinished"})
        return self.secure(checkpoint)

    def release(self, checkpoint: Checkpoint, run_id: str) -> None:
        """It can be pruned again, but gets no new expiry."""
        self._records.update(checkpoint.record_id, **{HOLD + run_id: None})

    def secure(self, checkpoint: Checkpoint) -> Checkpoint:
        """Clears the expiry of one that has just been protected, and fails if a prune got there first."""
        now = self._records.get(checkpoint.record_id, checkpoint.experiment)
        if now is None or not now.live:
            raise CheckpointNotFoundError(f"{checkpoint.name} has expired or been deleted. Choose another checkpoint.")
        return self.set_lifetime(now, None)

    def keep_for_good(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Clears each one's expiry where its service allows, and otherwise warns."""
        for checkpoint in checkpoints:
            try:
                self.set_lifetime(checkpoint, None)
            except CrucibleError as error:
                log.warning("%s should last, but is still set to expire. %s", checkpoint.name, error)

    def tidy(self) -> None:
        """Catches up with what was registered or deleted in the UI, and with what has expired, across the store."""
        experiments = self._runs.experiments()
        runs = self._runs.listed(list(experiments))  # First: a run names a checkpoint only once it is offered.
        offered = [found for found in self._records.search(experiments) if found.state == "offered"]
        for found in offered:
            if found.expired and not found.marked_expired:
                self._records.mark_expired(found)
        live = {found.name: found for found in offered if found.live}
        expiring = [found for found in live.values() if found.expires_at]
        registered = self._records.registry.addresses(expiring)
        self.keep_for_good(found for found in expiring if found.record_id in registered)
        for run in runs:
            if run.named_best and run.named_best not in live:
                self.name_best(run, lasting=Tag.TRIAL not in run.tags)

    def replace_best(self, removed: Sequence[Checkpoint]) -> None:
        """Updates the runs that have lost these, and then their sweeps and pipelines."""
        runs = [run for run in map(self._runs.find, {found.run_id for found in removed}) if run]
        parents = map(self._runs.find, {run.tags.get(Tag.PARENT_RUN, "") for run in runs})
        lasted = {found.run_id for found in removed if found.expires_at is None}
        for run in runs:
            self.name_best(run, lasting=run.id in lasted)
        for parent in parents:
            if parent and parent.named_best in {found.name for found in removed}:
                self.name_best(parent, lasting=True)

    def name_best(self, run: Run, *, lasting: bool) -> None:
        """Names the best live checkpoint on the run's page. `lasting` ends its expiry, and that of a run's latest."""
        is_sweep = Tag.SWEEP_NAME in run.tags
        ranker = self._runs.find(run.tags.get(Tag.LAST_STAGE_RUN, "")) or run
        members = self._runs.listed([run.experiment_id], run.id, detail="tags") if is_sweep else [ranker]
        found = self._records.search({run.experiment_id: ""}, [one.id for one in members if not one.deleted])
        live = [checkpoint for checkpoint in found if checkpoint.live]
        best, is_parent = best_of(live, ranker.objective), is_sweep or ranker is not run
        if lasting and best:
            self.keep_for_good([best] if is_parent else [best, max(live, key=lambda checkpoint: checkpoint.step)])
        self._records.mark_best(run, best, () if is_parent else live)

    def without_lost(self, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        """For a resume: one run's checkpoints, less the latest ones whose state the service no longer has.

        Those lose their records too. If none is left, the service or the key is more likely wrong, and nothing changes.
        """
        left, lost = sorted(checkpoints, key=lambda checkpoint: checkpoint.step), []
        while left and left[-1].state_path not in self._listed(left[-1]):
            lost.append(left.pop())
        if lost and not left:
            raise CheckpointNotFoundError(
                f"The service has none of the checkpoints of run {lost[0].run_id}. Use the service, key and "
                "output_dir that it trained with, or start again with `rerun`."
            )
        for checkpoint in lost:
            log.warning("%s is gone from its service. Going back to step %d.", checkpoint.name, left[-1].step)
            protected = self._records.protection(self._records.withdraw(checkpoint))
            if not protected:  # Its weights for sampling may still serve somebody.
                self.delete_weights(checkpoint)
            self._delete_learner_state(checkpoint)
            self._records.remove(checkpoint.record_id)
        return left

    def delete_weights(self, checkpoint: Checkpoint) -> None:
        """For a service that is known to be the one that holds them."""
        client = self._services.client_for(checkpoint)
        for path in (checkpoint.state_path, checkpoint.sampler_path):
            client.delete_checkpoint(path)

    def set_lifetime(self, checkpoint: Checkpoint, ttl_seconds: int | None) -> Checkpoint:
        """Start or clear the expiry. A protected checkpoint gets none, and a record never outlives its weights."""
        if ttl_seconds is not None and self._records.protection(checkpoint):
            ttl_seconds = None
        if (ttl_seconds is None) == (checkpoint.expires_at is None):
            return checkpoint
        client = self._services.client_for(checkpoint)
        if not client.supports_ttl():
            return checkpoint
        expires_at = None if ttl_seconds is None else time.time() + ttl_seconds
        if expires_at:
            self._records.update(checkpoint.record_id, expires_at=expires_at)
        for path in (checkpoint.state_path, checkpoint.sampler_path):
            client.set_ttl(path, ttl_seconds)
        checkpoint = replace(checkpoint, expires_at=expires_at)
        if not expires_at:
            self._records.update(checkpoint.record_id, expires_at=None)
        elif (now := self._records.get(checkpoint.record_id)) and self._records.protection(now):  # Since it was read.
            return self.set_lifetime(checkpoint, None)
        return checkpoint

    def with_sizes(self, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        """Ask the service for the sizes that are not recorded yet, and record them."""
        return [checkpoint if checkpoint.size_bytes else self._with_size(checkpoint) for checkpoint in checkpoints]

    def _delete_learner_state(self, checkpoint: Checkpoint) -> None:
        try:
            with suppress(NotFoundError):  # `mlflow gc` has purged the run, files and all.
                self._records.delete_learner_state(checkpoint)
        except UnreachableError:
            raise
        except Exception as error:  # A bucket that forbids deleting raises its own library's error.
            log.warning("The learner state of %s stays among its run's artifacts. %s", checkpoint.name, error)

    def _with_size(self, checkpoint: Checkpoint) -> Checkpoint:
        sizes = self._listed(checkpoint)
        state, sampler = sizes.get(checkpoint.state_path), sizes.get(checkpoint.sampler_path)
        if state is None or sampler is None:
            return checkpoint
        self._records.update(checkpoint.record_id, size_bytes=state + sampler)
        return replace(checkpoint, size_bytes=state + sampler)

    def _listed(self, checkpoint: Checkpoint) -> dict[str, int | None]:
        """The size of everything that the service holds of the same training run, by path."""
        return self._services.client_for(checkpoint).checkpoint_sizes(parse_path(checkpoint.state_path).model_id)

    def _require_holder(self, checkpoint: Checkpoint) -> None:
        """Another machine's local service, or another account, also answers "not found" to a deletion."""
        model = (checkpoint.service, parse_path(checkpoint.state_path).model_id)
        if model in self._known_models or self._services.client_for(checkpoint).knows_run(model[1]):
            self._known_models.add(model)
            return
        sure = not checkpoint.live
        where = f"{checkpoint.service} does not show it to this API key"
        if checkpoint.service == LOCAL:
            run = self._runs.find(checkpoint.run_id)
            host = run.tags.get(Tag.HOST, socket.gethostname()) if run else socket.gethostname()
            same_folder = str(self._services.weights_dir_of(checkpoint)) == checkpoint.weights_dir
            sure = host == socket.gethostname() and (sure or same_folder)
            where = f"its weights are in {checkpoint.weights_dir} on {host}"
        if not sure:
            raise HeldElsewhereError(
                f"{checkpoint.name} was not deleted: {where}. Delete it from where it was trained, or, if its weights "
                "are gone, in the MLflow UI."
            )

    def announce(self, checkpoint: Checkpoint, action: Literal["created", "downloaded", "pruned", "deleted"]) -> None:
        self._events.emit(
            CheckpointChanged(action=action, name=checkpoint.name, step=checkpoint.step, run_id=checkpoint.run_id)
        )
