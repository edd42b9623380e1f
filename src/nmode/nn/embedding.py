"""Factorized embeddings: what they share, and the one of low rank."""

from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional

from nmode import checks
from nmode.nn.base import FactorizedLayer, filled
from nmode.nn.channels import requested_fit
from nmode.nn.linear import plain_linear
from nmode_backends import Device, DType


class FactorizedEmbedding(FactorizedLayer):
    """A stand-in for `torch.nn.Embedding`."""

    replaces = (nn.Embedding,)
    _conditions = " and without max_norm, sparse and scale_grad_by_freq"

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None) -> None:
        super().__init__()
        self.num_embeddings = checks.integer(num_embeddings, "num_embeddings", 1)
        self.embedding_dim = checks.integer(embedding_dim, "embedding_dim", 1)
        self.padding_idx = padding_idx
        if padding_idx is not None:
            self.padding_idx = checks.index(padding_idx, self.num_embeddings, 0, "padding_idx")

    @classmethod
    def stands_for(cls, module: Any) -> bool:
        if not super().stands_for(module):
            return False
        return module.max_norm is None and not (module.sparse or module.scale_grad_by_freq)

    @property
    def _weight_shape(self) -> tuple[int, ...]:
        return self.num_embeddings, self.embedding_dim

    def _dense(self, weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Module:
        rows, width = weight.shape
        return filled(nn.Embedding(rows, width, self.padding_idx, device="meta"), weight)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}, {self._summary()}{padding}"


class LowRankEmbedding(FactorizedEmbedding):
    """`torch.nn.Embedding` whose row i is `out_factor[i] @ core`.

    A fresh table has entries of variance 1, as a dense one has. The row `padding_idx` of
    `out_factor` starts at zero and gets no gradient.

    Attributes:
        core: (rank, embedding_dim).
        out_factor: (num_embeddings, rank).

    Example:
        >>> import torch, nmode.nn
        >>> layer = nmode.nn.LowRankEmbedding(1000, 64, rank=8)
        >>> layer(torch.tensor([[3, 1, 4]])).shape
        torch.Size([1, 3, 64])
    """

    core: nn.Parameter
    out_factor: nn.Parameter

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        rank: int,
        padding_idx: int | None = None,
        *,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx)
        rows, width = self._weight_shape
        self.rank = min(checks.integer(rank, "rank", 1), rows, width)
        self.ranks = self.rank, None
        shapes = {"core": (self.rank, width), "out_factor": (rows, self.rank)}
        self._create(shapes, None, device, dtype)

    def _draw_factors(self) -> None:
        nn.init.normal_(self.core, std=self.rank**-0.5)
        nn.init.normal_(self.out_factor)
        if self.padding_idx is not None:
            nn.init.zeros_(self.out_factor[self.padding_idx])

    @classmethod
    def from_module(
        cls, embedding: nn.Embedding, rank: int | None = None, *, max_error: float | None = None
    ) -> Self:
        """Approximate a trained table by the truncated singular value decomposition.

        Args:
            embedding: One without `max_norm`, `sparse` and `scale_grad_by_freq`.
            rank: The rank; with `max_error`, an upper bound on it.
            max_error: The largest relative error of the table. The lowest such rank is taken.

        Example:
            >>> import torch, nmode.nn
            >>> embedding = torch.nn.Embedding.from_pretrained(torch.ones(50, 8))
            >>> nmode.nn.LowRankEmbedding.from_module(embedding, max_error=0.01).rank
            1
        """
        weight = cls._checked_weight(embedding, "embedding")
        rank = None if rank is None else checks.integer(rank, "rank", 1)
        return cls.holding(embedding, *requested_fit(weight, rank, max_error))

    @classmethod
    def _build(cls, dense: Any, ranks: Any, bias: bool) -> Self:
        sizes = dense.num_embeddings, dense.embedding_dim
        return cls(*sizes, ranks[0], dense.padding_idx, device="meta")

    def _product(self) -> torch.Tensor:
        return self.out_factor @ self.core

    def _steps(self) -> list[nn.Module]:
        return [self._dense(self.out_factor, None), plain_linear(self.core.mT, None)]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functional.embedding(input, self.out_factor, self.padding_idx) @ self.core
