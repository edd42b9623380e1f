"""Prints results as a Markdown table, worst ratio first."""

import math
from typing import Any


def _time(seconds: float) -> str:
    if not math.isfinite(seconds):
        return "never"
    unit, size = next((u, s) for u, s in (("s", 1), ("ms", 1e-3), ("µs", 0)) if seconds >= s)
    return f"{float(f'{seconds / (size or 1e-6):.3g}'):g} {unit}"


def _timing(seconds: float, error: float | None) -> str:
    return _time(seconds) + ("" if error is None else f" ({error:.4g})")


def line(row: dict[str, Any]) -> str:
    """One result as a line of the table."""
    peers = ", ".join(f"{name} {_timing(*timing)}" for name, timing in row["peers"].items())
    ratio = "" if row["ratio"] is None else f"{row['ratio']:.2f}"
    target = "" if row["ratio"] is None else f"{row['target']:g}"
    if row["ratio"] is not None and row["ratio"] < row["target"]:
        target += ", missed"
    cells = [row["case"], row["backend"], _timing(*row["ours"]), peers, ratio, target, row["note"]]
    return f"| {' | '.join(cells)} |"


def table(rows: list[dict[str, Any]]) -> str:
    """All results."""
    header = "| case | backend | nmode (error) | peers (error) | ratio | target | note |"
    ranked = sorted(rows, key=lambda row: math.inf if row["ratio"] is None else row["ratio"])
    return "\n".join([header, "|---" * 7 + "|", *map(line, ranked)])
