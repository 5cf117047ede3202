"""One MLflow store, and the scopes that queries on it take."""

import atexit
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from crucible_hydra.config.schema import Config
from crucible_hydra.errors import ConfigError, TrackingError
from crucible_hydra.files import write_atomically
from crucible_hydra.tracking.checkpoint_records import Checkpoint, CheckpointRecords
from crucible_hydra.tracking.claim import Claim, StillRunningError, still_running
from crucible_hydra.tracking.connection import Connection, tracking_uri
from crucible_hydra.tracking.criterion import Criterion
from crucible_hydra.tracking.delivery import Delivery
from crucible_hydra.tracking.outbox import Outbox
from crucible_hydra.tracking.reader import Detail
from crucible_hydra.tracking.run_folder import folder_on_this_host, is_alive, ownership_tags, owning, run_folder
from crucible_hydra.tracking.runs import TEMPLATE_FILE, Run, Runs, Tag, current_user
from crucible_hydra.tracking.spending import Expense, expenses_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    """What the user asked for; the narrowest part counts."""

    run: str | None = None
    sweep: str | None = None
    experiment: str | None = None


@dataclass(frozen=True)
class Scope:
    """An experiment, or some of its runs."""

    label: str
    experiment_id: str
    experiment: str
    run_ids: list[str] | None = None
    parent_id: str | None = None
    """The sweep or pipeline whose children they are."""
    decisive: "Scope | None" = None
    """The part whose best checkpoint is the best of the whole: a pipeline's last stage."""
    newest: Run | None = None
    """Its newest run, or this user's, where finding the scope has read that already."""


class Store:
    """The runs and checkpoints of one MLflow store. With `patient` or `create`, calls outlast a short outage."""

    def __init__(
        self,
        output_dir: str | Path = "outputs",
        uri: str | None = None,
        *,
        create: bool = False,
        patient: bool = False,
        artifact_location: str | None = None,
    ) -> None:
        self.output_dir = Path(output_dir).expanduser().absolute()
        self.connection = Connection(
            tracking_uri(uri, self.output_dir),
            self.output_dir,
            create=create,
            patient=patient or create,
            artifact_location=artifact_location,
        )
        self.runs = Runs(self.connection)
        self.records = CheckpointRecords(self.connection)

    def run_folder(self, run_id: str) -> Path:
        return run_folder(self.output_dir, run_id)

    def config_as_trained(self, run_id: str) -> Config:
        """The run's config in this output folder, with its own copy of a chat template that may since have changed."""
        run = self.runs.get(run_id)
        config = self.runs.config(run).with_values({"output_dir": str(self.output_dir)})
        template = config.model.chat_template and self.runs.read_artifact(run.id, TEMPLATE_FILE)
        if not template:
            return config
        copy = self.run_folder(run.id) / TEMPLATE_FILE
        try:
            write_atomically(copy, template)
        except OSError:  # The output folder may be read-only, or a colleague's.
            copy = Path(_scratch().name, run.id, TEMPLATE_FILE)
            write_atomically(copy, template)
        return config.with_values({"model.chat_template": str(copy)})

    def scope(self, selection: Selection) -> Scope:
        """With nothing selected, the experiment that this user ran last."""
        run, sweep, experiment = selection.run, selection.sweep, selection.experiment
        if run is not None:
            return self.run_scope(self.runs.get(run))
        experiments = self.runs.experiments()
        candidates = list(experiments)
        if experiment is not None:
            candidates = [key for key, name in experiments.items() if name == experiment]
            if not candidates:
                raise TrackingError(f"There is no experiment {experiment!r}. This store has: {_listed(experiments)}.")
        if sweep is not None:
            return self.run_scope(self._sweep(sweep, candidates))
        if experiment is not None:
            newest, key = next(self.runs.search(candidates, few=True), None), candidates[0]
        elif newest := next(self.runs.own(candidates), None):
            key = newest.experiment_id
        else:
            raise TrackingError(f"You have no runs in this store. Give --experiment; it has: {_listed(experiments)}.")
        name = experiments[key]
        return Scope(f"experiment {name!r}", key, name, decisive=self._last_stage(newest), newest=newest)

    def run_scope(self, run: Run) -> Scope:
        experiment = self.runs.experiments().get(run.experiment_id)
        if run.deleted or experiment is None:
            raise TrackingError(f"Run {run.id} is deleted. Restore it in the MLflow UI to use it.")
        if Tag.SWEEP_NAME in run.tags:
            return self._children(f"sweep {run.tags[Tag.SWEEP_NAME]!r}", run, experiment)
        if Tag.PIPELINE in run.tags:
            last = run.tags.get(Tag.LAST_STAGE_RUN)
            decisive = Scope(
                f"the last stage of pipeline {run.id}", run.experiment_id, experiment, [last] if last else []
            )
            return replace(self._children(f"pipeline {run.id}", run, experiment), decisive=decisive)
        return Scope(f"run {run.id}", run.experiment_id, experiment, [run.id], newest=run)

    def runs_in(self, scope: Scope, detail: Detail = "brief") -> list[Run]:
        if scope.run_ids is None or scope.parent_id:
            return self.runs.listed([scope.experiment_id], scope.parent_id, detail=detail)
        return [run for run in map(self.runs.find, scope.run_ids) if run and not run.deleted]

    def records_in(self, scope: Scope, order: Criterion | None = None) -> Iterator[Checkpoint]:
        return self.records.search({scope.experiment_id: scope.experiment}, scope.run_ids, order=order)

    def offered(self, run: Run) -> list[Checkpoint]:
        records = self.records.search({run.experiment_id: self.runs.experiment_name(run)}, [run.id])
        return [record for record in records if record.state == "offered"]

    @contextmanager
    def claim(self, run: Run) -> Iterator[Claim]:
        """Makes this process the run's one owner, or raises `StillRunningError`. Go on with `claim.run`."""
        folder, new = self.run_folder(run.id), run.id in self.runs.unclaimed
        self.runs.unclaimed.discard(run.id)
        with owning(folder, f"Run {run.id}"):
            if not new:
                self._require_ended(run := self.runs.get(run.id))
                if self._outbox_folder(run) != folder:
                    self.deliver_waiting(run)
                elif Outbox.exists(folder):
                    self._deliver(run, folder)
                self._require_ended(run := self.runs.get(run.id))  # Delivery may have taken long.
            claim = Claim.take(self.connection, run, ownership_tags(self.output_dir), new=new)
            claim.watch()
            try:
                yield claim
            finally:
                claim.release()

    def request_stop(self, run: Run) -> None:
        """Its owner, on whatever host, hears of it within seconds."""
        if not is_alive(run):
            raise ConfigError(f"Run {run.id} is not running, so there is nothing to stop.")
        self.runs.tag(run.id, Tag.STOP, f"{current_user()} at {time.time()}")

    def spending_since(self, since: float = 0.0, runs: Sequence[Run] | None = None) -> list[Expense]:
        """By default in every experiment, deleted runs included."""
        if runs is None:
            runs = self.runs.listed(list(self.runs.experiments(deleted=True)), everything=True)
        return expenses_of(self.connection, runs, since)

    def deliver_waiting(self, run: Run) -> int:
        """Deliver what an ended run left on disk, and return the number of records. A live run delivers its own."""
        folder = self._outbox_folder(run)
        if not Outbox.exists(folder):
            return 0
        if not all(os.access(path, os.R_OK | os.W_OK) for path in (folder, *folder.glob("lock"))):
            log.warning("Records of run %s wait in %s. Its owner can deliver them with `sync`.", run.id, folder)
            return 0
        try:
            with owning(folder, run.id, wait_s=0):
                return self._deliver(run, folder)
        except StillRunningError:
            return 0

    def _deliver(self, run: Run, folder: Path) -> int:
        outbox = Outbox(folder)
        outbox.retry_refused()
        current = int(run.tags.get(Tag.RECORDING, 0))
        delivered = outbox.deliver(Delivery(self.connection, run, folder, outbox.set_aside, current))
        outbox.remove_if_delivered()
        return delivered

    def _outbox_folder(self, run: Run) -> Path:
        """The last owner's, unless this output folder is a copy of that one, store and all."""
        own, recorded = self.run_folder(run.id), folder_on_this_host(run)
        if recorded is None or recorded.resolve() == own.resolve():
            return own
        file, original = self.connection.file, recorded.parents[1]
        copied = file and file.parent == self.output_dir and (original / file.name).exists() and own.is_dir()
        return own if copied else recorded

    def _require_ended(self, run: Run) -> None:
        """Called with this folder's lock in hand, which settles it if the last owner used the same one."""
        same_lock = folder_on_this_host(run) and self._outbox_folder(run) == self.run_folder(run.id)
        if not same_lock and is_alive(run):
            raise StillRunningError(still_running(run))

    def _last_stage(self, newest: Run | None) -> Scope | None:
        """Straight after a pipeline, `best` must not mean an earlier stage whose loss happens to be lower."""
        parent = self.runs.find(newest.tags[Tag.PARENT_RUN]) if newest and Tag.STAGE in newest.tags else newest
        reached_it = parent and not parent.deleted and Tag.LAST_STAGE_RUN in parent.tags
        return self.run_scope(parent).decisive if parent and reached_it else None

    def _children(self, label: str, parent: Run, experiment: str) -> Scope:
        run_ids = [child.id for child in self.runs.listed([parent.experiment_id], parent.id, detail="tags")]
        return Scope(label, parent.experiment_id, experiment, run_ids, parent.id)

    def _sweep(self, name: str, experiment_ids: list[str]) -> Run:
        parents = list(self.runs.search(experiment_ids, tag=Tag.SWEEP_NAME))
        named = [parent for parent in parents if parent.tags[Tag.SWEEP_NAME] == name]
        if not named:
            names = {parent.id: parent.tags[Tag.SWEEP_NAME] for parent in parents}
            raise TrackingError(f"There is no sweep {name!r}. This store has: {_listed(names)}.")
        if len(named) > 1:
            candidates = "".join(
                f"\n  --run {run.id}  by {run.tags.get(Tag.USER)}, in experiment {self.runs.experiment_name(run)!r}, "
                f"{datetime.fromtimestamp(run.started_at):%Y-%m-%d %H:%M}"
                for run in named
            )
            raise ConfigError(f"{len(named)} sweeps are named {name!r}. In place of --sweep, give one of:{candidates}")
        return named[0]


@cache
def _scratch() -> TemporaryDirectory[str]:
    """A folder that lasts as long as the process."""
    folder = TemporaryDirectory()
    atexit.register(folder.cleanup)
    return folder


def _listed(names: Mapping[str, str]) -> str:
    return ", ".join(sorted(set(names.values()))) or "none"
