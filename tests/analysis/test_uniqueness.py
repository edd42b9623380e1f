from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nmode
from tests.reference import cp_dense, normal


def brute_force_k_rank(matrix):
    count = matrix.shape[1]
    for k in range(1, count + 1):
        if any(np.linalg.matrix_rank(matrix[:, s]) < k for s in combinations(range(count), k)):
            return k - 1
    return count


def generic(rng, shape, rank, dtype=np.float64):
    return [normal(rng, (size, rank), dtype) for size in shape]


def report(on, factors, **options):
    return nmode.uniqueness(nmode.CPTensor(None, [on(f) for f in factors]), **options)


def is_locally_unique(factors):
    """Whether the Jacobian loses no more rank than the scaling of columns explains."""
    rank, columns = factors[0].shape[1], []
    for mode, factor in enumerate(factors):
        for step in np.eye(factor.size).reshape(-1, *factor.shape):
            columns.append(cp_dense([*factors[:mode], step, *factors[mode + 1 :]]).ravel())
    return np.linalg.matrix_rank(columns) == len(columns) - rank * (len(factors) - 1)


@given(st.integers(1, 5), st.integers(1, 7), st.integers(0, 10**6))
def test_k_rank_against_brute_force(on, rows, columns, seed):
    matrix = np.random.default_rng(seed).integers(-2, 3, (rows, columns))
    assert nmode.k_rank(on(matrix)) == brute_force_k_rank(matrix)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
def test_k_rank_finds_a_planted_dependence_at_any_column_lengths(on, rng, dtype):
    matrix = normal(rng, (6, 9), dtype)
    lengths = np.logspace(-25, 20, 9).astype(dtype)
    assert nmode.k_rank(on(matrix * lengths)) == 6
    matrix[:, 8] = matrix[:, [1, 4, 6]] @ normal(rng, 3, dtype)
    assert nmode.k_rank(on(matrix * lengths)) == 3


def test_k_rank_of_large_matrices_is_found_or_refused(rng):
    long = normal(rng, (500, 100))
    assert nmode.k_rank(long) == 100
    long[:, 0] = long[:, 1] - long[:, 2]
    assert nmode.k_rank(long[:, :12]) == 2
    wide = normal(rng, (100, 200))
    with pytest.raises(ValueError, match=r"between \d+ and 100.*limit"):
        nmode.k_rank(wide)
    wide[:, 7] = 3 * wide[:, 150]
    assert nmode.k_rank(wide) == 1


@pytest.mark.parametrize("bad", [np.ones(3), np.ones((2, 2, 2)), [[1, np.inf]], np.ones((2, 0))])
def test_k_rank_refuses_what_is_no_finite_matrix(bad):
    with pytest.raises(ValueError, match="matrix"):
        nmode.k_rank(bad)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize(
    ("shape", "rank", "unique", "decided_by"),
    [
        ((5, 4, 3), 1, True, "rank one"),
        ((5, 4), 1, True, "rank one"),
        ((4, 4, 4), 5, True, "kruskal"),
        ((2, 2, 1, 2), 2, True, "kruskal"),
        ((2, 2, 2, 2), 3, None, None),
        ((2, 2, 2, 2, 2), 4, True, "merged kruskal"),
        ((2,) * 9, 11, True, "merged kruskal"),
        ((4, 4, 4), 6, None, None),
        ((5, 4), 2, False, "pairs"),
        ((5, 1, 4), 2, False, "pairs"),
        ((2, 3, 9), 7, False, "khatri-rao"),
        ((2, 2, 9), 5, False, "rank product"),
        ((2, 2, 3), 3, False, "small rank"),
    ],
)
def test_generic_models(on, rng, dtype, shape, rank, unique, decided_by):
    result = report(on, generic(rng, shape, rank, dtype))
    assert result.unique is unique
    assert result.k_ranks == tuple(min(size, rank) for size in shape)
    assert decided_by is None or result.conditions[decided_by].holds is unique


def test_parallel_columns_spoil_three_modes_but_not_four(on, rng):
    factors = generic(rng, (6, 6, 6, 6), 4)
    factors[0][:, 1] = -2 * factors[0][:, 0]
    assert report(on, factors).unique is True
    assert report(on, factors[:3]).unique is False


def test_rtol_decides_what_is_parallel(on, rng):
    factors = generic(rng, (6, 6, 6), 4)
    factors[0][:, 1] = factors[0][:, 0] + 1e-9 * factors[0][:, 1]
    assert report(on, factors).unique is True
    assert report(on, factors, rtol=1e-6).unique is False


def test_a_zero_component_is_not_unique(rng):
    factors = generic(rng, (4, 4, 4), 2)
    assert nmode.uniqueness((np.array([1e-200, 1e200]), factors)).unique is True
    assert nmode.uniqueness((np.array([1.0, 0.0]), factors)).unique is False
    factors[1][:, 0] = 0
    assert nmode.uniqueness((None, factors)).unique is False


@settings(max_examples=150)
@given(st.lists(st.integers(1, 3), min_size=2, max_size=4), st.integers(1, 4), st.integers(0, 999))
def test_a_proof_of_uniqueness_never_meets_a_continuum_of_models(shape, rank, seed):
    rng = np.random.default_rng(seed)
    factors = [rng.choice([-1.0, 1.0, 2.0], (size, rank)) for size in shape]
    result = nmode.uniqueness((None, factors))
    if result.unique is not None:
        assert result.unique == is_locally_unique(factors)


def test_the_generic_condition_is_reported_and_proves_nothing(rng):
    result = nmode.uniqueness((None, generic(rng, (4, 9, 4), 9)))
    assert (result.conditions["generic"].holds, result.unique) == (True, None)  # 72 <= 72
    assert not nmode.uniqueness((None, generic(rng, (4, 10, 4), 10))).conditions["generic"].holds
    assert str(result).startswith("undecided")
    with pytest.raises(TypeError, match=r"\.unique"):
        bool(result)


def test_a_costly_k_rank_is_left_open(rng):
    result = nmode.uniqueness((None, generic(rng, (100, 200, 200), 200)))
    assert (result.unique, result.k_ranks) == (True, (None, 200, 200))


def test_other_models_are_refused():
    with pytest.raises(TypeError, match="model must be a CPTensor"):
        nmode.uniqueness(nmode.TuckerTensor(np.ones((2, 2)), [np.eye(2)] * 2))
    with pytest.raises(ValueError, match="batch"):
        nmode.uniqueness(nmode.CPTensor(None, [np.ones((4, 3, 2))] * 3))
