import pickle

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import nmode
from nmode import SparseTensor
from nmode.models.indexing import select
from nmode.operands.coo.tensor import as_sparse
from tests.reference import cp_dense, normal

HUGE = (2**62, 3, 2**62, 2**40)


def with_repeats(on, shape, count=30, dtype=np.float64, seed=0, **options):
    """A sparse tensor from unsorted entries, and the array that they add up to."""
    rng = np.random.default_rng(seed)
    coords = np.stack([rng.integers(size, size=count) for size in shape])
    values, dense = normal(rng, count, dtype), np.zeros(shape, dtype)
    np.add.at(dense, tuple(coords), values)
    return SparseTensor(on(coords), on(values), shape, **options), dense


@given(shape=array_shapes(max_dims=4, max_side=4), count=st.integers(0, 40))
def test_entries_are_sorted_and_repeats_add_up(on, shape, count):
    x, dense = with_repeats(on, shape, count, np.complex128)
    on.assert_close(x.to_dense(), dense)
    np.testing.assert_array_equal(on.numpy(x.coords), np.nonzero(dense))
    assert x.nnz == np.count_nonzero(dense)


@given(key=basic_indices((4, 3, 5), allow_newaxis=True))
def test_indexing(on, key):
    x, dense = with_repeats(on, (4, 3, 5))
    on.assert_close(x[key], dense[key])
    ranges = select(key, x.shape).picks
    on.assert_close(x.section(ranges).to_dense(), dense[np.ix_(*ranges)])


@pytest.mark.parametrize(
    ("values", "dtype", "merged"),
    [
        ([True, True, False, False], "bool", [True, False]),
        ([200, 200, 1, 2], "uint8", [400, 3]),
        ([2**53, 1, -5, 5], "int64", [2**53 + 1, 0]),
    ],
)
def test_repeats_never_wrap_around(on, values, dtype, merged):
    x = SparseTensor([[0, 0, 1, 1]], on(values, dtype), (2,))
    assert repr(on.numpy(x.values).tolist()) == repr(merged)


def test_unobserved_entries_are_nan_and_stored_zeros_stay(on):
    x = SparseTensor([[0, 1], [1, 0]], on([0, 3]), (2, 2), fill_value=np.nan)
    np.testing.assert_array_equal(on.numpy(x.to_dense()), [[np.nan, 0], [3, np.nan]])
    np.testing.assert_array_equal(on.numpy(x.entries([[0, -1], [1, -1]])), [0, np.nan])
    for measure in (
        nmode.norm,
        lambda x: nmode.inner(SparseTensor([[0], [0]], on([1]), (2, 2)), x),
    ):
        with pytest.raises(ValueError, match="fill_value=nan"):
            measure(x)


def test_more_cells_than_an_integer_can_count(on, rng):
    coords = np.stack([rng.choice([0, 1, size // 2, size - 1], 300) for size in HUGE])
    sums = {}
    for cell in zip(*coords.tolist(), strict=True):
        sums[cell] = sums.get(cell, 0) + 1.0
    x = SparseTensor(on(coords), on(np.ones(300)), HUGE)
    assert list(zip(*on.numpy(x.coords).tolist(), strict=True)) == sorted(sums)
    on.assert_close(x.entries(coords), [sums[tuple(cell)] for cell in coords.T.tolist()])
    on.assert_close(x[-1, :, 0, 1], [sums.get((2**62 - 1, j, 0, 1), 0.0) for j in range(3)])
    squares = sum(value**2 for value in sums.values())
    on.assert_close(nmode.inner(x, x), squares)
    on.assert_close(nmode.norm(x), squares**0.5)
    with pytest.raises(ValueError, match="limit"):
        x.to_dense()
    with pytest.raises(ValueError, match="limit"):
        nmode.cp_als(x, 2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"coords": [[0, 2], [0, 0]]}, ValueError, "index 2 in mode 0"),
        ({"coords": [[0, 1], [0, -1]]}, ValueError, "index -1 in mode 1"),
        ({"coords": np.array([[0, 2**63], [0, 0]], np.uint64)}, ValueError, "out of range"),
        ({"coords": [[0.0, 1.0], [0.0, 0.5]]}, TypeError, "coords must hold integers"),
        ({"coords": [[0, 1], [0, 1], [0, 1]]}, ValueError, r"coords must have shape \(2, n\)"),
        ({"coords": [[0, 1], [0]]}, ValueError, "coords must have rows of one length"),
        ({"values": [1.0]}, ValueError, r"values must have shape \(2,\)"),
        ({"values": ["a", "b"]}, TypeError, "values must hold numbers"),
        ({"values": np.ma.array([1, 2], mask=[0, 1])}, TypeError, "masked"),
        ({"shape": (2, 3.0)}, TypeError, "shape"),
        ({"shape": (2, 2**63)}, ValueError, "limit"),
        ({"fill_value": 1}, ValueError, "fill_value must be 0, or NaN"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        SparseTensor(**{"coords": [[0, 1], [0, 2]], "values": [1, 2], "shape": (2, 3)} | change)


def test_it_owns_its_arrays():
    coords, values = np.array([[0, 1], [0, 1]]), np.array([1.0, 2.0])
    x = SparseTensor(coords, values, (2, 2))
    coords[...], values[...] = 7, 7
    np.testing.assert_array_equal(x.to_dense(), [[1, 0], [0, 2]])


def test_conversion_keeps_fill_value_and_labels(on):
    x = SparseTensor([[1], [0]], [2], (2, 1), fill_value=np.nan, mode_names=["a", "b"])
    moved = x.to(on.backend, device=on.device, dtype="float32")
    assert (moved.mode_names, moved.dtype) == (("a", "b"), on.xp.float32)
    assert on.numpy(moved.coords).tolist() == [[1], [0]]
    assert "nnz=1, fill_value=nan" in repr(moved)


def test_pickling_after_use():
    x, dense = with_repeats(np.asarray, (4, 3))
    nmode.mttkrp(x, [np.ones((4, 1)), None], 1)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(x)).to_dense(), dense)


@pytest.mark.parametrize(
    "kind", ["coo_array", "csr_matrix", "csc_array", "dok_array", "lil_matrix"]
)
def test_scipy_formats(kind):
    dense = with_repeats(np.asarray, (6, 5, 4) if kind == "coo_array" else (9, 8))[1]
    np.testing.assert_array_equal(as_sparse(getattr(scipy.sparse, kind)(dense)).to_dense(), dense)


@pytest.mark.parametrize("kind", ["coo", "gcxs", "dok"])
def test_pydata_formats(kind):
    sparse = pytest.importorskip("sparse")
    dense = with_repeats(np.asarray, (6, 5, 4))[1]
    dense[dense == 0] = np.nan
    x = as_sparse(sparse.COO.from_numpy(dense, fill_value=np.nan).asformat(kind))
    np.testing.assert_array_equal(x.to_dense(), dense)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_torch_formats(on_torch):
    dense = with_repeats(np.asarray, (6, 5, 4))[1]
    x = on_torch(dense)
    for given_as in (x.to_sparse(), x.to_sparse(1), x.to_sparse() / 2 + x.to_sparse() / 2):
        on_torch.assert_close(as_sparse(given_as).to_dense(), dense)
    on_torch.assert_close(as_sparse(x[0].to_sparse_csr()).to_dense(), dense[0])
    assert as_sparse(x) is None


@given(
    shape=array_shapes(min_dims=2, max_dims=4, max_side=4),
    dtype=st.sampled_from([np.float32, np.complex128]),
    count=st.sampled_from([0, 20]),
)
def test_measures_match_their_definitions(on, shape, dtype, count):
    (x, dense), rng = with_repeats(on, shape, count, dtype), np.random.default_rng(1)
    other, other_dense = with_repeats(on, shape, 20, dtype, seed=2)
    factors = [normal(rng, (size, 3), dtype) for size in shape]
    model, full = nmode.CPTensor(None, [on(f) for f in factors]), cp_dense(factors)
    on.assert_close(nmode.norm(x), np.linalg.norm(dense), 1e-5)
    for y, y_dense in [
        (other, other_dense),
        (on(np.asfortranarray(full)), full),
        (model, full),
        (model.to_tucker(), full),
    ]:
        on.assert_close(nmode.inner(x, y), np.vdot(dense, y_dense), 1e-4)
        on.assert_close(nmode.inner(y, x), np.vdot(y_dense, dense), 1e-4)
    axes = list(range(len(shape)))
    for mode in axes:
        operands = [part for n in axes if n != mode for part in (factors[n], [n, 9])]
        expected = np.einsum(dense, axes, *operands, [mode, 9])
        on.assert_close(nmode.mttkrp(x, model.factors, mode), expected, 1e-5)


def test_measures_are_differentiable(on_torch, rng):
    import torch

    coords = np.array(np.nonzero(rng.random((4, 3, 2)) < 0.4))
    coords = np.concatenate([coords, coords[:, :2]], axis=1)
    arrays = [rng.random(coords.shape[1]), *[rng.random((size, 2)) for size in (4, 3, 2)]]

    def measures(values, *factors):
        x = SparseTensor(coords, values, (4, 3, 2))
        return (
            nmode.norm(x),
            nmode.inner(x, nmode.CPTensor(None, factors)),
            nmode.mttkrp(x, factors, 1),
        )

    inputs = [on_torch(array).requires_grad_() for array in arrays]
    assert all(result.requires_grad for result in measures(*inputs))
    assert torch.autograd.gradcheck(measures, inputs, nondet_tol=1e-12)


def test_a_gradient_after_a_call_in_inference_mode(on_torch):
    import torch

    x, dense = with_repeats(on_torch, (4, 3))
    factor = on_torch(np.ones((4, 1))).requires_grad_()
    with torch.inference_mode():
        nmode.mttkrp(x, [factor, None], 1)
    nmode.mttkrp(x, [factor, None], 1).sum().backward()
    on_torch.assert_close(factor.grad, dense.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("term", [2**62, -(2**63), 2**60 + 1])
def test_repeated_large_integers_do_not_wrap_around(on, term):
    x = nmode.SparseTensor([[0, 0]], on(np.array([term, term])), (1,))
    assert nmode.asarray(x.values, "numpy").tolist() == [2 * term]


def test_an_unobserved_repeat_does_not_hide_an_observation(on):
    values = on(np.array([np.nan, 1.0, np.nan, np.nan, 2.0, 3.0]))
    x = nmode.SparseTensor([[0, 0, 1, 1, 2, 2]], values, (3,), fill_value=np.nan, repeated="sum")
    np.testing.assert_array_equal(nmode.asarray(x.values, "numpy"), [1, np.nan, 5])


def test_repeated_booleans_among_unobserved_entries_combine_with_or(on):
    x = nmode.SparseTensor(
        [[0, 0]], on(np.array([True, True])), (2,), fill_value=np.nan, repeated="sum"
    )
    np.testing.assert_array_equal(nmode.asarray(x.to_dense(), "numpy"), [1, np.nan])


def test_repeated_measurements_are_an_error_unless_told_how_to_merge(on):
    def build(values, **options):
        return SparseTensor([[0, 0, 1], [1, 1, 0]], on(values), (2, 2), **options).values

    for options in ({"fill_value": np.nan}, {"repeated": "error"}):
        with pytest.raises(ValueError, match=r"mode 0=0, mode 1=1.*repeated='mean' or 'sum'"):
            build([10, 10, 3], **options)
    on.assert_close(build([10, 11, 3], fill_value=np.nan, repeated="mean"), [10.5, 3])
    on.assert_close(build([10, 11, 3], fill_value=np.nan, repeated="sum"), [21, 3])
    for repeated in (None, "mean"):  # NaN is no reading
        on.assert_close(build([10, np.nan, 3], fill_value=np.nan, repeated=repeated), [10, 3])
    with pytest.raises(ValueError, match="repeated must be"):
        build([1, 2, 3], repeated="last")


def test_writing_to_coords_changes_nothing(on):
    x, dense = with_repeats(on, (4, 3))
    for each in (x, pickle.loads(pickle.dumps(x)), x.to("float64")):
        if on.name == "numpy":
            with pytest.raises(ValueError, match="read-only"):
                each.coords[0, 0] = 10**9
        else:
            each.coords[0, 0] = 10**9
        np.testing.assert_array_equal(on.numpy(each.coords), np.nonzero(dense))
        on.assert_close(nmode.mttkrp(each, [on(np.ones((4, 1))), None], 1), dense.sum(0)[:, None])
