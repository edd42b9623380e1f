"""Factorized layers against the dense layers of torch."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from nmode.nn import CPConv, LowRankEmbedding, LowRankLinear, TuckerConv, to_plain
from tests.reference import low_rank

CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
FRESH = {
    "tucker": lambda **kw: TuckerConv(32, 48, 3, (12, 8), padding=1, **kw),
    "cp": lambda **kw: CPConv(32, 48, (3, 3), 40, padding=1, **kw),
    "linear": lambda **kw: LowRankLinear(64, 48, 8, **kw),
}
each_kind = pytest.mark.parametrize("kind", FRESH)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def sample(**placement):
    return torch.randn(2, 32, 4, 64, **placement)


def error(layer, dense):
    weight = dense.weight.detach().double()
    return float((copy.deepcopy(layer).double().weight.detach() - weight).norm() / weight.norm())


@st.composite
def geometries(draw):
    order = draw(st.integers(1, 3))

    def sizes(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * order))

    padding = draw(st.sampled_from(["same", "valid", 1, sizes(0, 2)]))
    return sizes(1, 3), {
        "stride": 1 if padding == "same" else sizes(1, 2),
        "padding": padding,
        "dilation": sizes(1, 2),
        "groups": draw(st.sampled_from([1, 2, 6])),
        "bias": draw(st.booleans()),
        "padding_mode": draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"])),
    }


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=120)
@given(geometries(), st.sampled_from([2, (3, None), (None, 2), None, "cp"]), st.booleans())
def test_convolutions_equal_the_dense_one_with_their_weight(on_torch, geometry, ranks, batched):
    kernel, options = geometry
    placement = {"device": on_torch.device, "dtype": torch.float64}
    kind, ranks = (CPConv, 4) if ranks == "cp" else (TuckerConv, ranks)
    layer = kind(6, 12, kernel, ranks, **options, **placement)
    dense = CONVS[len(kernel) - 1](6, 12, kernel, **options, **placement)
    dense.weight.data, dense.bias = layer.weight.detach(), layer.bias
    x = torch.randn(*[2] * batched, 6, *(7, 6, 5)[: len(kernel)], **placement)
    torch.testing.assert_close(layer(x), dense(x))
    torch.testing.assert_close(to_plain(layer)(x), dense(x))


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("kernel", [(3,), (3, 2), (1, 1), (2, 1, 3)])
@pytest.mark.parametrize("kind", [TuckerConv, CPConv])
def test_from_module_recovers_a_weight_of_low_rank(on_torch, rng, kind, kernel, groups):
    options = {"stride": 2, "padding": 1, "dilation": 2, "padding_mode": "circular"}
    dense = CONVS[len(kernel) - 1](8, 12, kernel, groups=groups, **options).double()
    parts = [low_rank(rng, (12 // groups, 8 // groups, *kernel), 2) for _ in range(groups)]
    dense.to(on_torch.device).weight.data = on_torch(np.concatenate(parts))
    x = on_torch(rng.standard_normal((2, 8, *[6] * len(kernel))))
    torch.testing.assert_close(kind.from_module(dense, 2)(x), dense(x))


def test_low_rank_linear_is_the_truncated_svd(on_torch):
    dense = nn.Linear(9, 14, device=on_torch.device, dtype=torch.float64)
    u, s, vh = torch.linalg.svd(dense.weight.detach(), full_matrices=False)
    layer, x = LowRankLinear.from_module(dense, 3), torch.randn(2, 5, 9).to(dense.weight)
    torch.testing.assert_close(layer(x), x @ (u[:, :3] * s[:3] @ vh[:3]).T + dense.bias)
    tail = float(s[3:].norm() / s.norm())
    assert LowRankLinear.from_module(dense, max_error=tail * 1.001).rank == 3
    assert LowRankLinear.from_module(dense, max_error=tail * 0.999).rank == 4
    assert LowRankLinear.from_module(dense, 100).rank == 9


def test_a_large_linear_layer_gets_its_best_approximation_too(on_torch):
    dense = nn.Linear(500, 600, device=on_torch.device, dtype=torch.float64)
    s = torch.linalg.svdvals(dense.weight.detach())
    best = float(s[8:].norm() / s.norm())
    assert error(LowRankLinear.from_module(dense, 8), dense) == pytest.approx(best, rel=1e-9)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@given(st.floats(0.02, 0.9), st.sampled_from([1, 2]), st.sampled_from([1, 3]))
def test_max_error_is_met_by_the_stored_factors(on_torch, dtype, max_error, groups, kernel):
    dense = nn.Conv2d(12, 20, kernel, groups=groups, device=on_torch.device, dtype=dtype)
    dense.weight.data *= 0.7 ** torch.arange(12 // groups).to(dense.weight)[:, None, None]
    layer = TuckerConv.from_module(dense, max_error=max_error)
    assert layer.core.dtype == dtype
    assert error(layer, dense) <= max_error


def test_max_error_finds_the_ranks_of_an_exact_weight():
    dense = nn.Conv2d(16, 24, 3)
    dense.weight.data = TuckerConv(16, 24, 3, (5, 3)).weight.detach()
    assert TuckerConv.from_module(dense, max_error=1e-4).ranks == (5, 3)
    assert TuckerConv.from_module(dense, (5, 3, None, 3)).ranks == (5, 3)
    with pytest.raises(ValueError, match=r"max_error=0\.0001 is out of reach"):
        TuckerConv.from_module(dense, (4, 3), max_error=1e-4)


@pytest.mark.filterwarnings("ignore::nmode.DegeneracyWarning")
@pytest.mark.parametrize("kind", [TuckerConv, CPConv])
@pytest.mark.parametrize("fill", [nn.init.zeros_, nn.init.ones_, nn.init.dirac_])
def test_degenerate_weights_are_kept(kind, fill):
    dense = nn.Conv2d(4, 6, 3)
    fill(dense.weight)
    torch.testing.assert_close(kind.from_module(dense, 4).weight, dense.weight, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [TuckerConv, CPConv, LowRankLinear])
def test_from_module_keeps_state_and_shares_nothing(kind):
    dense = (nn.Linear(6, 8) if kind is LowRankLinear else nn.Conv1d(6, 8, 3)).eval()
    dense.weight.requires_grad_(False)
    before, random_state = copy.deepcopy(dense.state_dict()), torch.get_rng_state()
    layer = kind.from_module(dense, 1)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not layer.training
    assert [name for name, p in layer.named_parameters() if p.requires_grad] == ["bias"]
    layer.reset_parameters()
    torch.testing.assert_close(dense.state_dict(), before)


def test_from_module_reads_a_parametrized_weight_without_changing_it():
    dense = nn.utils.parametrizations.spectral_norm(nn.Linear(30, 40))
    before = copy.deepcopy(dense.state_dict())
    layer = LowRankLinear.from_module(dense, 30)
    torch.testing.assert_close(dense.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(layer.weight, dense.weight)


@each_kind
def test_a_fresh_layer_has_the_scale_of_a_dense_one(kind):
    weights = torch.stack([FRESH[kind]().weight.detach() for _ in range(10)])
    assert float(weights.var()) == pytest.approx(1 / (3 * weights[0, 0].numel()), rel=0.15)


@each_kind
def test_forward_costs_far_less_than_building_the_weight(kind):
    layer = FRESH[kind]()
    x = torch.ones(64) if kind == "linear" else torch.ones(32, 1, 1)
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert counter.get_total_flops() < 0.4 * 2 * layer.weight.numel()


@each_kind
def test_layers_survive_copies_checkpoints_and_moves(on_torch, kind):
    layer, x = FRESH[kind](), sample()
    loaded = FRESH[kind]()
    loaded.load_state_dict(layer.state_dict())
    for other in (loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(x), layer(x))
    loaded.to(on_torch.device, torch.float64, memory_format=torch.channels_last)
    moved = loaded(x.to(on_torch.device, torch.float64))
    torch.testing.assert_close(moved.cpu().float(), layer(x))


@each_kind
def test_layers_compile_to_one_graph(on_torch, kind):
    layer, x = FRESH[kind](device=on_torch.device), sample(device=on_torch.device)
    results = [
        torch.autograd.grad(forward(x).square().mean(), list(layer.parameters()))
        for forward in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager"))
    ]
    torch.testing.assert_close(*results)


@each_kind
def test_layers_train_under_autocast(on_torch, kind):
    layer = FRESH[kind](device=on_torch.device)
    with torch.autocast(on_torch.device.type, torch.bfloat16):
        y = layer(sample(device=on_torch.device))
    y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in layer.parameters())


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("call", "problem", "message"),
    [
        (lambda: TuckerConv(4, 4, 3, 0), ValueError, "ranks must be at least 1"),
        (lambda: TuckerConv(4, 4, 3, (2, 2, 2)), ValueError, "ranks must be one int"),
        (lambda: TuckerConv(4, 4, 3, (2, 2, 1, 1)), ValueError, "kernel's modes stay whole"),
        (lambda: CPConv(4, 4, 3, 2.0), TypeError, "rank must be an integer"),
        (lambda: CPConv(4, 4, (3,) * 4, 2), ValueError, "kernel_size"),
        (lambda: CPConv(4, 4, 3, 2, groups=3), ValueError, "groups"),
        (lambda: CPConv(4, 4, 3, 2, padding_mode="wrap"), ValueError, "padding_mode"),
        (lambda: LowRankLinear(4, 4, True), TypeError, "rank must be an integer"),
        (lambda: LowRankLinear.from_module(nn.Linear(4, 4)), ValueError, "max_error"),
        (lambda: LowRankLinear.from_module(nn.LazyLinear(4), 2), ValueError, "no weight values"),
        (lambda: LowRankLinear.from_module(nn.Conv1d(4, 4, 1), 2), TypeError, "got a Conv1d"),
        (lambda: CPConv.from_module(nn.ConvTranspose2d(4, 4, 3), 2), TypeError, "ConvTranspose"),
        (lambda: TuckerConv.from_module(Doubled(4, 4, 3), 2), TypeError, "usual forward"),
    ],
)
def test_bad_arguments_are_named(call, problem, message):
    with pytest.raises(problem, match=message):
        call()


def test_ranks_may_be_an_array():
    assert TuckerConv(8, 8, 3, np.array([2, 3])).ranks == (2, 3)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("kind", [CPConv, TuckerConv])
def test_a_layer_made_from_zeros_can_still_learn(on_torch, kind, groups):
    conv = nn.Conv2d(4, 6, 3, groups=groups, bias=False, device=on_torch.device)
    conv.weight.data[: 6 // groups] = 0
    layer = kind.from_module(conv, 2)
    assert not layer.weight[: 6 // groups].any()
    layer.weight.backward(torch.randn_like(conv.weight))
    torch.optim.SGD(layer.parameters(), 0.1).step()
    assert layer.weight[: 6 // groups].any()


@each_kind
def test_the_shape_and_type_of_a_weight_cost_nothing(kind):
    layer = FRESH[kind](dtype=torch.float64)
    with FlopCounterMode(display=False) as counter:
        weight = layer.weight
        facts = weight.shape, weight.size(0), weight.dtype, weight.device.type, weight.requires_grad
    assert counter.get_total_flops() == 0
    assert facts == (weight.detach().shape, 48, torch.float64, "cpu", True)


@pytest.mark.parametrize(
    "write",
    [
        "layer.weight = nn.Parameter(values)",
        "layer.weight.data = values",
        "layer.weight.data.copy_(values)",
        "layer.weight.data[0] *= 2",
        "layer.weight[0] = 0",
        "layer.weight.T[0].zero_()",
        "layer.weight -= values",
        "layer.weight.requires_grad = False",
        "nn.init.normal_(layer.weight)",
        "nn.init.xavier_uniform_(layer.weight)",
        "nn.init.zeros_(layer.weight)",
        "torch.mul(values, 2, out=layer.weight)",
        "layer.weight.data.chunk(2)[0].zero_()",
        "for row in layer.weight: row.zero_()",
        "layer.weight.register_hook(abs)",
    ],
)
def test_writing_to_a_weight_is_an_error(write):
    names = {"layer": FRESH["linear"](), "values": torch.ones(48, 64), "nn": nn, "torch": torch}
    with torch.no_grad(), pytest.raises((AttributeError, RuntimeError), match="cannot be changed"):
        exec(write, names)


def test_a_weight_can_be_read_in_any_way():
    layer, other = FRESH["linear"](), torch.zeros(48, 64)
    product = (layer.out_factor @ layer.core).detach()
    assert torch.equal(other.copy_(layer.weight.data), product)
    assert torch.equal(torch.cat([layer.weight, layer.weight])[48:], product)
    assert torch.equal(layer.weight.clone().mul_(2), 2 * product)
    assert np.array_equal(layer.weight.data.numpy(), product)
    assert not layer.weight.data.numpy().flags.writeable
    assert torch.equal(pickle.loads(pickle.dumps(layer.weight)), product)
    assert torch.equal(copy.deepcopy(layer.weight), product)
    layer.weight.T.sum().backward()
    torch.testing.assert_close(layer.core.grad, layer.out_factor.sum(0)[:, None].expand(8, 64))


def test_a_low_rank_embedding_is_the_truncated_svd_and_keeps_its_padding(on_torch):
    dense = nn.Embedding(30, 12, padding_idx=-1, device=on_torch.device, dtype=torch.float64)
    u, s, vh = torch.linalg.svd(dense.weight.detach(), full_matrices=False)
    layer = LowRankEmbedding.from_module(dense, 3)
    rows = torch.tensor([[4, 29], [0, 4]], device=on_torch.device)
    for module in (layer, to_plain(layer)):
        torch.testing.assert_close(module(rows), (u[:, :3] * s[:3] @ vh[:3])[rows])
    layer(rows).sum().backward()
    assert layer.out_factor.grad.any(1).nonzero().flatten().tolist() == [0, 4]
    with pytest.raises(TypeError, match="max_norm"):
        LowRankEmbedding.from_module(nn.Embedding(30, 12, max_norm=1), 3)


def test_a_fresh_embedding_has_the_scale_of_a_dense_one():
    weight = LowRankEmbedding(500, 200, 16, padding_idx=2).weight.detach()
    assert float(weight.var()) == pytest.approx(1, rel=0.1)
    assert not weight[2].any()
