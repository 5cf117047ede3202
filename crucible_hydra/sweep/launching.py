"""Trials as jobs of a Hydra launcher, such as Ray or submitit."""

import ipaddress
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig

from crucible_hydra.checkpoints.services import Endpoint, address_of
from crucible_hydra.config.overrides import quoted
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import raise_problems
from crucible_hydra.files import write_atomically
from crucible_hydra.run.record import sweep_folder
from crucible_hydra.sweep.trial import LOCAL_SERVERS_VARIABLE, Ending, Trial, stop_file
from crucible_hydra.tracking.connection import tracking_uri


def is_in_process(launcher: DictConfig) -> bool:
    """Hydra's default launcher can run only one job at a time, so threads stand in for it."""
    return str(launcher._target_).endswith(".BasicLauncher")


def check_launcher(launcher: DictConfig, config: Config) -> None:
    target = str(launcher._target_)
    if target.endswith(".RayAWSLauncher"):
        raise_problems(["ray_aws starts a cluster for each job. Start one yourself, and use hydra/launcher=ray."])
    on_a_cluster = target.endswith(".RayLauncher") and (launcher.ray.init.get("address") or os.getenv("RAY_ADDRESS"))
    if not (target.endswith(".SlurmLauncher") or on_a_cluster not in (None, False, "", "local")):
        return
    problems = []
    if not _is_reachable_from_other_hosts(tracking_uri(config.tracking.uri, Path(config.output_dir))):
        problems.append("Trials on other hosts cannot share this MLflow store. Set tracking.uri to an MLflow server.")
    if not _is_reachable_from_other_hosts(address_of(config.service)):
        problems.append(
            "Trials on other hosts cannot reach a service on this one's loopback address. "
            "Use service=tinker, with the hosted service or a service.base_url that all hosts reach."
        )
    raise_problems(problems)


class Launching:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    @contextmanager
    def started(self, config: Config, local_servers: dict[str, Endpoint]) -> Iterator[None]:
        stop_file(config).unlink(missing_ok=True)
        os.environ[LOCAL_SERVERS_VARIABLE] = json.dumps(local_servers)
        try:
            if type(self._launcher).__name__ == "RayLauncher":
                self._launcher.launch([], initial_job_idx=0)  # Starts Ray once, before threads can race to do it.
            yield
        finally:
            del os.environ[LOCAL_SERVERS_VARIABLE]

    def run(self, trial: Trial) -> Ending:
        file = sweep_folder(trial.config) / "trials" / f"{trial.number}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o600)
        write_atomically(file, trial.model_dump_json())
        try:
            overrides = [quoted("+trial_file", str(file)), quoted("output_dir", trial.config.output_dir)]
            ending: Ending = self._launcher.launch([overrides], initial_job_idx=trial.number)[0].return_value
            return ending
        except Exception as error:
            return Ending("failed", error=f"The launcher's job failed: {error}")
        finally:
            file.unlink()  # Its tracking URI may hold a password.


def _is_reachable_from_other_hosts(uri: str) -> bool:
    if uri.startswith("databricks"):
        return True
    host = urlsplit(uri).hostname
    with suppress(ValueError):
        return not ipaddress.ip_address(host or "").is_loopback
    return host not in (None, "localhost")
