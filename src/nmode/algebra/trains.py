"""Contractions of the cores (r, I, r') of a tensor train or ring.

At high order a product of cores leaves the range of any type. So sweeps divide what they carry
by a power of two at each step, and add up the exponents.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from nmode.algebra.arrays import adjoint, block_entries, blocks, conj, real
from nmode.algebra.norms import peak, safe_root
from nmode_backends import Array, Backend

Cores = Sequence[Array]


def merged(xp: Any, cores: Cores) -> Array:
    """Adjacent cores as one, whose mode runs over all of theirs in C order."""

    def joined(left: Array, right: Array) -> Array:
        (rank, size, bond), (_, other, last) = left.shape, right.shape
        product = xp.matmul(
            xp.reshape(left, (rank * size, bond)), xp.reshape(right, (bond, other * last))
        )
        return xp.reshape(product, (rank, size * other, last))

    # From the end with the lower rank, which every partial product carries.
    if cores[0].shape[0] <= cores[-1].shape[2]:
        return reduce(joined, cores)
    return reduce(lambda right, left: joined(left, right), reversed(cores))


def halves(xp: Any, cores: Cores) -> tuple[Array, Array]:
    """The two smallest matrices whose product holds the tensor's entries in C order."""
    if len(cores) == 1:
        cores = [*cores, identity_core(xp, cores[0], cores[0].shape[0])]
    sizes = [core.shape[1] for core in cores]
    cut = min(
        range(1, len(cores)),
        key=lambda n: cores[n].shape[0] * (math.prod(sizes[:n]) + math.prod(sizes[n:])),
    )
    left, right = merged(xp, cores[:cut]), merged(xp, cores[cut:])
    outer, rows, rank = left.shape
    return (
        xp.reshape(xp.permute_dims(left, (1, 0, 2)), (rows, outer * rank)),
        xp.reshape(xp.permute_dims(right, (2, 0, 1)), (outer * rank, right.shape[1])),
    )


def identity_core(xp: Any, like: Array, rank: int) -> Array:
    """The core of a mode of size 1 that changes nothing."""
    return xp.eye(rank, dtype=like.dtype, device=like.device)[:, None, :]


def mirrored(xp: Any, cores: Cores) -> list[Array]:
    """The cores of the tensor with its modes reversed."""
    return [xp.permute_dims(core, (2, 1, 0)) for core in reversed(cores)]


def wide(xp: Any, core: Array) -> Array:
    """A core as the matrix with a row for each index of its left bond."""
    return xp.reshape(core, (core.shape[0], -1))


def slices_at(xp: Any, core: Array, positions: Array) -> Array:
    """The (n, r, r') matrices of a core at n positions."""
    return xp.take(xp.permute_dims(core, (1, 0, 2)), positions, axis=0)


def times_slices(backend: Backend, matrices: Array, core: Array, positions: Array) -> Array:
    """Each of n matrices times that of a core at its position, a block of them at a time."""
    xp, slices = backend.xp, backend.contiguous(backend.xp.permute_dims(core, (1, 0, 2)))
    cuts = blocks(positions.shape, block_entries(backend, core) // (core.shape[0] * core.shape[2]))
    return xp.concat([matrices[c, ...] @ xp.take(slices, positions[c], axis=0) for (c,) in cuts])


def in_units(backend: Backend, x: Array) -> tuple[Array, Array]:
    """`x` over the power of two that brings its largest entry near 1, and that exponent."""
    xp = backend.xp
    exponent = xp.floor(xp.log2(xp.reshape(peak(backend, x, tuple(range(x.ndim))), ())))
    return x / 2**exponent, exponent


def _times_power(xp: Any, x: Array, exponent: Array) -> Array:
    """x * 2^exponent, in steps, since the power alone may be out of range."""
    most = math.log2(float(xp.finfo(exponent.dtype).max)) - 2
    third = xp.clip(xp.round(exponent / 3), -most, most)
    return x * 2**third * 2**third * 2 ** xp.clip(exponent - 2 * third, -most, most)


def _scaled_inner(backend: Backend, ours: Cores, theirs: Cores) -> tuple[Array, Array]:
    xp, (p, q) = backend.xp, (ours[0].shape[0], theirs[0].shape[0])
    # One (r, s) matrix for each pair of indices at which the two rings are cut open.
    ends = xp.reshape(identity_core(xp, ours[0], p * q), (p * q, p, q))
    carried, exponent = ends, 0
    for a, b in zip(ours, theirs, strict=True):
        half, first = in_units(backend, xp.matmul(carried, xp.reshape(b, (b.shape[0], -1))))
        rows = adjoint(xp, xp.reshape(a, (-1, a.shape[2])))
        whole = xp.matmul(rows, xp.reshape(half, (p * q, -1, b.shape[2])))
        carried, second = in_units(backend, whole)
        exponent = exponent + first + second
    return xp.sum(carried * ends), exponent


def inner(backend: Backend, ours: Cores, theirs: Cores) -> Array:
    """The sum of conj(ours) * theirs over all entries."""
    return _times_power(backend.xp, *_scaled_inner(backend, ours, theirs))


def scaled_norm(backend: Backend, cores: Cores) -> tuple[Array, Array]:
    """The norm over a power of two, and the exponent. QR keeps the digits of a difference."""
    xp, outer = backend.xp, cores[0].shape[0]
    ends = identity_core(xp, cores[0], outer)[:, 0, :]
    carried, exponent = ends, 0
    for core in map(backend.detach, cores):
        rank, size, bond = core.shape
        product = xp.matmul(xp.reshape(carried, (-1, rank)), xp.reshape(core, (rank, -1)))
        product = xp.permute_dims(xp.reshape(product, (-1, outer, size, bond)), (0, 2, 1, 3))
        carried, step = in_units(backend, xp.reshape(product, (-1, outer * bond)))
        carried, exponent = xp.linalg.qr(carried)[1], exponent + step
    entries, step = in_units(backend, xp.matmul(carried, xp.reshape(ends, (-1,))))
    return xp.linalg.vector_norm(entries), exponent + step


def norm(backend: Backend, cores: Cores) -> Array:
    """The Frobenius norm."""
    xp, (root, exponent) = backend.xp, scaled_norm(backend, cores)
    if any(map(backend.tracks_gradient, cores)):  # QR has no gradient where ranks are deficient
        squares, own = _scaled_inner(backend, cores, cores)
        squares = _times_power(xp, real(xp, squares), own - 2 * exponent)
        root = safe_root(xp, root**2 + (squares - backend.detach(squares)))
    return _times_power(xp, root, exponent)


def inner_with_array(xp: Any, cores: Cores, x: Array) -> Array:
    """The sum of conj(train) * x, from one matmul with x."""
    left, right = halves(xp, cores)
    projected = xp.matmul(adjoint(xp, left), xp.reshape(x, (left.shape[0], -1)))
    return xp.sum(conj(xp, right) * projected)


def added(xp: Any, ours: Cores, theirs: Cores) -> list[Array]:
    """The cores of a sum. They are block diagonal, but two rings share their outer bond."""

    def padded(core: Array, axis: int, before: int, after: int) -> Array:
        def zeros(count: int) -> Array:
            shape = [count if n == axis else size for n, size in enumerate(core.shape)]
            return xp.zeros(tuple(shape), dtype=core.dtype, device=core.device)

        return xp.concat([zeros(before), core, zeros(after)], axis=axis)

    outer, cores = max(ours[0].shape[0], theirs[0].shape[0]), []
    for n, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if n == len(ours) - 1:
            a, b = (padded(core, 2, 0, outer - core.shape[2]) for core in (a, b))
        else:
            a, b = padded(a, 2, 0, b.shape[2]), padded(b, 2, a.shape[2], 0)
        if n == 0:
            cores.append(padded(a, 0, 0, outer - a.shape[0]) + padded(b, 0, 0, outer - b.shape[0]))
        else:
            cores.append(xp.concat([a, b], axis=0))
    return cores


def multiplied(xp: Any, ours: Cores, theirs: Cores) -> list[Array]:
    """The cores of an elementwise product, whose matrices are Kronecker products."""
    return [
        xp.reshape(
            a[:, None, :, :, None] * b[None, :, :, None, :],
            (a.shape[0] * b.shape[0], a.shape[1], a.shape[2] * b.shape[2]),
        )
        for a, b in zip(ours, theirs, strict=True)
    ]


def of_tucker(xp: Any, core: Array, factors: Sequence[Array | None]) -> list[Array]:
    """The cores of a Tucker model. One holds its core, and the others only gather indices."""
    sizes, like = tuple(core.shape), {"dtype": core.dtype, "device": core.device}
    bonds = [(math.prod(sizes[:n]), math.prod(sizes[n:])) for n in range(len(sizes) + 1)]
    middle = max(n for n in range(len(sizes)) if bonds[n][0] <= bonds[n][1])
    cores = []
    for n, factor in enumerate(factors):
        before, after = bonds[n]
        values = core if n == middle else xp.eye(before * sizes[n] if n < middle else after, **like)
        values = xp.reshape(values, (before if n <= middle else after, sizes[n], -1))
        cores.append(values if factor is None else xp.matmul(factor, values))
    return cores


def of_cp(xp: Any, factors: Sequence[Array]) -> list[Array]:
    """The cores of a CP model without weights, whose matrices are diagonal."""
    eye = identity_core(xp, factors[0], factors[0].shape[1])
    cores = [eye * factor for factor in factors]
    cores[0] = factors[0][None, ...]
    cores[-1] = xp.sum(cores[-1], axis=2, keepdims=True)
    return cores
