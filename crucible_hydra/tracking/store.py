"""One MLflow store, and the scopes that queries on it take."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from crucible_hydra.config.schema import Config, Mode
from crucible_hydra.errors import TrackingError
from crucible_hydra.files import write_atomically
from crucible_hydra.tracking.checkpoint_records import Checkpoint, CheckpointRecords
from crucible_hydra.tracking.connection import Connection, tracking_uri
from crucible_hydra.tracking.delivery import Delivery
from crucible_hydra.tracking.outbox import Outbox
from crucible_hydra.tracking.run_folder import StillRunningError, folder_on_this_host, owning, run_folder
from crucible_hydra.tracking.runs import TEMPLATE_FILE, Run, Runs, Tag, current_user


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
    condition: str | None = None
    """The same runs as an MLflow filter."""


class Store:
    def __init__(self, output_dir: str | Path = "outputs", uri: str | None = None, *, create: bool = False) -> None:
        self.output_dir = Path(output_dir).expanduser().absolute()
        self.connection = Connection(tracking_uri(uri, self.output_dir), create=create)
        self.runs = Runs(self.connection)
        self.records = CheckpointRecords(self.connection)

    def run_folder(self, run_id: str) -> Path:
        return run_folder(self.output_dir, run_id)

    def config_as_trained(self, run_id: str) -> Config:
        """The run's config in this output folder, with its own copy of a chat template that may since have changed."""
        config = self.runs.config(self.runs.get(run_id)).with_values({"output_dir": str(self.output_dir)})
        template = config.model.chat_template and self.runs.read_artifact(run_id, TEMPLATE_FILE)
        if not template:
            return config
        copy = self.run_folder(run_id) / TEMPLATE_FILE
        write_atomically(copy, template)
        return config.with_values({"model.chat_template": str(copy)})

    def scope(self, selection: Selection) -> Scope:
        """With nothing selected, the experiment that this user ran last."""
        run, sweep, experiment = selection.run, selection.sweep, selection.experiment
        experiments = self.runs.experiments()
        if run is not None:
            return self.run_scope(self.runs.get(run), experiments)
        candidates = list(experiments)
        if experiment is not None:
            candidates = [key for key, name in experiments.items() if name == experiment]
            if not candidates:
                raise TrackingError(f"There is no experiment {experiment!r}. This store has: {_listed(experiments)}.")
        if sweep is not None:
            return self.sweep_scope(self._sweep(sweep, candidates), experiments)
        chosen = candidates[0] if experiment is not None else self._last_experiment(experiments)
        return Scope(f"experiment {experiments[chosen]!r}", chosen, experiments[chosen])

    def run_scope(self, run: Run, experiments: Mapping[str, str] | None = None) -> Scope:
        experiments = experiments or self.runs.experiments()
        if run.deleted or run.experiment_id not in experiments:
            raise TrackingError(f"Run {run.id} is deleted. Restore it in the MLflow UI to use it.")
        if Tag.SWEEP_NAME in run.tags:
            return self.sweep_scope(run, experiments)
        experiment = experiments[run.experiment_id]
        return Scope(f"run {run.id}", run.experiment_id, experiment, [run.id], f"attributes.run_id = '{run.id}'")

    def sweep_scope(self, parent: Run, experiments: Mapping[str, str]) -> Scope:
        return Scope(
            f"sweep {parent.tags[Tag.SWEEP_NAME]!r}",
            parent.experiment_id,
            experiments[parent.experiment_id],
            [child.id for child in self.runs.children(parent)],
            f"tags.`{Tag.PARENT_RUN}` = '{parent.id}'",
        )

    def runs_in(self, scope: Scope, *conditions: str, page_size: int = 1000) -> Iterator[Run]:
        within = [scope.condition] if scope.condition else []
        return self.runs.search([scope.experiment_id], *within, *conditions, page_size=page_size)

    def records_in(self, scope: Scope, order: tuple[str, Mode] | None = None) -> Iterator[Checkpoint]:
        return self.records.search({scope.experiment_id: scope.experiment}, scope.run_ids, order=order)

    def offered(self, run: Run) -> list[Checkpoint]:
        records = self.records.search({run.experiment_id: self.runs.experiment_name(run)}, [run.id])
        return [record for record in records if record.state == "offered"]

    def deliver_waiting(self, run: Run) -> int:
        """Deliver what an ended run left on disk, and return the number of records. A live run delivers its own."""
        folder = folder_on_this_host(run) or self.run_folder(run.id)
        if not Outbox.exists(folder):
            return 0
        try:
            with owning(folder, run.id, wait_s=0):
                outbox = Outbox(folder)
                delivered = outbox.deliver(Delivery(self.connection, run, folder))
                outbox.remove_if_delivered()
                return delivered
        except StillRunningError:
            return 0

    def _sweep(self, name: str, experiment_ids: list[str]) -> Run:
        parents = list(self.runs.search(experiment_ids, f"tags.`{Tag.SWEEP_NAME}` != ''"))
        for parent in parents:
            if parent.tags[Tag.SWEEP_NAME] == name:
                return parent
        names = {parent.id: parent.tags[Tag.SWEEP_NAME] for parent in parents}
        raise TrackingError(f"There is no sweep {name!r}. This store has: {_listed(names)}.")

    def _last_experiment(self, experiments: Mapping[str, str]) -> str:
        user = current_user()
        for run in self.runs.search(list(experiments), page_size=20):
            if run.tags.get(Tag.USER) == user:
                return run.experiment_id
        raise TrackingError(f"You have no runs in this store. Give --experiment; it has: {_listed(experiments)}.")


def _listed(names: Mapping[str, str]) -> str:
    return ", ".join(sorted(set(names.values()))) or "none"
