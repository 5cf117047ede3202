"""Deleting and expiring weights, in an order that a crash cannot turn into an offered checkpoint without weights."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from crucible_hydra.checkpoints.pruning import PruningPlan
from crucible_hydra.checkpoints.ranking import Criterion, rank
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.config.schema import CheckpointConfig
from crucible_hydra.events import CheckpointChanged, EventStream
from crucible_hydra.tinker.paths import parse_path
from crucible_hydra.tracking.checkpoint_records import Checkpoint, CheckpointRecords


class Retention:
    def __init__(self, records: CheckpointRecords, services: Services, events: EventStream) -> None:
        self._records, self._services, self._events = records, services, events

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
            if checkpoint.pinned or checkpoint.awaits_scores:
                left.append(checkpoint)
            elif checkpoint in kept and not checkpoint.expired:
                left.append(self.set_lifetime(checkpoint, None if checkpoint in lasting else policy.ttl_seconds))
            elif not self.remove(checkpoint, "pruned"):
                left.append(replace(checkpoint, pinned=True))
        return left

    def prune(self, plan: PruningPlan) -> list[Checkpoint]:
        """Returns the live checkpoints that went."""
        for checkpoint in plan.leftovers:
            self.remove(checkpoint, "pruned")
        return [checkpoint for checkpoint in plan.losers if self.remove(checkpoint, "pruned")]

    def remove(self, checkpoint: Checkpoint, action: Literal["pruned", "deleted"]) -> bool:
        """Returns False, and keeps it, when it was pinned in the meantime."""
        self._services.client_for(checkpoint)  # A missing key must be found while nothing has changed yet.
        if self._records.withdraw(checkpoint).pinned and checkpoint.state == "offered":
            self._records.offer(checkpoint.record_id)
            return False
        self.delete_weights(checkpoint)
        self._records.remove(checkpoint.record_id)
        if checkpoint.state == "offered":
            self.announce(checkpoint, action)
        return True

    def delete_weights(self, checkpoint: Checkpoint) -> None:
        client = self._services.client_for(checkpoint)
        for path in (checkpoint.state_path, checkpoint.sampler_path):
            client.delete_checkpoint(path)

    def set_lifetime(self, checkpoint: Checkpoint, ttl_seconds: int | None) -> Checkpoint:
        """Start or clear the expiry. The record always expires no later than the weights."""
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
        if not expires_at:
            self._records.update(checkpoint.record_id, expires_at=None)
        return replace(checkpoint, expires_at=expires_at)

    def with_sizes(self, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        """Ask the service for the sizes that are not recorded yet, and record them."""
        return [checkpoint if checkpoint.size_bytes else self._with_size(checkpoint) for checkpoint in checkpoints]

    def _with_size(self, checkpoint: Checkpoint) -> Checkpoint:
        listed = self._services.client_for(checkpoint).list_checkpoints(parse_path(checkpoint.state_path).model_id)
        sizes = {remote.path: remote.size_bytes for remote in listed}
        state, sampler = sizes.get(checkpoint.state_path), sizes.get(checkpoint.sampler_path)
        if state is None or sampler is None:
            return checkpoint
        self._records.update(checkpoint.record_id, size_bytes=state + sampler)
        return replace(checkpoint, size_bytes=state + sampler)

    def announce(self, checkpoint: Checkpoint, action: Literal["created", "downloaded", "pruned", "deleted"]) -> None:
        self._events.emit(
            CheckpointChanged(action=action, name=checkpoint.name, step=checkpoint.step, run_id=checkpoint.run_id)
        )
