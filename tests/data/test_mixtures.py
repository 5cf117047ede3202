"""Sources with settings of their own, named held-out sets, and what `plan` shows of them."""

import numpy as np
import pytest
from pydantic import ValidationError

from crucible_hydra.config.data import DataConfig, map_paths
from crucible_hydra.config.schema import Config
from crucible_hydra.data.batches import MixedBatches
from crucible_hydra.data.prepare import prepare_data, prepare_split
from crucible_hydra.errors import ConfigError, DataError
from tests.data.chats import all_tokens, pair, pairs, system, user


def numbered(topic, count):
    return [pair(f"{topic} {number}", f"{topic} answer {number}") for number in range(count)]


@pytest.fixture
def mix(chat, tmp_path):
    return lambda train, **settings: prepare_data(
        DataConfig(train=train, **{"eval_fraction": 0, **settings}), chat, 2048, tmp_path / "cache"
    )


def is_accounted_for(data):
    report = data.report
    return report.read == len(data.train) + len(data.eval) + sum(report.drops.values()) and report.train == len(
        data.train
    )


def test_sources_without_weights_are_one_file_in_one_order(mix, write):
    a, b = numbered("a", 30), numbered("b", 9)
    whole = mix(write(a + b), eval_fraction=0.3)
    for train in ([write(a), write([]), write(b)], {"b": write(b), "a": {"path": write(a)}}):
        parts = mix(train, eval_fraction=0.3)
        assert (parts.train.fingerprint, parts.eval.fingerprint) == (whole.train.fingerprint, whole.eval.fingerprint)
        assert all_tokens(parts.train) == all_tokens(whole.train)
        assert parts.batches(4, 1, True).rows(9).tolist() == whole.batches(4, 1, True).rows(9).tolist()
    assert {name: {parts.eval.case(row).prompt[0] for row in rows} for name, rows in parts.eval.sets.items()} == {
        "a": {"a"},
        "b": {"b"},
    }
    assert whole.eval.sets == {}
    assert "Sources repeat each other in 9 rows" in mix([write(a + b), write(b)]).report.warnings[0]


def test_weights_are_shares_of_the_rows_trained_whatever_the_sizes(mix, write):
    large, small = write(numbered("large", 90)), write(numbered("small", 10))
    data = mix([{"path": large, "weight": 1}, {"path": small, "weight": 3, "name": "small"}])
    assert [(s.name, len(s.rows), s.share) for s in data.sources] == [(large, 90, 0.25), ("small", 10, 0.75)]
    assert [source.repeats for source in data.sources] == pytest.approx([25 / 90, 7.5])
    assert sum(source.tokens for source in data.sources) == data.train.sent_tokens.sum()
    batches = data.batches(4, seed=0, shuffle=True)
    assert batches.steps_per_epoch == 25
    for step in range(1, 60):
        assert sorted(data.train.case(row).prompt[0] for row in batches.rows(step)) == [*"lsss"]
    assert {data.train.case(row).prompt[0] for row in data.preview_rows(1)} == {"l", "s"}

    def fingerprint(*weights):
        return mix([{"path": large, "weight": weights[0]}, {"path": small, "weight": weights[1]}]).train.fingerprint

    assert fingerprint(0.25, 0.75) == data.train.fingerprint != fingerprint(1, 1)


@pytest.mark.parametrize("seed", range(10))
def test_a_mixture_is_even_complete_and_a_function_of_the_step(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 20, random.integers(2, 6))
    weights = random.choice([0.01, 0.1, 0.3, 1, 7], len(sizes))
    sources = np.split(np.arange(sizes.sum()), np.cumsum(sizes)[:-1])
    walked, resumed, other = (MixedBatches(sources, weights.tolist(), 5, s, True) for s in (seed, seed, seed + 1))
    steps = [walked.rows(step).tolist() for step in range(1, 200)]
    assert [resumed.rows(step).tolist() for step in range(199, 0, -1)] == steps[::-1]
    assert [other.rows(step).tolist() for step in range(1, 200)] != steps
    stream = np.concatenate(steps)
    for rows, share in zip(sources, weights / weights.sum(), strict=True):
        own = np.isin(stream, rows)
        assert np.abs(np.cumsum(own) - share * np.arange(1, len(stream) + 1)).max() <= len(sizes) / 2
        drawn = stream[own]
        for lap in drawn[: len(drawn) // len(rows) * len(rows)].reshape(-1, len(rows)):
            assert sorted(lap) == rows.tolist()


def test_a_mixtures_order_is_the_same_in_every_release():
    batches = MixedBatches([np.arange(6), np.arange(6, 8)], [1, 1], 8, seed=0, shuffle=True)
    assert [batches.rows(step).tolist() for step in (1, 2)] == [[3, 7, 5, 6, 1, 6, 0, 7], [2, 6, 4, 7, 2, 6, 5, 7]]


def test_a_source_has_its_own_settings_over_the_shared_ones(mix, write, chat):
    own = {"path": write("q;r\né;c\n".encode("cp1252"), "own.csv"), "encoding": "cp1252", "system": None}
    own |= {"prompt_template": "Say {q}", "completion_field": "r"}
    data = mix([write([{"a": "a", "answer": "b"}]), own], prompt_field="a", system="S")
    assert pairs(data.train) == [("a", "b"), ("Say é", "c")]
    expected = [chat.prompt_tokens([system("S"), user("a")]), chat.prompt_tokens([user("Say é")])]
    assert [case.prompt_tokens for case in data.train.cases()] == expected
    with pytest.raises(ConfigError, match=r"data\.system can have no effect"):
        mix(own, system="S")
    with pytest.raises(ConfigError, match=r"system setting of .* can have no effect"):
        mix({"path": write([{"text": "a"}]), "system": "S"})


def test_a_cap_takes_the_same_sample_in_any_order_and_counts_the_rest(mix, write):
    rows = numbered("a", 100)
    data, backwards = (mix({"path": write(r), "max_rows": 20}, eval_fraction=0.2) for r in (rows, rows[::-1]))
    assert pairs(data.train) == pairs(backwards.train)[::-1]
    assert max(int(prompt[2:]) for prompt, _ in pairs(data.train)) > 50
    assert data.report.drops == {"over the source's max_rows": 80} and is_accounted_for(data)


def test_a_weighted_source_must_have_rows_to_train(mix, write):
    with pytest.raises(DataError, match="No usable row is left in empty"):
        mix({"full": {"path": write([pair("a")]), "weight": 1}, "empty": {"path": write([]), "weight": 1}})


def test_named_sets_are_pooled_and_share_a_limit_fairly(mix, write, chat, tmp_path):
    sets = {name: write(numbered(name, count)) for name, count in (("math", 40), ("support", 20), ("tiny", 2))}
    data = mix(write(numbered("train", 5)), eval=sets)
    for name, rows in data.eval.sets.items():
        assert [data.eval.case(row).prompt for row in rows] == [f"{name} {number}" for number in range(len(rows))]
    assert prepare_split(sets, DataConfig(), chat, 2048, tmp_path).sets.keys() == sets.keys()
    limited = data.with_held_out_at_most(12)
    assert {name: len(rows) for name, rows in limited.eval.sets.items()} == {"math": 5, "support": 5, "tiny": 2}
    assert limited.report.drops == {"over eval.max_rows": 50} and is_accounted_for(limited)
    assert limited.train.fingerprint == data.train.fingerprint
    assert data.with_held_out_at_most(62).report == data.report
    with pytest.raises(ConfigError, match="Raise it to 3"):
        data.with_held_out_at_most(2)


def test_surplus_held_out_rows_are_trained_unless_a_kept_row_has_their_prompt(mix, write):
    rows = numbered("a", 50)
    data = mix(write(rows + [row | {"completion": f"{row['completion']}!"} for row in rows]), eval_fraction=0.5)
    limited = data.with_held_out_at_most(5)
    assert (len(limited.train), len(limited.eval), limited.report.dropped) == (94, 5, 1) and is_accounted_for(limited)
    assert set(pairs(limited.eval)) < set(pairs(data.eval))
    assert dict(pairs(limited.eval)).keys().isdisjoint(dict(pairs(limited.train)))


def test_classes_are_counted_and_previews_vary(mix, write):
    labels = ["card"] * 9 + ["loan"] * 4 + ["fees"] * 3
    train = write([pair(f"ticket {'word ' * number}", label) for number, label in enumerate(labels)])
    data = mix(train, eval=write([pair("x", "card"), pair("y", "rates")]))
    assert list(data.report.classes.items()) == [
        ("card", (9, 1)),
        ("loan", (4, 0)),
        ("fees", (3, 0)),
        ("rates", (0, 1)),
    ]
    missed, untrained = data.report.warnings
    assert "miss 2 of the 4 classes (loan, fees)" in missed and "no training row: rates" in untrained
    assert {data.train.case(row).reference for row in data.preview_rows()} == set(labels)
    sums = [pair(f"{a} + {b}", str(a + b)) for a in range(15) for b in range(15)]
    assert mix(write(sums)).report.classes == mix(write(numbered("a", 9))).report.classes == {}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"eval": {"a/b": "x"}}, "cannot name a source"),
        ({"eval": {"reward": "x"}}, "cannot name a source"),
        ({"eval": [{"path": "x", "name": "a"}, {"path": "y", "name": "a"}]}, "two sources are named a"),
        ({"eval": {"a": {"path": "x", "weight": 1}}}, "only in data.train"),
        ({"train": [{"path": "x", "weight": 1}, "y"]}, "every source, or to none"),
        ({"train": [{"path": "x", "weight": 0}]}, "weight is wrong"),
        ({"train": {"path": "x", "wieght": 1}}, "no setting wieght"),
        ({"train": {"file": "x", "weight": 1}}, "needs a path"),
    ],
)
def test_a_bad_source_has_one_plain_error(settings, expected):
    with pytest.raises(ValidationError, match=expected) as caught:
        DataConfig(**settings)
    assert caught.value.error_count() == 1


def test_sources_stay_whole_and_as_written_in_a_config():
    given = {
        "data.train": ["a", {"path": ["b"], "system": None}],
        "data.eval": {"math": "c", "chat": {"path": "d", "max_rows": 3}},
        "data.test": {"path": "e", "max_rows": 3},
    }
    flat = Config().with_values(given).with_values({"seed": 0}).flatten()
    assert flat == Config().flatten() | given
    assert [map_paths(flat[key], str.upper) for key in given] == [
        ["A", {"path": ["B"], "system": None}],
        {"math": "C", "chat": {"path": "D", "max_rows": 3}},
        {"path": "E", "max_rows": 3},
    ]
