"""Where each slice lies in the stack of all.

Slices of similar length form a group, and are padded with zero rows to its longest. A group is one
run of the stack, and so one batch for a matmul or an SVD. There are at most log(longest) groups.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nmode.algebra.polar import polar
from nmode_backends import Array, Backend, Device

# A slice is padded to at most this many times its length.
_SLACK = 1.5


class Group(NamedTuple):
    """Some slices by number, their padded length, and their rows in the stack."""

    members: np.ndarray
    length: int
    rows: slice


class Layout:
    """Cuts stacked rank-first arrays, (..., R, size), into groups, (..., slices, R, length).

    Args:
        padded: False groups only slices of equal length.

    Attributes:
        firsts: The row of the stack at which each slice begins.
    """

    def __init__(
        self, backend: Backend, device: Device, lengths: np.ndarray, padded: bool = True
    ) -> None:
        self.backend, self.xp, self.device, self.lengths = backend, backend.xp, device, lengths
        self.groups: list[Group] = []
        self.count, self.size, self.firsts = len(lengths), 0, np.zeros_like(lengths)
        order = np.argsort(-lengths, kind="stable")
        falling, done = -lengths[order], 0
        while done < self.count:
            length = -int(falling[done])
            stop = int(falling.searchsorted(-length / (_SLACK if padded else 1), side="right"))
            members, done = np.sort(order[done:stop]), stop
            self.firsts[members] = self.size + length * np.arange(len(members))
            rows = slice(self.size, self.size + length * len(members))
            self.groups.append(Group(members, length, rows))
            self.size = rows.stop
        self._members = [backend.from_numpy(group.members, device) for group in self.groups]
        self._back = backend.from_numpy(np.argsort(np.argsort(self.firsts)), device)

    def split(self, stacked: Array) -> list[Array]:
        """A view for each group."""
        xp, lead = self.xp, stacked.shape[:-1]
        return [
            xp.moveaxis(xp.reshape(stacked[..., rows], (*lead, len(members), length)), -2, -3)
            for members, length, rows in self.groups
        ]

    def joined(self, parts: Sequence[Array]) -> Array:
        """Undo `split`."""
        xp, lead = self.xp, (*parts[0].shape[:-3], parts[0].shape[-2])
        runs = [xp.reshape(xp.moveaxis(part, -3, -2), (*lead, -1)) for part in parts]
        return xp.concat(runs, axis=-1) if runs[1:] else runs[0]

    def by_group(self, matrices: Array) -> list[Array]:
        """A matrix for each slice, (..., I, m, n), cut into groups."""
        if len(self.groups) == 1:
            return [matrices]
        return [self.xp.take(matrices, members, axis=-3) for members in self._members]

    def by_slice(self, parts: Sequence[Array]) -> Array:
        """Undo `by_group`."""
        if len(parts) == 1:
            return parts[0]
        return self.xp.take(self.xp.concat(list(parts), axis=-3), self._back, axis=-3)

    def scaled(self, numbers: Array, stacked: Array) -> Array:
        """Each slice's part of each row of `stacked`, times one of the `numbers` (..., R, I)."""
        pairs = zip(self.by_group(numbers.mT[..., None]), self.split(stacked), strict=True)
        return self.joined([columns * part for columns, part in pairs])

    def cross(self, left: Array, right: Array) -> Array:
        """For each slice, its part of `left` times the transpose of its part of `right`."""
        pairs = zip(self.split(left), self.split(right), strict=True)
        return self.by_slice([u @ v.mT for u, v in pairs])

    def sums(self, stacked: Array) -> Array:
        """For each slice the sums over its rows, (..., R, I)."""
        parts = [self.xp.sum(part, axis=-1, keepdims=True) for part in self.split(stacked)]
        return self.by_slice(parts)[..., 0].mT

    def polar(self, stacked: Array) -> Array:
        """For each slice, the matrix with orthonormal rows that is nearest to its part."""
        finite = self.xp.where(self.xp.isfinite(stacked), stacked, 0.0)  # a guess may overflow
        return self.joined([polar(self.backend, part) for part in self.split(finite)])

    def places(self, lengths: np.ndarray) -> np.ndarray:
        """The place in the stack of each row of slices that are so long; `size` for the excess."""
        rows = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        inside = rows < np.repeat(self.lengths, lengths)
        return np.where(inside, np.repeat(self.firsts, lengths) + rows, self.size)

    def picked(self, stacked: Array, places: np.ndarray) -> Array:
        """The columns of `stacked` at these places, and zeros for places past its end."""
        xp = self.xp
        stacked = xp.concat([stacked, xp.zeros_like(stacked[..., :1])], axis=-1)
        return xp.take(stacked, self.backend.from_numpy(places, self.device), axis=-1)

    def sources(self, lengths: np.ndarray) -> np.ndarray:
        """Undo `places`: for each row of the stack one of those rows, or their number."""
        sources = np.full(self.size + 1, lengths.sum())
        sources[self.places(lengths)] = np.arange(lengths.sum())
        return sources[:-1]
