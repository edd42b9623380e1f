"""The same tensor gives the same model in memory, on disk, on Dask and as a sparse tensor."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nmode
from benchmarks.harness import peak_bytes
from nmode.operands.chunked import storage
from nmode.operands.in_memory import in_memory_operand
from nmode.operands.intake import take_in
from nmode.operands.sparse import SparseOperand, sparse_operand
from nmode.progress import Progress
from nmode.tucker import plan
from nmode.tucker.sketch import sketched
from tests.chunked.stores import Recorded, stored
from tests.reference import cp_dense, low_rank, normal, relative_error
from tests.tucker.helpers import (
    core_of,
    hilbert,
    leading,
    projection,
    textbook_sweep,
    tucker_tensor,
)

LARGE = (140, 130, 120)
SPECTRA = ("exact", "gap", "fading", "buried", "offset", "smooth")


def tensor(rng, shape, spectrum):
    """Four components, unless they fade, or the tensor is a smooth field."""
    if spectrum == "smooth":
        return hilbert(*shape)
    weights = 0.8 ** np.arange(12) if spectrum == "fading" else np.logspace(0, -0.5, 4)
    factors = [np.linalg.qr(normal(rng, (size, len(weights))))[0] for size in shape]
    x = cp_dense([factors[0] * weights, *factors[1:]])
    noise = {"exact": 0, "buried": 2}.get(spectrum, 0.02) * normal(rng, shape) / x.size**0.5
    return x + noise + (spectrum == "offset") * 1e3 * x.std()


def as_sparse(x):
    return nmode.SparseTensor(np.nonzero(x), x[np.nonzero(x)], x.shape)


def textbook_sequential(x, ranks):
    factors = [None] * x.ndim
    for mode in plan.truncation_order(ranks, x.shape):
        factors[mode] = leading(core_of(x, factors), mode, ranks[mode])
    return factors


def in_double(model):
    return model.to(dtype="float64").to_dense()


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    return (folder / str(number) for number in itertools.count())


@settings(max_examples=40)
@given(
    kind=st.sampled_from(["memmap", "fortran", "zarr", "dask", "sparse"]),
    shape=st.sampled_from([(64, 40, 36), (30, 400, 16), (14, 13, 50, 15), (300, 250)]),
    spectrum=st.sampled_from(SPECTRA),
    rank=st.integers(3, 5),
    dtype=st.sampled_from([np.float32, np.float64]),
    large=st.sampled_from([2**16, 2**18, 2**21]),  # a sketch, neither, or a small tensor
    block=st.sampled_from([2**14, 2**22]),
    thin=st.booleans(),
)
def test_storage_does_not_matter(paths, kind, shape, spectrum, rank, dtype, large, block, thin):
    rng, ranks = np.random.default_rng(0), [rank] * len(shape)
    x = tensor(rng, shape, spectrum)
    if thin:  # so sparse that a sketch would not pay
        x = x * cp_dense([np.arange(size)[:, None] % 5 < 2 for size in shape])
    x = x.astype(dtype)
    exact, rounding = x.astype(float), 20 * float(np.finfo(dtype).eps)
    factors = textbook_sequential(exact, ranks)
    expected = relative_error(exact, projection(exact, factors))
    swept = relative_error(exact, projection(exact, textbook_sweep(exact, factors)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "_LARGE", large)
        patch.setattr(plan, "largest_projection", lambda operand: x.size)
        patch.setattr(storage, "BLOCK_ENTRIES", block)
        chunks = [(size + 1) // 2 for size in shape]
        data = as_sparse(x) if kind == "sparse" else stored(kind, x, next(paths), chunks)
        direct, iterated, in_memory = (
            nmode.hosvd(data, rank),
            nmode.hooi(data, rank),
            nmode.hooi(x, rank),
        )
    assert relative_error(exact, in_double(direct)) == pytest.approx(
        expected, rel=2e-3, abs=rounding
    )
    assert direct.info.error == pytest.approx(expected, rel=5e-3, abs=rounding)
    assert relative_error(exact, in_double(iterated)) < 1.001 * swept + rounding
    # Models that share their subspaces differ by far less than their error.
    assert relative_error(in_double(in_memory), in_double(iterated)) < 0.1 * expected + rounding


@pytest.mark.parametrize("fit", [nmode.hosvd, nmode.hooi])
def test_weak_components_under_strong_noise_are_found_on_disk(rng, monkeypatch, fit):
    monkeypatch.setattr(storage, "BLOCK_ENTRIES", 2**20)
    planted = [np.linalg.qr(normal(rng, (size, 10)))[0] for size in LARGE]
    x = cp_dense([planted[0] * np.logspace(0, -1, 10), *planted[1:]])
    x = x + 2.5 * normal(rng, LARGE) / x.size**0.5

    def least_overlap(factors):
        pairs = zip(factors, planted, strict=True)
        return min(np.linalg.svd(u.T @ v, compute_uv=False).min() for u, v in pairs)

    found = least_overlap(fit(Recorded(x, (70, 65, 60)), 10).factors)
    assert found > least_overlap(textbook_sequential(x, [10] * 3)) - 0.01


@pytest.mark.parametrize(("dtype", "mean"), [(np.float32, 1e4), (np.float64, 1e9)])
def test_a_large_mean_hides_nothing_from_a_sketch(rng, monkeypatch, dtype, mean):
    monkeypatch.setattr(storage, "BLOCK_ENTRIES", 2**20)
    x = np.zeros(LARGE)
    x[:, 0, :] = tucker_tensor(rng, (140, 120), (12, 12))  # more than a sketch's columns can hold
    x = (x / x.std() + mean).astype(dtype)
    model = nmode.hosvd(Recorded(x, (70, 65, 60)), (13, 2, 13))
    assert np.std(in_double(model) - x) < 0.01


@pytest.mark.parametrize("ranks", [(3, 3, 3, 3), (3, None, 3, None)])
def test_a_sketch_over_the_memory_budget_contracts_more_modes(rng, monkeypatch, ranks):
    monkeypatch.setattr(storage, "BLOCK_ENTRIES", 2**20)
    monkeypatch.setattr(storage, "HELD_ENTRIES", 2**16)
    x = low_rank(rng, (60, 36, 34, 32), 3, noise=0.05)
    data = Recorded(x, (30, 18, 17, 32))
    operand = take_in(data, Progress("", None, show=False)).operand
    sizes, project = [], operand.project
    monkeypatch.setattr(
        operand, "project", lambda bases: sizes.append((y := project(bases)).size) or y
    )
    start = sketched(operand, ranks, plan.ACCURACY)
    assert max(sizes[:-1]) <= 2**16
    assert relative_error(x, start.fit.model().to_dense() * np.linalg.norm(x)) < 1.02 * 0.05


@pytest.mark.parametrize("kind", ["memory", "dask", "sparse"])
@pytest.mark.parametrize("fit", [nmode.hosvd, nmode.hooi])
def test_a_target_near_single_precision_gets_the_ranks_that_it_needs(kind, fit):
    x = (1 / (0.02 + sum(np.indices((120, 100, 20), sparse=True)) / 100)).astype(np.float32)
    exact = x.astype(float)
    enough = next(
        rank
        for rank in itertools.count(6)
        if relative_error(exact, projection(exact, textbook_sequential(exact, [rank] * 3))) < 2e-7
    )
    data = as_sparse(x) if kind == "sparse" else x
    model = fit(stored(kind, x, None, (60, 50, 20)) if kind == "dask" else data, max_error=1e-6)
    assert relative_error(exact, in_double(model)) <= 1e-6
    assert max(model.ranks) <= enough


@pytest.mark.parametrize("noise", [0.1, 30], ids=["sketch", "Gram matrices"])
def test_a_small_dask_array_needs_less_memory_than_two_copies(rng, noise):
    dask = pytest.importorskip("dask")
    x = low_rank(rng, (50, 40, 36, 32), 4, noise, np.float32)
    data = stored("dask", x, None, (25, 20, 18, 16))
    with dask.config.set(num_workers=2):
        assert peak_bytes(lambda: nmode.hosvd(data, 4)) < 2 * x.nbytes


def test_sparse_hooi_with_a_long_whole_mode_needs_a_few_cores_of_memory(rng):
    shape = (3000, 3000, 2000)
    x = nmode.SparseTensor([rng.integers(0, n, 20_000) for n in shape], rng.random(20_000), shape)
    start = nmode.hosvd(x, (4, None, 4))
    assert nmode.hooi(x, init=start, tol=1).info.error < start.info.error
    assert peak_bytes(lambda: nmode.hooi(x, init=start, tol=1)) < 50 * start.core.nbytes


@pytest.mark.parametrize("whole", [(0,), (0, 2), (1, 2, 3)])
def test_an_implicit_projection_acts_as_the_dense_one(on, rng, monkeypatch, whole):
    monkeypatch.setattr(SparseOperand, "memory_budget", 0)
    monkeypatch.setattr(SparseOperand, "pass_cost", 0)
    x = normal(rng, (6, 5, 4, 3), np.complex128) * (rng.random((6, 5, 4, 3)) < 0.3)
    bases = [
        None if n in whole else normal(rng, (size, 2), complex) for n, size in enumerate(x.shape)
    ]
    operand = sparse_operand(as_sparse(x).to(on.backend, device=on(x).device), None, 0)
    y = operand.implicit_projection([u if u is None else on(u) for u in bases])
    dense = core_of(x, bases) / np.linalg.norm(x)
    for mode in whole:
        rows = np.moveaxis(dense, mode, 0).reshape(x.shape[mode], -1)
        vectors = normal(rng, (x.shape[mode], 2), complex)
        on.assert_close(y.gram(mode), rows @ rows.conj().T)
        on.assert_close(
            y.gram(mode, on(vectors)), vectors.conj().T @ rows @ rows.conj().T @ vectors
        )


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize(("shape", "default"), [(LARGE, 5e-5), ((12, 11, 10), 1e-5)])
def test_the_default_tol_spelled_out_gives_the_same_fit(rng, shape, default, tracked):
    x = tucker_tensor(rng, shape, (4, 4, 4), noise=0.01 if shape == LARGE else 1)
    if tracked:
        x = pytest.importorskip("torch").asarray(x, requires_grad=True)
    spelled, plain = nmode.hooi(x, 4, tol=default), nmode.hooi(x, 4)
    assert spelled.info.history == plain.info.history
    assert (spelled.core == plain.core).all()


def test_a_sparse_tensor_far_from_dense_is_never_sketched(on_native):
    x = np.zeros(LARGE)
    x[::3, ::3, ::3] = 1
    assert (
        next(plan.routes(in_memory_operand(on_native.backend, on_native(x)), [2] * 3)) == "sketch"
    )
    assert list(plan.routes(sparse_operand(as_sparse(x), None, 0), [2] * 3)) == ["hosvd"]
