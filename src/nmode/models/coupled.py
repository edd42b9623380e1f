"""CP models of several tensors, which share the factors of the modes that those share."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from nmode.models.base import fit_rows
from nmode.models.cp import CPTensor
from nmode.models.info import FitInfo
from nmode.models.labels import Labels
from nmode_backends import Array

Noise = tuple[tuple[np.ndarray | None, ...], ...]


class CoupledModels(tuple[CPTensor, ...]):
    """What `coupled_cp` returns: a tuple with the CP model of each input.

    Component r is the same in all of them. Each model has its own weights and its own `info.error`.

    Attributes:
        modes: For each input, the names of its modes.
        gains: What each input was multiplied by: the root of its share of the importance, over its
            norm.
        noise: For each input and each of its shared modes, the second moments (R, R) of what its
            equations miss. They tell `transform` how far to trust that input alone.
        info: The report of the whole fit, whose error is that of the inputs times their gains.

    Example:
        >>> import nmode
        >>> x, y = nmode.outer([[1.0, 2], [3, 4], [5, 6]]), nmode.outer([[2.0, 4], [1, 1, 1]])
        >>> models = nmode.coupled_cp([x, y], 1, modes=["ijk", "il"])
        >>> models.mode_names, models[1].shape
        (('i', 'j', 'k', 'l'), (2, 3))
    """

    modes: tuple[tuple[str, ...], ...]
    gains: tuple[float, ...]
    noise: Noise
    info: FitInfo

    def __new__(
        cls,
        models: Iterable[CPTensor],
        modes: Any,
        gains: Sequence[float],
        noise: Noise,
        info: FitInfo,
    ) -> Self:
        self = super().__new__(cls, models)
        vars(self).update(
            modes=tuple(map(tuple, modes)), gains=tuple(gains), noise=noise, info=info
        )
        orders = [model.ndim if isinstance(model, CPTensor) else None for model in self]
        if not self or orders != list(map(len, self.modes)) or len(self.gains) != len(self):
            raise ValueError("each model must be a CPTensor, with a gain and a name for each mode")
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.models, self.modes, self.gains, self.noise, self.info

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("CoupledModels are immutable")

    @property
    def models(self) -> tuple[CPTensor, ...]:
        """The models in a plain tuple."""
        return tuple(self)

    @property
    def rank(self) -> int:
        """The number of components."""
        return self[0].rank

    @property
    def mode_names(self) -> tuple[str, ...]:
        """The distinct modes, in the order in which they first appear. That numbers them."""
        return tuple(dict.fromkeys(name for names in self.modes for name in names))

    @property
    def nbytes(self) -> int:
        """The bytes of all models' arrays, as a file holds them."""
        return sum(model.nbytes for model in self)

    def to(self, *targets: Any, **options: Any) -> Self:
        """Move every model, as `CPTensor.to` does."""
        return self._with(model.to(*targets, **options) for model in self)

    def detach(self) -> Self:
        """Return the models outside any autograd graph."""
        return self._with(model.detach() for model in self)

    def _with(self, models: Iterable[CPTensor]) -> Self:
        return type(self)(models, self.modes, self.gains, self.noise, self.info)

    def transform(self, tensors: Any, mode: int | str = 0, *, mask: Any = None) -> Array:
        """Return the rows of a mode's factor for new samples, from all that was measured on them.

        Args:
            tensors: New data for each input, or None where there is none. Labelled samples are
                joined as in the fit, and their rows are in the order in which they first appear.
            mode: The mode of the samples, by name or by its place in `mode_names`.
            mask: For each input, None or where it is observed.
        """
        return fit_rows(self, tensors, mode, mask)

    def _as_cp(self) -> CPTensor:
        """The components in a CP model with all distinct modes, and their norms over all inputs."""
        found = {
            name: (model.factors[k], model.mode_labels and model.mode_labels[k])
            for model, names in zip(self, self.modes, strict=True)
            for k, name in enumerate(names)
        }
        factors, labels = zip(*found.values(), strict=True)
        squares = sum((m.weights * gain) ** 2 for m, gain in zip(self, self.gains, strict=True))
        known = Labels.of(found, labels, [factor.shape[0] for factor in factors])
        return CPTensor(squares**0.5, factors, **known._asdict())
