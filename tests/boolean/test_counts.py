"""Each storage against dense recounts."""

import itertools

import numpy as np
import pytest

import nmode
from nmode.boolean import dense, sparse
from nmode.boolean.data import checked_data
from nmode.boolean.intake import held_as_slices
from nmode_backends.kernels import bits
from nmode_backends.kernels.matrix_choice import matrix_type
from tests.boolean.definitions import best_row_fit, checked, cost, planted


def held(on, x):
    return held_as_slices(checked_data(on(x), "x")[0], 0, drop_indices=False, merge_slices=False)


@pytest.mark.parametrize(
    "shape", [(5, 9), (4, 70, 300), (600, 2, 3), (3, 4, 1, 5), (300, 1), (2, 300, 3)]
)
def test_counts_are_the_mttkrp(on, storage, rng, shape):
    x = rng.random(shape) < 0.4
    factors = [rng.random((3, size)) < 0.9 for size in shape]
    with held(on, x) as data:
        slices = data.objective.slices
        assert slices.ones.tolist() == x.reshape(shape[0], -1).sum(axis=1).tolist()
        for mode in range(x.ndim):
            others = [n for n in range(x.ndim) if n != mode]
            terms = [part for n in others for part in (factors[n], [9, n])]
            expected = np.einsum(x.astype(int), list(range(x.ndim)), *terms, [9, mode])
            counts = slices.counts([on(factors[n]) for n in others], mode)
            np.testing.assert_array_equal(on.numpy(counts), expected)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_every_layout_holds_the_same_rows(on_native, storage, rng, order):
    x = rng.random((3, 10, 131)) < 0.5
    laid_out = on_native.xp.permute_dims(
        on_native(x.transpose(order).copy()), np.argsort(order).tolist()
    )
    matrix = matrix_type(on_native.backend, laid_out)(on_native.backend, laid_out, 2)
    np.testing.assert_array_equal(on_native.numpy(matrix.rows(np.arange(30))), x.reshape(30, -1))


def awkward_slices(rng):
    """Slices whose best row is not among the fullest, is tied, or is one of a dense block."""
    x = rng.random((8, 90, 40)) < np.array([0, 0.02, 0.1, 0.5, 0.9, 0, 0.02, 0.02])[:, None, None]
    x[5, :40] = np.eye(40)
    x[6, :2], x[6, 2:, 0] = rng.random((2, 40)) < 0.6, True
    x[7, 10:80, :25] = rng.random((70, 25)) < 0.85
    return x


@pytest.mark.parametrize("weight", [1.0, 0.25, 3.0])
def test_pruning_finds_the_first_best_row(on, storage, rng, weight):
    x = awkward_slices(rng)
    chosen = np.array([7, 0, 3, 1, 2, 6, 5, 4])
    with held(on, x) as data:
        found = np.zeros((8, 40), bool)
        rows = data.objective.slices.best_rows(chosen, weight)
        found[tuple(map(on.numpy, rows.coordinates()))] = True
    for row, matrix in zip(found, x[chosen], strict=True):
        np.testing.assert_array_equal(row, best_row_fit(matrix, weight).any(axis=0))


def test_small_blocks_change_nothing(on_native, storage, rng, monkeypatch):
    x = np.moveaxis(awkward_slices(rng), 0, 2)
    whole = checked(on_native, nmode.saboteur(on_native(x), 3), x)
    for module in (dense, sparse):
        monkeypatch.setattr(module, "block_entries", lambda backend, x: 50)
    monkeypatch.setattr(bits, "_HOST_BLOCK", 1000)
    np.testing.assert_array_equal(checked(on_native, nmode.saboteur(on_native(x), 3), x), whole)


def test_storages_and_backends_agree(on, storage, rng, monkeypatch):
    x, _ = planted(rng, (12, 11, 14), 5, noise=0.15)
    models = [fit(on(x), 3, weight=1.3) for fit in (nmode.saboteur, nmode.boolean_cp)]
    monkeypatch.undo()
    for fit, model in zip((nmode.saboteur, nmode.boolean_cp), models, strict=True):
        for ours, plain in zip(model.factors, fit(x, 3, weight=1.3).factors, strict=True):
            np.testing.assert_array_equal(on.numpy(ours), plain)


@pytest.mark.parametrize("packed_from", [0, float("inf")])
def test_counts_above_float32s_integers(on_native, monkeypatch, packed_from):
    monkeypatch.setattr(bits, "_PACKED_FROM", packed_from)
    monkeypatch.setattr(bits.LOOPS, "spent", float("inf"))
    x = np.ones((33, 508_401, 1), bool)
    x.flat[[5, 77]] = False
    info = nmode.saboteur(on_native(x), 1, samples=1, refine=False).info
    assert (info.ones, info.mismatches, info.missed) == (2**24 + 15, 2, 0)
    row = on_native(x.reshape(1, -1))
    overlap = matrix_type(on_native.backend, row)(on_native.backend, row, 1).row_overlaps(row)
    assert on_native.numpy(overlap).item() == 2**24 + 15


@pytest.mark.parametrize("weight", [1, 3, 4_000, 0.3])
def test_gains_are_exact_in_either_precision(rng, weight):
    x = rng.random((30, 20, 25)) < 0.6
    model = nmode.saboteur(x, 3, weight=weight)
    fitted = model.to_dense()
    assert (model.info.mismatches, model.info.missed) == ((fitted != x).sum(), (x > fitted).sum())


def test_a_tall_slice_is_fitted_from_its_columns(rng):
    x = rng.random((3000, 4)) < 0.5
    a, b = nmode.boolean_rank_one(x)
    assert cost(x, np.outer(a, b)) == cost(x.T, best_row_fit(x.T))
