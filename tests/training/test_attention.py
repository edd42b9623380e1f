"""Factorized projections in torch's attention, against `MultiheadAttention` itself."""

import itertools

import pytest
import torch
from torch import nn

from nmode.nn import LowRankLinear, compress, load_compressed, to_plain
from nmode.nn.attention import SplitAttention


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(24, 2, 24, batch_first=True), 2).eval()


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("options", [{}, {"kdim": 5, "vdim": 7, "bias": False}])
def test_split_attention_computes_the_same(on_torch, batch, batch_first, options):
    with torch.device(on_torch.device):
        dense = nn.MultiheadAttention(8, 2, 0.5, batch_first=batch_first, **options).eval()
        for parameter in dense.parameters():
            nn.init.normal_(parameter, std=0.5)
        sizes = (4, 8), (6, dense.kdim), (6, dense.vdim)
        x = [torch.randn(*batch, *size).movedim(-2, -2 * batch_first) for size in sizes]
        padding = torch.rand(*batch, 6) < 0.3 * torch.arange(6).sign()
        each_head = torch.rand(6 if batch else 2, 4, 6) < 0.3 * torch.arange(6).sign()
        masks = [(None, None), (padding, None), (padding, each_head), (None, torch.randn(4, 6))]
    split = SplitAttention(dense)
    for (padded, mask), need, average in itertools.product(masks, [True, False], [True, False]):
        arguments = *x, padded, need, mask, average
        torch.testing.assert_close(split(*arguments), dense(*arguments))
    torch.testing.assert_close(split.fused().state_dict(), dense.state_dict(), rtol=0, atol=0)
    assert not torch.equal(split.train()(*x)[0], split(*x)[0])


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_calibration_factorizes_the_fused_projections(context):
    network, x = encoder(), torch.randn(4, 9, 24)
    network.layers[0].requires_grad_(False)
    for layer in network.layers:
        layer.self_attn.in_proj_weight.data = LowRankLinear(24, 72, 2).weight.detach()
    with context():
        small, report = compress(network, max_error=1e-3, calibration=x.split(2))
        with torch.device("meta"):
            skeleton = encoder()
        for new in (small, to_plain(small), load_compressed(skeleton, small.state_dict())):
            torch.testing.assert_close(new(x), network(x), atol=1e-2, rtol=0)
    assert all(report[f"layers.1.self_attn.{kind}_proj"].ranks for kind in "qkv")
    assert report.parameters == sum(p.numel() for p in small.parameters())
    assert all(p.requires_grad == ("layers.1" in name) for name, p in small.named_parameters())
    assert type(to_plain(small).layers[0].self_attn) is nn.MultiheadAttention
    assert not {p.data_ptr() for p in small.parameters()} & {
        p.data_ptr() for p in network.parameters()
    }


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("calibration", [None, [torch.ones(1, 9, 24).cumsum(1)]])
@torch.no_grad()
def test_an_encoder_with_a_dense_first_layer_takes_padded_batches(calibration):
    network, x = encoder(), torch.randn(2, 9, 24)
    network.layers[1].self_attn.out_proj.weight.data = LowRankLinear(24, 24, 2).weight.detach()
    small, _ = compress(network, ranks={"layers.1.self_attn.out_proj": 2}, calibration=calibration)
    assert type(small.layers[0].self_attn) is nn.MultiheadAttention
    padding = torch.arange(9) >= torch.tensor([[9], [5]])
    new, old = (net(x, src_key_padding_mask=padding)[~padding] for net in (small, network))
    torch.testing.assert_close(new, old, atol=1e-3, rtol=0)


def test_skip_takes_an_attention_or_its_projections():
    skip, batches = ["layers.0.self_attn", "*.k_proj"], [torch.randn(4, 9, 24)]
    small, report = compress(encoder(), ratio=1.7, calibration=batches, skip=skip)
    assert type(small.layers[0].self_attn) is nn.MultiheadAttention
    assert report["layers.1.self_attn.k_proj"].note == "skipped"


def test_attention_that_stays_dense_is_frozen_as_it_was():
    block = nn.TransformerEncoderLayer(16, 2, 64)
    block.self_attn.in_proj_weight.requires_grad = block.self_attn.out_proj.bias.requires_grad = (
        False
    )
    small, _ = compress(block, ranks={"linear1": 2}, calibration=[torch.randn(4, 2, 16)])
    assert [p.requires_grad for p in small.self_attn.parameters()] == [False, True, True, False]
