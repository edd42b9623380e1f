"""What `compress` did to each layer."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class LayerReport:
    """One linear layer or convolution.

    Attributes:
        name: As in `named_modules()`.
        ranks: (output rank, input rank), or None if the layer was left as it is.
        parameters_before: Those of the dense layer, with its bias.
        parameters: Those of the layer in the new network.
        error: The measured relative error of the weight, in the Frobenius norm.
        note: Why the layer was left as it is.

    Example:
        >>> import torch, nmode.nn
        >>> _, (row,) = nmode.nn.compress(torch.nn.Linear(20, 10), ranks={"": 2})
        >>> row.ranks, row.parameters_before, row.parameters
        ((2, None), 210, 70)
    """

    name: str
    ranks: tuple[int | None, int | None] | None
    parameters_before: int
    parameters: int
    error: float = 0.0
    note: str = ""


@dataclass(frozen=True, repr=False)
class CompressionReport:
    """A sequence of `LayerReport`, which prints as a table.

    Attributes:
        parameters_before: All those of the original network.
        parameters: All those of the new network.

    Example:
        >>> import torch, nmode.nn
        >>> _, report = nmode.nn.compress(torch.nn.Linear(20, 10), ratio=3)
        >>> report.parameters, report.ratio
        (70, 3.0)
    """

    layers: tuple[LayerReport, ...]
    parameters_before: int
    parameters: int

    @property
    def ratio(self) -> float:
        """The number of parameters before, over that after."""
        return self.parameters_before / self.parameters if self.parameters else 1.0

    def __iter__(self) -> Iterator[LayerReport]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, key: int | str) -> LayerReport:
        """The row at a position, or that of a layer's name."""
        return {row.name: row for row in self}[key] if isinstance(key, str) else self.layers[key]

    def __repr__(self) -> str:
        width = max(len(name) for name in ["network", *(row.name for row in self)])
        lines = [f"{'layer':{width}}  {'ranks':10} {'before':>13} {'after':>13}  error"]
        for row in self:
            ranks = ", ".join(str(rank or "all") for rank in row.ranks or ())
            lines.append(
                f"{row.name:{width}}  {ranks:10} {row.parameters_before:13,} {row.parameters:13,}"
                f"  {row.note or format(row.error, '.3g')}"
            )
        lines.append(
            f"{'network':{width}}  {'':10} {self.parameters_before:13,} {self.parameters:13,}"
            f"  {self.ratio:.2f} times smaller"
        )
        return "\n".join(lines)
