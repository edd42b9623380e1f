"""The training examples, at sizes that need no download."""

import torch

from examples import compress_resnet, low_rank_penalty


def test_the_penalty_makes_a_weight_factorize_without_loss():
    plain, penalized = low_rank_penalty.main(100).values()
    error, dense, factorized = penalized
    assert error < plain[0] / 3
    assert factorized > max(0.8, dense - 0.02, plain[2])


def test_fine_tuning_brings_a_compressed_resnet_closer_to_the_original():
    torch.manual_seed(0)
    original, compressed, tuned = compress_resnet.main(compress_resnet.resnet18(16), 8, 32)
    assert compressed["parameters"] <= original["parameters"] / 2
    assert original["distance"] == 0 < tuned["distance"] < compressed["distance"]
