"""What CP and Tucker models share."""

import copy
import pickle

import numpy as np
import pytest
import tensorly
from hypothesis import given
from hypothesis import strategies as st

import nmode
from benchmarks.harness import peak_bytes
from tests.models.samples import MODELS, SHAPE, sample
from tests.reference import normal

every_model = pytest.mark.parametrize("kind", MODELS)
NOTES = {
    "info": nmode.FitInfo(0.25, True, 3),
    "mode_names": ("row", "column"),
    "mode_labels": (["a", "b"], None),
}


def labelled_models():
    factors = [np.ones((2, 1)), np.ones((3, 1))]
    return nmode.CPTensor([2], factors, **NOTES), nmode.TuckerTensor([[2]], factors, **NOTES)


@every_model
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_a_model_stands_for_its_tensor(on, rng, kind, dtype):
    model, dense = sample(on, rng, kind, dtype)
    assert (model.shape, model.ndim, model.device) == (SHAPE, 4, on.device)
    assert model.batch_dims == kind.endswith("batch")
    assert model.info is None
    on.assert_close(model.to_dense(), dense, 30 * np.finfo(dtype).eps)
    assert model.to_dense().dtype == model.dtype == on(0, dtype).dtype


@st.composite
def keys(draw):
    parts = [draw(st.integers(-size, size - 1) | st.slices(size + 2)) for size in SHAPE]
    start = draw(st.integers(0, 4))
    parts[start : draw(st.integers(start, 4))] = [...]
    for _ in range(draw(st.integers(0, 2))):
        parts.insert(draw(st.integers(0, len(parts))), None)
    return tuple(parts)


@every_model
@given(key=keys())
def test_indexing_is_that_of_numpy(on, kind, key):
    model, dense = sample(on, np.random.default_rng(0), kind)
    on.assert_close(model[key], dense[key])


@every_model
def test_entries(on, rng, kind):
    model, dense = sample(on, rng, kind, np.complex128)
    coords = np.array([rng.integers(-size, size, 50) for size in SHAPE])
    for form in (coords, on(coords), on(coords, np.int8), coords.tolist(), tuple(map(on, coords))):
        on.assert_close(model.entries(form), dense[tuple(coords)])
    on.assert_close(model.entries((1, 2, 3, -1)), dense[1, 2, 3, -1])
    on.assert_close(model.entries([[]] * 4), [])
    many = np.tile(coords, 2000)
    on.assert_close(model.entries(many), dense[tuple(many)])


@pytest.mark.parametrize("ranks", [(4, 3, 2, 5), (2, 1, 3, 2, 2, 3), (6,)])
def test_entries_of_tucker_models_of_any_order(on, rng, ranks):
    factors = [on(normal(rng, (3 + n % 2, rank))) for n, rank in enumerate(ranks)]
    model = nmode.TuckerTensor(on(normal(rng, ranks)), factors)
    coords = np.indices(model.shape)
    dense = on.numpy(model.to_dense())
    on.assert_close(model.entries(coords), dense)
    few = coords.reshape(len(ranks), -1)[:, [1, -1]]  # too few to be read from the dense tensor
    on.assert_close(model.entries(few), dense[tuple(few)])


def test_entries_take_bounded_memory(rng):
    factors = [rng.random((100, 16))] * 3
    coords = rng.integers(0, 100, (3, 200_000))
    for model in (nmode.CPTensor(None, factors), nmode.TuckerTensor(np.ones((16,) * 3), factors)):
        assert peak_bytes(lambda model=model: model.entries(coords)) < 3 * coords.nbytes


def test_a_huge_model_gives_parts_but_not_the_whole(on):
    cp = nmode.CPTensor(None, [on(np.arange(10.0**5))] * 3)
    for model in (cp, cp.to_tucker()):
        on.assert_close(model[2, 3], 6 * np.arange(10.0**5))
        on.assert_close(model.entries([[-1], [1], [2]]), [199_998])
        on.assert_close(model[2, [3, 4], :], np.outer([6, 8], np.arange(10.0**5)))
        on.assert_close(
            model[np.arange(10**4), np.arange(10**4), np.arange(10**4)], np.arange(1e4) ** 3
        )
        with pytest.raises(ValueError, match=r"limit of 1e\+11"):
            model.to_dense()


@every_model
def test_to(on, rng, kind):
    model, dense = sample(np.asarray, rng, kind)
    moved = model.to(on.backend, device=on.device, dtype="complex64")
    assert type(moved) is type(model)
    assert moved.dtype == on.xp.complex64
    on.assert_close(moved.to_dense(), dense, 1e-5)
    np.testing.assert_allclose(moved.to("numpy", dtype=np.complex128).to_dense(), dense, atol=1e-4)
    with pytest.raises(TypeError, match="dtype must be complex floating"):
        moved.to(dtype="float64")
    with pytest.raises(TypeError, match="real floating"):
        model.to(dtype="int64")


@every_model
def test_transpose(on, rng, kind):
    model, dense = sample(on, rng, kind)
    order = [*range(1, 4 - model.batch_dims), 0]
    on.assert_close(model.transpose(order).to_dense(), np.moveaxis(dense, model.batch_dims, -1))


def test_types_of_hand_built_models(on_native):
    on = on_native
    assert nmode.CPTensor(None, [on([200], np.uint8)] * 2).to_dense()[0, 0] == 40_000
    assert nmode.CPTensor([0.5], [on([1], np.float32)] * 2).dtype == on.xp.float32
    assert nmode.TuckerTensor(on([[1.0]]), [on([1j]), None]).dtype == on.xp.complex128
    half = nmode.CPTensor(None, [on([300], np.float16)] * 2)
    assert half.dtype == half.to(dtype="float32").to(dtype="float16").dtype == on.xp.float16
    on.assert_close(nmode.norm(half), 90_000, 1e-6)


def test_info_and_labels_are_kept():
    cp, tucker = labelled_models()
    for model in (
        cp.normalize(),
        cp.to_tucker(),
        tucker.change_basis([[[2]], None]),
        *(copier(each) for each in (cp, tucker) for copier in (copy.copy, copy.deepcopy)),
        *(pickle.loads(pickle.dumps(each)) for each in (cp, tucker)),
        *(each.to(dtype="float32") for each in (cp, tucker)),
    ):
        assert (model.info.error, model.mode_names) == (0.25, ("row", "column"))
        assert model.mode_labels[0].tolist() == ["a", "b"]
        np.testing.assert_allclose(model.to_dense(), np.full((2, 3), 2))
    assert cp.transpose((1, 0)).mode_names == ("column", "row")


def test_a_deferred_model_is_built_once_and_only_when_needed():
    builds = []
    cp = labelled_models()[0]
    model, other = (cp._deferred(cp.info, lambda: builds.append(1) or cp) for _ in range(2))
    assert (model.info.error, builds) == (0.25, [])
    assert (model.shape, model.rank, builds) == ((2, 3), 1, [1])
    assert pickle.loads(pickle.dumps(other)).weights == 2
    assert not hasattr(model, "core")


def test_repr():
    assert [repr(model) for model in labelled_models()] == [
        "CPTensor(shape=(2, 3), rank=1, dtype=float64, backend=numpy, error=0.25)",
        "TuckerTensor(shape=(2, 3), ranks=(1, 1), dtype=float64, backend=numpy, error=0.25)",
    ]


@pytest.mark.parametrize("model", labelled_models())
def test_a_model_is_immutable_and_does_not_unpack(model):
    with pytest.raises(AttributeError, match="immutable"):
        model.factors = ()
    with pytest.raises(AttributeError, match="immutable"):
        del model.info
    with pytest.raises(TypeError):
        model[0, 0] = 1
    with pytest.raises(TypeError):
        _, _ = model
    with pytest.raises(TypeError, match="to_dense"):
        np.sum(model)


def test_tensorly_takes_the_arrays(rng):
    (cp, a), (tucker, b) = sample(np.asarray, rng, "cp"), sample(np.asarray, rng, "tucker")
    np.testing.assert_allclose(tensorly.cp_to_tensor((cp.weights, cp.factors)), a)
    np.testing.assert_allclose(tensorly.tucker_to_tensor((tucker.core, tucker.factors)), b)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m[2], IndexError, "index has 2 for mode 0, of size 2"),
        (lambda m: m[0, 0, 0], IndexError, "too many indices"),
        (lambda m: m[..., 0, ...], IndexError, "one ellipsis"),
        (lambda m: m[[0, 2]], IndexError, "index has 2 for mode 0"),
        (lambda m: m[:, [-4]], IndexError, "index has -4 for mode 1"),
        (lambda m: m[[0, 1], [0, 1, 2]], IndexError, "must broadcast together"),
        (lambda m: m[:, [True, False]], IndexError, r"mode 1 must have shape \(3,\)"),
        (lambda m: m[[0.5]], TypeError, "got an array of float64"),
        (lambda m: m.to("cuda"), ValueError, "NumPy has no device .* 'torch'"),
        (lambda m: m.to("pytorch"), ValueError, "backend 'pytorch' is unknown"),
        (lambda m: m.to("float32", dtype="float64"), TypeError, "dtype twice"),
        (lambda m: m[True], TypeError, "got bool"),
        (lambda m: m[0.0], TypeError, "got float"),
        (lambda m: m.entries([[0], [3]]), ValueError, "coords has 3 for mode 1"),
        (lambda m: m.entries([[-3], [0]]), IndexError, "coords has -3 for mode 0"),
        (lambda m: m.entries(np.full((2, 1), 2**64 - 1, np.uint64)), ValueError, "coords has 18"),
        (lambda m: m.entries(np.zeros((5, 2), int)), ValueError, r"shape \(2, n\)"),
        (lambda m: m.entries([[0], [0, 1]]), ValueError, "one length"),
        (lambda m: m.entries([[0.0], [1.0]]), TypeError, "must hold integers"),
        (lambda m: m.entries([[True], [False]]), TypeError, "must hold integers"),
        (lambda m: m.transpose([0]), ValueError, "all 2 modes"),
    ],
)
@pytest.mark.parametrize("model", labelled_models())
def test_bad_positions(model, call, error, message):
    with pytest.raises(error, match=message):
        call(model)


@pytest.mark.parametrize("tucker", [False, True])
@pytest.mark.parametrize(
    "scales", [(1e-200, 1e100, 1e100), (1e-160, 1e80, 1e80), (1e200, 1e-200, 1)]
)
def test_measures_of_columns_of_any_scale(on, rng, scales, tucker):
    factors = [rng.random((size, 2)) for size in (5, 4, 3)]
    dense = np.einsum("ir,jr,kr", *factors)
    model = nmode.CPTensor(None, [on(f * [s, 1]) for f, s in zip(factors, scales, strict=True)])
    model = model.to_tucker() if tucker else model
    on.assert_close(nmode.norm(model), np.linalg.norm(dense))
    on.assert_close(nmode.inner(model, model), np.sum(dense**2))
