"""The Tucker model: a core multiplied by a matrix in each mode."""

from collections.abc import Callable, Sequence
from typing import Any

from nmode import checks
from nmode.algebra.arrays import permute_modes
from nmode.algebra.products import multiply_modes
from nmode.models.base import Model, fit_rows, take_ranges
from nmode.models.info import FitInfo
from nmode_backends import Array


class TuckerTensor(Model):
    """The tensor core x_0 factors[0] x_1 factors[1] ...; a factor of None is the identity."""

    core: Array
    factors: tuple[Array | None, ...]

    def __init__(
        self,
        core: Array,
        factors: Sequence[Array | None],
        *,
        info: FitInfo | None = None,
        mode_names: Sequence[str] | None = None,
        mode_labels: Sequence[Any] | None = None,
    ) -> None:
        factors = checks.sequence(factors, "factors")
        batch_dims = core.ndim - len(factors)
        pairs = zip(core.shape[batch_dims:], factors, strict=True)
        self._freeze(
            (*core.shape[:batch_dims], *(size if f is None else f.shape[-2] for size, f in pairs)),
            mode_names,
            mode_labels,
            core=core,
            factors=tuple(factors),
            batch_dims=batch_dims,
            info=info,
        )

    @property
    def ranks(self) -> tuple[int, ...]:
        """The sizes of the core's modes."""
        return tuple(self.core.shape[self.batch_dims :])

    @property
    def _first_array(self) -> Array:
        return self.core

    def _map(self, function: Callable[[Array], Array]) -> "TuckerTensor":
        return TuckerTensor(
            function(self.core),
            [None if factor is None else function(factor) for factor in self.factors],
            info=self.info,
            mode_names=self.mode_names,
            mode_labels=self.mode_labels,
        )

    def section(self, ranges: Sequence[range]) -> "TuckerTensor":
        xp, batch, spans = self.backend.xp, ranges[: self.batch_dims], ranges[self.batch_dims :]
        triples = list(zip(self.factors, spans, self.ranks, strict=True))
        kept = [span if f is None else range(rank) for f, span, rank in triples]
        return TuckerTensor(
            take_ranges(xp, self.core, [*batch, *kept]),
            [None if f is None else take_ranges(xp, f, [*batch, span]) for f, span, _ in triples],
        )

    def transpose(self, order: Sequence[int]) -> "TuckerTensor":
        """The model with its modes in another order."""
        core = permute_modes(self.backend.xp, self.core, order)
        return TuckerTensor(core, [self.factors[mode] for mode in order])

    def _dense(self) -> Array:
        return multiply_modes(self.backend, self.core, self.factors)

    def entries(self, coords: Any) -> Array:
        raise NotImplementedError

    def transform(self, x_new: Any, mode: int = 0, *, mask: Any = None) -> Array:
        """Return the rows that new slices along `mode` get in that mode's factor."""
        return fit_rows(self, x_new, mode, mask)
