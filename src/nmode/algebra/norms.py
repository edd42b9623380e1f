"""Frobenius norms that keep their digits on long, tiny and huge data."""

import math

from nmode.algebra.arrays import nonzero_or_one, real_dot
from nmode_backends import Array, Backend

# A float32 dot product of this length is right to about 1e-7.
_RUN = 256


def squared_norm(backend: Backend, x: Array, batch_dims: int = 0) -> Array:
    """The sum of squared magnitudes over all but the batch axes, in the widest float."""
    xp = backend.xp
    batch, size = x.shape[:batch_dims], math.prod(x.shape[batch_dims:])
    flat = xp.reshape(x, (*batch, size))
    wide = backend.widest_float(x.device)
    whole = size - size % _RUN
    runs, tail = xp.reshape(flat[..., :whole], (*batch, size // _RUN, _RUN)), flat[..., whole:]
    total = xp.sum(xp.astype(real_dot(xp, runs, runs), wide), axis=-1)
    return total + xp.astype(real_dot(xp, tail, tail), wide)


def safe_norm(backend: Backend, x: Array, batch_dims: int = 0) -> Array:
    """The norm over all but the batch axes, scaled first so that no square leaves the range."""
    xp = backend.xp
    axes = tuple(range(batch_dims, x.ndim))
    peak = nonzero_or_one(xp, xp.max(xp.abs(backend.detach(x)), axis=axes, keepdims=True))
    total = squared_norm(backend, x / peak, batch_dims)
    root = xp.where(total == 0, total, xp.sqrt(nonzero_or_one(xp, total)))
    return xp.astype(root, peak.dtype) * xp.reshape(peak, root.shape)
