"""The signs of the amounts, which sweeps do not change.

Slice i shows only diag(a_i) HᵀH diag(a_i). So its amounts may all change sign at once, and the sign
of one alone shows only as far as its profile overlaps with the others.
"""

from collections.abc import Sequence
from typing import Any

from nmode.algebra.arrays import nonzero_or_one, real_dot
from nmode.cp.als import Updates
from nmode.shifted.direct import DirectProblem
from nmode_backends import Array

_HELD_BACK, _ROUNDS = 1e-2, 3


def sign(xp: Any, values: Array) -> Array:
    """−1 for negative values, and otherwise 1."""
    return nonzero_or_one(xp, xp.sign(values))


def of_slices(xp: Any, a: Array, usual: Array) -> Array:
    """For each slice (1, I), the sign that makes its amounts agree with the `usual` ones."""
    lengths = xp.sqrt(nonzero_or_one(xp, real_dot(xp, usual, usual)))[:, None]
    unit = usual / lengths
    direction = xp.linalg.eigh(unit @ unit.mT)[1][:, -1:]
    direction = direction * sign(xp, xp.sum(direction.mT @ unit))
    return sign(xp, direction.mT @ (a / lengths))


def free_scores(problem: DirectProblem, columns: Array) -> Array:
    """The rows' least-squares scores on C, shrunk a little if holes may leave them open."""
    free, update = problem.of_scores(columns), Updates(problem, columns.shape[-2])
    update.hold_back(_HELD_BACK if free.by_row else 0.0)
    return update.least_squares(free, free.mttkrp * 0, 1 + free.by_row)


def amounts(xp: Any, products: Array, h: Array, mixed: bool) -> Array:
    """The A that the cross products of free scores suggest: positive, unless signs are `mixed`."""
    overlaps = (h @ h.mT)[..., None, :, :]
    sizes = xp.sqrt(xp.linalg.diagonal(products) / nonzero_or_one(xp, xp.linalg.diagonal(overlaps)))
    if mixed:
        agreement = _correlations(xp, products) * _correlations(xp, overlaps)
        sizes = sizes * sign(xp, xp.linalg.eigh(agreement)[1][..., -1])
    return sizes.mT


def with_suggested_signs(problem: DirectProblem, factors: Sequence[Array]) -> list[Array]:
    """Starts with the same C, and with the amounts and the H that the slices suggest."""
    xp, (_, h, c, p), scores = problem.operand.xp, factors, free_scores(problem, factors[2])
    products = problem.layout.cross(scores, scores)
    correlations, sizes = _correlations(xp, products), xp.linalg.diagonal(products)
    # A slice is trusted as far as it shows all components, and at first only the best one is.
    trust = xp.min(sizes / nonzero_or_one(xp, xp.max(sizes, axis=-2, keepdims=True)), axis=-1)
    shares = xp.astype(trust == xp.max(trust, axis=-1, keepdims=True), trust.dtype)
    signs = xp.ones_like(sizes)
    for _ in range(_ROUNDS):
        shares = shares / nonzero_or_one(xp, xp.sum(shares, axis=-1, keepdims=True))
        weighted = signs * xp.sqrt(shares)[..., None]
        mean = xp.sum(correlations * weighted[..., :, None] * weighted[..., None, :], axis=-3)
        squares, vectors = xp.linalg.eigh(mean)
        h = vectors * xp.sqrt(xp.abs(squares))[..., None, :]
        signs, shares = xp.sign(amounts(xp, products, h, True)).mT, trust
    return [amounts(xp, products, h, True), h, c, p]


def _correlations(xp: Any, products: Array) -> Array:
    lengths = xp.sqrt(nonzero_or_one(xp, xp.linalg.diagonal(products)))
    return products / (lengths[..., :, None] * lengths[..., None, :])
