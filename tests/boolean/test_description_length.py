"""Code lengths against counts of all the cases that a code must tell apart."""

import itertools
import math

import numpy as np
import pytest

import nmode
from nmode.boolean.data import checked_data
from nmode.boolean.description_length import clustering_bits
from nmode.boolean.intake import held_as_slices
from tests.boolean.definitions import dense


def counted_bits(members):
    """The bits for the size of a subset, and for its place in the list of all of that size."""
    sizes = [sum(subset) for subset in itertools.product([0, 1], repeat=len(members))]
    return math.log2(len(set(sizes)) * sizes.count(members.sum()))


@pytest.mark.parametrize(("k", "hidden"), [(1, 0), (2, 0), (3, 0), (2, 0.3), (2, 0.6)])
def test_the_length_of_a_clustering_is_that_of_lists_of_all_cases(rng, k, hidden):
    x, mask = rng.random((2, 2, 4)) < 0.5, rng.random((2, 2, 4)) >= hidden
    model = nmode.saboteur(x, k, mask=mask)
    (a, b, _), fitted = model.factors, dense(model.factors)
    labelings = len(list(itertools.product(range(k), repeat=4)))
    subsets = [*a.T, *b.T, ~x[fitted & mask], x[~fitted & mask]]
    with held_as_slices(checked_data(x, "x", mask)[0], 2) as data:
        bits = clustering_bits(data, data.objective.scored([a.T, b.T]))
    assert bits == pytest.approx(math.log2(labelings) + sum(map(counted_bits, subsets)))


@pytest.mark.parametrize(("rank", "hidden"), [(3, 0), (5, 0), (3, 0.5)])
def test_mdl_finds_the_rank_of_a_boolean_cp(rng, rank, hidden):
    clean = dense([rng.random((size, rank)) < 0.3 for size in (30, 25, 20)])
    x = clean ^ (rng.random(clean.shape) < 0.02)
    model = nmode.boolean_cp(x, "mdl", mask=rng.random(x.shape) >= hidden)
    assert model.rank == rank
    np.testing.assert_array_equal(model.to_dense(), clean)


@pytest.mark.parametrize("density", [0, 0.1])
def test_mdl_finds_one_component_in_noise(on_native, rng, density):
    assert nmode.boolean_cp(on_native(rng.random((9, 9, 9)) < density), "mdl").rank == 1
