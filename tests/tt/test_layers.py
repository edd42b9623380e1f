"""Layers whose weight is a train, against the dense layer with the weight of their definition."""

import copy

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch.nn import functional  # noqa: E402

from nmode.nn import TTEmbedding, TTLinear, to_plain  # noqa: E402


def weight_of(layer, shape):
    """A sum of Kronecker products, one for each choice of the indices of the bonds."""
    total = 0
    for bonds in np.ndindex(1, *layer.ranks, 1):
        term = torch.ones(1, 1, dtype=torch.float64, device=layer.cores[0].device)
        for n, core in enumerate(layer.cores):
            term = torch.kron(term, core[bonds[n], :, :, bonds[n + 1]].contiguous())
        total = total + term
    return total[: shape[0], : shape[1]]


def assert_same_function(layer, ours, expected):
    torch.testing.assert_close(ours, expected)
    assert ours.is_contiguous()
    direction = torch.randn_like(ours)
    gradients = [
        torch.autograd.grad(y, list(layer.parameters()), direction) for y in (ours, expected)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("order", [2, 3, 4])
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 48), (67, 131), (1, 2)])
def test_linear(on_torch, inputs, outputs, order):
    like = {"device": on_torch.device, "dtype": torch.float64}
    layer = TTLinear(inputs, outputs, 2, order=order, **like)
    for batch in [(), (0,), (2, 3)]:
        x, weight = torch.randn(*batch, inputs, **like), weight_of(layer, (outputs, inputs))
        assert_same_function(layer, layer(x), functional.linear(x, weight, layer.bias))
    torch.testing.assert_close(layer.weight.detach(), weight.detach())
    torch.testing.assert_close(to_plain(layer)(x), layer(x))


@pytest.mark.parametrize("order", [2, 3, 4])
@pytest.mark.parametrize("shape", [(), (0,), (2,), (30, 4)])
def test_embedding(on_torch, shape, order):
    layer = TTEmbedding(509, 37, 2, -1, order=order, device=on_torch.device, dtype=torch.float64)
    indices = torch.randint(509, shape, device=on_torch.device)
    indices.view(-1)[1:2] = 508
    table = weight_of(layer, (509, 37)) * (torch.arange(509, device=on_torch.device) < 508)[:, None]
    assert_same_function(layer, layer(indices), table[indices])
    torch.testing.assert_close(to_plain(layer)(indices), layer(indices))


def test_bad_inputs():
    layer = TTEmbedding(509, 8, 2)
    assert np.prod(layer.row_shape) > 509
    for index in (509, -1):
        with pytest.raises(IndexError):
            layer(torch.tensor([index]))
    with pytest.raises(ValueError, match="must have 8 features"):
        TTLinear(8, 8, 2)(torch.ones(4, 4))


def test_weights_that_no_memory_holds():
    TTLinear(2**20, 2**20, 2, order=5)(torch.ones(1, 2**20)).sum().backward()
    assert TTEmbedding(10**12, 64, 2, order=4)(torch.tensor([10**12 - 1])).shape == (1, 64)


def test_fresh_layers_have_the_variance_of_dense_ones():
    torch.manual_seed(0)
    assert TTLinear(512, 512, 16).weight.detach().var() == pytest.approx(1 / 3 / 512, rel=0.2)
    assert TTEmbedding(1000, 256, 16).weight.detach().var() == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize("kind", [TTLinear, TTEmbedding])
def test_from_module(kind):
    torch.manual_seed(0)
    true = kind(64, 216, 3, dtype=torch.float64)
    dense = to_plain(true)[0].eval().requires_grad_(False)
    layer = kind.from_module(dense, max_error=1e-9)
    assert (layer.ranks, layer.training, layer.cores[0].requires_grad) == ((3, 3), False, False)
    x = torch.randn(5, 64, dtype=torch.float64) if kind is TTLinear else torch.arange(64)
    torch.testing.assert_close(copy.deepcopy(layer)(x), true(x))
    odd = kind.replaces[0](67, 31)
    error = kind.from_module(odd, max_error=0.5).weight.detach() - odd.weight
    assert error.norm() <= 0.5 * odd.weight.norm()
    with pytest.raises(TypeError, match="must be a torch"):
        kind.from_module(torch.nn.Conv1d(2, 2, 1), 2)


def test_autocast_and_tracing():
    network = torch.nn.Sequential(TTEmbedding(100, 24, 2), TTLinear(24, 10, 2))
    indices = torch.arange(6).reshape(2, 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert network(indices).dtype == torch.bfloat16
    torch.testing.assert_close(torch.fx.symbolic_trace(network)(indices), network(indices))
    assert copy.deepcopy(network).to("meta")(indices.to("meta")).shape == (2, 3, 10)
