"""Textbook ALS with einsum, and checks that the CP tests share."""

import numpy as np

import nmode
from tests.reference import cp_dense, relative_error


def textbook_sweep(x, factors, observed=None, modes=None):
    """Solve each row of each factor by least squares on its observed entries."""
    factors = list(factors)
    for mode in range(x.ndim) if modes is None else modes:
        design, rows, seen = design_matrix(factors, mode), unfolded(x, mode), None
        seen = np.ones(rows.shape, bool) if observed is None else unfolded(observed, mode)
        factors[mode] = np.array(
            [np.linalg.lstsq(design[s], row[s])[0] for row, s in zip(rows, seen, strict=True)]
        )
    return factors


def unfolded(x, mode):
    return np.moveaxis(x, mode, 0).reshape(x.shape[mode], -1)


def design_matrix(factors, mode):
    others = [factor for n, factor in enumerate(factors) if n != mode]
    return np.stack(
        [cp_dense([f[:, [r]] for f in others]).ravel() for r in range(others[0].shape[1])], 1
    )


def host(model):
    return model.to("numpy")


def dense(model):
    return nmode.asarray(model.to_dense(), "numpy")


def true_error(x, model, observed=True):
    return relative_error(x, dense(model), observed)


def collinear(rng, shape, rank, cosine, noise):
    """A tensor whose components have this cosine in every mode: a swamp for plain ALS."""
    mix = np.linalg.cholesky(cosine + (1 - cosine) * np.eye(rank))
    x = cp_dense([np.linalg.qr(rng.standard_normal((size, rank)))[0] @ mix.T for size in shape])
    extra = rng.standard_normal(shape)
    return x + noise * np.linalg.norm(x) / np.linalg.norm(extra) * extra
