"""Compress a pretrained language model, save it, and generate text from it in a new process.

    python examples/compress_language_model.py [--model NAME] [--ratio 1.25] [--text FILE]

Needs transformers, and downloads distilbert/distilgpt2 (350 MB; Hugging Face, Apache 2.0). Without
`--text` it needs gensim too, which ships 300 news articles (Lee, Pincombe and Welsh 2005).
"""

import argparse
import math
import subprocess
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import nmode.nn


def news() -> str:
    path = distribution("gensim").locate_file("gensim/test/test_data/lee_background.cor")
    return path.read_text(encoding="utf-8")


def batches(tokenizer, text: str, count: int) -> list[torch.Tensor]:
    """Up to `count` batches of two passages of 128 tokens, spread over the text."""
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    passages = tokens[: len(tokens) // 128 * 128].view(-1, 128)
    return list(passages[:: max(1, len(passages) // (2 * count))][: 2 * count].split(2))


def halves(tokenizer, text: str) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """6,144 tokens of the text's first half to calibrate with, and 2,048 of the second to test."""
    middle = len(text) // 2
    return batches(tokenizer, text[:middle], 24), batches(tokenizer, text[middle:], 8)


@torch.no_grad()
def log_perplexity(model, data: list[torch.Tensor]) -> float:
    return sum(float(model(batch, labels=batch).loss) for batch in data) / len(data)


def compress_and_save(name: str, ratio: float, text: str, folder: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    calibration, test = halves(tokenizer, text)
    small, report = nmode.nn.compress(model, ratio=ratio, calibration=calibration)
    print(report)
    before, after = (math.exp(log_perplexity(network, test)) for network in (model, small))
    print(f"perplexity on other text: {before:.1f} before, {after:.1f} after", flush=True)
    small.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def load_and_generate(folder: str, prompt: str) -> str:
    with torch.device("meta"):  # the dense weights are never allocated
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    state = {}
    for shard in Path(folder).glob("*.safetensors"):
        state.update(load_file(shard))
    model = nmode.nn.load_compressed(skeleton, state).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=40, no_repeat_ngram_size=3)
    return tokenizer.decode(tokens[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--ratio", type=float, default=1.25)
    parser.add_argument("--text", type=Path, help="a file like what the model will read")
    parser.add_argument("--load", help="only generate, from the compressed model in this folder")
    options = parser.parse_args()
    if options.load:
        print(load_and_generate(options.load, "The government said on Monday that"))
        return
    text = options.text.read_text(encoding="utf-8") if options.text else news()
    with tempfile.TemporaryDirectory() as folder:
        compress_and_save(options.model, options.ratio, text, folder)
        subprocess.run([sys.executable, __file__, "--load", folder], check=True)


if __name__ == "__main__":
    main()
