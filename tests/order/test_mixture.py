import math
import random

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests import reference
from tokenreel.order.mixture import MAX_POSITION, MAX_WEIGHT, Mixture, integer_weights

weight_lists = st.lists(
    st.integers(0, 9) | st.integers(1, MAX_WEIGHT // 12), min_size=1, max_size=12
).filter(any)


@given(weight_lists, st.lists(st.integers(0, 50) | st.integers(0, MAX_POSITION - 1), min_size=1))
def test_matches_exact_fractions_at_any_position(weights, positions):
    mixture = Mixture(weights)
    live = [(source, weight) for source, weight in enumerate(weights) if weight]
    for position, *drawn in zip(positions, *mixture.draw(np.array(positions)), strict=True):
        source, before = reference.source_at(position, live)
        assert drawn == [source, before]
        counts = mixture.counts(position)
        assert (counts.sum(), counts[source]) == (position, before)
        assert mixture.positions(np.arange(len(counts)), counts)[source] == position


@given(st.lists(st.integers(1, 40), min_size=1, max_size=9))
def test_weights_equal_to_sizes_give_each_row_once_an_epoch(sizes):
    sources, draws = Mixture(sizes).draw(np.arange(sum(sizes), 2 * sum(sizes)))
    for source, size in enumerate(sizes):
        assert draws[sources == source].tolist() == list(range(size, 2 * size))


def test_a_thousand_sources_stay_near_their_shares_even_at_one_in_a_million():
    rng = random.Random(0)
    weights = [rng.lognormvariate(0, 2) for _ in range(999)]
    weights.append(sum(weights) / 999_999)
    mixture, shares = Mixture(integer_weights(weights)), np.array(weights) / sum(weights)
    for position in [*range(200), *(rng.randrange(10**e) for e in range(3, 13) for _ in range(50))]:
        assert np.abs(mixture.counts(position) - position * shares).max() <= 1 + math.log2(1000)
    sources, _ = mixture.draw(np.arange(2_000_000))
    assert np.bincount(sources).tolist() == mixture.counts(2_000_000).tolist()
    assert (sources == 999).any()


def test_weights_are_read_as_written_and_none_rounds_to_nothing():
    assert integer_weights([0.7, 0.3]) == integer_weights([70, 30]) == (7, 3)
    assert integer_weights([0.9996, 0.0004, 0]) == (2499, 1, 0)
    assert integer_weights([10**15 + 1, 10**15]) == (10**15 + 1, 10**15)
    extreme = integer_weights([1e300, 1e-300, 1 / 3])
    assert min(extreme) == 1
    assert sum(extreme) <= MAX_WEIGHT


def test_golden_vector():
    assert Mixture([5, 3, 2]).draw(np.arange(10))[0].tolist() == [0, 1, 2, 0, 0, 1, 0, 2, 1, 0]
