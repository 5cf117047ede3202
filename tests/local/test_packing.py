import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from crucible_hydra.local.engine.packing import pack_sequences

SEQUENCES = st.lists(st.lists(st.sampled_from([0, 1, 256, 70_000]), min_size=1, max_size=8), min_size=1, max_size=10)


def packs_of(sequences, max_tokens):
    return list(pack_sequences([np.array(each, np.int32) for each in sequences], max_tokens))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(SEQUENCES, st.integers(1, 30))
def test_packs_hold_every_sequence_once_and_within_the_budget(sequences, max_tokens):
    packs = packs_of(sequences, max_tokens)
    assert sorted(member for pack in packs for member in pack.members) == list(range(len(sequences)))
    for pack in packs:
        shared = len(pack.paths[-1]) - pack.own_lengths[-1]
        assert len(pack.members) == 1 or len(pack.tokens) <= max_tokens + shared
        for member, path in zip(pack.members, pack.paths, strict=True):
            assert pack.tokens[path].tolist() == sequences[member]
            assert pack.positions[path].tolist() == list(range(len(path)))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(SEQUENCES)
def test_each_distinct_prefix_is_computed_once(sequences):
    (pack,) = packs_of(sequences, 1000)
    assert len(pack.tokens) == len({tuple(each[: end + 1]) for each in sequences for end in range(len(each))})


def test_a_prompt_beyond_the_budget_is_still_computed_once_for_its_answers():
    (pack,) = packs_of([[*range(50), answer, answer] for answer in range(4)], 10)
    assert len(pack.tokens) == 50 + 4 * 2
