import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import reference
from tokenreel.order.keys import derive, root_key
from tokenreel.order.permutation import permute, unpermute
from tokenreel.order.shuffles import SHUFFLES, Blocks

keys = st.integers(0, 2**64 - 1)


def order(size, seed=0, number=0, name="default"):
    return permute(np.arange(size), size, derive(root_key(seed, "shuffle", name), number))


@given(st.integers(1, 3000), keys)
def test_is_a_bijection_with_an_inverse(size, key):
    moved = permute(np.arange(size), size, key)
    assert sorted(moved) == list(range(size))
    assert unpermute(moved, size, key).tolist() == list(range(size))


@given(st.lists(st.tuples(st.integers(1, 2**48), st.integers(0, 2**48), keys), min_size=1))
def test_matches_the_reference_with_a_size_and_key_for_each_element(cases):
    cases = [(index % size, size, key) for size, index, key in cases]
    indexes, sizes, element_keys = zip(*cases, strict=True)
    moved = permute(indexes, sizes, element_keys)
    assert moved.tolist() == [reference.permute(*case) for case in cases]
    assert tuple(unpermute(moved, sizes, element_keys)) == indexes


@given(st.sampled_from(list(SHUFFLES)), st.integers(1, 200), st.integers(1, 40), keys)
def test_every_shuffle_matches_the_reference_and_has_each_row_once(shuffle, size, block, key):
    rows = SHUFFLES[shuffle].row_at(
        np.arange(size), np.full(size, size), np.full(size, key, "u8"), Blocks(block)
    )
    assert rows.tolist() == reference.shuffled(size, key, shuffle, block)
    assert sorted(rows) == list(range(size))


@given(st.integers(1, 200), st.integers(1, 40), st.sampled_from([1, 2, 3, 7, 2**48]), keys)
def test_mixed_blocks_match_the_reference_and_have_an_inverse(size, block, mixed, key):
    about = np.full(size, size), np.full(size, key, "u8"), Blocks(block, mixed)
    rows = SHUFFLES["block"].row_at(np.arange(size), *about)
    assert rows.tolist() == reference.shuffled(size, key, "block", block, mixed)
    assert SHUFFLES["block"].place_of(rows, *about).tolist() == list(range(size))


@pytest.mark.parametrize("blocks", [Blocks(256, 512), Blocks(2**48, 2**48)])
def test_a_step_of_mixed_blocks_draws_on_many_places_of_a_huge_source(blocks):
    places = 10**11 + np.arange(1024)
    about = np.full(1024, 10**12), np.full(1024, 7, "u8"), blocks
    rows = SHUFFLES["block"].row_at(places, *about)
    assert 400 < len(set(rows // 256)) <= blocks.mixed
    assert (SHUFFLES["block"].place_of(rows, *about) == places).all()


def test_golden_vectors():
    """If this fails, every existing checkpoint would resume onto other rows."""
    assert root_key(0, "shuffle", "default") == 0xA75D53F21FE9AC81
    assert order(12).tolist() == [2, 10, 0, 9, 7, 6, 8, 11, 3, 5, 4, 1]
    assert order(12, seed=1, number=2, name="code").tolist() == [
        10,
        7,
        1,
        5,
        3,
        6,
        9,
        2,
        0,
        11,
        8,
        4,
    ]
    assert permute([0, 1, 2**32, 2**40 - 1], 2**40, 7).tolist() == [
        394089850666,
        301856383399,
        779323082695,
        201806510287,
    ]


def chi_square_is_plausible(counts):
    """Within five standard deviations of what uniform draws would give, on either side."""
    counts = np.asarray(counts, float).ravel()
    statistic, freedom = ((counts - counts.mean()) ** 2 / counts.mean()).sum(), len(counts) - 1
    return abs(statistic - freedom) < 5 * (2 * freedom) ** 0.5


def joint(a, b, bins=32):
    return np.bincount(a * bins + b, minlength=bins**2)


@pytest.mark.parametrize("size", [2**16, 100_003, 250_000])
def test_low_bits_high_bits_and_neighbours_are_unrelated(size):
    places, rows = np.arange(size), order(size)
    assert chi_square_is_plausible(joint(places % 32, rows % 32))
    assert chi_square_is_plausible(joint(places * 32 // size, rows * 32 // size))
    for distance in (1, 2, 256, int(np.ceil(size**0.5))):
        assert chi_square_is_plausible(joint(rows[:-distance] % 32, rows[distance:] % 32))
        assert chi_square_is_plausible(
            np.bincount((rows[distance:] - rows[:-distance]) % size * 500 // size)
        )


def test_the_quality_check_notices_a_multiply_add_shuffle():
    places = np.arange(2**16)
    assert not chi_square_is_plausible(joint(places % 32, (places * 40503 + 17) % 2**16 % 32))


def test_seeds_passes_and_sources_are_independent():
    size = 50_000
    cases = [(0, 0, "a"), (1, 0, "a"), (0, 1, "a"), (1, 1, "a"), (0, 0, "b")]
    for one, other in itertools.combinations([order(size, *case) for case in cases], 2):
        assert (one == other).sum() < 10
        assert chi_square_is_plausible(joint(one * 32 // size, other * 32 // size))


def test_a_tiny_source_gets_all_its_orders_equally_often():
    passes = 24_000
    rows = permute(np.tile(np.arange(5), passes), 5, np.repeat(derive(1, np.arange(passes)), 5))
    orders = Counter(map(tuple, rows.reshape(passes, 5).tolist()))
    assert len(orders) == 120
    assert chi_square_is_plausible(list(orders.values()))
