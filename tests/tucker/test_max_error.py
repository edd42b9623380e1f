"""Ranks that are chosen to meet an error."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmode
from tests.reference import normal
from tests.tucker.helpers import (
    FITS,
    checked_error,
    core_of,
    every_fit,
    hilbert,
    textbook_hosvd,
    tucker_tensor,
    unfolded,
)


@every_fit
@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        (np.float64, 1e-2),
        (np.float64, 1e-10),
        (np.float64, 1e-14),
        (np.float32, 1e-3),
        (np.float32, 3e-6),
    ],
)
def test_the_target_is_met_with_no_higher_ranks_than_the_textbook_rule(on, fit, dtype, target):
    x = hilbert(30, 30, 30).astype(dtype)
    model = fit(on(x), max_error=target)
    assert checked_error(on, model, x) <= target
    values = np.linalg.svd(unfolded(x.astype(float), 0), compute_uv=False) / np.linalg.norm(x)
    enough = min(r for r in range(31) if np.linalg.norm(values[r:]) <= 0.7 * target / 3**0.5)
    assert max(model.ranks) <= enough


@every_fit
def test_a_target_just_above_the_noise_finds_the_true_ranks(on, rng, fit):
    x = tucker_tensor(rng, (30, 25, 20), (5, 4, 3), noise=0.01)
    assert fit(on(x), max_error=0.0102).ranks == (5, 4, 3)


@every_fit
def test_ranks_are_upper_bounds_and_the_other_modes_make_up_for_them(on, rng, fit):
    x = tucker_tensor(rng, (12, 11, 10, 2), (8, 8, 8, 2), decay=0.6)
    target = 1.02 * nmode.hosvd(x, (None, None, 3, None)).info.error
    model = fit(on(x), (12, 11, 3, None), max_error=target)
    assert model.ranks[2:] == (3, 2)
    assert model.factors[3] is None
    assert checked_error(on, model, x) <= target


@every_fit
def test_bounds_that_rule_out_the_target_give_a_warning(rng, fit):
    with pytest.warns(UserWarning, match="above max_error=0.01"):
        assert fit(normal(rng, (6, 5, 4)), 2, max_error=0.01).ranks == (2, 2, 2)


@every_fit
def test_each_item_of_a_batch_meets_the_target(on, rng, fit):
    x = np.stack([tucker_tensor(rng, (8, 7, 6), ranks) for ranks in [(4, 2, 2), (2, 3, 2)]])
    model = fit(on(x), max_error=1e-6, batch_dims=1)
    assert model.ranks == (4, 3, 2)
    on.assert_close(model.to_dense(), x)


@given(
    shape=st.lists(st.integers(1, 7), min_size=2, max_size=4),
    target=st.floats(1e-5, 0.9),
    dtype=st.sampled_from([np.float32, np.complex128]),
    name=st.sampled_from(list(FITS)),
)
def test_any_target_is_met(on, shape, target, dtype, name):
    x = (normal(np.random.default_rng(2), shape, dtype) * hilbert(*shape) ** 3).astype(dtype)
    assert checked_error(on, FITS[name](on(x), max_error=target), x) <= target


@pytest.mark.parametrize("init", ["random", "model"])
def test_a_start_that_misses_the_target_is_replaced(rng, init):
    x = tucker_tensor(rng, (9, 8, 7), (5, 5, 5), decay=0.5)
    init = nmode.hosvd(x, 1) if init == "model" else init
    assert nmode.hooi(x, max_error=0.05, init=init, tol=0, max_iter=1).info.error <= 0.05


def test_holes_do_not_inflate_the_ranks(on_native, rng):
    x = tucker_tensor(rng, (14, 12, 10), (3, 2, 2), noise=0.01)
    mask = rng.random(x.shape) > 0.3
    model = nmode.hooi(on_native(x), max_error=0.02, mask=mask)
    assert model.ranks == (3, 2, 2)
    assert checked_error(on_native, model, x, mask) <= 0.02


def test_indian_pines_is_compressed_to_a_requested_error(on_native, data_dir):
    x = np.load(data_dir / "dense/indian_pines.npz")["X"]
    model = nmode.hooi(on_native(x), max_error=0.05)
    assert 0.045 < checked_error(on_native, model, x) <= 0.05
    assert model.compression_ratio > 50


def test_holes_leave_no_spare_ranks(rng):
    x = tucker_tensor(rng, (25, 22, 20), (7, 4, 4), noise=0.05, decay=0.8)
    model = nmode.hooi(x, max_error=0.06, mask=rng.random(x.shape) > 0.7)
    assert model.info.error <= 0.06
    assert np.all(np.array(model.ranks) <= (7, 4, 4))


@every_fit
@pytest.mark.parametrize("target", [0.285, 0.29, 0.3])
def test_a_target_near_the_noise_gets_nearly_the_smallest_model(rng, fit, target):
    x = tucker_tensor(rng, (80, 70, 60), (20, 12, 5), noise=0.3, decay=0.9)
    kept = core_of(x, textbook_hosvd(x, x.shape)) ** 2 / np.sum(x**2)
    errors = 1 - kept.cumsum(0).cumsum(1).cumsum(2)  # of every truncation of the whole HOSVD
    ranks = np.indices(x.shape) + 1
    sizes = ranks.prod(axis=0) + np.tensordot(x.shape, ranks, 1)
    size = x.size / fit(x, max_error=target).compression_ratio
    assert size < 1.15 * sizes[errors <= target**2].min()


@every_fit
def test_modes_that_hardly_compress_are_left_whole(on, rng, fit):
    x = tucker_tensor(rng, (20, 18, 30), (20, 18, 3), noise=0.01)
    model = fit(on(x), max_error=0.02)
    assert [factor is None for factor in model.factors] == [True, True, False]
    assert model.compression_ratio == pytest.approx(x.size / (20 * 18 * 3 + 30 * 3))
    assert checked_error(on, model, x) <= 0.02
    assert all(factor is not None for factor in fit(on(x), x.shape, max_error=0.02).factors)


def test_indian_pines_is_no_larger_than_with_whole_images(data_dir):
    x = np.load(data_dir / "dense/indian_pines.npz")["X"]
    squares = np.linalg.eigvalsh(
        unfolded(x / np.linalg.norm(x), 2) @ unfolded(x / np.linalg.norm(x), 2).T
    )
    rank = np.sum(np.cumsum(squares) > 0.01**2)
    assert x.size / nmode.hosvd(x, max_error=0.01).compression_ratio <= 1.001 * rank * (
        145**2 + 200
    )
