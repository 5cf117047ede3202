"""Sweeps whose trials fail."""

import json
import sys

from crucible_hydra import Callback
from crucible_hydra.sweep.launching import Launching
from crucible_hydra.sweep.trial import Trial, run_launched_trial
from tests.lab import command, reported

at_first_step = []


class Acting(Callback):
    def on_step_end(self, event, control):
        if at_first_step:
            at_first_step.pop()()


def broken():
    raise RuntimeError("it broke")


def sweep(lab, *overrides):
    acting = f"trainer.callbacks=[{__name__}.Acting]"
    return ("-m", *lab.base, "sweep.name=s", "trainer.max_steps=1", "seed=0,1", acting, *overrides)


def test_a_sweep_can_stop_at_its_first_failed_trial_and_continue(lab):
    at_first_step[:] = [broken]
    printed = command(*sweep(lab, "sweep.stop_on_failure=true"), "--json")
    assert printed.status == 1 and "sweep.stop_on_failure is set" in printed.err
    assert [trial["state"] for trial in json.loads(printed.out)["trials"]] == ["failed"]
    report = reported(*sweep(lab))
    assert [trial["state"] for trial in report["trials"]] == ["finished"] * 2


def test_a_trial_that_exits_fails_alone(lab):
    at_first_step[:] = [lambda: sys.exit("no more")]
    printed = command(*sweep(lab), "--json")
    assert printed.status == 1 and "SystemExit: no more" in printed.err
    assert [trial["state"] for trial in json.loads(printed.out)["trials"]] == ["finished", "failed"]


def test_a_launched_trial_keeps_what_the_user_overrode(lab):
    parent = lab.train("data.system=Name it.", "trainer.max_steps=1")
    config = lab.config(f"trainer.init_from={parent.best.name}", "data.system=null", "trainer.max_steps=1")
    config = config.with_values({"sweep.name": "s"})
    trial = Trial(
        number=0, name="t", parent_run_id=parent.run_id, config=config, overridden=config.overridden, ranked=True
    )

    class Here:
        """A launcher whose job runs in this process, from the trial's file alone."""

        def launch(self, jobs, initial_job_idx):
            job = type("Job", (), {"trial_file": lab.outputs / "sweeps/s/trials/0.json"})
            return [type("Result", (), {"return_value": run_launched_trial(job)})]

    assert Launching(Here()).run(trial).outcome == "completed"
    stored = lab.store.runs.config(lab.all_runs()[0])
    assert stored.data.system is None and stored.overridden == config.overridden


def test_a_grid_refuses_an_interval_of_too_many_whole_numbers(lab):
    printed = command("-m", *lab.base, "seed=int(interval(0,100000))", "sweep.trials=1", "trainer.max_steps=1")
    assert printed.status == 2 and "A grid cannot cover an interval" in printed.err
