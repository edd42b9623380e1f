"""Compression of whole networks."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

from nmode.nn import CPConv, LowRankLinear, TuckerConv, compress, load_compressed, to_plain


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def convnet():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.BatchNorm2d(16),
        nn.Sequential(nn.ReLU(), nn.Conv2d(16, 32, 3, groups=2), nn.Conv2d(32, 32, 1)),
        nn.Conv2d(32, 32, 3, groups=32),
        nn.Flatten(),
        nn.Linear(128, 20),
    )


def size(network):
    return sum(parameter.numel() for parameter in network.parameters())


def low_rank_linear(features=24):
    linear = nn.Linear(features, features)
    linear.weight.data = LowRankLinear(features, features, 2).weight.detach()
    return linear


@settings(max_examples=8)
@given(st.floats(0.4, 0.9))
def test_max_error_holds_in_every_layer_and_the_report_is_true(on_torch, max_error):
    network = convnet().to(on_torch.device)
    small, report = compress(network, max_error=max_error)
    assert [row.name for row in report] == ["0", "2.1", "2.2", "3", "5"]
    for row in report:
        old, new = network.get_submodule(row.name), small.get_submodule(row.name)
        error = float(((old.weight - new.weight).norm() / old.weight.norm()).detach())
        assert row.error == pytest.approx(error, abs=1e-5)
        assert error <= max_error
        assert (row.parameters_before, row.parameters) == (size(old), size(new))
        assert size(new) < size(old) if row.ranks else type(new) is type(old)
    assert report["3"].note == "would not shrink"
    assert report.ratio == size(network) / size(small)


@settings(max_examples=8)
@given(st.floats(1.001, 6))
def test_ratio_is_met_with_little_to_spare(on_torch, ratio):
    network = convnet().to(on_torch.device)
    assert ratio <= size(network) / size(compress(network, ratio=ratio)[0]) < 1.15 * ratio


def test_a_ratio_takes_from_large_layers_and_sacrifices_none():
    network = nn.Sequential(nn.Linear(8, 8), nn.Linear(64, 64), nn.Linear(64, 64))
    for linear in network:
        nn.init.orthogonal_(linear.weight)
    small, report = compress(network, ratio=2.5)
    assert report[0].ranks is None
    assert abs(small[1].rank - small[2].rank) <= 1


def test_ranks_by_name_and_the_table():
    small, report = compress(convnet(), ranks={"2.1": (4, 3), "2.2": 30, "5": 2})
    assert (small[2][1].ranks, small[5].rank, type(small[2][2])) == ((4, 3), 2, nn.Conv2d)
    lines = str(report).splitlines()
    assert lines[1].split() == ["0", "448", "448", "not", "in", "ranks"]
    assert lines[5].split()[:5] == ["5", "2,", "all", "2,580", "316"]


def test_the_original_and_the_random_state_are_untouched():
    network = convnet()
    before, random_state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    small, _ = compress(network, ratio=2)
    assert torch.equal(torch.get_rng_state(), random_state)
    for tensor in small.state_dict().values():
        tensor.zero_()
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_modes_types_and_frozen_parameters_carry_over(dtype):
    network = convnet().to(dtype)
    network[2].eval().requires_grad_(False)
    with torch.autocast("cpu"):
        small, _ = compress(network, ratio=4)
    assert isinstance(small[2][1], TuckerConv)
    for name, parameter in small.named_parameters():
        assert (parameter.dtype, parameter.requires_grad) == (dtype, not name.startswith("2."))
    assert (small[2][1].training, small[5].training) == (False, True)


def test_tied_weights_and_shared_modules_stay_tied():
    embedding, head, shared = nn.Embedding(24, 24), low_rank_linear(), low_rank_linear()
    embedding.weight = head.weight
    network = nn.Sequential(embedding, shared, shared, head)
    small, report = compress(network, max_error=1e-3)
    assert small[0].weight is small[3].weight
    assert small[1] is small[2]
    assert isinstance(small[1], LowRankLinear)
    assert report["3"].note == "tied to another module"
    loaded = load_compressed(network, small.state_dict())
    assert loaded[1] is loaded[2]
    torch.testing.assert_close(loaded(torch.arange(5)), network(torch.arange(5)))


@pytest.mark.parametrize("training", [True, False])
def test_modules_that_read_a_weight_keep_working(training):
    block = nn.TransformerEncoderLayer(24, 2, 24, dropout=0, batch_first=True)
    for linear in (block.linear1, block.linear2, block.self_attn.out_proj):
        linear.weight = low_rank_linear().weight
    network, x = nn.TransformerEncoder(block, 2).train(training), torch.randn(2, 5, 24)
    small, report = compress(network, max_error=1e-3)
    assert [row.ranks for row in report] == [(2, None)] * 6
    with torch.set_grad_enabled(training):  # without either, torch takes its fused path
        torch.testing.assert_close(small(x), network(x))
    small(x).square().sum().backward()
    assert all(parameter.grad is not None for parameter in small.parameters())


class Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


class Scaled(nn.Linear):
    scale = 2  # for its parent to read


def hooked(linear):
    linear.register_forward_hook(lambda module, x, y: 2 * y)
    return linear


@pytest.mark.parametrize(
    "change",
    [
        lambda linear: Shifted(24, 24),
        lambda linear: Scaled(24, 24),
        hooked,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda linear: prune.l1_unstructured(linear, "weight", 0.5),
    ],
)
def test_layers_with_behaviour_of_their_own_are_left_alone(change):
    network, x = nn.Sequential(change(nn.Linear(24, 24)), nn.Linear(24, 24)), torch.ones(24)
    small, report = compress(network, ratio=1.3)
    assert [bool(row.note) for row in report] == [True, False]
    assert torch.equal(small[0](x), network[0](x))


def test_skip_takes_names_parents_and_patterns():
    _, report = compress(convnet(), max_error=0.9, skip=["2", "[03]"])
    assert [row.name for row in report if row.note == "skipped"] == ["0", "2.1", "2.2", "3"]


def test_a_checkpoint_loads_in_a_new_process(tmp_path):
    network = nn.Sequential(nn.Conv1d(16, 16, 3), nn.Conv1d(16, 16, 3), nn.Linear(12, 30))
    small, _ = compress(network, ratio=2, skip="1")
    small[1], x = CPConv.from_module(small[1], 1), torch.randn(16, 16)
    torch.save((small.state_dict(), x, small(x)), tmp_path / "saved.pt")
    script = """
import torch, nmode.nn
from torch import nn
state, x, y = torch.load("saved.pt")
network = nn.Sequential(nn.Conv1d(16, 16, 3), nn.Conv1d(16, 16, 3), nn.Linear(12, 30))
torch.testing.assert_close(nmode.nn.load_compressed(network, state)(x), y)
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


def test_a_checkpoint_of_another_network_is_refused():
    small, _ = compress(convnet(), ratio=2)
    with pytest.raises(RuntimeError, match="state_dict"):
        load_compressed(convnet()[:3], small.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give one of"),
        ({"ratio": 2, "max_error": 0.1}, "give one of"),
        ({"ratio": 0.5}, "at least 1"),
        ({"ratio": 1000}, "ratio=1000 is out of reach"),
        ({"max_error": -1}, "max_error"),
        ({"max_error": 0}, r"compress nothing .* would not shrink \(5 of 5 layers\)"),
        ({"ratio": 1}, "compress nothing .* not needed for the ratio"),
        ({"ratio": 2, "skip": "*"}, "compress nothing .* skipped"),
        ({"ranks": {"1": 2}}, "ranks names"),
        ({"ratio": 2, "skip": "head"}, "skip names 'head'"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        compress(convnet(), **options)


def test_broken_weights_are_named():
    network = convnet()
    network[5].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="layer '5' has NaN"):
        compress(network, ratio=2)


@pytest.mark.parametrize(
    ("options", "name"), [({"ranks": 3}, "ranks"), ({"ratio": 2, "skip": [nn.ReLU()]}, "skip")]
)
def test_arguments_of_the_wrong_kind_are_named(options, name):
    with pytest.raises(TypeError, match=name):
        compress(nn.Linear(20, 20), **options)


def test_weights_that_share_only_their_memory_stay_tied():
    network = nn.Sequential(nn.Linear(24, 20), nn.Linear(20, 24), low_rank_linear())
    network[1].weight.data = network[0].weight.data.T
    before = network[0].weight.detach().clone()
    small, report = compress(network, max_error=0.9)
    assert [row.note for row in report] == ["tied to another module"] * 2 + [""]
    small[0].weight.data += 1
    assert torch.equal(small[1].weight, before.T + 1)
    assert torch.equal(network[0].weight, before)


def test_a_lambda_runs_the_new_network():
    class Block(nn.Module):
        def __init__(self, gain=2):
            super().__init__()
            self.linear = nn.Linear(24, 24)
            self.branch = lambda x, *, shift=1: gain * self.linear(x) + shift

    network, x = Block(), torch.randn(3, 24)
    small, _ = compress(network, ratio=4)
    assert torch.equal(small.branch(x), 2 * small.linear(x) + 1)
    assert torch.equal(network.branch(x), 2 * network.linear(x) + 1)


def test_a_max_error_in_percent_is_refused():
    with pytest.raises(ValueError, match="below 1, got 5"):
        compress(convnet(), max_error=5)
    with pytest.raises(ValueError, match="below 1, got 5"):
        LowRankLinear.from_module(nn.Linear(4, 4), max_error=5)


def test_a_network_without_known_layers_is_refused():
    with pytest.raises(ValueError, match=r"compress nothing .* parameters are in .*LSTM"):
        compress(nn.LSTM(8, 8), ratio=2)


def test_the_report_names_what_was_left_and_what_was_not_checked():
    network = nn.ModuleDict({"rnn": nn.GRU(8, 8), "out": nn.Linear(30, 30), "in": nn.Linear(9, 9)})
    _, report = compress(network, ranks={"out": 2})
    assert list(report.untouched) == ["rnn.weight_ih_l0", "rnn.weight_hh_l0", "in.weight"]
    assert "rnn.weight_hh_l0: the parameters of GRU are not factorized" in str(report)
    assert (report.output_error, report.multiply_adds) == (None, None)
    assert "outputs: not checked" in str(report)
    assert report.bytes_before - report.bytes == 4 * (30 * 30 - 2 * 60)


def test_max_error_spares_a_small_layer_unless_it_loses_nothing():
    network = nn.Sequential(nn.Linear(24, 24), low_rank_linear(), nn.Linear(200, 200))
    _, report = compress(network, max_error=0.6)
    assert [row.ranks is None for row in report] == [True, False, False]
    assert report[2].error > 0.55


def test_max_error_gives_the_ranks_of_ratio_at_the_same_size():
    network = nn.Sequential(*(nn.Linear(size, size) for size in (32, 96, 96, 96)))
    for layer, decay in zip(network, (0.8, 0.97, 0.9, 0.7), strict=True):
        left, right = torch.linalg.qr(torch.randn(2, *layer.weight.shape))[0]
        layer.weight.data = left * decay ** torch.arange(len(left)) @ right
    _, report = compress(network, max_error=0.5)
    assert 0.48 < report[1].error <= 0.5
    assert report[3].error < 0.2  # more would save only a rank or two
    assert report == compress(network, ratio=report.ratio - 1e-9)[1]


def test_hooks_write_to_the_new_network():
    class Features(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.seen = nn.Sequential(low_rank_linear(), nn.ReLU()), {}
            self.body[1].register_forward_hook(lambda module, x, y: self.seen.update(last=y))

        def forward(self, x):
            self.body(x)
            return self.seen["last"]

    network, x = Features(), torch.randn(5, 24)
    first = network(-x)
    small, _ = compress(network, max_error=0.01, calibration=[x, x])
    result = small(x)
    assert network.seen["last"] is first
    torch.testing.assert_close(result, network(x), atol=1e-3, rtol=0)
    small.body[0].register_forward_hook(lambda module, x, y: 2 * y)
    with pytest.raises(ValueError, match=r"'body\.0' has hooks"):
        to_plain(small)


class Conv1D(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.randn(20, 1) @ torch.randn(1, 30)), gain

    def forward(self, x):
        return self.gain * x @ self.weight


def test_a_class_named_conv1d_must_also_act_as_one():
    network, x = nn.ModuleList([Conv1D(1), Conv1D(2)]), torch.randn(5, 20)
    small, report = compress(network, max_error=0.01)
    assert [row.ranks for row in report] == [(1, None), None]
    torch.testing.assert_close(small[0](x), network[0](x))


def test_a_checkpoint_loads_into_a_network_on_the_meta_device():
    small, x = compress(convnet().eval(), ratio=2)[0], torch.randn(2, 3, 8, 8)
    with torch.device("meta"):
        skeleton = convnet().eval()
    assert torch.equal(load_compressed(skeleton, small.state_dict())(x), small(x))
    skeleton[1].register_buffer("table", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="buffer 'table' of '1' is on the meta device"):
        load_compressed(skeleton, small.state_dict())
    with pytest.raises(TypeError, match="state_dict must map"):
        load_compressed(skeleton, "small.pt")


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_plain_network_is_scripted_and_keeps_its_size_and_state():
    network, x = convnet().eval(), torch.randn(2, 3, 8, 8)
    network[5].requires_grad_(False)
    small, report = compress(network, ratio=4)
    with torch.no_grad():
        plain = to_plain(small)
    torch.testing.assert_close(torch.jit.script(plain)(x), small(x))
    assert size(plain) == report.parameters
    assert all(p.requires_grad != name.startswith("5.") for name, p in plain.named_parameters())
    assert not any(module.training for module in plain.modules())
    assert not {p.data_ptr() for p in plain.parameters()} & {
        p.data_ptr() for p in small.parameters()
    }


def test_a_layer_whose_weight_is_read_becomes_one_plain_layer():
    network, x = nn.TransformerEncoderLayer(24, 2, 48, batch_first=True), torch.randn(2, 5, 24)
    small, _ = compress(network.eval(), ratio=2)
    with torch.no_grad():
        torch.testing.assert_close(to_plain(small)(x), small(x))


def test_a_plain_network_has_what_any_parent_reads():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(24, 24, 3, stride=2)
            self.head = nn.ModuleDict({"last": nn.Linear(24, 24)})

        def forward(self, x):
            y = self.conv(x.to(self.head.last.weight.dtype)) / self.conv.stride[0]
            return self.head.last(y.mT)

    small, x = compress(Reader(), ranks={"conv": 3, "head.last": 3})[0], torch.randn(2, 24, 9)
    plain = to_plain(small)
    assert (type(plain.conv), type(plain.head.last)) == (nn.Sequential, nn.Linear)
    torch.testing.assert_close(plain(x), small(x))
