"""The data of a generalized fit, and sums of a loss over its entries.

Factors are rank-first, (R, I_n), carry the weights, and are in the units of the data.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from nmode.algebra.arrays import block_entries, blocks, inverse_order
from nmode.algebra.mttkrp import DimensionTree
from nmode.losses import Loss, Poisson
from nmode.models.cp import CPTensor
from nmode.operands.pairs import ComponentPairs
from nmode_backends import Array, Backend, DType

# From data and model, for each entry: a number to add up, and one to contract. Either may be None.
Entrywise = Callable[[Array, Array], tuple[Array | None, Array | None]]
# Parameters of a loss are estimated from at most this many zeros, and as many other entries.
_SAMPLE = 2**13
# Single precision is used from this many entries on, for data whose size is within this range.
_WORTH_SINGLE, _SINGLE_RANGE = 2**15, 1e6


class Term(ABC):
    """Entries x with weights w, and the deviance Σ w · loss(x, m) of a CP model m."""

    is_complete = False  # whether every cell counts, and once

    def __init__(self, backend: Backend, shape: Sequence[int], x: Array, weights: Any) -> None:
        self.backend, self.xp, self.shape = backend, backend.xp, tuple(shape)
        self.x, self.weights, self.dtype, self.device = x, weights, x.dtype, x.device
        self.blocks = blocks(x.shape, block_entries(backend, x))
        self.wide = backend.widest_float(x.device)

    def sums(
        self, function: Entrywise, factors: Sequence[Array], vectors: Any = (), modes: Any = ()
    ) -> tuple[Array, list[Array]]:
        """The weighted sum of one result of `function`, and MTTKRPs of the other with `vectors`."""
        held = self._cast(factors, self.x.dtype)
        vectors = held if vectors is factors else self._cast(vectors, self.x.dtype)
        total, parts = self._sums(function, held, vectors, modes)
        return total, self._cast(parts, self.dtype)

    @abstractmethod
    def _sums(
        self, function: Entrywise, factors: list[Array], vectors: list[Array], modes: Sequence[int]
    ) -> tuple[Array, list[Array]]:
        """The same in the precision of `x`."""

    @abstractmethod
    def coords(self, places: np.ndarray) -> Array:
        """Those of some places in the flattened `x`."""

    @cached_property
    def sample(self) -> tuple[Array, np.ndarray, np.ndarray]:
        """The coordinates of some entries, and on the host their data and what each stands for."""
        x, rng = self.backend.to_numpy(self.x).ravel(), np.random.default_rng(0)
        weights = None if self.weights is None else self.backend.to_numpy(self.weights).ravel()
        seen = True if weights is None else weights > 0
        strata = [np.flatnonzero(seen & part) for part in (x != 0, x == 0)]
        parts = [rng.choice(part, min(len(part), _SAMPLE), replace=False) for part in strata]
        pairs, places = zip(strata, parts, strict=True), np.concatenate(parts)
        shares = np.concatenate([np.full(len(p), len(whole) / (len(p) or 1)) for whole, p in pairs])
        shares = shares if weights is None else shares * weights[places]
        return self.coords(places), x[places].astype(np.float64), shares

    @cached_property
    def rough(self) -> "Term":
        """The term with its entries in single precision, where that is safe and twice as quick."""
        if self.dtype != self.xp.float64 or math.prod(self.x.shape) < _WORTH_SINGLE:
            return self
        sizes = self.total(lambda x, m: self.xp.abs(x)) / math.prod(self.shape)
        return self.held_in(self.xp.float32) if 1 / _SINGLE_RANGE < sizes < _SINGLE_RANGE else self

    def held_in(self, dtype: DType) -> "Term":
        """The term with its entries and losses in another precision than the factors."""
        other = copy.copy(self)
        other.x, other.weights = self._cast([self.x, self.weights], dtype)
        return other

    @cached_property
    def mass(self) -> float:
        """The weighted sum of the entries."""
        return self.total(lambda x, m: x)

    @cached_property
    def nonzeros(self) -> float:
        """The total weight of the entries that are not zero."""
        return self.total(lambda x, m: self.xp.astype(x != 0, x.dtype))

    def estimated(self, loss: Loss, factors: Sequence[Array]) -> Loss:
        """The loss with the parameter that suits this model, if the user left one open."""
        return loss._estimated(*self.sampled(factors)) if loss._is_open else loss

    def sampled(self, factors: Sequence[Array]) -> tuple[np.ndarray, np.ndarray, Any]:
        """The data, the model and the weights at the cells of `sample`, on the host."""
        coords, x, weights = self.sample
        m = CPTensor(None, [rows.mT for rows in factors]).entries(coords)
        return x, self.backend.to_numpy(m).astype(np.float64), weights

    def gradients(
        self, loss: Loss, factors: Sequence[Array], modes: Sequence[int] = ()
    ) -> tuple[Array, list[Array]]:
        """The deviance, and its gradients with respect to the factors of `modes`."""
        xp = self.xp
        if not (self.is_complete and type(loss) is Poisson):
            return self.sums(partial(loss.evaluate, xp), factors, factors, modes)
        # The rest of the deviance is linear in m, and follows from the sums of the factors. So
        # zeros need not be visited (Chi and Kolda, 2012).
        logs, ratios = self.sums(partial(loss._logs_and_ratios, xp), factors, factors, modes)
        sums = (
            xp.sum(rows, axis=-1, dtype=self.wide) for rows in self._cast(factors, self.x.dtype)
        )
        deviance = 2 * xp.abs(logs - self.mass + xp.sum(math.prod(sums)))
        pairs = zip(self.exposures(factors, modes), ratios, strict=True)
        return deviance, [2 * (exposure - ratio) for exposure, ratio in pairs]

    def curvatures(self, loss: Loss, factors: Sequence[Array], modes: Sequence[int]) -> list[Array]:
        """About the Hessian of each row of `modes`, as (I_n, R, R): weighted normal matrices."""
        pairs = ComponentPairs(self.backend)
        products = pairs.products(factors, modes[0] if len(modes) == 1 else -1)

        def curvature(x: Array, m: Array) -> tuple[None, Array]:
            return None, loss.curvature(self.xp, x, m)

        return [pairs.matrices(part) for part in self.sums(curvature, factors, products, modes)[1]]

    def slice_deviances(self, loss: Loss, factors: Sequence[Array], mode: int) -> Array:
        """The deviance of each slice along a mode, as (1, I_n)."""

        def deviance(x: Array, m: Array) -> tuple[None, Array]:
            return None, loss.evaluate(self.xp, x, m)[0]

        return self.sums(deviance, factors, self.ones(), [mode])[1][0]

    def exposures(self, factors: Sequence[Array], modes: Sequence[int]) -> list[Array]:
        """The gradients of Σ w · m."""
        if self.is_complete:
            sums = [self.xp.sum(rows, axis=-1, keepdims=True) for rows in factors]
            return [math.prod(sums[:n] + sums[n + 1 :]) for n in modes]
        return self.sums(lambda x, m: (None, self.xp.ones_like(m)), factors, factors, modes)[1]

    def total(self, function: Callable[[Array, Array], Array], factors: Any = None) -> float:
        """Σ w · function(x, m) over the entries that are held, by default for a model of ones."""
        return float(self.sums(lambda x, m: (function(x, m), None), factors or self.ones())[0])

    def ones(self) -> list[Array]:
        """The factors of a tensor of ones."""
        return [self.xp.ones((1, n), dtype=self.dtype, device=self.device) for n in self.shape]

    def _applied(self, function: Entrywise, m: Array, block: Any) -> tuple[Any, Array | None]:
        """One result's weighted sum and the other's weighted entries, for a block of the data."""
        terms, coefficients = (
            result if result is None or self.weights is None else result * self.weights[block]
            for result in function(self.x[block], m)
        )
        return 0.0 if terms is None else self.xp.sum(terms, dtype=self.wide), coefficients

    def _cast(self, arrays: Sequence[Array | None], dtype: DType) -> list[Array]:
        return [a if a is None else self.xp.astype(a, dtype, copy=False) for a in arrays]


class DenseTerm(Term):
    """A dense tensor, which is read a block at a time.

    Args:
        x: The entries in C order, with any value of the loss's domain in the holes.
        weights: None, or an array like `x` that is zero in the holes.
        order: The mode that each axis of `x` stands for.
    """

    def __init__(self, backend: Backend, x: Array, weights: Any, order: Sequence[int]) -> None:
        super().__init__(backend, [x.shape[axis] for axis in inverse_order(order)], x, weights)
        self.order, self.is_complete = tuple(order), weights is None

    def _sums(
        self, function: Entrywise, factors: list[Array], vectors: list[Array], modes: Sequence[int]
    ) -> tuple[Array, list[Array]]:
        xp, axes, total = self.xp, inverse_order(self.order), 0.0
        parts: list[dict[int, Array]] = [defaultdict(float) for _ in modes]
        ones = xp.ones_like(factors[0][:, 0])
        for block in self.blocks:
            rows = [factors[n][:, cut].mT for n, cut in zip(self.order, block, strict=True)]
            terms, coefficients = self._applied(function, CPTensor._of(ones, rows)._dense(), block)
            total = total + terms
            if modes:
                tree = DimensionTree(xp, coefficients, self.order)
                cut = [v if v is None else v[:, block[axes[n]]] for n, v in enumerate(vectors)]
                for mode, part in zip(modes, parts, strict=True):
                    part[block[axes[mode]].start] += tree.mttkrp(cut, mode)
        return total, [xp.concat(list(part.values()), axis=-1) for part in parts]

    def coords(self, places: np.ndarray) -> Array:
        stored = np.stack(np.unravel_index(places, self.x.shape))
        return self.backend.from_numpy(stored[list(inverse_order(self.order))], self.device)
