import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmode
from tests.reference import low_rank, normal


def tucker(rng, shape, ranks, dtype=np.float64):
    x = normal(rng, ranks, dtype)
    for size, rank in zip(shape, ranks, strict=True):
        x = np.tensordot(x, normal(rng, (rank, size), dtype), (0, 0))
    return x


def ranks_of_unfoldings(x):
    unfoldings = (np.moveaxis(x, n, 0).reshape(x.shape[n], -1) for n in range(x.ndim))
    return tuple(np.linalg.matrix_rank(matrix) for matrix in unfoldings)


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 4)), min_size=2, max_size=5))
def test_n_ranks_are_those_of_the_unfoldings(on, modes):
    x = tucker(np.random.default_rng(0), *zip(*modes, strict=True))
    assert nmode.multilinear_rank(on(x)) == ranks_of_unfoldings(x)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (np.float32, 1e-25),
        (np.float32, 1e20),
        (np.float64, 1e-200),
        (np.float64, 1e200),
        (np.complex64, 1),
        (np.complex128, 1e200),
    ],
)
def test_any_type_and_scale(on, rng, dtype, scale):
    x = tucker(rng, (8, 7, 60), (2, 3, 4), dtype) * scale
    assert nmode.multilinear_rank(on(x)) == (2, 3, 4)


def test_a_weak_component_counts_unless_rtol_says_otherwise(on, rng):
    x = on(low_rank(rng, (8, 7, 6), 2) + 1e-11 * low_rank(rng, (8, 7, 6), 1))
    assert nmode.multilinear_rank(x) == (3, 3, 3)
    assert nmode.multilinear_rank(x, rtol=1e-8) == (2, 2, 2)


@pytest.mark.parametrize("shape", [(8, 7, 6), (3, 4, 40)])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("weight", [1e-2, 3e-4, 1e-5, 1e-8, 1e-11])
def test_components_of_any_weight_count(on, rng, shape, dtype, weight):
    x = low_rank(rng, shape, 1, dtype=dtype) + weight * low_rank(rng, shape, 1, dtype=dtype)
    assert nmode.multilinear_rank(on(x)) == (2, 2, 2)


def test_long_float32_unfoldings_keep_their_weak_components(rng):
    x = low_rank(rng, (3, 300, 300), 1) + 1e-3 * low_rank(rng, (3, 300, 300), 1)
    assert nmode.multilinear_rank(x.astype(np.float32)) == (2, 2, 2)


def test_zeros_integers_layouts_and_models(on, rng):
    x = np.arange(24).reshape(2, 3, 4)
    assert nmode.multilinear_rank(on(0 * x)) == (0, 0, 0)
    assert nmode.multilinear_rank(on(255 - x, np.uint8)) == (2, 2, 2)
    assert nmode.multilinear_rank(on(x > -1)) == (1, 1, 1)
    y = tucker(rng, (8, 7, 6), (2, 3, 4))
    for same in (np.asfortranarray(y), y[::-1], y.astype(">f8"), y.tolist()):
        assert nmode.multilinear_rank(same) == (2, 3, 4)
    assert nmode.multilinear_rank(nmode.CPTensor(None, [on(np.eye(4, 3))] * 3)) == (3, 3, 3)


def test_bad_tensors_are_named(on):
    x = np.ones((2, 3, 4))
    x[1, 0, 2] = np.nan
    with pytest.raises(ValueError, match=r"x must be complete.*\(1, 0, 2\)"):
        nmode.multilinear_rank(on(x))
    for shape in [(3,), (2, 0, 2)]:
        with pytest.raises(ValueError, match="x must"):
            nmode.multilinear_rank(on(np.ones(shape)))


def test_max_rank_bound():
    assert nmode.max_rank_bound((5, 3, 4)) == min(5 * 3, 5 * 4, 3 * 4)
    assert nmode.max_rank_bound([7, np.int64(3)]) == 3
    assert nmode.max_rank_bound((2, 3, 4, 5)) == 24
    for shape in [(), (2, 0), (2, 2.0), (True, 2), 3]:
        with pytest.raises((TypeError, ValueError), match="shape"):
            nmode.max_rank_bound(shape)


def test_half_precision_adds_no_rank(rng):
    x = low_rank(rng, (8, 7, 6), 2).astype(np.float16)
    assert nmode.multilinear_rank(x) == (2, 2, 2)
    assert nmode.estimate_rank(x).rank == nmode.k_rank(x[0]) == 2


def test_bfloat16_adds_no_rank(on_torch, rng):
    x = on_torch(low_rank(rng, (8, 7, 6), 3)).bfloat16()
    assert nmode.multilinear_rank(x) == (3, 3, 3)
    assert nmode.estimate_rank(x).rank == 3
