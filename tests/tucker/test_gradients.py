"""Gradients with missing entries, and where the error says little about the factors."""

import numpy as np
import pytest

import nmode
from tests.reference import normal
from tests.tucker.helpers import tucker_tensor

torch = pytest.importorskip("torch")


def assert_gradients(x, ranks, **options):
    def parts(x):
        model = nmode.hooi(x, ranks, tol=0, max_iter=80, **options)
        return model.to_dense(), model.core, *(f for f in model.factors if f is not None)

    rng, step = np.random.default_rng(1), 1e-4

    def like(array):
        dtype = np.complex128 if array.is_complex() else np.float64
        return torch.asarray(normal(rng, tuple(array.shape), dtype), device=x.device)

    direction = like(x) / x.numel() ** 0.5
    ahead, behind = parts(x + step * direction), parts(x - step * direction)
    for part, after, before in zip(parts(x.requires_grad_()), ahead, behind, strict=True):
        probe, change = like(part), (after - before) / (2 * step)
        (gradient,) = torch.autograd.grad(part, x, probe, retain_graph=True)
        difference = (gradient.conj() * direction).sum() - (probe.conj() * change).sum()
        assert abs(difference.real) < 1e-4 * change.norm()


@pytest.mark.parametrize(
    ("shape", "ranks", "dtype"),
    [
        ((8, 7, 6), (3, 2, 2), np.float64),
        ((8, 7, 6), (2, 2, None), np.complex128),
        ((9, 8, 2), (2, 2, 2), np.float64),
        ((14, 12), (2, None), np.complex128),
    ],
)
def test_gradients_with_holes_match_finite_differences(on_torch, rng, shape, ranks, dtype):
    x = tucker_tensor(rng, shape, [rank or 2 for rank in ranks], 0.1, dtype)
    assert_gradients(on_torch(np.asfortranarray(x)), ranks, mask=rng.random(shape) > 0.15)


@pytest.mark.parametrize("shrinkage", [0, 5])
def test_gradients_follow_the_strength_of_the_shrinkage(on_torch, rng, shrinkage):
    x = tucker_tensor(rng, (8, 7, 6), (2, 2, 2), 0.3, np.complex128)
    assert_gradients(on_torch(x), 2, mask=rng.random(x.shape) > 0.4, shrinkage=shrinkage)


def test_gradients_follow_a_shrinkage_that_missing_fibers_have_raised(on_torch, rng):
    x = tucker_tensor(rng, (9, 8, 12), (2, 2, 2), 0.1)
    x = np.stack([x + x.std() * normal(rng, (9, 8, 1)) * rough for rough in (0.5, 0)]) + 3 * x.std()
    assert_gradients(on_torch(x), 2, mask=rng.random((9, 8, 1)) > 0.2, batch_dims=1)


def test_a_batch_with_holes_has_gradients(on_torch, rng):
    x = np.stack([scale * tucker_tensor(rng, (7, 6, 5), (2, 2, 2), 0.1) for scale in (1, 30)])
    assert_gradients(on_torch(x), 2, mask=rng.random(x.shape) > 0.15, batch_dims=1)


@pytest.mark.filterwarnings("ignore:nothing is observed")
@pytest.mark.parametrize("ranks", [2, (2, None, 2)])
def test_holes_and_unobserved_slices_get_no_gradient(on_torch, rng, ranks):
    x = tucker_tensor(rng, (7, 6, 5), (2, 2, 2), noise=0.1)
    x[:, 1], x[0, 0, 0] = np.nan, np.nan
    assert_gradients(on_torch(x), ranks)
    x = on_torch(x).requires_grad_()
    nmode.hooi(x, ranks).to_dense().square().sum().backward()
    assert torch.equal(x.grad == 0, x.isnan())


def reconstruction_gradient(fit, x, dtype, **options):
    x = x.to(dtype).clone().requires_grad_()
    probe = torch.asarray(normal(np.random.default_rng(1), tuple(x.shape)), device=x.device)
    model = fit(x, 3, **options)
    return model, torch.autograd.grad(model.to_dense(), x, probe.to(dtype))[0].double()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mean", [0, 10, 300], ids=["slow", "weak", "very weak"])
def test_hooi_settles_before_it_gives_a_gradient(on_torch, rng, mean, dtype):
    x = on_torch(normal(rng, (16, 15, 14)) + mean, np.float32)
    model, gradient = reconstruction_gradient(nmode.hooi, x, dtype, max_iter=1000)
    further = {"init": model.to(dtype=torch.float64), "tol": 0, "max_iter": 200}
    _, expected = reconstruction_gradient(nmode.hooi, x, torch.float64, **further)
    assert (gradient - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("sequential", [False, True])
def test_a_large_mean_leaves_the_single_precision_gradient_of_hosvd_right(
    on_torch, rng, sequential
):
    x = on_torch(normal(rng, (30, 30, 30)) + 30, np.float32)
    single, double = (
        reconstruction_gradient(nmode.hosvd, x, dtype, sequential=sequential)[1]
        for dtype in (torch.float32, torch.float64)
    )
    assert (single - double).norm() < 2e-3 * double.norm()
