"""The approximation ratios, against the optimum by brute force."""

import numpy as np
import pytest
from scipy.stats import binom, hypergeom

import nmode
from nmode.boolean.matrices import sample_size, voters
from tests.boolean.definitions import (
    best_rank_one_similarity,
    best_row_fit,
    best_segmentation_similarity,
    checked,
    sparse,
)

RATIO = 2 * (np.sqrt(2) - 1)
# No row is close to the best b, which is all ones.
HARD = ~np.array([np.isin(np.arange(7), (np.array([0, 1]) + n) % 7) for n in range(7)])


def similarity(matrix, **options):
    return (np.outer(*nmode.boolean_rank_one(matrix, **options)) == matrix).sum()


def matrices(rng, count, low, high):
    return [
        rng.random(rng.integers(low, high + 1, 2)) < rng.uniform(0.3, 0.8) for _ in range(count)
    ]


def test_rank_one_is_the_best_row_and_within_its_ratio(rng):
    for matrix in [HARD, *matrices(rng, 200, 1, 8)]:
        fit = np.outer(*nmode.boolean_rank_one(matrix))
        np.testing.assert_array_equal(fit, best_row_fit(matrix))
        assert (fit == matrix).sum() >= RATIO * best_rank_one_similarity(matrix)


@pytest.mark.parametrize("eps", [0.3, 0.15, 0.1, 0.001])
@pytest.mark.parametrize("seed", [0, None])
def test_the_scheme_reaches_its_ratio(rng, eps, seed):
    for matrix in [HARD, *matrices(rng, 15, 6, 11)]:
        least = max((1 - eps) * best_rank_one_similarity(matrix), similarity(matrix))
        assert similarity(matrix, eps=eps, seed=seed) >= least


def test_the_scheme_succeeds_where_single_rows_do_not():
    matrix = np.tile(HARD, (3, 3))
    optimum = 9 * best_rank_one_similarity(HARD)
    assert similarity(matrix) < 0.88 * optimum
    assert np.mean([similarity(matrix, eps=0.12, seed=s) for s in range(5)]) >= 0.88 * optimum


def loss(sampled, shares):
    """The share of a column's similarity that the majority of an odd sample loses."""
    return (2 - 1 / shares) * binom.cdf(sampled // 2, sampled, shares)


@pytest.mark.parametrize("eps", [0.9, 0.172, 0.171, 0.12, 0.1, 0.05, 0.02])
def test_so_many_voters_lose_at_most_eps(eps):
    count = voters(eps)
    assert loss(count, np.linspace(0.5, 1, 2001)).max() <= eps
    for rows in (count + 1, 2 * count, 10 * count):
        ones = np.arange((rows + 1) // 2, rows + 1)
        assert np.max((2 - rows / ones) * hypergeom.cdf(count // 2, rows, ones, count)) <= eps


@pytest.mark.parametrize("eps", [0.9, 0.4, 0.17, 0.1, 0.05])
@pytest.mark.parametrize("k", [1, 2, 5])
def test_so_large_a_sample_loses_at_most_eps(eps, k):
    """For clusters of equal size, each voting with the largest odd number of its sampled rows."""
    size, shares = sample_size(eps, k), np.linspace(0.5, 1, 501)
    losses = [1, *(loss((drawn - 1) | 1, shares).max() for drawn in range(1, size + 1))]
    assert binom.pmf(np.arange(size + 1), size, 1 / k) @ losses <= eps


@pytest.mark.parametrize("options", [{}, {"eps": 0.15}, {"eps": 0.15, "seed": None}])
def test_rank_one_on_every_backend(on, rng, options):
    matrix = rng.random((12, 9)) < 0.6
    matrix[3], matrix[:, 2] = False, False
    expected = nmode.boolean_rank_one(matrix, **options)
    for form in (on(matrix), sparse(on, matrix)):
        for ours, plain in zip(nmode.boolean_rank_one(form, **options), expected, strict=True):
            assert ours.dtype == on.xp.bool
            np.testing.assert_array_equal(on.numpy(ours), plain)


@pytest.mark.parametrize("k", [1, 2, 3])
@pytest.mark.parametrize(("eps", "seed"), [(0.2, None), (0.15, None), (0.15, 0), (0.001, 0)])
def test_segmentation_reaches_its_ratio(rng, k, eps, seed):
    for _ in range(8):
        rows = rng.random((10, 5)) < 0.5
        found = nmode.hypercube_segmentation(rows, k, eps=eps, seed=seed).info.mismatches
        assert rows.size - found >= (1 - eps) * best_segmentation_similarity(rows, k)
        assert found <= nmode.hypercube_segmentation(rows, k).info.mismatches


def test_the_scheme_alone_is_optimal_when_it_tries_every_set(rng, monkeypatch):
    monkeypatch.setattr(
        "nmode.boolean.matrices.cluster", lambda fits, *_, **__: fits.objective.empty()
    )
    monkeypatch.setattr("nmode.boolean.matrices.alternated", lambda objective, start, k: start)
    for k in (1, 2, 3):
        rows = rng.random((9, 6)) < 0.5
        found = nmode.hypercube_segmentation(rows, k, eps=0.001).info.mismatches
        assert rows.size - found == best_segmentation_similarity(rows, k)


@pytest.mark.parametrize("eps", [None, 0.15])
def test_segmentation_on_every_backend(on, rng, eps):
    rows = rng.random((9, 7)) < 0.5
    model = nmode.hypercube_segmentation(on(rows), 2, eps=eps)
    fitted = checked(on, model, rows)
    np.testing.assert_array_equal(on.numpy(model.factors[1]).T[on.numpy(model.labels)], fitted)
    assert model.info == nmode.hypercube_segmentation(rows, 2, eps=eps).info


@pytest.mark.parametrize("eps", [0.02, 1e-300])
@pytest.mark.parametrize("seed", [0, None])
def test_astronomic_searches_are_refused(rng, eps, seed):
    matrix = rng.random((300, 200)) < 0.5
    with pytest.raises(ValueError, match=r"limit of 1e\+11; raise eps"):
        nmode.boolean_rank_one(matrix, eps=eps, seed=seed)
    for small_eps, k in [(eps, 2), (0.5, 30)]:
        with pytest.raises(ValueError, match=r"limit of 1e\+11; raise eps"):
            nmode.hypercube_segmentation(matrix, k, eps=small_eps, seed=seed)


@pytest.mark.parametrize(
    "fit", [nmode.boolean_rank_one, lambda x, **eps: nmode.hypercube_segmentation(x, 1, **eps)]
)
def test_bad_arguments(fit):
    with pytest.raises(ValueError, match="must have 2 modes"):
        fit(np.ones((2, 2, 2)))
    with pytest.raises(ValueError, match="threshold"):
        fit([[0, 2]])
    for eps in (0, 1, -0.1, np.nan):
        with pytest.raises(ValueError, match="eps"):
            fit(HARD, eps=eps)
