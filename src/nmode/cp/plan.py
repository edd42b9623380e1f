"""The options of a CP fit, and what their defaults come to."""

from dataclasses import dataclass, field

import numpy as np

from nmode.cp.limits import Constraints
from nmode.fitting.driver import Stopping
from nmode.models.cp import CPTensor
from nmode.operands.base import Operand

# A slow default fit ends when its sweeps move the error by less than this share each. With holes,
# the ridge makes the error follow every move of the factors, and not only its square.
_SETTLED, _SETTLED_WITH_HOLES = 7e-6, 2e-5


def default_tol(operand: Operand) -> float:
    """The relative improvement at which a CP fit in this precision stops."""
    return 1e-8 if operand.is_double else 1e-5


def settled_share(operand: Operand) -> float:
    """The `Stopping.settled` of a default CP fit."""
    return _SETTLED_WITH_HOLES if operand.missing else _SETTLED


@dataclass(frozen=True)
class Plan:
    """The checked options of a fit.

    Attributes:
        init: A method's name, or a start beside the data.
        starts: How many starts are fitted to the end.
        race: Whether the first of them is the winner of a race.
    """

    rank: int
    stopping: Stopping
    rng: np.random.Generator
    init: str | CPTensor = "auto"
    starts: int = 1
    accelerate: bool = True
    constraints: Constraints = field(default_factory=Constraints)
    finish_in_double: bool = False
    race: bool = False
