"""Compression with calibration data, against optima known in closed form and direct measurement."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from nmode.nn import LowRankLinear, TuckerConv, by_outputs, compress, load_compressed


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mixing(size, decay=0.7):
    """A matrix with random singular vectors, and falling singular values."""
    left, right = torch.linalg.qr(torch.randn(2, size, size))[0]
    return left * decay ** torch.arange(size) @ right


def convnet():
    return nn.Sequential(
        nn.Conv2d(8, 32, 3, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 32, 3, stride=2, groups=2),
        nn.Conv2d(32, 48, 1),
        nn.Conv2d(48, 48, 3, groups=48),
        nn.Flatten(),
        nn.Linear(48, 20),
    ).eval()


def images(count=64):
    return torch.randn(count, 8, 8, 8) * 0.5 ** torch.arange(8)[:, None, None] + 1


@torch.no_grad()
def error(new, old, x):
    return float((new(x) - old(x)).norm() / old(x).norm())


def multiply_adds(network, x):
    with FlopCounterMode(display=False) as counter:
        network(x)
    return counter.get_total_flops() // 2


@pytest.mark.parametrize(("inputs", "outputs"), [(12, 20), (20, 12)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_linear_layer_reaches_the_optimum_of_reduced_rank_regression(
    on_torch, inputs, outputs, bias
):
    network = nn.Sequential(nn.Linear(inputs, outputs, bias), nn.Linear(outputs, outputs))
    network[1].weight.data = mixing(outputs)
    x = (torch.randn(16000, inputs) @ mixing(inputs) + 3).to(on_torch.device)
    network.to(on_torch.device)
    small, _ = compress(network, ranks={"0": 3}, calibration=x.split(2000))
    y = network(x).detach()
    best = float(torch.linalg.svdvals(y - y.mean(0))[3:].norm() / y.norm())
    assert best <= error(small, network, x) < 1.03 * best
    assert error(compress(network, ranks={"0": 3})[0], network, x) > 1.5 * best


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(("kernel", "ranks"), [(3, (3, 2)), (1, (2, None)), (1, (None, 2))])
def test_a_convolution_of_low_rank_stays_exact_on_data_unlike_the_calibration(
    groups, kernel, ranks
):
    sizes, options = (16, 24) if ranks[1] else (24, 16), {"padding": 1, "groups": groups}
    conv = nn.Conv2d(*sizes, kernel, **options)
    conv.weight.data = TuckerConv(*sizes, kernel, ranks, **options).weight.detach()
    batches = list(torch.rand(2, sizes[0], 3, 3))  # unbatched, and fewer pixels than channels
    small, _ = compress(conv, ranks={"": ranks}, calibration=batches)
    assert small.ranks == ranks
    assert error(small, conv, 5 * torch.randn(4, sizes[0], 6, 6)) < 1e-3


def test_ranks_go_to_the_layer_that_the_outputs_depend_on():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x, *, gain):
            return {"sum": self.loud(input=x) + gain * self.quiet(x)}

    batches = [{"x": x, "gain": 0.01} for x in torch.randn(4, 200, 32)]
    _, report = compress(Sum(), ratio=1.7, calibration=batches)
    assert report["loud"].ranks is None
    assert report["quiet"].ranks[0] <= 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_calibration_halves_the_error_and_the_report_is_true(on_torch, dtype):
    network, x, other = (a.to(on_torch.device, dtype) for a in (convnet(), images(), images()))
    small, report = compress(network, ratio=3, calibration=iter(x.split(16)))
    assert 3 <= report.ratio < 3.3
    assert error(small, network, other) < 0.5 * error(compress(network, ratio=3)[0], network, other)
    assert report.held_out == 1
    assert report.output_error == pytest.approx(error(small, network, x[48:]), rel=0.02)
    assert report.multiply_adds_before == multiply_adds(network, x)
    assert report.multiply_adds == multiply_adds(small, x)
    assert report.bytes == sum(tensor.nbytes for tensor in small.state_dict().values())
    assert all(parameter.dtype == dtype for parameter in small.parameters())
    assert f"relative error {report.output_error:.3g}" in str(report)
    assert torch.equal(load_compressed(network, small.state_dict())(x), small(x))


def test_held_out_batches_do_not_touch_the_fit():
    network, batches = convnet(), list(images(18).split(2))
    first, _ = compress(network, ratio=3, calibration=batches)
    second, _ = compress(network, ratio=3, calibration=[*batches[:-1], 9 * images(2)])
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert "on the fitted batch" in str(compress(network, ratio=3, calibration=batches[:1])[1])


@pytest.mark.parametrize("flops", [1.5, 4])
def test_flops_bounds_the_work(flops):
    network, x = convnet(), images(16)
    small, _ = compress(network, flops=flops, calibration=x.split(8))
    assert flops <= multiply_adds(network, x) / multiply_adds(small, x) < 1.2 * flops


def test_max_error_bounds_the_outputs_with_little_to_spare():
    network, x = convnet(), images()
    for max_error in (0.02, 0.05):
        small, report = compress(network, max_error=max_error, calibration=x.split(16))
        assert 0.7 * max_error < error(small, network, x[48:]) <= max_error
        assert report.ratio > 1


def perceptron():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.Linear(64, 10))


def vectors(count):
    return torch.randn(count, 32) * 0.85 ** torch.arange(32)


def test_max_error_holds_on_data_that_the_search_has_not_seen():
    for _ in range(6):
        network = perceptron()
        small, _ = compress(network, max_error=0.1, calibration=vectors(32).split(16))
        assert error(small, network, vectors(1000)) <= 0.1


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1e-25), (torch.float64, 1e100)])
def test_the_error_is_measured_at_any_scale(dtype, scale):
    network, x = nn.Linear(32, 32, bias=False, dtype=dtype), vectors(40).to(dtype) * scale
    small, report = compress(network, ratio=2, calibration=[x])
    expected = error(small.double(), network.double(), x.double())
    assert report.output_error == pytest.approx(expected, rel=1e-4)


def test_a_generator_may_fill_one_buffer_again_and_again():
    network, batches, buffer = perceptron(), vectors(24).split(8), torch.empty(8, 32)
    _, report = compress(network, ratio=2, calibration=([buffer.copy_(x)] for x in batches))
    assert report == compress(network, ratio=2, calibration=batches)[1]


def test_noise_in_a_network_is_no_error_and_leaves_the_random_state_alone():
    network, x = nn.Sequential(nn.Linear(32, 32)), vectors(40)
    network[0].weight.data = LowRankLinear(32, 32, 3).weight.detach()
    network.register_forward_hook(lambda module, x, y: y + torch.randn_like(y))
    random_state = torch.get_rng_state()
    assert compress(network, ranks={"0": 3}, calibration=[x])[1].output_error < 1e-4
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("max_norm", [1.0, None])
def test_a_forward_that_writes_to_its_parameters_and_inputs_changes_neither(max_norm):
    class Clipped(nn.Sequential):
        def forward(self, parts):
            if not max_norm:
                self[0].weight.data.clamp_(-1, 1)
            return super().forward(parts[0].clamp_(max=40))

    network = Clipped(nn.Embedding(50, 32, max_norm=max_norm), perceptron())
    batches = [{"parts": [torch.randint(50, (30,))]}]
    before = copy.deepcopy([network.state_dict(), batches])
    compress(network, ratio=1.5, calibration=batches)
    torch.testing.assert_close([network.state_dict(), batches], before, rtol=0, atol=0)


def test_the_work_of_recurrent_bilinear_and_vector_products_counts():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.pairs = nn.LSTM(6, 8, bidirectional=True), nn.Bilinear(16, 6, 9)
            self.out = nn.Linear(9, 9)

        def forward(self, x):
            y = self.out(self.pairs(self.lstm(x)[0], x)).flatten(0, 1)
            return (y @ y[0]) @ y[:, 0]

    _, report = compress(Network(), ranks={"out": 2}, calibration=[torch.randn(5, 2, 6)])
    per_position = 2 * 4 * 8 * (6 + 8) + 9 * (16 * 6 + 6) + 9 * 9 + 9 + 1
    assert report.multiply_adds_before == 10 * per_position


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_calibration_leaves_its_arguments_and_the_random_state_alone(context):
    network, x = nn.Sequential(nn.ReLU(inplace=True), nn.Dropout(), convnet()).train(), images(8)
    before, random_state = copy.deepcopy([network.state_dict(), x]), torch.get_rng_state()
    with context():
        small, _ = compress(network, ratio=2, calibration=[(part,) for part in x.split(4)])
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training for module in (*network.modules(), *small.modules()))
    assert all(
        p.grad is None and p.requires_grad for p in (*network.parameters(), *small.parameters())
    )
    torch.testing.assert_close(small[2][1].state_dict(), network[2][1].state_dict())
    for tensor in small.state_dict().values():
        tensor.zero_()
    torch.testing.assert_close([network.state_dict(), x], before, rtol=0, atol=0)


def test_gramians_that_outweigh_the_network_are_collected_in_parts(monkeypatch):
    network = nn.Sequential(*[nn.Linear(32, 32) for _ in range(8)])
    for linear in network:
        linear.weight.data = LowRankLinear(32, 32, 3).weight.detach() * 3
    held, collect = [], by_outputs.collect

    def spy(*args):
        gramians = collect(*args)
        moments = [m for own in gramians.values() for m in own.signals + own.gradients if m.full]
        held.append(sum(m.scatter.nbytes for m in moments))
        return gramians

    monkeypatch.setattr(by_outputs, "collect", spy)
    monkeypatch.setattr(by_outputs, "_SMALL_BYTES", 0)
    _, report = compress(network, ratio=4, calibration=torch.randn(2, 50, 32).unbind())
    assert sum(held) > report.bytes_before >= max(held)
    assert report.output_error < 1e-4


def test_layers_that_calibration_cannot_judge_are_left_alone():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.TransformerEncoderLayer(24, 2, 48, batch_first=True)
            self.block.self_attn.add_zero_attn = True
            self.unused = nn.Linear(24, 24)

        def forward(self, x):
            return self.block(x)

    _, report = compress(Network(), ratio=1.3, calibration=torch.randn(2, 4, 9, 24).unbind())
    assert report.untouched == {
        "block.self_attn.in_proj_weight": "the parameters of MultiheadAttention are not factorized",
        "block.self_attn.out_proj.weight": "its weight is used outside its forward",
        "unused.weight": "no gradient of the outputs reaches it in calibration",
    }


def test_short_batches_do_not_ruin_the_later_positions():
    class Positional(nn.Module):
        def __init__(self):
            super().__init__()
            table = torch.randn(4, 16).repeat_interleave(8, 0)  # a new direction every 8 rows
            self.positions, self.mix = nn.Embedding.from_pretrained(table), nn.Linear(16, 16)

        def forward(self, x):
            return self.mix(x + self.positions(torch.arange(x.shape[1])))

    network, plane = Positional(), torch.randn(2, 16)
    batches = (torch.randn(24, 9, 8, 2) @ plane).unbind()
    small, _ = compress(network, ranks={"mix": 5}, calibration=batches)
    assert error(small, network, torch.randn(9, 32, 2) @ plane) < 0.02


def test_logits_are_judged_by_their_softmax():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(16, 30)
            # A shift of all logits is large, and changes no prediction.
            self.head.weight.data = 9 * LowRankLinear(16, 30, 1).weight.detach() + torch.randn(16)

        def forward(self, x):
            return {"logits": self.head(x), "hidden_states": (100 * x,)}

    network, x = Classifier(), torch.randn(2000, 16)
    small, report = compress(network, ranks={"head": 1}, calibration=x.split(1000))
    old, new = (net(x[1000:])["logits"].detach() for net in (network, small))
    expected = nn.functional.kl_div(new.log_softmax(1), old.softmax(1), reduction="batchmean")
    assert report.divergence == pytest.approx(float(expected), rel=1e-2, abs=1e-6)
    assert report.divergence < 0.01
    assert report.output_error == pytest.approx(float((new - old).norm() / old.norm()), rel=1e-4)


class Labels(nn.Sequential):
    def forward(self, x):
        return super().forward(x).argmax(-1)


@pytest.mark.parametrize(
    ("options", "problem", "message"),
    [
        ({"calibration": None, "flops": 2}, ValueError, "flops needs calibration"),
        ({"calibration": torch.ones(4, 20), "ratio": 2}, TypeError, "list of batches"),
        ({"calibration": [], "ratio": 2}, ValueError, "no batches"),
        ({"calibration": ["text"], "ratio": 2}, TypeError, "each batch .* got a str"),
        ({"calibration": [torch.ones(20) / 0], "ratio": 2}, ValueError, "batch 0 .* NaN"),
        ({"calibration": [torch.ones(3)], "ratio": 2}, RuntimeError, "batch of calibration"),
        ({"calibration": [torch.ones(20)], "max_error": 0.1}, ValueError, "at least 2 batches"),
        ({"flops": 100}, ValueError, "flops=100 is out of reach: it can be 10 at most"),
        ({"flops": 0.5}, ValueError, "at least 1"),
        ({"max_error": 1e-6}, ValueError, "nothing .* within max_error"),
        ({"ratio": 2, "network": Labels(nn.Linear(20, 20))}, TypeError, "floating-point"),
    ],
)
def test_bad_calibration_is_named(options, problem, message):
    usual = {"network": nn.Linear(20, 20), "calibration": torch.randn(2, 50, 20).unbind()}
    with pytest.raises(problem, match=message):
        compress(**{**usual, **options})
