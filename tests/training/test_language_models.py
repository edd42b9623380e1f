"""Hugging Face models in small configurations, with random weights."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from nmode.nn import LowRankEmbedding, LowRankLinear, compress, load_compressed, to_plain

transformers = pytest.importorskip("transformers")
load_file = pytest.importorskip("safetensors.torch").load_file

TOKENS = {"vocab_size": 300, "bos_token_id": 0, "eos_token_id": 0}


def gpt2():
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, n_positions=16, **TOKENS)
    return transformers.GPT2LMHeadModel(config).eval()


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        num_hidden_layers=1, tie_word_embeddings=True, **sizes, **TOKENS
    )
    return transformers.LlamaForCausalLM(config).eval()


def t5():
    config = transformers.T5Config(
        d_model=32, d_ff=64, d_kv=16, num_layers=1, num_heads=2, **TOKENS
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def bert():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(
        num_hidden_layers=1, max_position_embeddings=8, **sizes, **TOKENS
    )
    return transformers.BertForMaskedLM(config).eval()


def batch(build, size=4):
    names = ["input_ids", "decoder_input_ids"] if build is t5 else ["input_ids"]
    return {name: torch.randint(300, (size, 8)) for name in names}


def flops(network, inputs):
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        network(**inputs)
    return counter.get_total_flops()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_conv1d_is_a_linear_layer():
    network, inputs = gpt2(), batch(gpt2)
    layers = {n: m for n, m in network.named_modules() if type(m).__name__ == "Conv1D"}
    for layer in layers.values():
        layer.weight.data = LowRankLinear(layer.nf, layer.nx, 2).weight.detach()
        nn.init.normal_(layer.bias)
    small, report = compress(network, max_error=1e-3)
    assert [report[name].ranks for name in layers] == [(2, None)] * 4
    assert max(row.error for row in report) < 1e-3
    torch.testing.assert_close(small(**inputs).logits, network(**inputs).logits)
    assert "needs calibration" in report.untouched["transformer.wte.weight"]


@pytest.mark.parametrize("build", [gpt2, llama, t5, bert])
@pytest.mark.parametrize("calibrated", [False, True])
def test_a_saved_model_loads_on_the_meta_device(build, calibrated, tmp_path):
    network, inputs = build(), batch(build)
    options = {"ratio": 3, "calibration": [inputs]} if calibrated else {"ratio": 1.2}
    small, report = compress(network, **options)
    assert isinstance(small.get_input_embeddings(), LowRankEmbedding) == calibrated
    if calibrated:
        assert 2 * report.multiply_adds == flops(small, inputs)
    small.tie_weights()
    small.save_pretrained(tmp_path)
    network.save_pretrained(tmp_path / "dense")  # whose list of ties must be intact
    with torch.device("meta"):
        skeleton = build()
    for dense in (skeleton, build()):
        loaded = load_compressed(dense, load_file(tmp_path / "model.safetensors"))
        assert torch.equal(loaded(**inputs).logits, small(**inputs).logits)
        assert loaded.num_parameters() == report.parameters
    assert all(parameter.is_meta for parameter in skeleton.parameters())


def test_a_model_that_transformers_would_rename_is_saved_under_its_own_names(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.GPTNeoXConfig(num_hidden_layers=1, **sizes, **TOKENS)
    small, _ = compress(transformers.GPTNeoXForCausalLM(config), ratio=2)
    small.save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == small.state_dict().keys()


def test_a_head_keeps_the_bias_that_its_parent_holds_too():
    small, _ = compress(bert(), ratio=3, calibration=[batch(bert)])
    assert small.cls.predictions.bias is small.cls.predictions.decoder.bias
    head = to_plain(small).cls.predictions
    assert head.bias is head.decoder[1].bias


def test_outputs_at_padding_are_not_judged():
    network, kept = llama(), torch.arange(8) < torch.tensor([[8], [5], [2], [1]])
    inputs = {**batch(llama), "attention_mask": kept.long()}
    small, report = compress(network, ratio=3, calibration=[inputs])
    new, old = (net(**inputs).logits.detach()[kept] for net in (small, network))
    assert report.output_error == pytest.approx(float((new - old).norm() / old.norm()), rel=1e-4)


def test_a_tied_table_of_low_rank_stays_exact_for_unseen_tokens():
    network, inputs = llama(), batch(llama, 16)
    network.lm_head.weight.data = LowRankLinear(32, 300, 5).weight.detach()
    small, _ = compress(network, ranks={"lm_head": 5}, calibration=[batch(llama, 1)])
    assert small.lm_head.out_factor is small.model.embed_tokens.out_factor
    torch.testing.assert_close(small(**inputs).logits, network(**inputs).logits, atol=1e-3, rtol=0)


def test_t5_reads_the_type_of_a_weight_for_free():
    network, inputs = t5(), batch(t5, 1)
    small, _ = compress(network, ranks={"encoder.block.0.layer.1.DenseReluDense.wo": 2})
    assert flops(network, inputs) - flops(small, inputs) == 2 * 8 * (32 * 64 - 2 * (32 + 64))


@pytest.mark.parametrize("build", [llama, t5, bert])
def test_a_plain_model_computes_the_same_and_can_be_saved(build, tmp_path):
    inputs = batch(build)
    small, _ = compress(build(), ratio=3, calibration=[inputs])
    plain = to_plain(small)
    assert not any(type(module).__module__.startswith("nmode") for module in plain.modules())
    torch.testing.assert_close(plain(**inputs).logits, small(**inputs).logits)
    assert plain.get_output_embeddings()[1].weight is plain.get_input_embeddings()[0].weight
    plain.save_pretrained(tmp_path)
