"""The Boolean Tucker model: groups of indices in each mode, and which of them go together."""

from collections.abc import Sequence
from typing import Any

from nmode import checks
from nmode.models.boolean import BooleanCP, BooleanInfo, BooleanModel, as_boolean
from nmode.models.indexing import Pick, take_ranges
from nmode.models.tucker import TuckerTensor
from nmode_backends import Array, common_backend


class BooleanTucker(BooleanModel):
    """The tensor OR over p, q, ... of core[p, q, ...] AND factors[0][:, p] AND factors[1][:, q] ...

    Each column of a factor is a group of indices. Each True of the core takes one group from each
    mode, and stands for the block of cells where they meet.

    Args:
        core: An (R_0, R_1, ...) tensor of Booleans, or of zeros and ones.
        factors: For each mode such a matrix, (I_n, R_n); a vector counts as one column.

    Example:
        >>> import nmode
        >>> groups = [[1, 0], [1, 0], [0, 1]]
        >>> nmode.BooleanTucker([[0, 1], [1, 1]], [groups, groups]).to_dense().astype(int)
        array([[0, 0, 1],
               [0, 0, 1],
               [1, 1, 1]])
    """

    core: Array

    _arrays = ("core", "factors")

    def __init__(
        self,
        core: Array,
        factors: Sequence[Array],
        *,
        info: BooleanInfo | None = None,
        mode_names: Sequence[str] | None = None,
        mode_labels: Sequence[Any] | None = None,
    ) -> None:
        backend, (core, *arrays) = common_backend([core, *checks.sequence(factors, "factors")])
        arrays = [factor[:, None] if factor.ndim == 1 else factor for factor in arrays]
        shapes = [tuple(factor.shape) for factor in arrays]
        if [shape[1:] for shape in shapes] != [(r,) for r in core.shape] or 0 in core.shape:
            raise ValueError(
                "factors must be matrices with a column for each slice of the core, and at least "
                f"one, got shapes {shapes} for a core of shape {tuple(core.shape)}"
            )
        core = as_boolean(backend, core, "core")
        factors = tuple(as_boolean(backend, factor, "factors") for factor in arrays)
        sizes = [shape[0] for shape in shapes]
        self._freeze(sizes, (info, mode_names, mode_labels), core=core, factors=factors)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The number of groups in each mode."""
        return tuple(self.core.shape)

    def _summary(self) -> str:
        return f"ranks={self.ranks}{super()._summary()}"

    def to_cp(self) -> BooleanCP:
        """Return the same tensor with one block for each True of the core, in C order.

        Example:
            >>> import nmode
            >>> nmode.BooleanTucker([[0, 1], [1, 1]], [[[1, 0], [0, 1]]] * 2).to_cp().rank
            3
        """
        xp = self.backend.xp
        pairs = zip(self.factors, xp.nonzero(self.core), strict=True)
        factors = [xp.take(factor, groups, axis=1) for factor, groups in pairs]
        if not factors[0].shape[1]:
            factors = [xp.zeros_like(factor[:, :1]) for factor in self.factors]
        labels = {"mode_names": self.mode_names, "mode_labels": self.mode_labels}
        return BooleanCP(factors, info=self.info, **labels)

    def section(self, ranges: Sequence[Pick]) -> "BooleanTucker":
        pairs = zip(self.factors, ranges, strict=True)
        return BooleanTucker(self.core, [take_ranges(self.backend.xp, f, [s]) for f, s in pairs])

    def _as_sum(self) -> TuckerTensor:
        """For each cell, how many blocks cover it."""
        xp = self.backend.xp
        core, *factors = (xp.astype(array, xp.float32) for array in self._each_array())
        return TuckerTensor._of(core, factors)

    def _dense(self) -> Array:
        return self._as_sum().to_dense() > 0

    def _entries(self, coords: Sequence[Array]) -> Array:
        return self._as_sum()._entries(coords) > 0

    def _entries_in_blocks(self, coords: Array) -> Array:
        return self._as_sum()._entries_in_blocks(coords) > 0

    def _inner(self, other: Any) -> Array:
        return self.to_cp()._inner(other)

    def _mttkrp(self, factors: Sequence[Array | None], mode: int) -> Array:
        return self.to_cp()._mttkrp(factors, mode)
