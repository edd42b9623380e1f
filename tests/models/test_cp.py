"""Building, normalizing and converting CP models."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmode
from benchmarks.harness import peak_bytes
from nmode.models.cp import normal_form
from tests.models.samples import sample
from tests.reference import cp_dense, normal


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=6),
    st.integers(1, 7),
    st.sampled_from([(np.float32, 1e25), (np.float64, 1e200), (np.complex128, 1e-200)]),
)
def test_normalize_keeps_the_tensor_and_is_a_normal_form(on, shape, rank, precision):
    rng, (dtype, scale) = np.random.default_rng(0), precision
    weights, factors = normal(rng, rank, dtype), [normal(rng, (n, rank), dtype) for n in shape]
    scaled = [on(factors[0] * scale), *map(on, factors[1:])]
    model, rtol = nmode.CPTensor(on(weights / scale), scaled).normalize(), 500 * np.finfo(dtype).eps
    on.assert_close(model.to_dense(), cp_dense(factors, weights), rtol)
    result = on.numpy(model.weights)
    assert result.dtype == dtype
    np.testing.assert_array_equal(result, np.sort(np.abs(result))[::-1])
    for mode, factor in enumerate(map(on.numpy, model.factors)):
        np.testing.assert_allclose(np.linalg.norm(factor, axis=0), 1, rtol)
        largest = factor[np.abs(factor).argmax(axis=0), np.arange(rank)]
        if mode:
            np.testing.assert_allclose(largest, np.abs(largest), rtol)


def test_normalize_removes_scale_sign_and_order(on, rng):
    a, b, c = (normal(rng, (size, 3)) for size in (4, 5, 6))
    scales, order = np.array([-2, 0.5, 3]), [2, 0, 1]
    first = nmode.CPTensor(None, [on(a), on(b), on(c)]).normalize()
    second = nmode.CPTensor(on(-scales[order]), [on(f[:, order]) for f in (a, -b, c / scales)])
    for ours, theirs in zip(first.factors, second.normalize().factors, strict=True):
        on.assert_close(ours, on.numpy(theirs))


def test_zero_columns_and_columns_with_zero_mean(on):
    factors = [np.array([[1.0, 0, 2], [-1, 0, 1]]), np.array([[-3.0, 1, 1], [3, 1, 0]])]
    model = nmode.CPTensor(on([1.0, 5, 0]), [on(factor) for factor in factors]).normalize()
    on.assert_close(model.weights, [6, 0, 0])
    on.assert_close(model.to_dense(), [[-3, 3], [3, -3]])


def test_long_single_precision_columns_get_unit_length(on):
    column = on(np.full((10**6, 2), 0.1, np.float32))
    on.assert_close(nmode.CPTensor(None, [column]).normalize().weights, [100, 100], 1e-6)


def test_fixed_modes_are_left_alone(on, rng):
    model, dense = sample(on, rng, "cp")
    info = nmode.FitInfo(0.0, True, 1, fixed_modes=(0, 3))
    weights, factors = normal_form(on.backend, model.weights, model.factors, info)
    assert factors[0] is model.factors[0]
    assert factors[3] is model.factors[3]
    on.assert_close(nmode.CPTensor(weights, factors).to_dense(), dense)


def test_each_model_of_a_batch_is_normalized_alone(on, rng):
    model, _ = sample(on, rng, "cp batch")
    together = model.normalize()
    alone = nmode.CPTensor(model.weights[1, :], [f[1, ...] for f in model.factors]).normalize()
    on.assert_close(together.weights[1, :], on.numpy(alone.weights))
    on.assert_close(together.factors[2][1, ...], on.numpy(alone.factors[2]))


@pytest.mark.parametrize("kind", ["cp", "cp batch"])
def test_to_tucker(on, rng, kind):
    model, dense = sample(on, rng, kind, np.complex128)
    tucker = model.to_tucker()
    assert set(tucker.ranks) == {model.rank}
    on.assert_close(tucker.to_dense(), dense)


def test_a_rank_far_above_the_sizes_takes_bounded_memory(on, rng):
    weights, factors = normal(rng, 1500), [normal(rng, (size, 1500)) for size in (40, 41, 42)]
    expected = np.stack([(factors[1] * row * weights) @ factors[2].T for row in factors[0]])
    on.assert_close(nmode.CPTensor(on(weights), [on(f) for f in factors]).to_dense(), expected)
    assert peak_bytes(nmode.CPTensor(weights, factors).to_dense) < 12 * expected.nbytes


def test_vectors_give_the_rank_one_tensor(on):
    model = nmode.CPTensor(2, [on([1.0, 2.0]), on([3.0, 4.0, 5.0])])
    assert model.rank == 1
    on.assert_close(model.to_dense(), [[6, 8, 10], [12, 16, 20]])


A = np.ones((3, 2))


@pytest.mark.parametrize(
    ("weights", "factors", "error", "message"),
    [
        (None, A, TypeError, "factors must be a list"),
        (None, [], ValueError, "factors must not be empty"),
        (None, [A, A.T], ValueError, r"same number of columns.*\(3, 2\), \(2, 3\)"),
        (None, [A, A[None]], ValueError, "same batch axes"),
        (None, [A[:, :0]] * 2, ValueError, "not empty"),
        (None, [A, A[:0]], ValueError, "not empty"),
        (None, [A, 1.0], ValueError, "must be matrices"),
        (None, [A, None], TypeError, "got None"),
        ([1], [A, A], ValueError, r"weights must have shape \(2,\)"),
        (["a", "b"], [A, A], TypeError, "must hold numbers"),
    ],
)
def test_bad_arguments(weights, factors, error, message):
    with pytest.raises(error, match=message):
        nmode.CPTensor(weights, factors)


@pytest.mark.parametrize(
    "options",
    [
        {"nonnegative": [0], "ridge": 0.5},
        {"nonnegative": [0, 1], "ridge": 0},
        {"nonnegative": [1], "fixed_modes": [2], "ridge": 0.5},
    ],
)
def test_constraints_hold_and_follow_their_modes(on_native, rng, options):
    on = on_native
    factors = [rng.standard_normal((size, 2)) for size in (9, 8, 7)]
    factors[2] *= -np.sign(factors[2][np.abs(factors[2]).argmax(axis=0), [0, 1]])
    for mode in options["nonnegative"]:
        factors[mode] = np.maximum(factors[mode], 0)
    x = cp_dense(factors) + 0.1 * rng.standard_normal((9, 8, 7))
    model = nmode.cp_als(on(x), 2, init=(None, factors), tol=1e-14, **options)
    for order in ([0, 1, 2], [1, 2, 0], [2, 0, 1]):
        moved = model.transpose(order).normalize()
        assert moved.info.error == model.info.error
        on.assert_close(moved.to_dense(), on.numpy(model.to_dense()).transpose(order))
        for mode, old in enumerate(order):
            factor = on.numpy(moved.factors[mode])
            assert old not in options["nonnegative"] or factor.min() >= 0
            if old in options.get("fixed_modes", ()):
                np.testing.assert_array_equal(factor, factors[old])
            else:
                on.assert_close(moved.transform(on(x.transpose(order)), mode), factor, 1e-5)
