"""How much of the data each component of a model explains."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import conj, real, real_dot
from nmode.analysis.arguments import multilinear_model, refuse_log_odds
from nmode.analysis.observations import observe
from nmode.models.cp import CPTensor
from nmode.operands.base import Operand
from nmode.operands.data import read_data
from nmode_backends import Array


@dataclass(frozen=True)
class ExplainedVariance:
    """Shares of the data's sum of squares, over its observed entries.

    Attributes:
        total: That of the whole model, 1 − error².
        components: That of each component. They add up to `total`.
    """

    total: float
    components: list[float]


def explained_variance(
    x: Any, model: Any, mode: int | str = 0, *, mask: Any = None
) -> ExplainedVariance:
    """Return the share of the data's sum of squares that a model and each component explain.

    Components overlap, so what one adds depends on those that are there already. Its share is
    the mean over all orders of adding them, the Shapley value: ⟨c, 2x − m⟩ / ‖x‖² for the
    component c of the model m. That is ‖c‖² / ‖x‖² for orthogonal least-squares components. A
    negative share belongs to a component that cancels others. The data is not centered.

    Args:
        x: The data.
        model: A CP or Tucker model, or a `(weights, factors)` pair.
        mode: For a Tucker model, the mode whose components are meant: the slices of the core.
        mask: True where `x` was observed.

    Example:
        >>> import numpy as np, nmode
        >>> x = np.diag([2.0, 1.0])
        >>> found = nmode.explained_variance(x, nmode.CPTensor([2, 1], [np.eye(2)] * 2))
        >>> round(found.total, 6), np.round(found.components, 6)
        (1.0, array([0.8, 0.2]))
    """
    model = multilinear_model(model)
    refuse_log_odds(model, "explained_variance")
    data = observe(read_data(x, "x", mask, model), None)
    index = checks.mode(mode, model.ndim, names=model.mode_names or data.labels.mode_names)
    operand = data.operand
    if not operand.energy:
        raise ValueError("x is zero wherever it is observed, so there is nothing to explain")
    with operand.backend.fitting(operand.device):
        scaled = operand.scaled(model)
        shares = sum(_overlaps(y, scaled, index) for y in (operand, operand.residual(scaled)))
    components = operand.backend.to_numpy(shares).astype(np.float64)
    return ExplainedVariance(float(components.sum()), components.tolist())


def _overlaps(operand: Operand, model: Any, mode: int) -> Array:
    """The inner product of each component with a tensor."""
    xp = operand.xp
    if isinstance(model, CPTensor):
        rows = [factor.mT for factor in model.factors]
        (sums,) = operand.mttkrps(rows, [0])
        return real_dot(xp, rows[0] * model.weights[:, None], sums)
    products = real(xp, conj(xp, model.core) * operand.project(model.factors))
    return xp.sum(products, axis=tuple(n for n in range(model.ndim) if n != mode))
