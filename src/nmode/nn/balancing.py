"""Balanced truncation of a weight's channel modes (Moore 1981), from a layer's Gramians.

Let a signal have the covariance C, and let H measure the harm of an error in it. With H = L Lᵀ and
Lᵀ C L = U diag(λ) Uᵀ, the best map of rank r is the projector L⁻ᵀ U_r U_rᵀ Lᵀ, and its harm is the
sum of the other λ. Applied to the outputs or the inputs of a linear layer, it gives one weight:
the best one under the Kronecker product of both metrics. So the narrower side is enough.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from nmode.nn.budget import Ranks
from nmode.nn.calibration import widened
from nmode.nn.channels import Factorization
from nmode.nn.gramians import Gramians, Moments

# The least share of a covariance that comes from taking the channels as uncorrelated.
_SHRINKAGE = 0.01
# The share of an embedding's covariance from all its rows. Calibration meets few words, and may
# meet only the first positions.
_UNSEEN_ROWS = 0.5
# Added to the diagonal of H, relative to it, so that float32 sums have a Cholesky factor.
_JITTER = 1e-5


class Term(NamedTuple):
    """The harm tr(H E C Eᵀ) that one layer suffers when a signal is multiplied by I - E."""

    covariance: torch.Tensor
    metric: torch.Tensor


class Basis(NamedTuple):
    """The projector of rank r is `decoder[..., :r] @ encoder[:, :r]`, and loses `losses[r - 1]`."""

    decoder: torch.Tensor
    encoder: torch.Tensor
    losses: np.ndarray


def modes_to_balance(weight: torch.Tensor, is_table: bool) -> tuple[int, ...]:
    """The channel modes that get a basis: both of a spatial kernel, and otherwise the narrower."""
    _, outputs, inputs, *kernel = weight.shape
    if math.prod(kernel) > 1:
        return 0, 1
    return (1,) if is_table or inputs < outputs else (0,)


class BalancedWeight:
    """A weight with its bases, from which a fit at any ranks takes only products.

    Args:
        weight: (groups, outputs, inputs, *kernel).
        layers: Those that have this weight, each with its Gramians.
        is_table: Whether it is an embedding's.
        max_rank: The most columns of a basis that will be asked for.

    Attributes:
        adds_bias: Whether a fit has a bias that the layer lacks.
    """

    def __init__(
        self,
        weight: torch.Tensor,
        layers: Sequence[tuple[Any, Gramians]],
        is_table: bool,
        max_rank: int,
    ) -> None:
        self.weight, self.bias = weight, getattr(layers[0][0], "bias", None)
        self.bases, self.means = {}, {}
        for mode in modes_to_balance(weight, is_table):
            # A bias can make up for the mean, but not where a convolution pads with zeros.
            centred = not is_table and (mode == 0 or weight.ndim == 3)
            if centred:
                self.means[mode] = layers[0][1].signals[mode].mean.mT
            terms = [
                _table_term(widened(weight), gramians)
                if isinstance(layer, nn.Embedding)
                else _term(widened(weight), gramians, mode, centred)
                for layer, gramians in layers
            ]
            decoder, encoder, losses = _balance(terms)
            kept = decoder[..., :max_rank], encoder[:, :max_rank]
            decoder, encoder = (part.to(weight.dtype, copy=True) for part in kept)
            self.bases[mode] = Basis(decoder, encoder, losses[:max_rank])
        self.adds_bias = bool(self.means) and self.bias is None

    @property
    def nbytes(self) -> int:
        """The memory of the bases."""
        return sum(2 * basis.decoder.nbytes for basis in self.bases.values())

    def losses(self) -> np.ndarray:
        """The harm at each pair of ranks, as a table. That of two modes is taken to add up."""
        tails = [np.r_[self.bases[m].losses if m in self.bases else [], 0.0] for m in range(2)]
        table: np.ndarray = np.add.outer(*tails)
        if len(self.bases) == 1:
            return table.reshape(-1, 1) if self.weight.ndim == 3 else table
        rows, columns = (np.r_[1 : len(tail), 0] for tail in tails)
        taps = math.prod(self.weight.shape[3:])
        # A layer lowers a rank that the other modes cannot fill.
        idle = rows[:, None] > taps * np.where(columns, columns, self.weight.shape[2])
        idle |= columns > taps * np.where(rows, rows, self.weight.shape[1])[:, None]
        return np.where(idle, np.inf, table)

    def fit(self, ranks: Ranks) -> Factorization:
        """The factors and the bias at these ranks."""
        by_mode = {mode: rank for mode, rank in enumerate(ranks) if rank}
        if len(self.bases) == 1 and by_mode:
            by_mode = dict.fromkeys(self.bases, min(by_mode.values()))
        core, factors = widened(self.weight), {}
        bias: Any = 0 if self.bias is None else widened(self.bias).view(len(core), -1, 1)
        for mode, rank in by_mode.items():
            decoder = widened(self.bases[mode].decoder[..., :rank])
            encoder = widened(self.bases[mode].encoder[:, :rank])
            if mode in self.means:
                mean = self.means[mode] - (0 if mode else bias)
                lost = mean - decoder @ (encoder @ mean)
                factors["bias"] = bias + (core @ lost if mode else lost)
            if mode == 0:
                core = torch.einsum("gro,goi...->gri...", encoder, core)
                factors["out_factor"] = decoder
            else:
                core = torch.einsum("goi...,gir->gor...", core, decoder)
                factors["in_factor"] = encoder
        if self.weight.ndim > 3:
            return (by_mode.get(0), by_mode.get(1)), {**factors, "core": core}
        if "in_factor" in factors:  # a linear layer has two matrices, whichever side was cut
            core, factors["out_factor"] = factors.pop("in_factor"), core
        return (core.shape[1], None), {**factors, "core": core}


def _term(weight: torch.Tensor, gramians: Gramians, mode: int, centred: bool) -> Term:
    """The Gramians at one side of a linear layer or convolution, shrunk towards uncorrelated ones.

    What has passed through the weight is shrunk before it, so that a low rank stays exact.
    """
    signal, gradient = gramians.signals[mode], gramians.gradients[mode]
    covariance, metric = signal.sums(centred) / signal.count, gradient.sums()
    if mode == 0:
        source = gramians.signals[1]
        prior = _through(weight, _diagonal(source, centred) / source.count)
        return Term(_shrunk(covariance, signal, prior), _shrunk(metric, gradient))
    prior = _through(weight.transpose(1, 2), _diagonal(gramians.gradients[0], False))
    return Term(_shrunk(covariance, signal), _shrunk(metric, gradient, prior))


def _table_term(weight: torch.Tensor, gramians: Gramians) -> Term:
    """An embedding's rows are multiplied from the right, so its Gramians swap their parts."""
    signal, gradient = gramians.signals[0], gramians.gradients[0]
    rows = torch.lerp(
        signal.sums() / signal.count, weight.mT @ weight / weight.shape[1], _UNSEEN_ROWS
    )
    return Term(_shrunk(gradient.sums(), gradient), rows)


def _diagonal(moments: Moments, centred: bool) -> torch.Tensor:
    sums = moments.sums(centred)
    return sums.diagonal(dim1=1, dim2=2) if moments.full else sums[:, 0]


def _through(weight: torch.Tensor, variances: torch.Tensor) -> torch.Tensor:
    """The covariance of mode 0, for independent entries along mode 1 and the kernel."""
    scaled = (weight.reshape(*weight.shape[:3], -1) * variances.sqrt()[:, None, :, None]).flatten(2)
    return scaled @ scaled.mT


def _shrunk(matrix: torch.Tensor, seen: Moments, prior: torch.Tensor | None = None) -> torch.Tensor:
    """Lean on the prior, by default the diagonal, the more the fewer vectors were seen."""
    prior = torch.diag_embed(matrix.diagonal(dim1=1, dim2=2)) if prior is None else prior
    width = matrix.shape[-1]
    return torch.lerp(matrix, prior, max(_SHRINKAGE, (width / (width + seen.count)) ** 2))


def _balance(terms: Sequence[Term]) -> Basis:
    """The basis that suits one term exactly, or the sums of several with metrics of one size."""
    terms = [_normalized(term) for term in terms]
    covariance, metric = (torch.stack(parts).sum(0) for parts in zip(*terms, strict=True))
    diagonal = metric.diagonal(dim1=1, dim2=2)
    diagonal += _JITTER * (diagonal + _JITTER / diagonal.shape[-1])
    root, failed = torch.linalg.cholesky_ex(metric)
    while failed.any():  # rounding in many sums can outweigh the jitter
        diagonal *= 1.01
        root, failed = torch.linalg.cholesky_ex(metric)
    harms, vectors = (part.flip(-1) for part in torch.linalg.eigh(root.mT @ covariance @ root))
    decoder = torch.linalg.solve_triangular(root.mT, vectors, upper=True)
    lengths = decoder.norm(dim=1, keepdim=True)
    decoder, encoder = decoder / lengths, (root @ vectors * lengths).mT
    if len(terms) == 1:
        tails = harms.clamp(min=0).sum(0).flip(0).cumsum(0)
    else:
        pairs = [(encoder @ c @ encoder.mT) * (decoder.mT @ h @ decoder) for c, h in terms]
        tails = torch.stack(pairs).sum((0, 1)).flip(0, 1).cumsum(0).cumsum(1).diagonal()
    return Basis(decoder, encoder, np.r_[tails.flip(0)[1:].cpu().numpy(), 0.0])


def _normalized(term: Term) -> Term:
    """The same harm, in float64 and with a metric of trace 1."""
    covariance, metric = (part.double() for part in term)
    trace = metric.diagonal(dim1=1, dim2=2).sum(-1)[:, None, None]
    return Term(covariance * trace, metric / torch.where(trace > 0, trace, 1))
