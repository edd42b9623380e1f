"""Fits called the way training code calls them."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import nmode
from tests.reference import low_rank, normal

each_fit = pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hosvd, nmode.hooi])
each_iterative_fit = pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hooi])


@pytest.fixture
def weight(on_torch, rng):
    return torch.nn.Parameter(on_torch(low_rank(rng, (8, 7, 6), 2, noise=0.1), np.float32))


def gradient(fit, x, **options):
    return torch.autograd.grad(fit(x, 2, **options).to_dense().sum(), x)[0]


def graph_size(tensor):
    seen, stack = set(), [tensor.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [child for child, _ in node.next_functions]
    return len(seen)


@each_fit
def test_autocast_changes_neither_a_fit_nor_its_gradient(fit, weight):
    results = []
    for enabled in (False, True):
        with torch.autocast(weight.device.type, torch.bfloat16, enabled=enabled):
            factor = fit(weight, 2).factors[0]
            results.append((factor, *torch.autograd.grad(factor.sum(), weight)))
    torch.testing.assert_close(*results)


@each_fit
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_no_graph_where_none_is_wanted(fit, weight, context):
    with context():
        fitted = fit(weight, 2).to_dense()
    assert not fitted.requires_grad
    torch.testing.assert_close(fitted, fit(weight, 2).to_dense(), rtol=0, atol=1e-3)


@each_fit
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_fitted_and_differentiated_in_float32(fit, weight, dtype):
    half = weight.detach().to(dtype).requires_grad_()
    assert fit(half, 2).dtype == torch.float32
    expected = gradient(fit, half.detach().float().requires_grad_())
    torch.testing.assert_close(gradient(fit, half), expected.to(dtype))


@each_fit
def test_random_state_settings_and_input_are_left_alone(fit, weight):
    def state():
        settings = (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled())
        return torch.get_rng_state().tolist(), settings, weight.tolist()

    before = state()
    gradient(fit, weight)
    assert state() == before


@each_iterative_fit
def test_the_graph_does_not_grow_with_the_sweeps(fit, weight):
    short, long = (fit(weight, 2, tol=0, max_iter=sweeps).factors[0] for sweeps in (2, 40))
    assert graph_size(short) == graph_size(long) < 10


@each_iterative_fit
def test_a_warm_start_takes_few_sweeps_and_keeps_no_old_graph(fit, weight, on_torch, rng):
    model = fit(weight, 2)
    size = graph_size(model.to_dense())
    for _ in range(3):
        with torch.no_grad():
            weight += 1e-4 * on_torch(normal(rng, weight.shape, np.float32))
        model = fit(weight, 2, init=model)
        model.to_dense().sum().backward()
        assert model.info.iterations <= (2 if on_torch.backend.on_host(weight) else 16)
        assert graph_size(model.to_dense()) == size


@each_iterative_fit
def test_a_start_from_inference_mode_can_be_trained_on(fit, weight):
    with torch.inference_mode():
        start = fit(weight, 2)
    torch.testing.assert_close(
        gradient(fit, weight, init=start), gradient(fit, weight), rtol=0, atol=2e-2
    )


@each_fit
def test_changing_the_input_before_backward_is_noticed(fit, weight):
    loss = fit(weight, 2).to_dense().sum()
    with torch.no_grad():
        weight *= 2
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@each_fit
def test_second_derivatives_are_refused_even_for_a_linear_loss(fit, weight):
    (first,) = torch.autograd.grad(fit(weight, 2).factors[0].sum(), weight, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        (first.square().sum() + weight.sum()).backward()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@each_fit
def test_forward_mode_is_refused(fit, weight):
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        fit(forward_ad.make_dual(weight.detach(), torch.ones_like(weight)), 2)


def test_a_fixed_factor_that_wants_a_gradient_is_refused(weight):
    start = nmode.cp_als(weight, 2)
    with pytest.raises(ValueError, match="fixed factor"):
        nmode.cp_als(weight, 2, init=start, fixed_modes=[0])


@each_fit
def test_transform_is_differentiable_in_the_new_data(fit, weight):
    x = weight.detach().double()
    assert torch.autograd.gradcheck(
        fit(x, 2).transform, x[:2].clone().requires_grad_(), fast_mode=True
    )


@each_fit
def test_a_compiled_step_runs_the_fit_between_its_graphs(fit, weight):
    step = torch.compile(lambda x: gradient(fit, x), backend="eager")
    torch.testing.assert_close(step(weight), gradient(fit, weight))


@each_fit
@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
def test_function_transforms_are_refused(fit, weight, transform):
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        transform(lambda x: fit(x, 2).to_dense().sum())(weight)


@each_fit
def test_a_detached_fit_is_a_constant_under_function_transforms(fit, weight):
    def distance(x, scale):
        return scale * (x - fit(x.detach(), 2).to_dense()).square().sum()

    x, scales = weight.detach(), torch.arange(3).to(weight)
    gradient = 2 * (x - fit(x, 2).to_dense())
    found = torch.func.vmap(torch.func.grad(distance), (None, 0))(x, scales)
    torch.testing.assert_close(found, torch.stack([scale * gradient for scale in scales]))
    slope = torch.func.jvp(lambda x: distance(x, 1), (x,), (x,))[1]
    torch.testing.assert_close(slope, (gradient * x).sum())
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.jvp(lambda x: fit(x, 2).to_dense(), (x,), (x,))


@each_iterative_fit
@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 2e-2), (np.float64, 1e-3)])
@pytest.mark.parametrize("seed", range(2))
def test_default_gradients_are_those_of_the_solution_on_noise(fit, on_torch, dtype, bound, seed):
    data, probe = normal(np.random.default_rng(seed), (2, 12, 11, 10))
    x, wide = on_torch(data, dtype).requires_grad_(), on_torch(data).requires_grad_()
    model = fit(x, 2)
    solution = fit(wide, 2, init=model, tol=0, max_iter=200)
    (found,) = torch.autograd.grad(model.to_dense(), x, on_torch(probe, dtype))
    (exact,) = torch.autograd.grad(solution.to_dense(), wide, on_torch(probe))
    assert (found - exact).norm() < bound * exact.norm()


@each_iterative_fit
def test_a_fit_without_sweeps_refuses_a_gradient(fit, weight):
    with pytest.raises(ValueError, match="max_iter=0"):
        fit(weight, 2, init=fit(weight, 2), max_iter=0)


def test_a_large_matrix_of_noise_gets_the_gradient_of_its_svd(on_torch, rng):
    x = on_torch(normal(rng, (400, 300))).requires_grad_()
    u, s, vh = torch.linalg.svd(x, full_matrices=False)
    (exact,) = torch.autograd.grad((u[:, :2] * s[:2] @ vh[:2]).sum(), x)
    assert (gradient(nmode.hooi, x) - exact).norm() < 1e-5 * exact.norm()


def test_a_fit_warns_if_only_its_error_has_converged(on_torch, rng):
    x = on_torch(normal(rng, (12, 11, 10)))
    sweeps = nmode.hooi(x, 3).info.iterations
    with pytest.warns(nmode.ConvergenceWarning, match="gradient"):
        assert not nmode.hooi(x.requires_grad_(), 3, max_iter=sweeps).info.converged
