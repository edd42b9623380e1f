"""Detects components that diverge and cancel each other, and fits that explain nothing."""

import math
from typing import cast

import numpy as np

from nmode.algebra.arrays import adjoint, real
from nmode.algebra.norms import peak
from nmode.models.cp import CPTensor
from nmode.models.info import FitInfo
from nmode.notices import DegeneracyWarning, warn

# A pair is degenerate if it is this close to opposite, and its lighter part this large
# beside the whole model. Larger groups cancel less by pairs, and show in the weights alone.
_OPPOSITE = -0.85
_HEAVY = 0.7
_HEAVY_ALONE, _HEAVY_AND_GROWING = 5.0, 1.5
# Spectra of half or twice the right size leave at least this error.
_UNMIXED = 0.5


def warn_if_degenerate(model: CPTensor, stopped: np.ndarray | bool = False) -> None:
    """Warn if a fitted model is on its way to a limit that has a higher rank.

    The tensors whose fit was `stopped` on that way have had less time to grow.
    """
    info, backend, xp = cast(FitInfo, model.info), model.backend, model.backend.xp
    free_signs = len(model.factors) - len(info.nonnegative)
    if len(model.factors) < 3 or not free_signs or not info.iterations:
        return
    weights = model.weights / peak(backend, model.weights, (-1,))
    products = weights[..., :, None] * weights[..., None, :]
    with np.errstate(all="ignore"):
        products = real(xp, math.prod((adjoint(xp, f) @ f for f in model.factors), start=products))
        products = backend.to_numpy(products).astype(np.float64).reshape(-1, model.rank, model.rank)
        if products.min() >= 0:
            return
        norms = np.sqrt(np.diagonal(products, axis1=1, axis2=2))
        cosines = products / (norms[:, :, None] * norms[:, None, :])
        sizes = norms / np.sqrt(np.abs(products.sum(axis=(1, 2))))[:, None]
    lighter = np.minimum(sizes[:, :, None], sizes[:, None, :])
    alone = np.where(stopped, _HEAVY_AND_GROWING, _HEAVY_ALONE).reshape(-1, 1, 1)
    cancels = ((cosines < _OPPOSITE) & (lighter > _HEAVY)) | ((cosines < 0) & (lighter > alone))
    # An exact fit has reached its minimum, so nothing diverges.
    exact = np.logical_and(info.converged, info.error <= float(xp.finfo(model.dtype).eps) ** 0.72)
    cancels &= ~np.reshape(exact, (-1, 1, 1))
    if not cancels.any():
        return
    item, r, s = np.unravel_index(np.where(cancels, cosines, 0).argmin(), cancels.shape)
    batch = model.shape[: model.batch_dims]
    where = f" of tensor {tuple(map(int, np.unravel_index(item, batch)))}" if batch else ""
    warn(
        f"components {min(r, s)} and {max(r, s)}{where} are large and cancel each other (cosine "
        f"{cosines[item, r, s]:.3f}), so they mean nothing apart and a best fit of rank "
        f"{model.rank} may not exist; try a lower rank, or nonnegative=True if the data allows it",
        DegeneracyWarning,
    )


def warn_if_emptied(info: FitInfo) -> None:
    """Warn if the ridge that a fit chose has left nothing of the model."""
    if info.iterations and np.any((np.abs(info.error - 1) < 1e-6) & info.converged):
        warn(
            "no component explains more of the observed entries than noise would, so the model is "
            "zero; observe more entries, or pass ridge=0 to fit them all the same"
        )


def warn_if_other_units(info: FitInfo) -> None:
    """Warn if shares that sum to 1 cannot bring the given spectra near the data."""
    if info.iterations and np.any(info.error > _UNMIXED):
        warn(
            f"shares that sum to 1 leave an error of {np.max(info.error):.2g}, with the weights "
            "held; give the spectra in the units of x, or replace Simplex(rows=True) by "
            "NonNegative() to find amounts"
        )
