"""The identities of Tucker models in Kolda and Bader, "Tensor Decompositions and Applications"."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmode
from tests.reference import cp_dense, normal


def random_parts(rng, shape=(6, 5, 4), ranks=(3, 2, 2)):
    return normal(rng, ranks), [normal(rng, sizes) for sizes in zip(shape, ranks, strict=True)]


def dense(core, factors):
    return np.einsum("pqr,ip,jq,kr->ijk", core, *factors)


def projector(matrix, rank):
    vectors = np.linalg.svd(matrix)[0][:, :rank]
    return vectors @ vectors.T


def test_a_model_is_its_core_times_a_matrix_in_each_mode(on, rng):
    core, factors = random_parts(rng)
    x = nmode.TuckerTensor(on(core), [on(factor) for factor in factors]).to_dense()
    on.assert_close(x, dense(core, factors))
    on.assert_close(x, nmode.multi_mode_product(core, factors))


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3)), min_size=2, max_size=4))
def test_unfoldings_and_the_vector_form_are_kronecker_products(on, modes):
    core, factors = random_parts(np.random.default_rng(0), *zip(*modes, strict=True))
    x = nmode.TuckerTensor(on(core), [on(factor) for factor in factors]).to_dense()
    for mode, factor in enumerate(factors):
        others = nmode.kronecker([f for n, f in enumerate(factors) if n != mode][::-1])
        on.assert_close(nmode.unfold(x, mode), factor @ nmode.unfold(core, mode) @ others.T)
    vector = nmode.kronecker(factors[::-1]) @ core.ravel("F")
    on.assert_close(x, vector.reshape(x.shape, order="F"))


def test_cp_is_tucker_with_a_superdiagonal_core(on, rng):
    weights, factors = np.array([3.0, 2.0]), random_parts(rng, ranks=(2, 2, 2))[1]
    model = nmode.TuckerTensor(nmode.diagonal_tensor(on(weights), 3), [on(f) for f in factors])
    on.assert_close(model.to_dense(), cp_dense(factors, weights))


def test_tucker2_leaves_one_mode_whole(on, rng):
    core, (a, b, _) = random_parts(rng, ranks=(3, 2, 4))
    model = nmode.TuckerTensor(on(core), [on(a), on(b), None])
    on.assert_close(model.to_dense(), dense(core, [a, b, np.eye(4)]))


def test_tucker1_is_the_principal_component_analysis_of_an_unfolding(on, rng):
    x = normal(rng, (6, 5, 4))
    fitted, matrix = nmode.hooi(on(x), (2, None, None)).to_dense(), nmode.unfold(x, 0)
    on.assert_close(nmode.unfold(fitted, 0), projector(matrix, 2) @ matrix)


@pytest.mark.parametrize("mode", range(3))
def test_a_model_is_exact_at_the_n_ranks_and_not_below(on, rng, mode):
    x = on(dense(*random_parts(rng)))
    ranks = list(nmode.multilinear_rank(x))
    assert ranks == [3, 2, 2]
    assert nmode.hosvd(x, ranks).info.error < 1e-12
    ranks[mode] -= 1
    assert nmode.hooi(x, ranks).info.error > 1e-3


def test_the_best_core_is_a_projection_whose_norm_gives_the_error(on, rng):
    x = normal(rng, (6, 5, 4))
    model = nmode.hooi(on(x), (3, 2, 2))
    factors = [on.numpy(factor) for factor in model.factors]
    core = np.linalg.lstsq(nmode.kronecker(factors), x.ravel())[0].reshape(3, 2, 2)
    on.assert_close(model.core, core)
    on.assert_close(model.core, nmode.multi_mode_product(x, factors, adjoint=True))
    assert float(nmode.inner(on(x), model)) == pytest.approx(np.sum(core**2))
    assert model.info.error**2 == pytest.approx(1 - np.sum(core**2) / np.sum(x**2))


def test_hosvd_and_hooi_take_leading_singular_vectors(on, rng):
    x, ranks = normal(rng, (6, 5, 4)), (3, 2, 2)
    start = nmode.hosvd(on(x), ranks, sequential=False)
    projectors = [projector(nmode.unfold(x, mode), rank) for mode, rank in enumerate(ranks)]
    on.assert_close(start.to_dense(), dense(x, projectors))
    for mode, rank in enumerate(ranks):
        projectors[mode] = np.eye(x.shape[mode])
        projectors[mode] = projector(nmode.unfold(dense(x, projectors), mode), rank)
    swept = nmode.hooi(on(x), ranks, init=start, tol=0, max_iter=1)
    on.assert_close(swept.to_dense(), dense(x, projectors))
    assert swept.info.error < start.info.error


def test_a_tucker_model_is_not_unique(on, rng):
    core, factors = random_parts(rng)
    matrices = [normal(rng, (rank, rank)) for rank in core.shape]
    model = nmode.TuckerTensor(on(core), [on(factor) for factor in factors])
    changed = model.change_basis([on(matrix) for matrix in matrices])
    on.assert_close(changed.core, dense(core, matrices))
    on.assert_close(changed.to_dense(), dense(core, factors))
