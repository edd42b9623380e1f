"""Calibrated compression of pretrained networks, beside whitened SVD and compression without data.

For a language model the error is the added log-perplexity, and for ResNet-18 that of the logits.
"""

import copy
import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

import nmode.nn
from benchmarks.harness import Bench, Row, Timing, relative_error
from examples.compress_resnet import pretrained

BACKENDS = ("torch",)

LANGUAGE_MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
RATIOS = (1.1, 1.25, 1.5)
PHOTOGRAPHS = ["astronaut", "coffee", "chelsea", "rocket", "immunohistochemistry"]
PHOTOGRAPHS += ["hubble_deep_field", "retina", "stereo_motorcycle"]


def run(bench: Bench) -> Iterator[Row]:
    torch.manual_seed(0)
    yield from _resnet(bench)
    for name in LANGUAGE_MODELS:
        yield from _language_model(bench, name)


def _matrices(model: nn.Module) -> dict[str, torch.Tensor]:
    """The (outputs, inputs) weights of the linear layers, but for the head."""
    return {
        name: layer.weight.detach() if isinstance(layer, nn.Linear) else layer.weight.detach().T
        for name, layer in model.named_modules()
        if type(layer).__name__ in ("Linear", "Conv1D") and name != "lm_head"
    }


@torch.no_grad()
def _whitened_bases(model: nn.Module, batches) -> dict[str, torch.Tensor]:
    """The left singular vectors of W L, where L Lᵀ = Σ x xᵀ over the inputs x (SVD-LLM)."""
    weights, sums, bases = _matrices(model), {}, {}

    def record(name, layer, args):
        x = args[0].flatten(0, -2)
        sums[name] = sums.get(name, 0) + x.T @ x

    hooks = [model.get_submodule(n).register_forward_pre_hook(partial(record, n)) for n in weights]
    for batch in batches:
        model(batch)
    for hook in hooks:
        hook.remove()
    for name, weight in weights.items():
        gram = sums.pop(name).double()
        gram.diagonal().add_(1e-6 * gram.diagonal().mean())
        white = weight.double() @ torch.linalg.cholesky(gram)
        wide = len(white) <= white.shape[1]
        vectors = torch.linalg.eigh(white @ white.T if wide else white.T @ white)[1].flip(1)
        bases[name] = nn.functional.normalize(vectors if wide else white @ vectors, dim=0).float()
    return bases


def _whitened_svd(model: nn.Module, bases, ratio: float) -> nn.Module:
    """The model in which each layer keeps the same share of its parameters, multiplied out."""
    small, total = copy.deepcopy(model), sum(p.numel() for p in model.parameters())
    weights = _matrices(small)
    kept = 1 - (total - total / ratio) / sum(weight.numel() for weight in weights.values())
    for name, weight in weights.items():
        basis = bases[name][:, : int(kept * weight.numel() / sum(weight.shape))]
        weight.copy_(basis @ (basis.T @ weight))
    return small


def _language_model(bench: Bench, name: str) -> Iterator[Row]:
    cases = {ratio: f"{name.split('/')[1]} at ratio {ratio}" for ratio in RATIOS}
    if not (cases := {ratio: case for ratio, case in cases.items() if bench.wants(case)}):
        return
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from examples.compress_language_model import halves, log_perplexity, news

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    calibration, test = halves(AutoTokenizer.from_pretrained(name), news())
    texts = test, calibration[::6]
    with torch.no_grad():
        forward, _ = bench.once(lambda: [model(batch).logits.shape for batch in calibration])
    dense = [log_perplexity(model, text) for text in texts]
    whitening, bases = bench.once(partial(_whitened_bases, model, calibration))

    def added(network: nn.Module) -> list[float]:
        return [log_perplexity(network, t) - base for t, base in zip(texts, dense, strict=True)]

    for ratio, case in cases.items():
        work = partial(nmode.nn.compress, model, ratio=ratio, calibration=calibration)
        seconds, (small, _) = bench.once(work)
        ours, peer = added(small), added(_whitened_svd(model, bases, ratio))
        note = (
            f"{ours[0] / peer[0]:.2f} of the peer's error, and {ours[1] / peer[1]:.2f} on text of "
            f"the calibration; dense perplexity {math.exp(dense[0]):.1f}; "
            f"{seconds / forward:.1f} forward passes"
        )
        peers = {"whitened SVD": Timing(whitening, peer[0])}
        yield Row(case, Timing(seconds, ours[0]), peers, whitening / (15 * forward), note)


def _crops(count: int, size: int = 224) -> torch.Tensor:
    """Random squares of the photographs that scikit-image ships."""
    from skimage import data

    photos = [getattr(data, name)() for name in PHOTOGRAPHS]
    photos = [torch.tensor(p[0] if isinstance(p, tuple) else p).permute(2, 0, 1) for p in photos]
    crops = []
    for photo in (photos * count)[:count]:
        side = int(torch.randint(100, min(photo.shape[1:]), ()))
        top, left = (int(torch.randint(length - side + 1, ())) for length in photo.shape[1:])
        square = (photo[None, :, top : top + side, left : left + side] / 255 - 0.45) / 0.225
        crops.append(nn.functional.interpolate(square, size, mode="bilinear", antialias=True))
    return torch.cat(crops)


@torch.no_grad()
def _resnet(bench: Bench) -> Iterator[Row]:
    goals = {f"ResNet-18 at {g} {v}": {g: v} for g, v in [("ratio", 2), ("ratio", 3), ("flops", 2)]}
    if not (goals := {case: goal for case, goal in goals.items() if bench.wants(case)}):
        return
    network, calibration, test = pretrained(), _crops(128).split(8), _crops(64)
    expected = network(test)

    def judged(goal: dict) -> tuple[Timing, nn.Module, float]:
        seconds, (small, _) = bench.once(partial(nmode.nn.compress, network, **goal))
        logits = small(test)
        agreement = float((logits.argmax(1) == expected.argmax(1)).float().mean())
        return Timing(seconds, relative_error(expected, logits)), small, agreement

    for case, goal in goals.items():
        ours, small, agreement = judged({**goal, "calibration": calibration})
        note = f"same top class {agreement:.0%}"
        if "ratio" in goal:
            peer, _, agreement = judged(goal)
            note += f", and {agreement:.0%} without calibration"
            yield Row(case, ours, {"without calibration": peer}, 0, note)
            continue
        for images in (test[:1], test[:8]):
            times = bench.times(
                {"ours": partial(small, images), "dense": partial(network, images)}, 1
            )
            timing, peers = Timing(times["ours"], ours.error), {"dense": Timing(times["dense"])}
            yield Row(f"{case}, running {len(images)} x 224 x 224", timing, peers, 1.5, note)
