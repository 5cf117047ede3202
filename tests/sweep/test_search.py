import math

import optuna
import pytest

from crucible_hydra.config.compose import Composer
from crucible_hydra.sweep.search import next_point
from crucible_hydra.sweep.space import Space


def search(space, method, count, loss):
    trials = []
    for _ in range(count):
        point = dict(next_point(space, method, "min", 0, trials))
        trials.append(optuna.trial.create_trial(params=point, distributions=space.distributions, value=loss(point)))
    return trials


@pytest.mark.parametrize("method", ["grid", "tpe"])
def test_a_discrete_space_is_tried_without_repeats(method):
    space = Space.parse(["a=range(1,4)", "model=glob(smollm*)", "b=int(interval(1,3))"], Composer().loader)
    trials = search(space, method, 18, lambda point: point["a"])
    assert space.size == len({tuple(space.overrides(trial.params)) for trial in trials}) == 18
    assert ["a=3", "model=smollm2-360m", "b=3"] in [space.overrides(trial.params) for trial in trials]


def test_tpe_closes_in_on_the_optimum():
    space = Space.parse(["rate=tag(log,interval(1e-6,1))"], Composer().loader)
    trials = search(space, "tpe", 30, lambda point: abs(math.log10(point["rate"]) + 2))
    # Random points would be 1.67 decades away on average.
    assert sum(trial.value for trial in trials[15:]) / 15 < 0.9


def test_the_edge_of_a_range():
    rate, rank, name = Space.parse(
        ["r=tag(log,interval(1e-5,1e-1))", "k=16,4,8", "n=a,b"], Composer().loader
    ).dimensions
    assert [rate.is_at_edge(value) for value in (1.2e-5, 1e-4, 0.09)] == [True, False, True]
    assert {rank.text(place): rank.is_at_edge(place) for place in range(3)} == {"4": True, "8": False, "16": True}
    assert not name.is_at_edge("a")
