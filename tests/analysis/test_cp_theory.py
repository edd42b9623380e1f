"""Identities and examples of CP in Kolda and Bader, "Tensor Decompositions and Applications"."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmode
from tests.reference import cp_dense, normal

shapes = st.lists(st.integers(1, 4), min_size=2, max_size=5)


def random_factors(shape, rank):
    rng = np.random.default_rng(0)
    return [normal(rng, (size, rank)) for size in shape]


def others_reversed(factors, mode):
    return [factor for n, factor in enumerate(factors) if n != mode][::-1]


@given(shapes, st.integers(1, 4))
def test_a_model_is_a_weighted_sum_of_outer_products(on, shape, rank):
    factors, weights = random_factors(shape, rank), np.arange(1.0, rank + 1)
    terms = [w * nmode.outer([f[:, r] for f in factors]) for r, w in enumerate(weights)]
    model = nmode.CPTensor(on(weights), [on(factor) for factor in factors])
    on.assert_close(model.to_dense(), sum(terms))
    normalized = model.normalize()
    on.assert_close(normalized.to_dense(), sum(terms))
    for factor in normalized.factors:
        np.testing.assert_allclose(np.linalg.norm(on.numpy(factor), axis=0), 1)


@given(shapes, st.integers(1, 4))
def test_an_unfolding_is_a_factor_times_a_khatri_rao_product(on, shape, rank):
    factors, weights = random_factors(shape, rank), np.arange(1.0, rank + 1)
    x = nmode.CPTensor(on(weights), [on(factor) for factor in factors]).to_dense()
    for mode, factor in enumerate(factors):
        product = nmode.khatri_rao(others_reversed(factors, mode))
        on.assert_close(nmode.unfold(x, mode), factor @ np.diag(weights) @ product.T)


def test_permuting_and_rescaling_components_keeps_the_tensor(on, rng):
    a, b, c = random_factors((4, 5, 6), 3)
    order, alpha, beta = np.eye(3)[[1, 2, 0]], normal(rng, 3), normal(rng, 3)
    changed = [a @ order * alpha, b @ order * beta, c @ order / (alpha * beta)]
    model = nmode.CPTensor(None, [on(factor) for factor in changed])
    on.assert_close(model.to_dense(), cp_dense([a, b, c]))


def test_factors_can_be_mixed_in_a_matrix_but_not_in_a_tensor(on_native, rng):
    a, b, c = random_factors((6, 5, 4), 3)
    mixing = normal(rng, (3, 3))
    mixed = [a @ mixing, b @ np.linalg.inv(mixing).T]
    np.testing.assert_allclose(cp_dense(mixed), cp_dense([a, b]))
    assert nmode.factor_match((None, mixed), (None, [a, b])).score < 0.9
    fitted = nmode.cp_als(on_native(cp_dense([a, b, c])), 3, init=(None, [*mixed, c]))
    assert nmode.factor_match(fitted, (None, [a, b, c])).score > 0.9999


@given(st.lists(st.integers(1, 4), min_size=2, max_size=2), st.integers(1, 8))
def test_ranks_of_khatri_rao_and_kronecker_products(shape, rank):
    factors, rank_of = random_factors(shape, rank), np.linalg.matrix_rank
    kronecker = rank_of(nmode.kronecker(factors))
    assert rank_of(nmode.khatri_rao(factors)) <= kronecker
    assert kronecker <= rank_of(factors[0]) * rank_of(factors[1])


def test_the_generic_condition_gives_uniqueness_where_kruskals_does_not():
    truth = nmode.CPTensor(None, random_factors((4, 4, 7), 7))
    conditions = nmode.uniqueness(truth).conditions
    assert conditions["generic"].holds
    assert not conditions["kruskal"].holds
    assert nmode.factor_match(truth, nmode.cp_als(truth.to_dense(), 7, starts=8)).score > 0.999


@pytest.mark.parametrize("shape", [(2, 3, 4), (3, 2, 2, 2)])
def test_the_bound_on_the_maximum_rank_is_enough(rng, shape):
    assert nmode.cp_als(normal(rng, shape), nmode.max_rank_bound(shape)).info.error < 1e-10


def test_the_best_rank_one_model_is_no_part_of_the_exact_one():
    truth = nmode.CPTensor(np.array([1.0, 0.9]), [np.array([[1, 0.6], [0, 0.8]])] * 3)
    best = nmode.cp_als(truth.to_dense(), 1)
    assert nmode.factor_match(best, truth, weights=False).score < 0.9


@pytest.mark.parametrize("alpha", [1.0, 10.0, 1000.0])
def test_rank_two_tensors_converge_to_one_of_rank_three(on, alpha):
    a, b, c = factors = random_factors((4, 3, 5), 2)
    x = cp_dense([a[:, [0, 0, 1]], b[:, [0, 1, 0]], c[:, [1, 0, 0]]])
    rest = cp_dense(
        [a[:, [1, 1, 0, 1]], b[:, [1, 0, 1, 1]], c[:, [0, 1, 1, 1]]], [1, 1, 1, 1 / alpha]
    )
    columns = [on(f @ np.array([[1, 1], [1 / alpha, 0]])) for f in factors]
    y = nmode.CPTensor(on([alpha, -alpha]), columns).to_dense()
    assert float(nmode.norm(on(x) - y)) == pytest.approx(np.linalg.norm(rest) / alpha)


def test_an_als_sweep_solves_each_modes_least_squares_problem(on, rng):
    x, factors = normal(rng, (5, 4, 6, 3)), random_factors((5, 4, 6, 3), 3)
    swept = nmode.cp_als(on(x), 3, init=(None, factors), accelerate=False, tol=0, max_iter=1)
    for mode in range(x.ndim):
        others = others_reversed(factors, mode)
        product, grams = nmode.khatri_rao(others), nmode.hadamard([f.T @ f for f in others])
        factors[mode] = nmode.unfold(x, mode) @ np.linalg.pinv(product.T)
        by_grams = nmode.unfold(x, mode) @ product @ np.linalg.pinv(grams)
        np.testing.assert_allclose(by_grams, factors[mode])
    on.assert_close(swept.to_dense(), cp_dense(factors), 1e-8)
