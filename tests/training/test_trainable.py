"""Models as parameters: random starts, `Trainable` and the tensor regression layer."""

import numpy as np
import pytest
import torch
from torch import nn

import nmode
from nmode.nn import TensorRegression, Trainable, to_plain

RANDOM = {
    "cp": lambda shape, **options: nmode.CPTensor.random(shape, 4, **options),
    "tucker": lambda shape, **options: nmode.TuckerTensor.random(shape, (4, 3, None), **options),
}
each_model = pytest.mark.parametrize("random", RANDOM.values(), ids=RANDOM)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@each_model
def test_random_models_have_the_spread_asked_for(random):
    draws = np.stack([random((9, 8, 7), std=0.02, seed=seed).to_dense() for seed in range(300)])
    assert draws.std() == pytest.approx(0.02, rel=0.05)
    assert abs(draws.mean()) < 0.001
    assert np.array_equal(draws[0], random((9, 8, 7), std=0.02).to_dense())


@each_model
def test_a_trainable_model_learns_and_leaves_its_start_alone(on_torch, random):
    start, target = (random((6, 5, 4), seed=seed).to("torch", on_torch.device) for seed in (0, 1))
    before, module = start.to_dense(), Trainable(start)
    assert torch.equal(module().to_dense(), before)
    optimizer = torch.optim.Adam(module.parameters(), 0.05)
    for _ in range(200):
        optimizer.zero_grad()
        (module().to_dense() - target.to_dense()).square().sum().backward()
        optimizer.step()
    assert (module().to_dense() - target.to_dense()).norm() < 0.2 * target.to_dense().norm()
    assert torch.equal(start.to_dense(), before)
    other = Trainable(start)
    other.load_state_dict(module.state_dict())
    assert torch.equal(other().to_dense(), module().to_dense())


def test_a_trainable_model_keeps_labels_and_follows_its_module():
    module = Trainable(nmode.CPTensor([2], [[1, 2], [3, 4]], mode_names=["site", "day"])).float()
    assert list(module.state_dict()) == ["weights", "factors.0", "factors.1"]
    assert (module().mode_names, module().dtype) == (("site", "day"), torch.float32)


def test_the_graph_of_many_entries_looks_each_table_up_once():
    factors = [torch.randn(50, 64, requires_grad=True) for _ in range(3)]
    coords = torch.randint(50, (3, 20000))
    waiting, lookups = [nmode.CPTensor(None, factors).entries(coords).grad_fn], set()
    while waiting:
        node = waiting.pop()
        children = [child for child, _ in node.next_functions if child is not None]
        lookups.update([node] if "Index" in node.name() else [])
        waiting += children
    assert len(lookups) == 3


def test_tensor_regression_is_a_contraction_with_its_tucker_weight(on_torch):
    placement = {"device": on_torch.device, "dtype": torch.float64}
    layer = TensorRegression((5, 4, 3), (6, 2), (2, None, 2, 3, None), **placement)
    x, core = torch.randn(7, 1, 5, 4, 3, **placement), layer.core.view(3, 2, 2, 4, 2)
    parts = x, layer.factor0, layer.factor2, core, layer.factor3
    expected = torch.einsum("...ijk,ai,ck,dmajc,ld->...lm", *parts) + layer.bias.view(6, 2)
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(to_plain(layer)(x), expected)
    assert layer.weight.shape == (12, 60)


def test_tensor_regression_recovers_a_linear_layer_of_low_rank():
    linear, x = nn.Linear(60, 7).double(), torch.randn(9, 5, 4, 3).double()
    weight = nmode.TuckerTensor.random((7, 5, 4, 3), (3, 2, 2, None)).to_dense()
    linear.weight.data = torch.tensor(weight).flatten(1)
    layer = TensorRegression.from_module(linear, (5, 4, 3), (2, 2, None, 3))
    torch.testing.assert_close(layer(x), linear(x.flatten(1)))


def test_a_fresh_tensor_regression_has_the_scale_of_a_linear_layer():
    weights = [TensorRegression((20, 10), 30, (8, 5, 9)).weight.detach() for _ in range(20)]
    assert float(torch.stack(weights).var()) == pytest.approx(1 / (3 * 200), rel=0.15)


@pytest.mark.parametrize(
    ("call", "problem", "message"),
    [
        (lambda: nmode.CPTensor.random((), 2), ValueError, "shape must have one or more"),
        (lambda: nmode.CPTensor.random((3, 3), 2, std=-1), ValueError, "std"),
        (lambda: nmode.TuckerTensor.random((3, 3), (2, 2, 2)), ValueError, "ranks must be one"),
        (lambda: Trainable(torch.ones(3)), TypeError, "model must be"),
        (lambda: Trainable(nmode.boolean_cp(np.ones((2, 2, 2), bool), 1)), TypeError, "no real"),
        (lambda: TensorRegression((3, 0), 2, 1), ValueError, "input_shape"),
        (lambda: TensorRegression((3, 4), 2, 1)(torch.ones(4, 3)), ValueError, "must end with"),
        (lambda: TensorRegression.from_module(nn.Linear(9, 2), (2, 4), 1), ValueError, "9 entries"),
    ],
)
def test_bad_arguments_are_named(call, problem, message):
    with pytest.raises(problem, match=message):
        call()
