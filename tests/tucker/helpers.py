"""The textbook algorithms in NumPy, test tensors, and the checks that every Tucker fit passes."""

from functools import partial

import numpy as np
import pytest

import nmode
from tests.reference import normal, relative_error

FITS = {
    "classic": partial(nmode.hosvd, sequential=False),
    "sequential": nmode.hosvd,
    "hooi": nmode.hooi,
}
every_fit = pytest.mark.parametrize("fit", FITS.values(), ids=FITS)


def unfolded(x, mode):
    return np.moveaxis(x, mode, 0).reshape(x.shape[mode], -1)


def times(x, matrices):
    for mode, matrix in enumerate(matrices):
        if matrix is not None:
            x = np.moveaxis(np.einsum("ji,i...->j...", matrix, np.moveaxis(x, mode, 0)), 0, mode)
    return x


def core_of(x, factors, skip=None):
    return times(x, [None if u is None or n == skip else u.conj().T for n, u in enumerate(factors)])


def projection(x, factors):
    return times(core_of(x, factors), factors)


def leading(x, mode, rank):
    return np.linalg.svd(unfolded(x, mode), full_matrices=False)[0][:, :rank]


def textbook_hosvd(x, ranks):
    return [rank and leading(x, mode, rank) for mode, rank in enumerate(ranks)]


def textbook_sweep(x, factors):
    factors = list(factors)
    for mode, factor in enumerate(factors):
        if factor is not None:
            factors[mode] = leading(core_of(x, factors, skip=mode), mode, factor.shape[1])
    return factors


def tucker_tensor(rng, shape, ranks, noise=0.0, dtype=np.float64, decay=1.0):
    """A tensor of these ranks plus relative noise. Each component is `decay` times the last."""
    x = normal(rng, ranks, dtype)
    for size, rank in zip(shape, ranks, strict=True):
        basis = np.linalg.qr(normal(rng, (size, rank), dtype))[0] * decay ** np.arange(rank)
        x = np.tensordot(x, basis, (0, 1))
    if noise:
        extra = rng.random(shape, dtype=np.float32) - 0.5
        x = x + extra * (noise * np.linalg.norm(x) / np.linalg.norm(extra))
    return np.ascontiguousarray(x, dtype=dtype)


def hilbert(*shape):
    return 1 / (1 + sum(np.indices(shape, sparse=True)))


def checked_error(on, model, x, observed=True, warm=False):
    """The true error, after checking the factors, their signs and what `info` reports."""
    eps = float(np.finfo(on.numpy(model.core).dtype).eps)
    for factor in (on.numpy(factor) for factor in model.factors if factor is not None):
        identity = np.eye(factor.shape[1])
        np.testing.assert_allclose(factor.conj().T @ factor, identity, atol=100 * eps)
        assert warm or np.all(factor.real.max(axis=0) >= 0.999 * np.abs(factor).max(axis=0))
    error = relative_error(x, on.numpy(model.to_dense()), observed)
    assert model.info.error == pytest.approx(error, rel=5 * eps**0.5, abs=10 * eps)
    return error
