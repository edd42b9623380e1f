import numpy as np
import pytest

import nmode
from nmode.algebra import mttkrp
from tests.cp.helpers import textbook_sweep
from tests.reference import cp_dense, low_rank, normal, relative_error

SHAPES = [(7, 6), (8, 7, 6), (30, 25, 28), (5, 4, 6, 3), (3, 4, 2, 3, 4)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "order"), [(float, "C"), (complex, "F")])
def test_iterates_match_the_definition(on, rng, shape, dtype, order):
    x = np.asarray(normal(rng, shape, dtype), order=order)
    factors = [normal(rng, (size, 3), dtype) for size in shape]
    seen = []
    model = nmode.cp_als(
        on(x), 3, init=(None, factors), accelerate=False, tol=0, max_iter=4, callback=seen.append
    )
    assert len(seen) == model.info.iterations == 4
    for iterate, error in zip(seen, model.info.history, strict=True):
        factors = textbook_sweep(x, factors)
        on.assert_close(iterate.to_dense(), cp_dense(factors), 1e-9)
        assert error == iterate.info.error == pytest.approx(relative_error(x, cp_dense(factors)))


def test_iterates_match_tensorly(on, rng):
    tensorly = pytest.importorskip("tensorly")
    x, factors = low_rank(rng, (9, 8, 7), 3, 0.1), [rng.random((n, 3)) for n in (9, 8, 7)]
    theirs, errors = tensorly.decomposition.parafac(
        x, 3, init=(np.ones(3), factors), n_iter_max=8, tol=1e-30, return_errors=True
    )
    ours = nmode.cp_als(on(x), 3, init=(None, factors), accelerate=False, tol=0, max_iter=8)
    np.testing.assert_allclose(ours.info.history, errors, rtol=1e-8)
    on.assert_close(ours.to_dense(), tensorly.cp_to_tensor(theirs), 1e-8)


@pytest.mark.parametrize("dtype", [float, complex])
def test_iterates_with_holes_are_row_wise_least_squares(on, rng, dtype):
    x, observed = normal(rng, (8, 7, 6), dtype), rng.random((8, 7, 6)) > 0.3
    factors = [normal(rng, (size, 3), dtype) for size in x.shape]
    model = nmode.cp_als(
        on(x), 3, init=(None, factors), mask=observed, accelerate=False, tol=0, max_iter=3
    )
    for _ in range(3):
        factors = textbook_sweep(x, factors, observed)
    on.assert_close(model.to_dense(), cp_dense(factors), 1e-8)
    assert model.info.error == pytest.approx(relative_error(x, cp_dense(factors), observed))


def test_blocks_give_the_same_iterates(on, rng, monkeypatch):
    monkeypatch.setattr(mttkrp, "_LEAST_BUDGET", 1)
    x = rng.standard_normal((5, 41, 6))  # a shape of its own, since plans are cached
    factors = [rng.standard_normal((size, 4)) for size in x.shape]
    model = nmode.cp_als(on(x), 4, init=(None, factors), accelerate=False, tol=0, max_iter=1)
    on.assert_close(model.to_dense(), cp_dense(textbook_sweep(x, factors)), 1e-9)


def test_svd_start_is_the_leading_singular_vectors(on, rng):
    x = low_rank(rng, (8, 7, 6), 3, 0.2)
    start = [
        np.linalg.svd(np.moveaxis(x, n, 0).reshape(x.shape[n], -1))[0][:, :3] for n in range(3)
    ]
    model = nmode.cp_als(on(x), 3, init="svd", accelerate=False, tol=0, max_iter=1)
    on.assert_close(model.to_dense(), cp_dense(textbook_sweep(x, start)), 1e-8)


def test_a_matrix_gets_its_svd(on, rng):
    x = low_rank(rng, (9, 7), 3, 0.05)
    on.assert_close(nmode.cp_als(on(x), 3).weights, np.linalg.svd(x)[1][:3], 1e-6)
