"""What `compress` did to each layer, and to the outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class LayerReport:
    """One linear layer, convolution or embedding.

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
    ranks: tuple[int | None, ...] | None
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
        bytes_before, bytes: Likewise, the memory of parameters and buffers.
        untouched: By name, why each matrix or kernel with 0.1% of the parameters was left alone.
        multiply_adds_before, multiply_adds: Those of matrix products and convolutions on all
            batches of calibration, or None without any.
        output_error: ‖new outputs - outputs‖ / ‖outputs‖, or None if outputs were not checked.
        divergence: For a network that returns `logits`, the mean Kullback-Leibler divergence of
            the new predictions from the old, in nats.
        held_out: On how many batches, none of them fitted, those two were measured. With 0 they
            come from the only batch, and are too low.

    Example:
        >>> import torch, nmode.nn
        >>> _, report = nmode.nn.compress(torch.nn.Linear(20, 10), ratio=3)
        >>> report.parameters, report.ratio
        (70, 3.0)
    """

    layers: tuple[LayerReport, ...]
    parameters_before: int
    parameters: int
    bytes_before: int
    bytes: int
    untouched: Mapping[str, str]
    multiply_adds_before: int | None = None
    multiply_adds: int | None = None
    output_error: float | None = None
    divergence: float | None = None
    held_out: int = 0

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
        lines = [f"{'layer':{width}}  {'ranks':10} {'before':>13} {'after':>13}  weight error"]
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
        return "\n".join([*lines, *self._summary()])

    def _summary(self) -> Iterator[str]:
        yield f"bytes: {self.bytes_before:,} before, {self.bytes:,} after"
        listed = {f"{row.name}.weight".lstrip(".") for row in self}
        yield from (f"{name}: {why}" for name, why in self.untouched.items() if name not in listed)
        if self.output_error is None:
            yield "outputs: not checked, and multiply-adds not counted; give calibration"
            return
        yield f"multiply-adds: {self.multiply_adds_before:,} before, {self.multiply_adds:,} after"
        divergence = "" if self.divergence is None else f", divergence {self.divergence:.3g} nats"
        where = f"held-out batches: {self.held_out}" if self.held_out else "on the fitted batch"
        yield f"outputs: relative error {self.output_error:.3g}{divergence} ({where})"
