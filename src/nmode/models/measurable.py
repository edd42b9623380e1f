"""What `norm`, `inner` and `mttkrp` ask of a tensor that is not a dense array."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from nmode_backends import Array


class Measurable(ABC):
    """A model, a sparse tensor, or data that is read in chunks."""

    shape: tuple[int, ...]

    # Of two tensors, the one with the higher precedence takes their inner product. So a new kind
    # must know those below it, and none of them needs to change.
    _precedence: ClassVar[int]

    @abstractmethod
    def _norm(self) -> Array:
        """The Frobenius norm."""

    @abstractmethod
    def _inner(self, other: Any) -> Array:
        """The sum of conj(self) * other, for an array or a tensor of no higher precedence."""

    @abstractmethod
    def _mttkrp(self, factors: Sequence[Array | None], mode: int) -> Array:
        """The (I_mode, R) MTTKRP with checked factors of one type, which has None at `mode`."""
