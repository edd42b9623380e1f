"""What holds for every class of model. A new class adds one line to `built`."""

import copy
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmode
from nmode.io.serialization import RECORDS
from nmode.models.base import Model
from nmode.models.indexing import take_ranges
from nmode.operands.intake import take_in
from nmode.progress import Progress
from tests.models.samples import MODELS, SHAPE, sample

NAMES = ("a", "b", "c", "d")
LABELS = (["x", "y"], np.arange(5) / 2, None, np.arange(3).astype("M8[D]"))


class Sum(Model):
    """The tensor terms[0][i] + terms[1][j] + ..., with no more code than a new class needs."""

    _arrays = ("terms",)

    def __init__(self, terms, *, info=None, mode_names=None, mode_labels=None):
        shape = [term.shape[0] for term in terms]
        self._freeze(shape, (info, mode_names, mode_labels), terms=tuple(terms))

    def section(self, ranges):
        xp = self.backend.xp
        return Sum([take_ranges(xp, t, [r]) for t, r in zip(self.terms, ranges, strict=True)])

    def _dense(self):
        return sum(term[(..., *[None] * n)] for n, term in enumerate(reversed(self.terms)))

    def _entries(self, coords):
        return sum(map(self.backend.xp.take, self.terms, coords))


SAVED = [*MODELS, "train", "ring", "sparse", "boolean", "clustering", "boolean_tucker"]
KINDS = [*SAVED, "new"]
FLOATING = [*MODELS, "train", "ring", "sparse", "new"]


def built(on, kind):
    """A labelled model of `SHAPE`, its entries by definition, and the bytes of its arrays."""
    rng, labels = np.random.default_rng(0), {"mode_names": NAMES, "mode_labels": LABELS}
    if kind in MODELS:
        model, dense = sample(on, rng, kind)
        first = model.weights if kind.startswith("cp") else model.core
        arrays = [on.numpy(array) for array in (first, *model.factors) if array is not None]
        info = nmode.FitInfo(np.array([0.5, 0.25]), True, 2, (np.ones(2), np.ones(2)))
        model = type(model)(first, model.factors, info=info, **labels)
    elif kind in ("train", "ring"):
        ranks = [2, 3, 2, 1 if kind == "train" else 2]
        arrays = [rng.standard_normal((ranks[n - 1], SHAPE[n], ranks[n])) for n in range(4)]
        dense = np.einsum("aib,bjc,ckd,dla", *arrays)
        model = nmode.TTTensor([*map(on, arrays)], info=nmode.FitInfo(0.5, True, 2), **labels)
    elif kind == "sparse":
        dense = rng.standard_normal(SHAPE) * (rng.random(SHAPE) < 0.3)
        arrays = [np.array(np.nonzero(dense)), dense[dense != 0]]
        model = nmode.SparseTensor(*map(on, arrays), SHAPE, **labels)
    elif kind == "boolean_tucker":
        arrays = [rng.random((2,) * 4) < 0.3, *(rng.random((n, 2)) < 0.5 for n in SHAPE)]
        model = nmode.BooleanTucker(on(arrays[0]), [*map(on, arrays[1:])], **labels)
        dense = np.einsum("pqrs,ip,jq,kr,ls", *arrays)
    elif kind == "new":
        arrays = [rng.standard_normal(size) for size in SHAPE]
        model, dense = Sum([*map(on, arrays)], **labels), sum(np.ix_(*arrays))
    else:
        arrays = [*(rng.random((n, 2)) < 0.7 for n in SHAPE[:3]), np.eye(2, dtype=bool)[[0, 1, 1]]]
        kind = nmode.BooleanCP if kind == "boolean" else nmode.BooleanClustering
        model, dense = kind([*map(on, arrays)], **labels), np.einsum("ir,jr,kr,lr", *arrays)
    return model, dense, sum(array.nbytes for array in arrays)


def assert_entries(on, actual, expected, rtol=1e-12):
    actual = on.numpy(actual)
    assert (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind)
    np.testing.assert_allclose(1.0 * actual, 1.0 * expected, atol=100 * rtol)


def assert_like(on, other, model, dense, rtol=1e-12):
    assert (type(other), other.mode_names, repr(other.info)) == (
        type(model),
        NAMES,
        repr(model.info),
    )
    assert list(map(repr, other.mode_labels)) == list(map(repr, model.mode_labels))
    assert_entries(on, other.to_dense(), dense, rtol)


def test_every_public_class_is_here(on):
    public = {getattr(nmode, name) for name in nmode.__all__}
    classes = {kind for kind in public if isinstance(kind, type) and issubclass(kind, Model)}
    assert {type(built(on, kind)[0]) for kind in SAVED} | {type(ragged(on)[0])} == classes


def ragged(on):
    """A PARAFAC2 model, which has three modes, and its slices with zeros past their ends."""
    rng, lengths, dense = np.random.default_rng(0), (3, 5, 2), np.zeros((3, 5, 4))
    (weights,), a, c, *b = (rng.standard_normal((size, 2)) for size in (1, 3, 4, *lengths))
    for i, length in enumerate(lengths):
        dense[i, :length] = b[i] @ np.diag(weights * a[i]) @ c.T
    notes = {"mode_names": NAMES[:3], "mode_labels": ([*"xyz"], None, None)}
    notes |= {"row_labels": [*"abcdefghij"], "info": nmode.FitInfo(0.5, True, 2)}
    return nmode.Parafac2Tensor(on(weights), (on(a), [*map(on, b)], on(c)), **notes), dense


def test_a_ragged_model(on, rng, tmp_path):
    model, dense = ragged(on)
    assert (model.shape, model.nbytes, model.device) == (dense.shape, 8 * 2 * 18, on.device)
    coords = np.array([rng.integers(-size, size, 19) for size in dense.shape])
    assert_entries(on, model.entries(coords), dense[tuple(coords)])
    other = rng.standard_normal(dense.shape)
    on.assert_close(nmode.norm(model), np.linalg.norm(dense))
    on.assert_close(nmode.inner(model, on(other)), np.sum(dense * other))
    for key in [np.s_[::-1, 1:, -1], np.s_[:, [4, 0]], np.s_[[2, 0], 3], np.s_[:, :0], dense > 0]:
        assert_entries(on, model[key], dense[key])
    assert_entries(on, model[-1], dense[2, :2])  # one slice has its own rows
    assert_entries(on, model[0, -1, 1:], dense[0, 2, 1:])
    with pytest.raises(AttributeError, match="immutable"):
        model.shape = ()
    copies = [copy.deepcopy(model), model.detach(), model.to("numpy").to(on.backend, on.device)]
    if not on.name.startswith("strict"):
        nmode.save(tmp_path / "model", model)
        copies.append(nmode.load(tmp_path / "model", on.backend, device=on.device))
        copies.append(pickle.loads(pickle.dumps(model)))
    for other in copies:
        assert_entries(on, other.to_dense(), dense)
        assert (other.mode_names, repr(other.info)) == (model.mode_names, repr(model.info))
        assert (other.lengths.tolist(), "".join(other.row_labels)) == ([3, 5, 2], "abcdefghij")


@pytest.mark.parametrize("kind", KINDS)
def test_members_and_measures(on, rng, kind):
    model, dense, size = built(on, kind)
    assert (model.shape, model.ndim, model.device, model.nbytes) == (SHAPE, 4, on.device, size)
    assert repr(model).startswith(f"{type(model).__name__}(shape={SHAPE}")
    assert len(repr(model).replace(str(on.device), "")) < 140
    coords = np.array([rng.integers(-size, size, 9) for size in SHAPE])
    assert_entries(on, model.entries(coords), dense[tuple(coords)])
    other = rng.standard_normal(SHAPE)
    on.assert_close(nmode.norm(model), np.linalg.norm(1.0 * dense))
    on.assert_close(nmode.inner(model, on(other)), np.sum(dense * other))
    with pytest.raises(AttributeError, match="immutable"):
        model.shape = ()
    with pytest.raises(TypeError):
        model[0] = 1


@st.composite
def keys(draw):
    """Keys with integer and Boolean arrays, which broadcast to (2, 3) or to (3,)."""
    parts, rng = [], np.random.default_rng(draw(st.integers(0, 99)))
    for size in SHAPE:
        array = rng.integers(-size, size, draw(st.sampled_from([(3,), (1,), (2, 1), (2, 3)])))
        boolean = rng.permutation(size) < (3 if size >= 3 else 1)
        choices = st.sampled_from([array, array.tolist(), boolean])
        parts.append(draw(st.slices(size + 1) | st.integers(-size, size - 1) | choices))
    start = draw(st.integers(0, 4))
    parts[start : draw(st.integers(start, 4))] = [...]
    if draw(st.booleans()):
        parts.insert(draw(st.integers(0, len(parts))), None)
    return tuple(parts)


@pytest.mark.parametrize("kind", KINDS)
def test_indexing_is_that_of_numpy(on, kind):
    model, dense, _ = built(on, kind)
    every_third = np.arange(dense.size).reshape(SHAPE) % 3 == 0

    @given(keys())
    def check(key):
        assert_entries(on, model[key], dense[key])

    if on.name == "numpy":  # keys are read on the host, alike for every backend
        check()
    for key in [
        np.s_[:, :, [3, 0, 3]],
        np.s_[0, :, [1, 2]],
        np.s_[:, [1, 2], ..., 0, :],
        np.s_[:, []],
        np.s_[:, every_third[0, :, :, 1]],
        np.ix_([1], [4, 0], [2, 1]),
        every_third,
        every_third & False,
    ]:
        assert_entries(on, model[key], dense[key])
    assert_entries(on, model[:, on([4, -5])], dense[:, [4, 0]])
    assert_entries(on, model[on(every_third)], dense[every_third])


@pytest.mark.parametrize("kind", KINDS)
def test_copies_and_moves_keep_everything(on, kind):
    model, dense, _ = built(on, kind)
    host = model.to("numpy")
    assert host.backend.name == "numpy"
    for other in (
        copy.copy(model),
        copy.deepcopy(model),
        model.detach(),
        model.to(model.device),
        model.to(model.dtype),
        host.to(on.backend, on.device),
        host.to(model.to_dense()),
    ):
        assert_like(on, other, model, dense)
    if kind in FLOATING:
        for single in (model.to("float32"), model.to(np.float32), host.to(on(0, np.float32)[None])):
            assert single.dtype == on.xp.float32
            assert_like(on, single, model, dense, 1e-6)


@pytest.mark.parametrize("kind", SAVED)
def test_files_and_pickles(on_native, kind, tmp_path):
    model, dense, _ = built(on := on_native, kind)
    nmode.save(tmp_path / "model", model)
    assert_like(on, nmode.load(tmp_path / "model", on.backend, device=on.device), model, dense)
    assert_like(on, pickle.loads(pickle.dumps(model)), model, dense)


def test_classes_keep_the_tags_that_files_know_them_by():
    tags = {"cp", "tucker", "tt", "boolean_cp", "boolean_clustering", "sparse"}
    assert tags <= set(RECORDS)


@pytest.mark.parametrize("storage", ["fortran", "holes", "sparse", "observed"])
@pytest.mark.parametrize("kind", ["train", "new"])
def test_data_gives_its_entries_and_its_distance_to_any_model(on, rng, kind, storage):
    model, dense, _ = built(on, kind)
    seen = rng.random(SHAPE) < (1 if storage == "fortran" else 0.5)
    values, fill = rng.standard_normal(SHAPE) * seen, 0 if storage == "sparse" else np.nan
    values /= np.linalg.norm(values)
    x = on(np.asfortranarray(np.where(seen, values, np.nan)))
    if storage in ("sparse", "observed"):
        x = nmode.SparseTensor(on(np.argwhere(seen).T), on(values[seen]), SHAPE, fill_value=fill)
    operand = take_in(x, Progress("", None, False)).operand
    squares = (values - dense) ** 2 * (seen | (storage == "sparse"))
    on.assert_close(operand.squared_residual(model), squares.sum())
    coords, entries = operand.entries(np.array([5, 2]))
    np.testing.assert_array_equal(on.numpy(coords), np.argwhere(seen)[[5, 2]].T)
    on.assert_close(entries, values[seen][[5, 2]])


def test_nbytes_tells_the_size_of_the_file(rng, tmp_path):
    model = nmode.hosvd(rng.integers(0, 2**16, (40, 40, 40), dtype=np.uint16), 25)
    for each in (model, model.to("float32")):
        nmode.save(tmp_path / "model", each)
        assert 0 < (tmp_path / "model").stat().st_size - each.nbytes < 3000


@pytest.mark.parametrize("kind", FLOATING)
def test_a_model_in_a_graph(on_torch, kind):
    import torch

    plain, dense, _ = built(on := on_torch, kind)
    scale = on(1.0).requires_grad_()
    model = plain._map(lambda array: array * scale)
    assert model[:, [1, 0]].requires_grad
    assert model.to(on.device, torch.float32).to_dense().requires_grad
    for other in (model.detach(), copy.deepcopy(model)):
        assert not other.to_dense().requires_grad
        assert_like(on, other, plain, dense)
    assert (model.to("cpu").device.type, model.to("meta").device.type) == ("cpu", "meta")
    assert model.to(torch.float32).dtype == torch.float32


@pytest.mark.parametrize("kind", SAVED)
def test_a_checkpoint_loads_with_weights_only(on_torch, kind):
    import torch

    model, dense, _ = built(on_torch, kind)
    torch.save({"step": 3, "model": model}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["model"]
    assert_like(on_torch, loaded, model, dense)


def test_a_checkpoint_loads_in_another_process(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save(nmode.CPTensor(None, [torch.ones(2)] * 2), tmp_path / "model.pt")
    script = (
        f"import sys; sys.path[:] = {sys.path!r}; import nmode.nn, torch;"
        "assert torch.load('model.pt', weights_only=True).to_dense().sum() == 4"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_label_of_any_class_is_pickled(on_torch):
    model = nmode.CPTensor(None, [on_torch([1.0])], mode_labels=[[range(3)]])
    assert pickle.loads(pickle.dumps(model)).mode_labels[0][0] == range(3)


def test_a_parameter_list_as_factors(on_torch):
    import torch

    module = torch.nn.ParameterList(on_torch(np.ones((size, 2))) for size in (2, 3))
    module.model = nmode.CPTensor(None, module)
    tucker = nmode.TuckerTensor(on_torch(np.eye(2)), module)
    (module.model.to_dense().sum() + tucker.to_dense().sum()).backward()
    on_torch.assert_close(module[0].grad, np.full((2, 2), 6))
    on_torch.assert_close(nmode.khatri_rao(module), np.ones((6, 2)))
    on_torch.assert_close(nmode.multi_mode_product(tucker.core, module), np.full((2, 3), 2))
    twin = copy.deepcopy(module)
    assert twin.model.factors[0] is twin[0] is not module[0]
    x = on_torch(np.full((2, 3), 2.0))
    assert nmode.cp_als(x, 2, init=(None, module), max_iter=0).info.error < 1e-7
    assert nmode.hooi(x, init=(tucker.core, module), max_iter=0).info.error < 1e-7
