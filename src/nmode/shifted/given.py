"""A start that the user gives."""

from typing import Any

from nmode.cp.given import METHODS
from nmode.models.foreign import own_model
from nmode.models.parafac2 import Parafac2Tensor
from nmode.shifted.slices import Stack
from nmode_backends import Array


def given_start(init: Any, stack: Stack, rank: int) -> list[Array] | None:
    """The factors [A, H, C, P] that are nearest to a model; None for the name of a method."""
    if isinstance(init, str) and init in METHODS:
        return None
    model, data, layout = own_model(init), stack.intake.operand, stack.layout
    if isinstance(model, tuple | list) and len(model) == 2:
        model = Parafac2Tensor(*model)
    if not isinstance(model, Parafac2Tensor):
        got = repr(init) if isinstance(init, str) else f"a {type(init).__name__}"
        raise ValueError(
            f"init must be one of {METHODS}, a Parafac2Tensor or (weights, factors), got {got}"
        )
    lengths = stack.slices.lengths
    wanted = (rank, data.shape[1], lengths.tolist())
    if (model.rank, model.shape[2], model.lengths.tolist()) != wanted:
        raise ValueError(
            f"init must have rank {rank} and the shapes of the slices, got rank {model.rank} and "
            f"shape {model.shape}"
        )
    xp, model = data.xp, data.as_start(data.adopted(model, "init"))
    a, b, c = (factor.mT for factor in model.stacked)
    b = layout.picked(b, layout.sources(lengths))
    h = profile_root(xp, b, layout.count)
    a = a * model.weights[:, None]
    return [a, h, c, layout.polar(h.mT @ b)]


def profile_root(xp: Any, profiles: Array, count: int) -> Array:
    """An H for the mean cross product of `count` slices' stacked profiles."""
    return xp.linalg.qr(profiles.mT)[1].mT / count**0.5
