"""Gradients of fits against finite differences, closed forms and torch's own SVD."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nmode
from tests.reference import cp_dense, low_rank, normal

# With tol=0 a fit runs on until its factors, and not only its error, have converged.
TUCKER = {
    "classic": lambda x, ranks, **kw: nmode.hosvd(x, ranks, sequential=False, **kw),
    "sequential": nmode.hosvd,
    "hooi": lambda x, ranks, **kw: nmode.hooi(x, ranks, tol=0, max_iter=30, **kw),
}
FITS = {**TUCKER, "cp": lambda x, rank, **kw: nmode.cp_als(x, rank, tol=0, max_iter=30, **kw)}


def cp(x, rank, **options):
    return nmode.cp_als(x, rank, tol=0, max_iter=50, accelerate=False, **options)


def parts(model):
    first = model.weights if isinstance(model, nmode.CPTensor) else model.core
    return [model.to_dense(), first, *(f for f in model.factors if f is not None)]


def dot(a, b):
    return (a.conj() * b).sum().real


def assert_gradients(on, fit, x, only=slice(None), rtol=1e-5):
    """Check random linear losses on the reconstruction and on each array of the model."""
    rng, step = np.random.default_rng(1), 1e-4
    direction = on(normal(rng, x.shape, x.dtype))
    direction, x = direction / direction.norm(), on(x).requires_grad_()
    with torch.no_grad():
        ahead, behind = (parts(fit(x + sign * step * direction))[only] for sign in (1, -1))
    for part, after, before in zip(parts(fit(x))[only], ahead, behind, strict=True):
        change = (after - before) / (2 * step)
        probe = on(normal(rng, tuple(part.shape), on.numpy(part).dtype))
        if not part.requires_grad:
            assert not change.any()
            continue
        (gradient,) = torch.autograd.grad(dot(probe, part), x, retain_graph=True)
        assert abs(dot(gradient, direction) - dot(probe, change)) <= rtol * change.norm() + 1e-9


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("fit", TUCKER)
@pytest.mark.parametrize(
    ("shape", "ranks"),
    [
        ((6, 5, 4), (3, 2, 3)),
        ((5, 4, 2, 2), (3, 3, None, None)),
        ((20, 3, 3), (3, 2, 3)),
        ((7, 5), 3),
        ((6, 1, 5, 4), (3, 1, None, 3)),
    ],
)
def test_tucker_gradients_match_finite_differences(on_torch, rng, fit, shape, ranks, dtype):
    x = low_rank(rng, shape, 3, noise=0.1, dtype=dtype)
    assert_gradients(on_torch, lambda x: TUCKER[fit](x, ranks), x)


@pytest.mark.parametrize("fit", ["classic", "sequential"])
def test_gradient_with_chosen_ranks(on_torch, rng, fit):
    x = low_rank(rng, (7, 6, 5), 3, noise=0.1)
    assert_gradients(on_torch, lambda x: TUCKER[fit](x, None, max_error=0.2), x)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize(
    ("shape", "rank"), [((6, 5, 4), 2), ((4, 3, 4, 3), 2), ((7, 5), 3), ((5, 1, 4, 4), 1)]
)
def test_cp_gradients_match_finite_differences(on_torch, rng, shape, rank, dtype):
    x = low_rank(rng, shape, rank, noise=0.2, dtype=dtype)
    assert_gradients(on_torch, lambda x: cp(x, rank), x)


@pytest.mark.parametrize("option", ["mask", "ridge", "nonnegative", "fixed", "all", "complex"])
def test_cp_gradients_with_options(on_torch, rng, option):
    dtype = np.complex128 if option == "complex" else np.float64
    factors = [
        np.maximum(rng.standard_normal((size, 2)), 0) + np.eye(size, 2) for size in (7, 6, 5)
    ]
    x = cp_dense(factors) + 0.1 * normal(rng, (7, 6, 5), dtype)
    options = {
        "mask": {"mask": rng.random(x.shape) < 0.8},
        "ridge": {"ridge": 0.5},
        "nonnegative": {"nonnegative": True},
        "fixed": {"fixed_modes": (0,), "init": (None, factors)},
    }
    options["complex"] = options["mask"] | options["ridge"] | options["fixed"]
    options["all"] = options["complex"] | {"nonnegative": (1,)}
    assert_gradients(on_torch, lambda x: cp(x, 2, **options[option]), x)


def test_holes_and_unobserved_slices_get_no_gradient(on_torch, rng):
    x = low_rank(rng, (6, 5, 4), 2, noise=0.1)
    x[1], x[2], x[0, 0, 0] = np.nan, 0, np.nan
    with pytest.warns(UserWarning, match="nothing is observed"):
        assert_gradients(on_torch, lambda x: cp(x, 2), x)
    x = on_torch(x).requires_grad_()
    with pytest.warns(UserWarning, match="nothing is observed"):
        cp(x, 2).to_dense().sum().backward()
    assert torch.equal(x.grad == 0, x.isnan())


@pytest.mark.parametrize("fit", FITS)
def test_batches_of_any_scale_and_layout(on_torch, rng, fit):
    items = [scale * low_rank(rng, (5, 4, 6), 2, noise=0.1) for scale in (1, 10, 3, 100)]
    x = np.asfortranarray(np.reshape(items, (2, 2, 5, 4, 6)))
    method = cp if fit == "cp" else FITS[fit]
    assert_gradients(on_torch, lambda x: method(x, 2, batch_dims=2), x)


@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 8), st.sampled_from(list(FITS)))
def test_fits_of_a_matrix_have_the_gradient_of_its_svd(on_torch, rows, columns, rank, fit):
    rng, size = np.random.default_rng(rank), min(rows, columns)
    left, right = (np.linalg.qr(normal(rng, (n, size)))[0] for n in (rows, columns))
    x = on_torch(left * 0.6 ** np.arange(size) @ right.T).requires_grad_()
    probe, rank = on_torch(normal(rng, (rows, columns))), min(rank, size)
    u, s, vh = torch.linalg.svd(x, full_matrices=False)
    (expected,) = torch.autograd.grad(dot(probe, u[:, :rank] * s[:rank] @ vh[:rank]), x)
    (actual,) = torch.autograd.grad(dot(probe, FITS[fit](x, rank).to_dense()), x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("fit", FITS)
def test_gradcheck_accepts_a_fit(on_torch, rng, fit):
    x = on_torch(low_rank(rng, (6, 5, 4), 2, noise=0.1)).requires_grad_()
    options = {"atol": 1e-6, "rtol": 1e-5, "nondet_tol": 1e-9, "fast_mode": True}
    assert torch.autograd.gradcheck(lambda x: FITS[fit](x, 2).to_dense(), x, **options)


@pytest.mark.parametrize("fit", ["hooi", "cp"])
def test_the_gradient_of_the_squared_distance_is_twice_the_residual(on_torch, rng, fit):
    x = on_torch(low_rank(rng, (8, 7, 6), 2, noise=0.3)).requires_grad_()
    residual = x - FITS[fit](x, 2).to_dense()
    residual.square().sum().backward()
    torch.testing.assert_close(x.grad, 2 * residual.detach(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(np.float32, 1), (np.float32, 1e-25), (np.float32, 1e20), (np.float64, 1e-200)],
)
def test_the_gradient_of_a_reconstruction_ignores_scale(on_torch, rng, fit, dtype, scale):
    x, probe = low_rank(rng, (8, 7, 6), 2, noise=0.1), normal(rng, (8, 7, 6))
    gradients = []
    for data in (on_torch(x), on_torch(x * scale, dtype)):
        fitted = FITS[fit](data.requires_grad_(), 2).to_dense()
        gradients += torch.autograd.grad(fitted, data, on_torch(probe).to(data.dtype))
    on_torch.assert_close(gradients[1], on_torch.numpy(gradients[0]), rtol=2e-3)


def degenerate(name):
    rng = np.random.default_rng(0)
    pruned, block, equal = (
        low_rank(rng, (6, 6, 4), 3, 0.1),
        np.zeros((6, 6, 4)),
        np.zeros((6, 6, 4)),
    )
    pruned[3:], pruned[:, 4:] = 0, 0
    block[:3, :3, :2] = block[3:, 3:, 2:] = 1
    equal[range(3), range(3), range(3)] = 1
    dirac = torch.nn.init.dirac_(torch.empty(6, 6, 3)).numpy()
    tensors = {"pruned": pruned, "block": block, "equal": equal, "dirac": dirac}
    return {**tensors, "ones": np.ones((6, 6, 4)), "zeros": np.zeros((6, 6, 4))}[name]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("name", ["pruned", "block", "equal", "dirac", "ones", "zeros"])
def test_gradients_at_degenerate_weights_are_of_ordinary_size(on_torch, rng, name, fit, dtype):
    x = on_torch(degenerate(name), dtype).requires_grad_()
    for rank in (2, 4):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", nmode.DegeneracyWarning)
            dense, *arrays = parts(FITS[fit](x, rank))
        probe = on_torch(normal(rng, tuple(x.shape), dtype))
        (gradient,) = torch.autograd.grad(dense, x, probe, retain_graph=True)
        assert gradient.norm() < 30 * probe.norm()
        (gradient,) = torch.autograd.grad(sum(array.sum() for array in arrays), x)
        assert gradient.isfinite().all()


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize(("name", "rank"), [("pruned", 2), ("block", 2), ("equal", 3), ("ones", 1)])
def test_ties_within_the_kept_or_the_discarded_values_do_no_harm(on_torch, name, rank, fit):
    method = cp if fit == "cp" else FITS[fit]
    assert_gradients(on_torch, lambda x: method(x, rank), degenerate(name), only=slice(1))
