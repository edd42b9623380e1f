"""The losses of `gcp`: how far an entry m of a model is from a datum x.

See Hong, Kolda and Duersch, "Generalized Canonical Polyadic Tensor Decomposition" (2020).

Example:
    >>> import numpy as np, nmode
    >>> nmode.losses.Huber(threshold=1).evaluate(np, np.zeros(2), np.array([0.5, 3]))[0]
    array([0.25, 5.  ])
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import numpy as np

from nmode import checks
from nmode_backends import Array

__all__ = ["Bernoulli", "Gamma", "Huber", "Loss", "NegativeBinomial", "Poisson"]

# Beyond these log-odds a probability is 0 or 1 to the last digit, and exp does not yet overflow.
_CERTAIN = 40.0
# At this many standard deviations, Huber's loss has 95% of the efficiency of least squares.
_HUBER = 1.345
_DEVIATIONS_PER_MEDIAN = 1.4826
# Keeps the threshold of a nearly exact fit above the rounding of single precision.
_LEAST_THRESHOLD = 1e-5


class Loss(ABC):
    """A loss for `gcp`. Subclass it, and write `evaluate`.

    Methods get the namespace `xp` of the data, and work entry by entry on arrays of one shape.

    Attributes:
        nonnegative: Whether the model must be positive, so that all factors are non-negative.
        domain: What `accepts` asks of the data, in words.

    Example:
        >>> import numpy as np, nmode
        >>> class Cauchy(nmode.Loss):
        ...     def evaluate(self, xp, x, m):
        ...         return xp.log1p((m - x) ** 2), 2 * (m - x) / (1 + (m - x) ** 2)
        >>> x = np.ones((5, 5, 5))
        >>> x[0, 0, 0] = 50
        >>> round(float(nmode.gcp(x, 1, Cauchy())[0, 0, 0]), 1)
        1.0
    """

    nonnegative: ClassVar[bool] = False
    domain: ClassVar[str] = "numbers"

    @abstractmethod
    def evaluate(self, xp: Any, x: Array, m: Array) -> tuple[Array, Array]:
        """The deviance, which is zero for a perfect fit, and its derivative with respect to m."""

    def curvature(self, xp: Any, x: Array, m: Array) -> Array:
        """About the second derivative, and not negative. It affects only the speed of a fit."""
        step = 1e-2 * (xp.abs(m) + xp.mean(xp.abs(m))) + _tiny(xp, m)
        return xp.abs(self.evaluate(xp, x, m + step)[1] - self.evaluate(xp, x, m)[1]) / step

    def accepts(self, xp: Any, x: Array) -> Array:
        """Where the data is in the loss's domain."""
        return xp.isfinite(x)

    def mean(self, xp: Any, m: Array) -> Array:
        """What the model's entries predict for the data."""
        return m

    def link(self, xp: Any, mean: Array) -> Array:
        """The inverse of `mean`."""
        return mean

    @property
    def _has_link(self) -> bool:
        return type(self).mean is not Loss.mean

    @property
    def _is_open(self) -> bool:
        """Whether a parameter was left for the fit to estimate."""
        return False

    def _estimated(self, x: np.ndarray, m: np.ndarray, weights: np.ndarray) -> "Loss":
        """The loss with the parameter that suits this sample of data and model."""
        return self

    def _noise(self, deviance: float, count: int) -> float:
        """The part of the deviance of `count` entries that is due to ordinary noise."""
        return deviance


@dataclass(frozen=True)
class Poisson(Loss):
    """Counts whose rates are m, with the deviance 2 (x log(x/m) − x + m)."""

    nonnegative, domain = True, "counts, which are not negative"

    def evaluate(self, xp: Any, x: Array, m: Array) -> tuple[Array, Array]:
        logs, ratio = self._logs_and_ratios(xp, x, m)
        return 2 * (logs - x + m), 2 - 2 * ratio

    @staticmethod
    def _logs_and_ratios(xp: Any, x: Array, m: Array) -> tuple[Array, Array]:
        """x log(x/m) and x/m, which are zero where x is."""
        ratio = x / (m + _tiny(xp, m))
        logs = xp.log(ratio + _tiny(xp, m))
        logs *= x
        return logs, ratio

    def curvature(self, xp: Any, x: Array, m: Array) -> Array:
        return 2 * x / (m + _tiny(xp, m)) ** 2

    def accepts(self, xp: Any, x: Array) -> Array:
        return x >= 0


@dataclass(frozen=True)
class Bernoulli(Loss):
    """Zeros and ones whose log-odds are m, with the deviance 2 (log(1 + exp(m)) − x m)."""

    domain = "0 or 1"

    def evaluate(self, xp: Any, x: Array, m: Array) -> tuple[Array, Array]:
        slope = xp.exp(xp.clip(m, -_CERTAIN, _CERTAIN))
        total = 1 + slope
        slope /= total  # in place, since fewer arrays stay in cache
        slope -= x
        slope *= 2
        deviance = xp.maximum(xp.log(total), m)
        deviance -= x * m
        deviance *= 2
        return deviance, slope

    def curvature(self, xp: Any, x: Array, m: Array) -> Array:
        odds = xp.exp(xp.clip(m, -_CERTAIN, _CERTAIN))
        return 2 * odds / (1 + odds) ** 2

    def accepts(self, xp: Any, x: Array) -> Array:
        return (x == 0) | (x == 1)

    def mean(self, xp: Any, m: Array) -> Array:
        return 1 / (1 + xp.exp(xp.clip(-m, max=2 * _CERTAIN)))

    def link(self, xp: Any, mean: Array) -> Array:
        mean = xp.clip(mean, 1e-15, 1 - 1e-6)
        return xp.log(mean / (1 - mean))


@dataclass(frozen=True)
class Gamma(Loss):
    """Positive data whose noise grows as its means m, with the deviance 2 (x/m − 1 − log(x/m))."""

    nonnegative, domain = True, "positive numbers"

    def evaluate(self, xp: Any, x: Array, m: Array) -> tuple[Array, Array]:
        m = m + _tiny(xp, m)
        ratio = x / m
        return 2 * (ratio - 1 - xp.log(ratio)), 2 * (1 - ratio) / m

    def curvature(self, xp: Any, x: Array, m: Array) -> Array:
        return 2 / (m + _tiny(xp, m)) ** 2

    def accepts(self, xp: Any, x: Array) -> Array:
        return x > 0


@dataclass(frozen=True)
class NegativeBinomial(Loss):
    """Counts with the means m and the variances m + dispersion · m².

    With k = 1 / dispersion, the deviance is 2 (x log(x/m) − (x + k) log((x + k) / (m + k))).

    Args:
        dispersion: A positive number. By default the fit finds the most likely one.
    """

    dispersion: float | None = None
    nonnegative, domain = True, Poisson.domain

    def __post_init__(self) -> None:
        _check_parameter(self.dispersion, "dispersion")

    def evaluate(self, xp: Any, x: Array, m: Array) -> tuple[Array, Array]:
        k = 1 / (self.dispersion or 1)
        (logs, ratio), both = Poisson._logs_and_ratios(xp, x, m), m + k
        total = (x + k) / both
        # With what rounding took from the total, this is as exact as log1p and far quicker.
        spread = xp.log(total) + ((x - m) / both - (total - 1)) / xp.clip(total, min=1.0)
        return 2 * (logs - (x + k) * spread), 2 * (total - ratio)

    def curvature(self, xp: Any, x: Array, m: Array) -> Array:
        return Poisson().curvature(xp, x, m) / (1 + (self.dispersion or 1) * m)

    def accepts(self, xp: Any, x: Array) -> Array:
        return x >= 0

    @property
    def _is_open(self) -> bool:
        return self.dispersion is None

    def _estimated(self, x: np.ndarray, m: np.ndarray, weights: np.ndarray) -> "Loss":
        counts, places = np.unique(x, return_inverse=True)
        shares, log_gamma = np.bincount(places, weights), np.vectorize(math.lgamma)

        @cache
        def likelihood(log_dispersion: float) -> float:
            k = math.exp(-log_dispersion)
            rising = log_gamma(counts + k) - math.lgamma(k) - counts * math.log(k)
            return float(shares @ rising - weights @ ((x + k) * np.log1p(m / k)))

        best, step = 0.0, 8.0  # from 1e-7 to 1e7, to 0.4%
        for _ in range(12):
            best, step = max((best - step, best, best + step), key=likelihood), step / 2
        return NegativeBinomial(math.exp(best))


@dataclass(frozen=True)
class Huber(Loss):
    """Values m among outliers: the deviance is r² up to |r| = threshold, and then grows linearly.

    Args:
        threshold: A positive number, in the units of the data. By default it is 1.345 standard
            deviations of the residuals r = x − m, as estimated from their median size.
    """

    threshold: float | None = None

    def __post_init__(self) -> None:
        _check_parameter(self.threshold, "threshold")

    def evaluate(self, xp: Any, x: Array, m: Array) -> tuple[Array, Array]:
        residual, threshold = m - x, self.threshold or math.inf
        clipped = xp.clip(residual, -threshold, threshold)
        return clipped * (2 * residual - clipped), 2 * clipped

    def curvature(self, xp: Any, x: Array, m: Array) -> Array:
        return 2 / xp.clip(xp.abs(m - x) / (self.threshold or math.inf), min=1.0)

    @property
    def _is_open(self) -> bool:
        return self.threshold is None

    def _noise(self, deviance: float, count: int) -> float:
        return min(deviance, count * ((self.threshold or math.inf) / _HUBER) ** 2)

    def _estimated(self, x: np.ndarray, m: np.ndarray, weights: np.ndarray) -> "Loss":
        if not x.any():
            return Huber(1.0)
        # Where most of the data is zero, its residuals there say nothing of the noise.
        x, m = x[x != 0], m[x != 0]
        deviation = _DEVIATIONS_PER_MEDIAN * np.median(np.abs(x - m))
        return Huber(float(max(_HUBER * deviation, _LEAST_THRESHOLD * np.median(np.abs(x)))))


@dataclass(frozen=True)
class UnsavedLoss(Loss):
    """What a file keeps of a user's own loss."""

    name: str

    def evaluate(self, xp: Any, x: Array, m: Array) -> tuple[Array, Array]:
        raise ValueError(
            f"files hold no code, so this loaded model cannot evaluate its loss {self.name}; "
            "fit the new data with it, from this model and with the other modes fixed"
        )


LOSSES: dict[str, type[Loss]] = {
    "poisson": Poisson,
    "bernoulli": Bernoulli,
    "gamma": Gamma,
    "negative_binomial": NegativeBinomial,
    "huber": Huber,
}


def checked_loss(loss: Any) -> Loss:
    """The loss that a user's name or object stands for."""
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, str) and loss in LOSSES:
        return LOSSES[loss]()
    error = ValueError if isinstance(loss, str) else TypeError
    raise error(f"loss must be one of {tuple(LOSSES)} or an instance of nmode.Loss, got {loss!r}")


def _check_parameter(value: Any, name: str) -> None:
    if value is not None and not 0 < checks.non_negative(value, name) < math.inf:
        raise ValueError(f"{name} must be a positive number or None, got {value!r}")


def _tiny(xp: Any, like: Array) -> float:
    """A number that changes no ordinary sum, and whose square does not underflow."""
    return float(xp.finfo(like.dtype).smallest_normal ** 0.4)
