"""Degenerate, extreme and wrong input."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nmode
from tests.reference import low_rank, normal
from tests.tucker.helpers import checked_error, every_fit, hilbert, tucker_tensor


@pytest.fixture
def x(rng):
    return low_rank(rng, (8, 7, 6), 2)


@every_fit
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
@pytest.mark.parametrize("rank", [2, 4])
def test_exact_low_rank_is_fitted_to_rounding(on, rng, fit, dtype, rank):
    x = low_rank(rng, (8, 7, 6), 2, dtype=dtype)
    model = fit(on(x), rank)
    assert model.dtype == on(x).dtype
    assert model.info.converged
    assert checked_error(on, model, x) < 100 * np.finfo(dtype).eps


@every_fit
@pytest.mark.parametrize("shape", [(9, 8, 7), (200, 3, 4)])
@pytest.mark.parametrize(("dtype", "decay"), [(np.float32, 0.02), (np.float64, 1e-4)])
def test_components_too_weak_for_a_gram_matrix_are_found(on, rng, fit, shape, dtype, decay):
    x = tucker_tensor(rng, shape, (3, 3, 3), dtype=dtype, decay=decay)
    assert checked_error(on, fit(on(x), 3), x) < 100 * np.finfo(dtype).eps


@every_fit
@pytest.mark.parametrize("shape", [(2, 3, 4), (5, 1, 4), (1, 1), (6, 5), (2,) * 8, (300, 2, 2)])
def test_constant_tensors_of_any_shape(on, fit, shape):
    assert checked_error(on, fit(on(np.ones(shape)), 2), np.ones(shape)) < 1e-14


@every_fit
@pytest.mark.parametrize("options", [{"ranks": 2}, {"max_error": 0.1}])
def test_all_zeros(on, fit, options):
    model = fit(on(np.zeros((4, 30, 2))), **options)
    assert model.info.error == 0
    assert not on.numpy(model.core).any()
    for factor, rank in zip(model.factors, model.ranks, strict=True):
        on.assert_close(factor.mT @ factor, np.eye(rank))


@every_fit
def test_a_zero_slice(on, x, fit):
    x[:, 3] = 0
    assert checked_error(on, fit(on(x), 2), x) < 1e-14


@every_fit
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (np.float32, 1e-25),
        (np.float32, 1e20),
        (np.float32, 1e-13),
        (np.float64, 1e-200),
        (np.float64, 1e200),
    ],
)
def test_the_scale_does_not_matter(on, rng, fit, dtype, scale):
    x = low_rank(rng, (8, 7, 6), 2, noise=1e-3)
    scaled = (x * scale).astype(dtype)
    expected = fit(x, 2).info.error
    assert checked_error(on, fit(on(scaled), 2), scaled) == pytest.approx(expected, rel=1e-3)


@every_fit
@pytest.mark.parametrize(
    ("shape", "ranks", "allowed"),
    [
        ((72, 27), (16, 32), (16, 16)),
        ((6, 5, 4), (7, 2, 2), (4, 2, 2)),
        ((9, 2, 3), (8, None, 5), (6, 2, 3)),
    ],
)
def test_ranks_are_lowered_to_what_the_shape_allows(on, rng, fit, shape, ranks, allowed):
    x = tucker_tensor(rng, shape, allowed)
    model = fit(on(x), ranks)
    assert model.ranks == allowed
    assert checked_error(on, model, x) < 1e-13


@every_fit
def test_whole_modes_have_no_factor(on, x, fit):
    model = fit(on(x), (None, None, None))
    assert model.factors == (None, None, None)
    on.assert_close(model.core, x)


@every_fit
@pytest.mark.parametrize(
    "values", [np.arange(24), np.arange(232, 256).astype(np.uint8), np.arange(24) % 5 == 0]
)
def test_integers_and_booleans_count_as_floats(on, fit, values):
    model = fit(on(values.reshape(2, 3, 4)), 2)
    assert model.dtype == on.backend.default_float(on.device)
    expected = fit(values.reshape(2, 3, 4).astype(float), 2)
    assert model.info.error == pytest.approx(expected.info.error, abs=1e-5)


@every_fit
def test_numpy_integers_and_lists_are_accepted(x, fit):
    expected = fit(x, 2).core
    for ranks in (np.int64(2), np.array([2, 2, 2]), [2, np.int32(2), 2]):
        np.testing.assert_array_equal(fit(x.tolist(), ranks).core, expected)


@every_fit
def test_the_layout_does_not_matter_and_the_data_is_left_alone(rng, fit, tmp_path):
    x = normal(rng, (8, 7, 6))
    expected = fit(x, (4, 3, 2))
    np.save(tmp_path / "x.npy", x)
    layouts = [
        np.asfortranarray(x),
        x.transpose(1, 0, 2).copy().transpose(1, 0, 2),
        np.repeat(x, 2, axis=2)[..., ::2],
        x[::-1].copy()[::-1],
        x.astype(">f8"),
        np.load(tmp_path / "x.npy", mmap_mode="r"),
    ]
    for layout in layouts:
        layout.flags.writeable = False
        model = fit(layout, (4, 3, 2))
        np.testing.assert_allclose(model.core, expected.core, atol=1e-9)
        np.testing.assert_allclose(model.factors[0], expected.factors[0], atol=1e-9)


@every_fit
@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({}, ValueError, "ranks.*max_error"),
        ({"ranks": 0}, ValueError, "ranks"),
        ({"ranks": (2, -1, 2)}, ValueError, "ranks"),
        ({"ranks": 2.0}, TypeError, "ranks"),
        ({"ranks": True}, TypeError, "ranks"),
        ({"ranks": "same"}, TypeError, "ranks"),
        ({"ranks": (2, 2)}, ValueError, "ranks.*3 modes"),
        ({"max_error": 0}, ValueError, "max_error"),
        ({"max_error": 1e-17}, ValueError, "max_error must be at least"),
        ({"max_error": 5}, ValueError, "max_error"),
        ({"max_error": float("nan")}, ValueError, "max_error"),
        ({"ranks": 2, "batch_dims": 2}, ValueError, "batch_dims"),
    ],
)
def test_bad_arguments_are_named(x, fit, options, error, words):
    with pytest.raises(error, match=words):
        fit(x, **options)


@every_fit
@pytest.mark.parametrize("shape", [(), (5,), (3, 0, 2)])
def test_bad_shapes_are_refused(fit, shape):
    with pytest.raises(ValueError, match=r"^x must"):
        fit(np.ones(shape), 1)


@every_fit
def test_infinity_is_located(on, x, fit):
    x[1, 2, 3] = np.inf
    with pytest.raises(ValueError, match=r"\(1, 2, 3\)"):
        fit(on(x), 2)


def test_hosvd_refuses_holes_and_points_to_hooi(on, x):
    x[1, 2, 3] = np.nan
    with pytest.raises(ValueError, match="hooi"):
        nmode.hosvd(on(x), 2)


def test_single_precision_cannot_be_asked_for_double_accuracy(on):
    with pytest.raises(ValueError, match="double precision"):
        nmode.hosvd(on(hilbert(5, 5, 5), np.float32), max_error=1e-10)


@every_fit
def test_autocast_and_half_precision_keep_single_accuracy(on_torch, x, fit):
    import torch

    with torch.autocast(on_torch.device.type, dtype=torch.bfloat16), torch.inference_mode():
        model = fit(on_torch(x, np.float32), 2)
    assert checked_error(on_torch, model, x) < 1e-5
    assert fit(on_torch(x).bfloat16(), 2).dtype == torch.float32


def test_fits_in_two_threads(on, x):
    with ThreadPoolExecutor(2) as pool:
        models = pool.map(lambda data: nmode.hooi(data, 2, init="random"), [x, on(x)] * 4)
    assert all(model.info.error < 1e-13 for model in models)


@every_fit
def test_a_device_without_64_bit_types(rng, fit):
    strict = pytest.importorskip("array_api_strict")
    x = low_rank(rng, (8, 7, 6), 2, dtype=np.float32)
    assert fit(strict.asarray(x, device=strict.Device("no_x64")), 2).info.error < 1e-5
