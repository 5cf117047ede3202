import io
import math

import numpy as np
import pytest
from PIL import Image

from crucible_hydra.errors import ConfigError
from crucible_hydra.tinker.values import OptimOutput
from crucible_hydra.training.gradient_flow import MOST_STEPS_KEPT, Flow
from crucible_hydra.training.gradient_hooks import GradientHooks

GLOBAL_ONLY = OptimOutput(2.0, {})
GRADIENTS = {
    "lm_head": np.array([1.0, -1.0]),
    "model.layers.10.mlp.up_proj": np.array([0.0, 12.0, 5.0]),
    "model.layers.2.mlp.up_proj": np.array([0.0, 0.0, 0.0, 0.0, 3.0]),
    "model.layers.2.self_attn.q_proj": np.array([-4.0, 0.0]),
}


def distribution(values):
    return {
        "mean": values.mean(),
        "std": values.std(),
        "min": values.min(),
        "max": values.max(),
        "sparsity": (values == 0).mean(),
    }


def reported(gradients):
    metrics = {
        f"layer/{path}/{name}": float(value)
        for path, values in gradients.items()
        for name, value in {"norm": np.linalg.norm(values), **distribution(values)}.items()
    }
    return OptimOutput(float(np.linalg.norm(np.concatenate(list(gradients.values())))), {"other": 1.0, **metrics})


def hooks(*specs, per_layer=True):
    return GradientHooks(specs, per_layer_available=per_layer)


def test_norm_and_flow_go_by_depth():
    results = hooks("flow", "norm").run(1, reported(GRADIENTS))
    by_depth = {"block_02": 5, "block_10": 13, "lm_head": math.sqrt(2)}
    assert list(results) == ["flow", "norm"]
    assert list(results["norm"]) == ["global", *by_depth]
    assert results["norm"] == pytest.approx({"global": 14, **by_depth})
    assert results["flow"] == pytest.approx({"first_to_last": 5 / 13, **by_depth})
    assert set(hooks({"name": "norm", "by": "module"}).run(1, reported(GRADIENTS))["norm"]) == {"global", *GRADIENTS}


def test_distribution_equals_that_of_the_gradients_laid_end_to_end():
    everything = np.concatenate(list(GRADIENTS.values()))
    assert hooks("distribution").run(1, reported(GRADIENTS))["distribution"] == pytest.approx(distribution(everything))
    by_block = hooks({"name": "distribution", "by": "block"}).run(1, reported(GRADIENTS))["distribution"]
    assert (len(by_block), by_block["block_02/sparsity"]) == (15, pytest.approx(5 / 7))


def test_health_counts_layers_and_warns_once_per_condition(caplog):
    health = hooks("health")
    assert health.run(1, reported(GRADIENTS)) == {"health": {"vanishing": 0, "exploding": 0}}
    sick = reported({"a": np.array([1e-8]), "b": np.array([2e3]), "c": np.array([math.nan]), "d": np.array([1e-6])})
    for step in (2, 3):
        assert health.run(step, sick) == {"health": {"vanishing": 1, "exploding": 2}}
    vanishing, exploding = caplog.messages
    assert "vanishing at step 2 in a" in vanishing
    assert "exploding at step 2 in b" in exploding


def test_norm_and_health_fall_back_on_the_global_norm_and_invent_none():
    both = hooks("norm", {"name": "health", "exploding": 1.5}, per_layer=False)
    assert both.run(1, GLOBAL_ONLY) == {"norm": {"global": 2}, "health": {"vanishing": 0, "exploding": 1}}
    assert both.run(2, OptimOutput(None, {})) == {}


@pytest.mark.parametrize("name", ["distribution", "flow"])
def test_per_layer_hooks_are_refused_without_per_layer_figures(name):
    with pytest.raises(ConfigError, match=f"needed for {name}.*only the global norm"):
        hooks(name, per_layer=False)
    with pytest.raises(ConfigError, match="returned none at step 4"):
        hooks(name).run(4, GLOBAL_ONLY)


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["nrom"], "one of norm, distribution"),
        (["norm", "norm"], "two hooks"),
        ([{"name": "norm", "by": "layer"}], "model, block, module"),
        ([{"name": "health", "vanishing": 5, "exploding": 1}], "less than exploding"),
        (["math.pi"], "not a hook"),
    ],
)
def test_bad_specs(specs, message):
    with pytest.raises(ConfigError, match=f"trainer.gradient_hooks: .*{message}"):
        hooks(*specs)


def head_share(gradients):
    return {"share": gradients.layers["lm_head"].norm ** 2 / gradients.norm**2, "step": gradients.step}


def test_own_hooks_run_and_a_failing_one_is_reported_once(caplog):
    seen = []
    own = hooks(lambda gradients: {"figure": "high"}, "tests.training.test_gradient_hooks.head_share", seen.append)
    for step in (1, 2):
        assert own.run(step, reported(GRADIENTS)) == {"head_share": {"share": pytest.approx(2 / 196), "step": step}}
    assert [gradients.step for gradients in seen] == [1, 2]
    assert len(caplog.messages) == 1
    assert own
    assert not hooks()


@pytest.mark.parametrize("steps", [256, 257, 258, 1500])
def test_flow_keeps_evenly_spaced_steps_and_the_latest(steps):
    flow, output = Flow(), reported(GRADIENTS)
    running = hooks(flow)
    for step in range(1, steps + 1):
        running.run(step, output)
    kept = list(flow.history)
    assert (kept[0], kept[-1]) == (1, steps)
    assert MOST_STEPS_KEPT / 2 <= len(kept) <= MOST_STEPS_KEPT
    assert len(set(np.diff(kept[:-1]))) == 1


@pytest.mark.parametrize("scale", [1, 0])
def test_flow_draws_a_plot_even_of_one_step_or_of_zeros(scale):
    running = hooks("flow", "distribution")
    assert running.artifacts() == {}
    results = running.run(1, reported({path: values * scale for path, values in GRADIENTS.items()}))
    assert results["distribution"]["max"] == 12 * scale
    assert Image.open(io.BytesIO(running.artifacts()["gradient_flow.png"])).format == "PNG"
