"""HOSVD and HOOI against their definitions and against TensorLy."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorly.decomposition import tucker

import nmode
from tests.reference import normal, relative_error
from tests.targets import find_target
from tests.tucker.helpers import (
    FITS,
    checked_error,
    core_of,
    every_fit,
    leading,
    projection,
    textbook_hosvd,
    textbook_sweep,
    times,
    unfolded,
)

CASES = pytest.mark.parametrize(
    ("shape", "ranks", "dtype"),
    [
        ((8, 7, 6), (4, 3, 2), np.float64),
        ((6, 5, 4, 3), (3, None, 2, 2), np.complex128),
        ((40, 3, 4), (5, None, None), np.complex128),
    ],
)


@CASES
def test_classic_hosvd_has_the_singular_vectors_of_each_unfolding(on, rng, shape, ranks, dtype):
    x = normal(rng, shape, dtype)
    model, expected = nmode.hosvd(on(x), ranks, sequential=False), textbook_hosvd(x, ranks)
    for factor, vectors in zip(model.factors, expected, strict=True):
        if vectors is None:
            assert factor is None
        else:
            largest = vectors[np.abs(vectors).argmax(axis=0), np.arange(vectors.shape[1])]
            on.assert_close(factor, vectors * np.abs(largest) / largest)
    on.assert_close(model.to_dense(), projection(x, expected))
    checked_error(on, model, x)


@CASES
def test_sequential_hosvd_truncates_one_mode_after_another(on, rng, shape, ranks, dtype):
    x = normal(rng, shape, dtype)
    fitted, distances = on.numpy(nmode.hosvd(on(x), ranks).to_dense()), []
    for order in itertools.permutations(n for n, rank in enumerate(ranks) if rank):
        factors = [None] * x.ndim
        for mode in order:
            factors[mode] = leading(core_of(x, factors), mode, ranks[mode])
        distances.append(relative_error(projection(x, factors), fitted))
    assert min(distances) < 1e-10


@CASES
def test_hooi_follows_the_textbook_iterate_for_iterate(on, rng, shape, ranks, dtype):
    x, models = normal(rng, shape, dtype), []
    factors = [
        r and np.linalg.qr(normal(rng, (n, r), dtype))[0] for n, r in zip(shape, ranks, strict=True)
    ]
    start = (core_of(x, factors), factors)
    last = nmode.hooi(on(x), ranks, init=start, tol=0, max_iter=3, callback=models.append)
    assert last.info.iterations == len(models) == 3
    for model, error in zip(models, last.info.history, strict=True):
        factors = textbook_sweep(x, factors)
        on.assert_close(model.to_dense(), projection(x, factors))
        assert error == pytest.approx(checked_error(on, model, x, warm=True))


@pytest.mark.parametrize("sweeps", [1, 4])
@pytest.mark.parametrize(
    ("shape", "ranks"), [((9, 8, 7), [4, 3, 3]), ((150, 130, 12), [12, 12, 12])]
)
def test_hooi_matches_tensorly(on_native, rng, shape, ranks, sweeps):
    x = normal(rng, shape)
    factors = [np.linalg.qr(normal(rng, size))[0] for size in zip(shape, ranks, strict=True)]
    core = core_of(x, factors)
    ours = nmode.hooi(on_native(x), init=(core, factors), tol=0, max_iter=sweeps)
    theirs = tucker(x, ranks, init=(core, factors), tol=0, n_iter_max=sweeps)
    on_native.assert_close(ours.to_dense(), times(*theirs), rtol=1e-9)


def test_hooi_ends_at_a_stationary_point_with_an_all_orthogonal_core(on, rng):
    x = normal(rng, (7, 6, 5), np.complex128)
    model = nmode.hooi(on(x), (3, 3, 2), tol=1e-12, max_iter=500)
    factors = [on.numpy(factor) for factor in model.factors]
    on.assert_close(model.core, core_of(x, factors))
    on.assert_close(model.to_dense(), projection(x, textbook_sweep(x, factors)), rtol=1e-4)
    for mode in range(3):
        rows = unfolded(on.numpy(model.core), mode)
        gram = rows @ rows.conj().T
        np.testing.assert_allclose(gram, np.diag(np.sort(gram.diagonal())[::-1]), atol=1e-10)


@every_fit
def test_a_matrix_gets_its_truncated_svd(on, rng, fit):
    x = normal(rng, (12, 9))
    u, s, vt = np.linalg.svd(x)
    on.assert_close(fit(on(x), 4).to_dense(), u[:, :4] * s[:4] @ vt[:4])


@given(
    modes=st.lists(
        st.tuples(st.integers(1, 6), st.none() | st.integers(1, 7)), min_size=2, max_size=5
    ),
    dtype=st.sampled_from([np.float32, np.float64, np.complex64, np.complex128]),
    order=st.sampled_from("CF"),
    scale=st.sampled_from([1e-15, 1.0, 1e15]),
)
def test_errors_lie_within_the_bounds_from_the_singular_values(on, modes, dtype, order, scale):
    shape, ranks = zip(*modes, strict=True)
    x = np.asarray(normal(np.random.default_rng(1), shape) * scale, dtype=dtype, order=order)
    slack, errors = 100 * np.finfo(dtype).eps, {}
    for name, fit in FITS.items():
        model = fit(on(x), ranks)
        errors[name] = checked_error(on, model, x)
        unit = x / np.linalg.norm(x.astype(complex))
        tails = [
            np.linalg.norm(np.linalg.svd(unfolded(unit, mode), compute_uv=False)[rank:])
            for mode, rank in enumerate(model.ranks)
        ]
        assert max(tails) - slack <= errors[name] <= np.linalg.norm(tails) + slack
    assert errors["hooi"] <= errors["sequential"] + slack


@every_fit
def test_all_backends_give_the_same_arrays(on, rng, fit):
    x = normal(rng, (8, 7, 6), np.complex128)
    x = x + x[::-1]  # each column of the first factor has two entries of the largest size
    model, expected = fit(on(x), 3), fit(find_target("numpy")(x), 3)
    for ours, theirs in zip(
        [model.core, *model.factors], [expected.core, *expected.factors], strict=True
    ):
        on.assert_close(ours, theirs, rtol=1e-8)
