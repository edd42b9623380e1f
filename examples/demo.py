"""Fit CP and Tucker models to real measurements, and cluster a binary tensor.

The data sets ship with TensorLy: a COVID-19 serology study (Tan et al. 2021, Zohar et al. 2020)
and the Indian Pines hyperspectral image (Baumgardner, Biehl and Landgrebe 2015, CC BY 3.0).
"""

import time

import numpy as np
from tensorly import datasets

import nmode


def timed(fit, *arguments, **options):
    began = time.perf_counter()
    return fit(*arguments, **options), time.perf_counter() - began


def main():
    serology = np.asarray(datasets.load_covid19_serology().tensor)
    cp, seconds = timed(nmode.cp_als, serology, 2)
    compression = serology.size / sum(factor.size for factor in cp.factors)
    print(
        f"CP of serology {serology.shape} at rank {cp.rank}: error {cp.info.error:.4f}, "
        f"{compression:.0f}x smaller, {seconds:.3f} s"
    )

    pines = np.asarray(datasets.load_indian_pines().tensor)
    tucker, seconds = timed(nmode.hooi, pines, max_error=0.05)
    print(
        f"Tucker of Indian Pines {pines.shape} at ranks {tucker.ranks}: error "
        f"{tucker.info.error:.4f}, {tucker.compression_ratio:.0f}x smaller, {seconds:.3f} s"
    )

    # Sixty slices, each one of four blocks, with 1% of the cells flipped.
    rng = np.random.default_rng(0)
    rows, columns, kinds = rng.random((300, 4)) < 0.3, rng.random((200, 4)) < 0.3, np.arange(60) % 4
    flipped = rng.random((300, 200, 60)) < 0.01
    binary = (rows[:, None, kinds] & columns[None, :, kinds]) ^ flipped
    clustering, seconds = timed(nmode.saboteur, binary, 4)
    print(
        f"Clustering of a binary tensor {binary.shape}: {clustering.info.mismatches:,} mismatches "
        f"({flipped.sum():,} cells were flipped) for {clustering.info.ones:,} ones, {seconds:.3f} s"
    )
    return cp, tucker, clustering


if __name__ == "__main__":
    main()
