"""Numbers for the cells of a tensor, by which coordinates are sorted and grouped."""

from collections.abc import Sequence

from nmode_backends import Array, Backend

MAX_INDEX = 2**63 - 1


def flat_positions(coords: Sequence[Array], shape: Sequence[int]) -> Array:
    """The positions of `coords` in a flattened C-ordered array of `shape`."""
    positions = coords[0]
    for row, size in zip(coords[1:], shape[1:], strict=True):
        positions = positions * size + row
    return positions


def rows_of(coords: Array) -> list[Array]:
    """The index vector of each mode."""
    return [coords[mode, :] for mode in range(coords.shape[0])]


def cell_keys(backend: Backend, coords: Sequence[Array], sizes: Sequence[int]) -> tuple[Array, int]:
    """One integer for each entry, which orders entries as C order does, and a bound on them.

    It is the position in the flattened tensor if that fits int64. If not, indices give way to
    their ranks among those that occur, so keys from separate calls cannot be compared.
    """
    keys, bound = coords[0], sizes[0]
    for index, size in zip(coords[1:], sizes[1:], strict=True):
        if bound * size > MAX_INDEX:
            keys, bound = numbered(backend, keys, bound)[0], keys.shape[0]
        if bound * size > MAX_INDEX:
            index, size = numbered(backend, index, size)[0], index.shape[0]
        keys, bound = keys * size + index, bound * size
    return keys, bound


def numbered(backend: Backend, keys: Array, bound: int) -> tuple[Array, Array]:
    """The rank of each key among the distinct ones, and those in ascending order."""
    ordered, order = backend.sparse.sort(keys, bound)
    ranks, firsts = group_numbers(backend, ordered)
    return backend.sparse.scattered(order, ranks, ranks.shape), backend.xp.take(ordered, firsts)


def group_numbers(backend: Backend, keys: Array) -> tuple[Array, Array]:
    """For ascending keys, the number of each one's group of equals, and each group's start."""
    xp = backend.xp
    if not keys.shape[0]:
        return keys, keys
    is_first = xp.concat([keys[:1] == keys[:1], keys[1:] != keys[:-1]])
    return xp.cumulative_sum(xp.astype(is_first, xp.int64)) - 1, xp.nonzero(is_first)[0]
