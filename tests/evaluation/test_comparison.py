import json
import math
import tracemalloc
from dataclasses import asdict, replace

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from crucible_hydra.errors import DataError, MetricNotFoundError, TrackingError
from crucible_hydra.evaluation.comparison import compare_results, metrics_of
from crucible_hydra.evaluation.results import ExampleResult, from_table, to_table


def scored(values):
    return [ExampleResult(row, 1.0, 1.0, scores={"exact_match": float(value)}) for row, value in enumerate(values)]


def with_losses(losses, tokens):
    return [ExampleResult(row, float(loss), float(n)) for row, (loss, n) in enumerate(zip(losses, tokens, strict=True))]


def labelled(answers, references):
    return [
        ExampleResult(
            row, 1.0, 1.0, answer=answer, reference=reference, scores={"macro_f1": float(answer == reference)}
        )
        for row, (answer, reference) in enumerate(zip(answers, references, strict=True))
    ]


def test_a_table_is_strict_json_and_round_trips():
    results = [
        ExampleResult(0, np.float32(0.5), 3.0, "Q", "A", "", False, {"pass@1": 0.0}),
        ExampleResult(np.int64(1), 0.25, 2.0),
    ]
    table = json.loads(json.dumps(to_table(results), allow_nan=False))
    assert table["columns"] == ["row", "prompt", "reference", "answer", "pass@1", "loss", "tokens", "cut_off"]
    assert from_table(table) == results
    assert metrics_of(results) == ["loss", "perplexity", "pass@1"]


def test_a_table_has_no_empty_column_and_no_nan():
    table = to_table(with_losses([1, math.inf], [2, 3]))
    assert table == {"columns": ["row", "loss", "tokens"], "data": [[0, 1, 2], [1, None, 3]]}
    assert math.isnan(from_table(table)[1].loss)


@pytest.mark.parametrize(
    ("table", "message"), [({"version": 2}, "newer"), ({"columns": ["row"], "data": [[0, 1]]}, "damaged")]
)
def test_an_unreadable_table_is_refused(table, message):
    with pytest.raises(TrackingError, match=message):
        from_table(table)


def test_loss_is_weighted_by_tokens_and_rows_pair_by_number():
    a, b = with_losses([1, 2, 4], [6, 3, 1]), with_losses([1, 1, 1], [6, 3, 1])
    result = compare_results(a, b[::-1], "loss")
    assert (result.a, result.b, result.difference) == pytest.approx((1.6, 1, -0.6))
    assert (result.examples, result.changed) == (3, [2, 1])
    assert compare_results(a, b, "perplexity").difference == pytest.approx(math.e - math.exp(1.6))
    json.dumps(asdict(result), allow_nan=False)


def test_a_checkpoint_does_not_differ_from_itself():
    results = with_losses(np.linspace(0, 3, 50), range(1, 51))
    result = compare_results(results, results, "loss")
    assert (result.difference, result.low, result.high, result.changed, result.within_noise) == (0, 0, 0, [], True)


def test_the_interval_is_paired_seeded_and_close_to_students():
    generator = np.random.default_rng(0)
    a = generator.normal(0, 10, 30)
    b = a + generator.normal(0.1, 0.1, 30)
    result = compare_results(scored(a), scored(b), "exact_match")
    assert (result.low, result.high) == pytest.approx(stats.ttest_rel(b, a).confidence_interval(), abs=0.004)
    assert not result.within_noise
    assert compare_results(scored(a), scored(b), "exact_match") == result
    assert compare_results(scored(a), scored(b), "exact_match", seed=1).low != result.low


@pytest.mark.parametrize(("rows", "improved"), [(1, 1), (5, 5), (60, 5), (6, 6), (60, 6)])
def test_a_handful_of_changes_is_judged_as_a_sign_test_would(rows, improved):
    result = compare_results(scored([0] * rows), scored(np.arange(rows) < improved), "exact_match")
    assert result.within_noise == (stats.binomtest(improved, improved).pvalue > 0.05)


def test_macro_f1_is_recomputed_from_the_labels():
    references = ["common"] * 90 + ["rare"] * 10
    a, b = ["common"] * 100, ["common"] * 80 + ["rare"] * 20  # Equally accurate.
    result = compare_results(labelled(a, references), labelled(b, references), "macro_f1")
    expected = [f1_score(references, side, average="macro") for side in (a, b)]
    assert [result.a, result.b] == pytest.approx(expected)
    assert 0 < result.low < result.difference < result.high
    assert result.changed == list(range(80, 100))


def test_rows_without_a_generation_are_left_out_of_a_scorers_comparison():
    plain_text = ExampleResult(2, 1.0, 1.0)
    assert compare_results([*scored([0, 1]), plain_text], [*scored([1, 1]), plain_text], "exact_match").examples == 2


def test_what_cannot_be_compared_is_refused():
    results = labelled("ab", "ab")
    with pytest.raises(MetricNotFoundError, match=r"share: loss, perplexity\."):
        compare_results(results, scored([0, 1]), "macro_f1")
    with pytest.raises(MetricNotFoundError):
        compare_results([], [], "loss")
    for other in (results[:1], labelled("ab", "ba")):
        with pytest.raises(DataError, match="different rows"):
            compare_results(results, other, "loss")
    with pytest.raises(DataError, match="row 1 is not finite"):
        compare_results(results, [results[0], replace(results[1], loss=math.nan)], "loss")


def test_memory_is_bounded_on_many_rows():
    a, b = scored(np.arange(5000) % 2), scored(np.arange(5000) % 3 > 0)  # All the resamples at once take 80 MB.
    tracemalloc.start()
    try:
        assert not compare_results(a, b, "exact_match").within_noise
        assert tracemalloc.get_traced_memory()[1] < 3e6
    finally:
        tracemalloc.stop()


def binary_trial(generator, rows):
    """Rows get worse, get better, stay right or stay wrong."""
    kind = generator.choice(4, rows, p=[0.1, 0.2, 0.5, 0.2])
    return scored(np.isin(kind, (0, 2))), scored(np.isin(kind, (1, 2))), "exact_match", 0.1


def loss_trial(generator, rows):
    """Long rows gain more, so the weighted difference, -0.002 * E[n²] / E[n], is not the rows' mean."""
    tokens = generator.integers(1, 101, rows)
    a = generator.gamma(4, 0.5, rows)
    b = a - 0.002 * tokens + generator.normal(0, 0.5 / np.sqrt(tokens))
    return with_losses(a, tokens), with_losses(b, tokens), "loss", -0.002 * 67


def coverage(trial, rows, trials):
    generator = np.random.default_rng(rows)
    covered = 0
    for seed in range(trials):
        a, b, metric, truth = trial(generator, rows)
        result = compare_results(a, b, metric, seed)
        covered += result.low <= truth <= result.high
    return covered / trials


@pytest.mark.parametrize("trial", [binary_trial, loss_trial])
@pytest.mark.parametrize("rows", [15, 60])
def test_the_interval_covers_the_truth_95_times_in_100(trial, rows):
    assert coverage(trial, rows, trials=300) == pytest.approx(0.95, abs=0.038)  # Three standard errors.
