import math
from itertools import combinations

import numpy as np
import pytest
import scipy.linalg

import nmode
from nmode.analysis.exact_fits import ExactFits
from nmode.analysis.tensor_rank import climb
from nmode.progress import Progress
from tests.reference import low_rank, normal

# The frontal slices are the identity and a quarter turn, which has no real eigenvalue.
ROTATION = np.stack([np.eye(2), [[0, 1], [-1, 0]]], axis=2)


def summing_to(total, shape):
    return 1.0 * (np.indices(shape).sum(axis=0) == total)


def matrix_multiplication():
    return np.einsum("ia,jb,kc->ijbkac", *[np.eye(2)] * 3).reshape(4, 4, 4)


def in_other_bases(rng, x):
    return nmode.multi_mode_product(x, [normal(rng, (size + 1, size)) for size in x.shape])


def estimates(x):
    found = nmode.estimate_rank(x)
    return found.rank, found.border_rank


def ranks_of(on, tensors, lowest):
    fits = ExactFits(on.backend, on(tensors), 2e-16, np.random.default_rng(1))
    ranks = np.zeros(len(tensors), dtype=int)
    for rank, exact, _ in climb(fits, lowest, Progress("", None, False)):
        ranks[exact] = rank
    return ranks.tolist()


def hyperdeterminant(x):
    """Cayley's: the discriminant of det(X_0 + t X_1)."""
    first, last = np.linalg.det(x[..., 0]), np.linalg.det(x[..., 1])
    return (np.linalg.det(x[..., 0] + x[..., 1]) - first - last) ** 2 - 4 * first * last


def real_rank_one_matrices(x):
    """Five 3 x 3 slices span six complex rank-one matrices a b^T; count the real ones.

    They solve four bilinear equations, so b is a root of four cubic minors. The cubes of the roots
    span the symmetric tensors orthogonal to those, where b_1 / b_0 is an eigenvalue problem.
    """
    equations = np.linalg.svd(x.reshape(9, 5))[0][:, 5:].T.reshape(4, 3, 3)
    sign = np.cross(np.eye(3)[:, None], np.eye(3))
    minors = [np.einsum("ijk,ip,jq,kr", sign, *rows).ravel() for rows in combinations(equations, 3)]
    basis = scipy.linalg.orth(
        nmode.symmetrize(np.eye(27).reshape(3, 3, 3, 27), (0, 1, 2)).reshape(27, 27)
    )
    cubes = (basis @ scipy.linalg.null_space(minors @ basis)).reshape(3, 9, 6)
    return np.isreal(np.linalg.eigvals(np.linalg.lstsq(cubes[0], cubes[1])[0])).sum()


def test_a_tensor_of_rank_three_over_the_reals_and_two_over_the_complex_numbers(on):
    assert estimates(on(ROTATION)) == (3, 3)
    assert estimates(on(ROTATION, np.complex128)) == (2, 2)


@pytest.mark.parametrize(
    ("dtype", "scale"), [(np.float64, 1e200), (np.float32, 1e-25), (np.complex128, 1j)]
)
def test_the_degenerate_tensor_has_rank_three_and_border_rank_two(on_native, rng, dtype, scale):
    x = in_other_bases(rng, summing_to(1, (2, 2, 2))).astype(dtype) * scale
    assert estimates(on_native(x)) == (3, 2)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        pytest.param(summing_to(1, (2, 2, 2, 2)), (4, 2), id="W state of order 4"),
        pytest.param(summing_to(2, (3, 3, 3)), (5, 3), id="polynomials modulo t^3"),
        pytest.param(matrix_multiplication(), (7, 7), id="Strassen"),
        pytest.param(matrix_multiplication()[:3], (6, 5), id="Bini"),
    ],
)
def test_known_ranks_in_any_basis(rng, x, expected):
    assert estimates(x) == estimates(in_other_bases(rng, x)) == expected


@pytest.mark.parametrize(
    ("shape", "rank"),
    [((8, 7, 6), 2), ((4, 4, 5), 6), ((3, 3, 3, 3), 5), ((6, 1, 5), 3), ((9, 7), 4), ((2,) * 8, 3)],
)
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_planted_ranks(on_native, rng, shape, rank, dtype):
    assert estimates(on_native(low_rank(rng, shape, rank, dtype=dtype))) == (rank, rank)


def test_zeros_and_integers(on):
    assert estimates(on(np.zeros((2, 3, 4)))) == (0, 0)
    assert estimates(on(np.ones((2, 3, 4), dtype=bool))) == (1, 1)
    assert estimates(on(np.arange(24).reshape(2, 3, 4))) == (3, 2)  # it is i + j + k, a tangent


def test_the_sign_of_the_hyperdeterminant_gives_each_tensors_rank(on, rng):
    tensors = normal(rng, (1500, 2, 2, 2))
    assert ranks_of(on, tensors, 2) == np.where(hyperdeterminant(tensors) > 0, 2, 3).tolist()


@pytest.mark.parametrize("distance", [1e-3, 1e-6, -1e-3, -1e-6])
def test_tensors_close_to_the_boundary_between_ranks(distance):
    x = summing_to(1, (2, 2, 2))
    x[1, 1, 1] = distance
    assert estimates(x) == ((2, 2) if hyperdeterminant(x) > 0 else (3, 3))


@pytest.mark.parametrize("size", [3, 4])
def test_two_square_slices_have_the_least_rank_if_their_eigenvalues_are_real(on_native, rng, size):
    tensors = normal(rng, (40, size, size, 2))
    eigenvalues = np.linalg.eigvals(np.linalg.solve(tensors[..., 0], tensors[..., 1]))
    expected = size + np.iscomplex(eigenvalues).any(axis=1)
    assert ranks_of(on_native, tensors, size) == expected.tolist()


def test_five_slices_have_rank_five_if_they_span_enough_real_rank_one_matrices(on_native, rng):
    tensors = normal(rng, (16, 3, 3, 5))
    expected = [5 if real_rank_one_matrices(x) == 6 else 6 for x in tensors]
    assert set(expected) == {5, 6}
    assert ranks_of(on_native, tensors, 5) == expected


@pytest.mark.parametrize(("shape", "share"), [((2, 2, 2), math.pi / 4), ((3, 1, 2, 3), 1 / 2)])
def test_shapes_with_two_typical_ranks(shape, share):
    samples, rank = (1500 if len(shape) == 3 else 200), max(shape)
    shares = nmode.typical_ranks(shape, samples=samples)
    assert list(shares) == [rank, rank + 1]
    assert shares[rank] == pytest.approx(share, abs=3 * math.sqrt(share * (1 - share) / samples))
    assert sum(shares.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("shape", "rank"),
    [
        ((2, 2, 3), 3),
        ((2, 3, 4), 4),
        ((3, 3, 3), 5),
        ((3, 3, 4), 5),
        ((2, 2, 9), 4),
        ((40, 30), 30),
    ],
)
def test_shapes_with_one_typical_rank(shape, rank):
    assert nmode.typical_ranks(shape, samples=20) == {rank: 1.0}


def test_complex_tensors_have_one_typical_rank():
    assert nmode.typical_ranks((2, 2, 2), samples=200, dtype=np.complex128) == {2: 1.0}


def test_every_backend_draws_the_same_tensors(on):
    tensors = np.random.default_rng(5).standard_normal((100, 2, 2, 2))
    shares = nmode.typical_ranks(
        (2, 2, 2), samples=100, seed=5, backend=on.backend, device=on.device
    )
    assert shares[2] == np.mean(hyperdeterminant(tensors) > 0)


def test_searches_past_the_limits_are_refused(rng):
    with pytest.raises(ValueError, match=r"limit.*select_rank"):
        nmode.estimate_rank(normal(rng, (32, 32, 32)))
    for shape, samples in [((10, 10, 10), 5), ((2, 2, 2), 10**9)]:
        with pytest.raises(ValueError, match="limit"):
            nmode.typical_ranks(shape, samples=samples)
    with pytest.raises(ValueError, match="samples"):
        nmode.typical_ranks((2, 2, 2), samples=0)
    with pytest.raises(ValueError, match="dtype"):
        nmode.typical_ranks((2, 2, 2), samples=5, dtype="float32")
