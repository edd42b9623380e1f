"""The routes that only large tensors take: Lanczos steps, sketches, slabs and blocks."""

import numpy as np
import pytest

import nmode
from benchmarks.harness import peak_bytes
from nmode.operands.chunked import storage
from nmode.operands.dense import DenseOperand
from nmode.operands.in_memory import in_memory_operand
from nmode.tucker import plan
from nmode.tucker.sketch import compress, sketched
from nmode.tucker.truncation import leading_vectors
from nmode_backends import backend_of
from tests.chunked.stores import Recorded
from tests.reference import normal
from tests.tucker.helpers import checked_error, core_of, leading, times, tucker_tensor, unfolded

SHAPE = (140, 130, 120)


def sketch_of(x, rank, spare=True):
    return sketched(in_memory_operand(backend_of(x), x), [rank] * 3, 1e-4, spare)


def best_error(x, rank):
    values = np.linalg.svd(x.astype(complex if np.iscomplexobj(x) else float), compute_uv=False)
    return np.linalg.norm(values[rank:]) / np.linalg.norm(values)


@pytest.mark.parametrize(
    ("dtype", "noise", "decay"),
    [(np.float32, 0.01, 1), (np.complex128, 0, 0.8), (np.float64, 30, 1)],
    ids=["gap", "decay", "flat"],
)
def test_iteration_comes_close_to_the_svd(on, rng, dtype, noise, decay):
    x = tucker_tensor(rng, (720, 740), (6, 6) if noise else (60, 60), noise, dtype, decay)
    assert checked_error(on, nmode.hosvd(on(x), (6, None)), x) < 1.0005 * best_error(x, 6)


@pytest.mark.parametrize(("true_rank", "decay"), [(1, 1), (5, 1e-1)])
def test_iteration_reaches_rounding_on_exact_data(on, rng, true_rank, decay):
    x = tucker_tensor(rng, (720, 740), (true_rank, true_rank), decay=decay)
    assert checked_error(on, nmode.hooi(on(x), 5), x) < 2e-14


@pytest.mark.parametrize("shape", [(1200, 20, 22), (20, 1200, 22)])
def test_iteration_on_the_short_side_of_a_long_mode(on, rng, shape):
    x = tucker_tensor(rng, shape, (20, 20, 20), 0.01, np.complex128, decay=0.7)
    mode = shape.index(1200)
    ranks = [5 if n == mode else None for n in range(3)]
    best = best_error(unfolded(x, mode), 5)
    for model in (nmode.hosvd(on(x), ranks), nmode.hooi(on(x), ranks, init="random")):
        assert checked_error(on, model, x) < 1.0005 * best


def test_items_of_a_batch_iterate_as_they_would_alone(on_native, rng):
    x = np.stack([tucker_tensor(rng, (720, 740), (40, 40), decay=d) for d in (0.5, 0.95)])
    model = nmode.hosvd(on_native(x), (4, None), batch_dims=1)
    for item in range(2):
        on_native.assert_close(model[item], nmode.hosvd(x[item], (4, None)).to_dense(), rtol=1e-8)


@pytest.mark.parametrize(("noise", "ranks", "decay"), [(0.05, 6, 1), (0.01, 40, 0.8), (0, 6, 1)])
def test_a_sketched_hosvd_is_as_good_as_the_classic_one(on_native, rng, noise, ranks, decay):
    x = on_native(tucker_tensor(rng, SHAPE, (ranks,) * 3, noise, decay=decay))
    assert bool(sketch_of(on_native.numpy(x), 6, spare=False)) == (decay == 1)
    error = checked_error(on_native, nmode.hosvd(x, 6), on_native.numpy(x))
    assert error <= 1.001 * nmode.hosvd(x, 6, sequential=False).info.error + 1e-14


@pytest.mark.parametrize(("batch", "dtype"), [((), np.float32), ((2,), np.complex128)])
def test_a_sketch_with_spare_columns_serves_a_fading_spectrum(on, rng, batch, dtype):
    weights = np.broadcast_to(0.85 ** np.arange(30), (*batch, 30))
    factors = [normal(rng, (*batch, size, 30), dtype) for size in SHAPE]
    x = nmode.CPTensor(weights, factors).to_dense().astype(dtype)
    assert sketch_of(x.reshape(-1, *SHAPE)[0], 6).contraction > 0.5  # no gap at the rank
    model = nmode.hooi(on(x), 6, batch_dims=len(batch), max_iter=0)
    classic = nmode.hosvd(x, 6, sequential=False, batch_dims=len(batch))
    assert np.all(model.info.error <= classic.info.error)
    residuals = np.linalg.norm((x - on.numpy(model.to_dense())).reshape(*batch, -1), axis=-1)
    norms = np.linalg.norm(x.reshape(*batch, -1), axis=-1)
    np.testing.assert_allclose(model.info.error, residuals / norms, rtol=1e-3)


def test_a_sketch_that_cannot_hold_the_rank_is_rejected(rng):
    x = np.zeros(SHAPE)
    x[:, 0, :] = tucker_tensor(rng, (140, 120), (16, 16))
    assert nmode.hosvd(x, 16).info.error < 1e-14


@pytest.mark.parametrize("decay", [0.85, 0.97])
def test_a_sketch_does_not_mix_up_components_of_similar_weight(decay):
    weights = decay ** np.arange(130)
    best = np.linalg.norm(weights[10:]) / np.linalg.norm(weights)
    assert nmode.hosvd(nmode.diagonal_tensor(weights, 3), 10).info.error == pytest.approx(best)


@pytest.mark.parametrize("noise", [0.01, 0.1, 1])
@pytest.mark.parametrize("rank", [4, 6], ids=["at the gap", "in the noise"])
def test_hooi_stops_early_only_if_more_sweeps_gain_less_than_tol(rng, noise, rank):
    x = tucker_tensor(rng, SHAPE, (4, 4, 4), noise, decay=0.8)
    model = nmode.hooi(x, rank)
    assert bool(sketch_of(x, rank)) == (rank == 4 and noise < 1)
    assert model.info.error < (1 + 5e-5) * nmode.hooi(x, init=model, tol=0, max_iter=1).info.error
    assert model.info.iterations == 1 or noise > 0.01 or rank > 4


def test_a_batch_is_sketched_like_its_items(on_native, rng):
    x = np.stack([n * tucker_tensor(rng, SHAPE, (3, 3, 3), 0.01, np.float32) for n in (1, 50)])
    model = nmode.hooi(on_native(x), 3, batch_dims=1)
    for item in range(2):
        on_native.assert_close(model[item], nmode.hooi(x[item], 3).to_dense(), rtol=1e-4)


@pytest.mark.parametrize("rank", [5, 10])
def test_streamed_indian_pines_keeps_the_error_in_memory(data_dir, monkeypatch, rank):
    monkeypatch.setattr(storage, "BLOCK_ENTRIES", 2**20)
    x = np.load(data_dir / "dense/indian_pines.npz")["X"]
    stored = Recorded(x, (73, 73, 100))
    assert nmode.hosvd(stored, rank).info.error < 1.005 * nmode.hosvd(x, rank).info.error
    assert 1 < stored.passes <= 3


@pytest.mark.parametrize("skip", [0, 1, None])
def test_projection_in_slabs(on, rng, monkeypatch, skip):
    x = normal(rng, (2, 7, 6, 5), np.complex128)
    bases = [normal(rng, (2, size, 3), np.complex128) for size in (7, 6, 5)]
    given = [None if mode == skip else on(basis) for mode, basis in enumerate(bases)]
    monkeypatch.setattr(DenseOperand, "memory_budget", 60)
    product = DenseOperand(on.backend, on(x), (0, 1, 2), on([1 + 0j, 2]), None, None).project(given)
    expected = [(1 + n) * core_of(x[n], [u[n] for u in bases], skip) for n in range(2)]
    on.assert_close(product, np.stack(expected))


@pytest.mark.parametrize("shape", [(30000, 4, 3), (4, 30000, 3), (70, 65, 80)])
def test_leading_vectors_are_the_singular_vectors(on, rng, shape):
    x = tucker_tensor(rng, shape, (3, 3, 3), noise=0.1, dtype=np.complex128)
    operand = in_memory_operand(on.backend, on(x))
    for mode in range(3):
        overlap = on.numpy(leading_vectors(operand, mode, 2)).conj().T @ leading(x, mode, 2)
        np.testing.assert_allclose(np.abs(overlap), np.eye(2), atol=1e-7)
    assert leading_vectors(operand, 0, 100).shape[1] == min(100, *unfolded(x, 0).shape)


def test_compress_returns_the_core_on_its_bases(on, rng):
    x = tucker_tensor(rng, (9, 8, 7), (3, 3, 3))
    core, bases = compress(in_memory_operand(on.backend, on(x)), (3, None, 4))
    bases = [basis if basis is None else on.numpy(basis) for basis in bases]
    np.testing.assert_allclose(times(on.numpy(core), bases), x / np.linalg.norm(x), atol=1e-13)


@pytest.mark.parametrize(
    ("shape", "ranks", "order"),
    [
        ((250, 240, 230), (48, 48, 46), "F"),
        ((60, 60, 60, 60), (20, 20, 20, 20), "C"),
        ((33000, 20, 20), (10, 5, 5), "C"),
    ],
)
def test_extra_memory_is_a_small_part_of_the_input(rng, shape, ranks, order):
    x = np.asarray(tucker_tensor(rng, shape, ranks, noise=0.01), order=order)
    assert peak_bytes(lambda: nmode.hooi(x, ranks)) < 0.35 * x.nbytes


@pytest.mark.parametrize("fit", [nmode.hosvd, nmode.hooi])
def test_a_component_that_hides_in_the_noise_of_a_sketch_is_found(rng, fit):
    shape = (40, 1500, 40)
    factors = [np.linalg.qr(normal(rng, (size, 2)))[0] for size in shape]
    x = nmode.CPTensor([1, 0.05], factors).to_dense() + normal(rng, shape) / np.prod(shape) ** 0.5
    for found, planted in zip(fit(x, 2).factors, factors, strict=True):
        assert np.linalg.norm(found.T @ planted[:, 1]) > 0.7


def test_a_sketch_that_underrates_the_strongest_component_is_dropped(rng):
    unlucky = np.random.default_rng(434)  # the sketch sees the second as over four times the first
    factors = [np.linalg.qr(normal(unlucky, (size, 2)))[0] for size in SHAPE]
    x = nmode.CPTensor([1, 0.8], factors).to_dense() + normal(rng, SHAPE) / np.prod(SHAPE) ** 0.5
    assert abs(nmode.hooi(x, 1).core.item()) == pytest.approx(1, abs=0.01)


def test_hosvd_finds_a_signal_under_ten_times_as_much_noise(rng):
    x = tucker_tensor(rng, SHAPE, (5, 5, 5), noise=10)
    captured = 1 - nmode.hosvd(x, 5).info.error ** 2
    assert captured > 0.95 / 101  # the signal's share of the energy


@pytest.mark.parametrize("shape", [(900, 700), (300, 200)])
def test_hooi_is_never_worse_than_hosvd(rng, shape):
    x = normal(rng, shape)
    assert nmode.hooi(x, 10).info.error <= nmode.hosvd(x, 10).info.error + 1e-14


def test_a_matrix_of_moderate_size_gets_its_exact_truncated_svd(on, rng):
    x = tucker_tensor(rng, (300, 280), (60, 60), decay=0.9)
    assert nmode.hosvd(on(x), 5).info.error == pytest.approx(best_error(x, 5), rel=1e-12)


def test_the_classic_hosvd_forms_no_gram_matrix_of_the_size_of_the_input(rng):
    x = tucker_tensor(rng, (3, 1500, 1500), (3, 12, 12), noise=0.01)
    assert peak_bytes(lambda: nmode.hosvd(x, (2, 12, 12), sequential=False)) < 0.35 * x.nbytes


def test_a_target_just_above_the_noise_does_not_store_the_noise(rng):
    x = tucker_tensor(rng, (200, 190, 180), (8, 8, 8), noise=0.05)
    assert nmode.hosvd(x, max_error=0.0505).ranks == (8, 8, 8)
    assert peak_bytes(lambda: nmode.hosvd(x, max_error=0.0505)) < 0.35 * x.nbytes


def test_a_gap_gives_the_ranks_for_a_target_without_a_gram_matrix(on_native, rng, monkeypatch):
    monkeypatch.setattr(plan, "_LARGE", 2**18)
    x = tucker_tensor(rng, SHAPE, (5, 7, 6), 0.01, np.float32)
    model = nmode.hosvd(on_native(x), max_error=0.011)
    assert (model.ranks, model.info.route) == ((5, 7, 6), "sketch")
    assert checked_error(on_native, model, x) <= 0.011


def test_a_gap_above_the_target_is_passed_over(rng, monkeypatch):
    monkeypatch.setattr(plan, "_LARGE", 2**18)
    x = tucker_tensor(rng, SHAPE, (40, 40, 40), decay=0.9)
    x += 100 * x.std()  # a gap after the mean
    target = 1.001 * nmode.hosvd(x, 10, sequential=False).info.error
    model = nmode.hosvd(x, max_error=target)
    assert model.info.error <= target
    assert np.prod(model.ranks) <= 1100


def test_a_core_for_cp_is_cut_at_a_gap_although_entries_are_missing(rng):
    x = tucker_tensor(rng, SHAPE, (3, 3, 3), noise=0.01)
    x[rng.random(SHAPE) < 0.005] = np.nan
    assert compress(in_memory_operand(backend_of(x), x), [8] * 3, enough=3)[0].shape == (3, 3, 3)
