"""Norms, inner products and MTTKRPs of chunked data, against their definitions."""

import numpy as np
import pytest

import nmode
from tests.chunked.stores import Recorded
from tests.reference import cp_dense, low_rank, normal


@pytest.mark.parametrize(
    ("dtype", "scale"), [("u1", 20), ("f4", 1e20), (">f8", 1e-200), ("c16", 1j)]
)
def test_norm(store, x, dtype, scale):
    x = (np.abs(x) * scale).astype(dtype)
    expected = np.linalg.norm(x.astype(complex) / scale) * abs(scale)
    assert float(nmode.norm(store(x))) == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("kind", ["memmap", "dask"])
@pytest.mark.parametrize("x", [np.array(-3.0), np.zeros((0, 3)), [1, np.inf], [1, np.nan]], ids=str)
def test_norm_of_odd_arrays(store_as, kind, x):
    np.testing.assert_equal(nmode.norm(store_as(kind, x)), np.linalg.norm(x))


@pytest.mark.parametrize("mode", [0, 1, -1])
def test_mttkrp(store, rng, x, mode):
    factors = [normal(rng, (size, 4), np.complex128) for size in x.shape]
    others = [part for n in range(3) if n != mode % 3 for part in (factors[n], [n, 3])]
    expected = np.einsum(x, [0, 1, 2], *others, [mode % 3, 3])
    np.testing.assert_allclose(nmode.mttkrp(store(x), factors, mode), expected)


def test_inner_product_with_every_kind_of_tensor(store, store_as, rng):
    factors = [normal(rng, (size, 2), np.complex128) for size in (22, 18, 16)]
    x, y = normal(rng, (22, 18, 16), np.complex128), cp_dense(factors)
    sparse = nmode.SparseTensor(np.array(np.nonzero(y)), y.ravel(), y.shape)
    chunked, expected = store(x), np.vdot(x, y)
    for other in (
        y,
        nmode.CPTensor(None, factors),
        sparse,
        store_as("h5py", y, chunks=(5, 18, 16)),
    ):
        assert nmode.inner(chunked, other) == pytest.approx(expected)
        assert nmode.inner(other, chunked) == pytest.approx(expected.conjugate())


def test_analyses_read_what_fits_in_memory(store, rng):
    x = low_rank(rng, (12, 11, 10), 2)
    data, mask = store(x), rng.random(x.shape) < 0.8
    assert nmode.multilinear_rank(data) == (2, 2, 2)
    assert nmode.estimate_rank(data).rank == nmode.k_rank(store(x[0])) == 2
    study = nmode.select_rank(data, [1, 2], mask=store(mask), starts=1, folds=1)
    assert (study.best, study.model.info.missing) == (2, np.count_nonzero(~mask))
    assert nmode.core_consistency(data, study.model) == pytest.approx(100)


@pytest.mark.parametrize("analysis", [nmode.multilinear_rank, lambda x: nmode.select_rank(x, [1])])
def test_analyses_refuse_to_read_a_large_tensor(analysis):
    data = Recorded(np.broadcast_to(1.0, (10**4,) * 3), (100,) * 3, fails_at=0)
    with pytest.raises(ValueError, match="reads x into memory, up to the limit"):
        analysis(data)
