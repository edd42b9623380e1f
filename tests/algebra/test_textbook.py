"""Examples and identities of Kolda and Bader, "Tensor Decompositions and Applications"."""

import numpy as np
import pytest

import nmode
from tests.reference import cp_dense, normal

X = np.arange(1, 25).reshape((3, 4, 2), order="F")
A, B = np.array([[1, 3], [2, 4]]), np.array([[5, 7], [6, 8]])


def test_unfoldings(on):
    expected = [
        [range(1, 25, 3), range(2, 25, 3), range(3, 25, 3)],
        [[n, n + 1, n + 2, n + 12, n + 13, n + 14] for n in (1, 4, 7, 10)],
        [range(1, 13), range(13, 25)],
    ]
    for mode, matrix in enumerate(expected):
        on.assert_close(nmode.unfold(on(X), mode), matrix, 0)
        on.assert_close(nmode.fold(on(matrix), mode, X.shape), X, 0)


def test_fibers_and_slices(on):
    on.assert_close(nmode.fiber(on(X), 0, (1, 1)), [16, 17, 18], 0)
    on.assert_close(nmode.fiber(on(X), 1, [2, 0]), [3, 6, 9, 12], 0)
    on.assert_close(nmode.fiber(on(X), -1, np.array([-1, -1])), [12, 24], 0)
    on.assert_close(nmode.fiber(on(A), 0, 1), [3, 4], 0)
    first, second = nmode.slices(on(X), 2)
    on.assert_close(first, [[1, 4, 7, 10], [2, 5, 8, 11], [3, 6, 9, 12]], 0)
    on.assert_close(second, X[:, :, 1], 0)


def test_mode_products(on):
    y = nmode.mode_product(on(X), on([[1, 3, 5], [2, 4, 6]]), 0)
    on.assert_close(y[:, :, 0], [[22, 49, 76, 103], [28, 64, 100, 136]], 0)
    on.assert_close(y[:, :, 1], [[130, 157, 184, 211], [172, 208, 244, 280]], 0)
    with_vector = nmode.mode_product(on(X), [1, 2, 3, 4], 1)
    on.assert_close(with_vector, [[70, 190], [80, 200], [90, 210]], 0)


def test_matrix_products(on):
    expected = [[5, 7, 15, 21], [6, 8, 18, 24], [10, 14, 20, 28], [12, 16, 24, 32]]
    on.assert_close(nmode.kronecker([on(A), on(B)]), expected, 0)
    on.assert_close(nmode.kronecker([on([1, 2]), on([7, 8])]), [7, 8, 14, 16], 0)
    on.assert_close(nmode.kronecker([on([1, 2]), on([[7], [8]])]), [[7, 14], [8, 16]], 0)
    on.assert_close(nmode.khatri_rao([on(A), on(B)]), [[5, 21], [6, 24], [10, 28], [12, 32]], 0)
    on.assert_close(nmode.khatri_rao([on([1, 2]), on([7, 8])]), [7, 8, 14, 16], 0)
    on.assert_close(nmode.hadamard([on(A), on(B)]), [[5, 21], [12, 32]], 0)


def test_identities_of_matrix_products(on, rng):
    pinv, kronecker, khatri_rao = on.xp.linalg.pinv, nmode.kronecker, nmode.khatri_rao
    a, b, c, d = (on(normal(rng, shape)) for shape in [(4, 3), (5, 3), (3, 3), (3, 2)])
    gram = nmode.hadamard([a.mT @ a, b.mT @ b])
    for left, right in [
        (kronecker([a, b]) @ kronecker([c, d]), kronecker([a @ c, b @ d])),
        (pinv(kronecker([a, b])), kronecker([pinv(a), pinv(b)])),
        (khatri_rao([a, b, c]), khatri_rao([khatri_rao([a, b]), c])),
        (khatri_rao([a, b, c]), khatri_rao([a, khatri_rao([b, c])])),
        (khatri_rao([a, b]).mT @ khatri_rao([a, b]), gram),
        (pinv(khatri_rao([a, b])), pinv(gram) @ khatri_rao([a, b]).mT),
    ]:
        on.assert_close(left, on.numpy(right))


@pytest.mark.parametrize("mode", range(4))
def test_matricized_forms_of_tucker_and_cp(on, rng, mode):
    core = on(normal(rng, (2, 2, 2, 2), np.complex128))
    host = [normal(rng, (size, 2), np.complex128) for size in (3, 4, 1, 5)]
    factors = [on(factor) for factor in host]
    others = [factors[n] for n in reversed(range(4)) if n != mode]
    tucker = factors[mode] @ nmode.unfold(core, mode) @ nmode.kronecker(others).mT
    on.assert_close(nmode.unfold(nmode.multi_mode_product(core, factors), mode), on.numpy(tucker))
    cp = factors[mode] @ nmode.khatri_rao(others).mT
    on.assert_close(nmode.unfold(on(cp_dense(host)), mode), on.numpy(cp))


def test_repeated_products(on, rng):
    x, a, b = (on(normal(rng, shape)) for shape in [(3, 4, 2), (5, 4), (2, 5)])
    u, v, product = on(normal(rng, 3)), on(normal(rng, 2)), nmode.mode_product
    on.assert_close(product(product(x, a, 1), b, 1), on.numpy(product(x, b @ a, 1)))
    on.assert_close(product(product(x, u, 0), v, 1), on.numpy(product(product(x, v, 2), u, 0)))
    on.assert_close(nmode.inner(x, x), on.numpy(nmode.norm(x)) ** 2)
