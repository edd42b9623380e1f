"""Layers whose weight is a tensor train (Novikov et al., 2015; Hrinchuk et al., 2020).

The row and the column of the weight are each written in digits, and core k has an axis for digit k
of both. The layers choose the bases of the digits.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional

from nmode import checks
from nmode.models.train import attainable, checked_ranks
from nmode.nn.base import FactorizedLayer
from nmode.nn.embedding import FactorizedEmbedding
from nmode.nn.linear import FactorizedLinear
from nmode.tt import tt_svd
from nmode_backends import Device, DType

# The most rows in the table of an embedding's first digits, if the number of indices is unknown.
_ROWS_IF_TRACED = 2048


class _TTLayer(FactorizedLayer):
    """The cores `core0`, `core1`, ..., each of shape (r, rows, columns, r')."""

    ranks: tuple[int, ...]
    _column_step = 1  # -1 if the longest digit of a column comes first

    def _create_cores(
        self, rank: Any, order: int, biases: int | None, device: Device, dtype: DType
    ) -> None:
        order = checks.integer(order, "order", 2)
        rows, columns = (_bases(size, order) for size in self._weight_shape)
        self.row_shape, self.column_shape = rows, columns[:: self._column_step]
        sizes = [a * b for a, b in zip(self.row_shape, self.column_shape, strict=True)]
        self.ranks = tuple(attainable(checked_ranks(rank, order), sizes))
        axes = (1, *self.ranks), self.row_shape, self.column_shape, (*self.ranks, 1)
        self._shapes = list(zip(*axes, strict=True))
        shapes = {f"core{n}": shape for n, shape in enumerate(self._shapes)}
        self._create({**shapes, "out_factor": None}, biases, device, dtype)

    @property
    def cores(self) -> list[torch.Tensor]:
        """The cores in their order."""
        return [getattr(self, name) for name in self._factor_names]

    def _draw_factors(self) -> None:
        variance = 1.0 if isinstance(self, FactorizedEmbedding) else 1 / (3 * self._weight_shape[1])
        for core in self.cores:
            nn.init.normal_(core, std=(variance ** (1 / len(self.cores)) / len(core)) ** 0.5)

    @classmethod
    def _approximating(cls, dense: Any, name: str, rank: Any, error: Any, order: int) -> Self:
        weight = cls._checked_weight(dense, name)[0]
        blank = cls._build(dense, (1,) * (checks.integer(order, "order", 2) - 1), False)
        rows, columns = blank.row_shape, blank.column_shape
        if rank is None and error is None:
            raise ValueError("give a rank, such as rank=16, or a target, such as max_error=0.1")
        padding = (0, math.prod(columns) - weight.shape[1], 0, math.prod(rows) - len(weight))
        digits = functional.pad(weight, padding).reshape(*rows, *columns)
        pairs = digits.permute([axis for n in range(order) for axis in (n, order + n)])
        sizes = [a * b for a, b in zip(rows, columns, strict=True)]
        train = tt_svd(pairs.reshape(sizes), rank, max_error=error, progress=False)
        cores = dict(zip(blank._factor_names, _balanced(train.cores), strict=True))
        return cls.holding(dense, train.ranks, cores)

    def _product(self) -> torch.Tensor:
        rows, columns = self._weight_shape
        return reduce(_joined, self.cores)[0, :rows, :columns, 0]

    def _steps(self) -> list[nn.Module]:
        return [self._dense(self._product(), self.bias)]

    def _summary(self) -> str:
        return f"ranks={self.ranks}, row_shape={self.row_shape}, column_shape={self.column_shape}"


class TTLinear(_TTLayer, FactorizedLinear):
    """`torch.nn.Linear` whose weight is a tensor train, which it applies a core at a time.

    Args:
        rank: One rank for all bonds, or one for each.
        order: The number of cores. Sizes without so many even factors are padded inside.

    Example:
        >>> import torch, nmode.nn
        >>> layer = nmode.nn.TTLinear(1024, 1000, rank=8)
        >>> layer(torch.ones(5, 1024)).shape, sum(core.numel() for core in layer.cores)
        (torch.Size([5, 1000]), 7040)
    """

    _column_step = -1

    def __init__(
        self,
        in_features: int,
        out_features: int,
        rank: int | Sequence[int],
        bias: bool = True,
        *,
        order: int = 3,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(in_features, out_features)
        self._create_cores(rank, order, self.out_features if bias else None, device, dtype)

    @classmethod
    def from_module(
        cls,
        linear: nn.Module,
        rank: int | Sequence[int] | None = None,
        *,
        max_error: float | None = None,
        order: int = 3,
    ) -> Self:
        """Approximate a trained layer by `tt_svd`, which takes `rank` and `max_error`.

        Example:
            >>> import torch, nmode.nn
            >>> linear = torch.nn.Linear(64, 27)
            >>> _ = torch.nn.init.ones_(linear.weight)
            >>> nmode.nn.TTLinear.from_module(linear, max_error=0.01).ranks
            (1, 1)
        """
        return cls._approximating(linear, "linear", rank, max_error, order)

    @classmethod
    def _build(cls, dense: Any, ranks: Any, bias: bool) -> Self:
        return cls(*cls._features(dense), ranks, bias, order=len(ranks) + 1, device="meta")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        is_plain = isinstance(input, torch.Tensor) and not torch._C._get_tracing_state()
        if is_plain and input.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"input must have {self.in_features} features, got shape {tuple(input.shape)}"
            )
        x, width = input.reshape(-1, self.in_features), math.prod(self.column_shape)
        count, done, padding = x.shape[0], 1, width - self.in_features
        # With the samples last, every step is a matmul on a view.
        x = (functional.pad(x, (0, padding)) if padding else x).mT
        for core, (rank, rows, columns, following) in zip(self.cores, self._shapes, strict=True):
            matrix = core.permute(1, 3, 0, 2).reshape(1, rows * following, rank * columns)
            width //= columns
            x = matrix.expand(done, -1, -1) @ x.reshape(done, rank * columns, width * count)
            done *= rows
        y = x.reshape(done, count)[: self.out_features].mT.contiguous()
        y = y if self.bias is None else y + self.bias.to(y.dtype)
        return y.reshape(input.shape[:-1] + (self.out_features,))  # noqa: RUF005, as fx needs


class TTEmbedding(_TTLayer, FactorizedEmbedding):
    """`torch.nn.Embedding` whose table is a tensor train, of which it builds only the rows in use.

    A fresh table has entries of variance 1. The row `padding_idx` is zero, and gives no gradient.

    Args:
        rank: One rank for all bonds, or one for each.
        order: The number of cores. Sizes without so many even factors are padded inside.

    Example:
        >>> import torch, nmode.nn
        >>> layer = nmode.nn.TTEmbedding(10**9, 64, rank=8)
        >>> layer(torch.tensor([[3, 1, 999_999_999]])).shape
        torch.Size([1, 3, 64])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        rank: int | Sequence[int],
        padding_idx: int | None = None,
        *,
        order: int = 3,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx)
        self._create_cores(rank, order, None, device, dtype)

    @classmethod
    def from_module(
        cls,
        embedding: nn.Embedding,
        rank: int | Sequence[int] | None = None,
        *,
        max_error: float | None = None,
        order: int = 3,
    ) -> Self:
        """Approximate a trained table by `tt_svd`, which takes `rank` and `max_error`.

        Example:
            >>> import torch, nmode.nn
            >>> embedding = torch.nn.Embedding.from_pretrained(torch.ones(125, 8))
            >>> nmode.nn.TTEmbedding.from_module(embedding, max_error=0.01).ranks
            (1, 1)
        """
        layer = cls._approximating(embedding, "embedding", rank, max_error, order)
        if layer.padding_idx is not None and embedding.weight[layer.padding_idx].any():
            layer.padding_idx = None  # a row that was trained or tied is one like any other
        return layer

    @classmethod
    def _build(cls, dense: Any, ranks: Any, bias: bool) -> Self:
        sizes = dense.num_embeddings, dense.embedding_dim
        return cls(*sizes, ranks, dense.padding_idx, order=len(ranks) + 1, device="meta")

    def _product(self) -> torch.Tensor:
        table = super()._product()
        return self._without_padding(table, torch.arange(len(table), device=table.device))

    def _without_padding(self, rows: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        if self.padding_idx is None:
            return rows
        return rows.masked_fill((indices == self.padding_idx)[:, None], 0)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        indices, cores, bases = input.reshape(-1), self.cores, self.row_shape
        count, joined = indices.shape[0], 1
        # A table for the first digits costs less than their product for each index. A compiler's
        # count is no int, and gets one graph for all.
        most = 4 * count if type(count) is int else _ROWS_IF_TRACED
        while joined < len(bases) - 1 and math.prod(bases[: joined + 1]) <= most:
            joined += 1
        place = math.prod(bases[joined:])
        # An index in the padding is made one that torch refuses, with no read from the device.
        leading = torch.where(indices < self.num_embeddings, indices // place, -1)
        rows = reduce(_joined, cores[:joined])[0].index_select(0, leading)
        for core, shape in zip(cores[joined:], self._shapes[joined:], strict=True):
            rank, size, columns, following = shape
            place //= size
            matrices = core.movedim(1, 0).reshape(size, rank, columns * following).contiguous()
            product = rows @ matrices.index_select(0, indices // place % size)
            rows = product.reshape(count, rows.shape[1] * columns, following)
        rows = self._without_padding(rows.flatten(1)[:, : self.embedding_dim], indices)
        return rows.reshape(input.shape + (self.embedding_dim,)).contiguous()  # noqa: RUF005


def _joined(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Two adjacent cores as one."""
    product: torch.Tensor = torch.tensordot(first, second, 1)
    return product.permute(0, 1, 3, 2, 4, 5).flatten(3, 4).flatten(1, 2)


def _balanced(cores: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The same train with cores of one norm, so that one learning rate suits them all."""
    norms = torch.stack([core.norm() for core in cores])
    if not norms.all():
        return list(cores)
    return [core * gain for core, gain in zip(cores, norms.log().mean().exp() / norms, strict=True)]


def _bases(size: int, order: int) -> tuple[int, ...]:
    """Factors of `size`, or of a slightly larger number, from half its root to twice that.

    A step then makes a short digit of the row from a long one of the column, and its result is a
    quarter of what equal factors would give.
    """
    ideal = [size ** (1 / order) * 2 ** (2 * n / (order - 1) - 1) for n in range(order)]

    def exact(rest: int, wanted: list[float]) -> list[tuple[int, ...]]:
        if not wanted:
            return [()] * (rest == 1)
        near = range(math.ceil(wanted[0] / 2.1), max(int(wanted[0] * 2.1), 1) + 1)
        return [(n, *more) for n in near if rest % n == 0 for more in exact(rest // n, wanted[1:])]

    def distance(bases: tuple[int, ...]) -> float:
        return sum(math.log(a / b) ** 2 for a, b in zip(bases, ideal, strict=True))

    firsts = [max(round(base), 1) for base in ideal[:-1]]
    return min(exact(size, ideal), key=distance, default=(*firsts, -(-size // math.prod(firsts))))
