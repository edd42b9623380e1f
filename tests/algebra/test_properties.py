"""Every function against its definition, over random shapes, types and layouts."""

import itertools
from functools import reduce

import numpy as np
import tensorly
from hypothesis import given
from hypothesis import strategies as st

import nmode
from tests.algebra.test_measures import reference_mttkrp
from tests.reference import normal

DTYPES = st.sampled_from([np.float32, np.float64, np.complex64, np.complex128])
SIZES = st.integers(1, 5)


@st.composite
def arrays(draw, shape=None, dtype=None, min_order=1):
    """Read-only, with axes permuted, strided or reversed in memory."""
    shape = draw(st.lists(SIZES, min_size=min_order, max_size=5)) if shape is None else shape
    order = draw(st.permutations(range(len(shape))))
    step = draw(st.sampled_from([1, 1, 2, -1]))
    stored = [shape[axis] for axis in order]
    stored[0] *= abs(step)
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    return normal(rng, stored, dtype or draw(DTYPES))[::step].transpose(np.argsort(order))


def rtol(*inputs):
    return 300 * max(np.finfo(x.dtype).eps for x in inputs)


def reference_product(x, u, mode):
    product = np.tensordot(u, x, axes=(-1, mode))
    return np.moveaxis(product, 0, mode) if u.ndim == 2 else product


@given(arrays(), st.data())
def test_unfold_and_fold(on, x, data):
    mode = data.draw(st.integers(-x.ndim, x.ndim - 1))
    kolda = np.moveaxis(x, mode, 0).reshape((x.shape[mode], -1), order="F")
    for order, expected in [("F", kolda), ("C", tensorly.unfold(x, mode))]:
        matrix = nmode.unfold(on(x), mode, order=order)
        on.assert_close(matrix, expected, 0)
        on.assert_close(nmode.fold(matrix, mode, x.shape, order=order), x, 0)


@given(arrays(), st.data())
def test_multi_mode_product_is_one_product_at_a_time(on, x, data):
    modes = data.draw(st.lists(st.integers(0, x.ndim - 1), unique=True))
    rows = [data.draw(st.lists(SIZES, max_size=1)) for _ in modes]
    us = [data.draw(arrays((*j, x.shape[mode]))) for j, mode in zip(rows, modes, strict=True)]
    expected, stepwise = x, on(x)
    for mode, u in sorted(zip(modes, us, strict=True), key=lambda pair: -pair[0]):
        expected = reference_product(expected, u, mode)
        stepwise = nmode.mode_product(stepwise, on(u), mode)
    signed = [mode - x.ndim * data.draw(st.booleans()) for mode in modes]
    at_once = nmode.multi_mode_product(on(x), [on(u) for u in us], signed)
    adjoint = nmode.multi_mode_product(on(x), [on(u.conj().T) for u in us], signed, adjoint=True)
    for result in (stepwise, at_once, adjoint):
        on.assert_close(result, expected, 10 * rtol(x, *us))
        assert on.numpy(result).dtype == np.result_type(x, *us)


@given(arrays(min_order=2), st.data())
def test_measures(on, x, data):
    y, mode = data.draw(arrays(x.shape)), data.draw(st.integers(0, x.ndim - 1))
    rank = data.draw(SIZES)
    factors = [data.draw(arrays((size, rank), x.dtype)) for size in x.shape]
    norms = [np.linalg.norm(z.astype(np.complex128).ravel()) for z in (x, y)]
    on.assert_close(nmode.norm(on(x)), norms[0], rtol(x))
    assert abs(on.numpy(nmode.inner(on(x), on(y))) - np.vdot(x, y)) < rtol(x, y) * np.prod(norms)
    result = nmode.mttkrp(on(x), [on(factor) for factor in factors], mode)
    on.assert_close(result, reference_mttkrp(x, factors, mode), 10 * rtol(x))


@given(
    st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=3), min_size=1, max_size=3), st.data()
)
def test_kronecker(on, shapes, data):
    given = [data.draw(arrays(shape)) for shape in shapes]
    on.assert_close(nmode.kronecker([on(x) for x in given]), reduce(np.kron, given), rtol(*given))


@given(st.lists(SIZES, min_size=1, max_size=4), SIZES, st.data())
def test_khatri_rao_outer_and_hadamard(on, sizes, rank, data):
    matrices = [data.draw(arrays((size, rank))) for size in sizes]
    columns = [reduce(np.kron, [m[:, r] for m in matrices]) for r in range(rank)]
    tolerance = rtol(*matrices)
    on.assert_close(nmode.khatri_rao([on(m) for m in matrices]), np.stack(columns, 1), tolerance)
    vectors, rows = [on(m[:, 0]) for m in matrices], [m[0] for m in matrices]
    on.assert_close(nmode.outer(vectors), columns[0].reshape(sizes), tolerance)
    on.assert_close(nmode.hadamard([on(row) for row in rows]), np.prod(rows, axis=0), tolerance)


@given(st.integers(2, 3), st.integers(2, 5), st.data())
def test_symmetrize_is_the_mean_over_permutations(on, size, ndim, data):
    modes = data.draw(st.lists(st.integers(0, ndim - 1), unique=True, min_size=2))
    x = data.draw(arrays([size if n in modes else 4 for n in range(ndim)]))
    expected = np.mean([np.moveaxis(x, modes, to) for to in itertools.permutations(modes)], axis=0)
    result = nmode.symmetrize(on(x), modes)
    on.assert_close(result, expected, rtol(x))
    assert nmode.is_symmetric(result, modes) is True
    assert nmode.is_symmetric(on(x), modes) is False


@given(st.integers(1, 4).flatmap(lambda n: arrays((n,))), st.integers(1, 5))
def test_diagonal_tensor(on, values, ndim):
    expected = np.zeros((len(values),) * ndim, values.dtype)
    expected[(np.arange(len(values)),) * ndim] = values
    result = nmode.diagonal_tensor(on(values), ndim)
    on.assert_close(result, expected, 0)
    assert nmode.is_diagonal(result) is True
    assert nmode.is_symmetric(result) is True
