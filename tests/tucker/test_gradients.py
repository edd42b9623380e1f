"""Gradients of `hooi` with missing entries, and where its sweeps are slow to converge."""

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
