"""Made-up data for PARAFAC2 and for coupled fits, with the factors that were planted in it."""

import numpy as np

import nmode


def _noisy(parts: list[np.ndarray], noise: float, rng: np.random.Generator) -> list[np.ndarray]:
    level = noise * np.sqrt(sum(np.sum(x**2) for x in parts) / sum(x.size for x in parts))
    return [x + level * rng.standard_normal(x.shape) for x in parts]


def _sliced(a, b, c, noise, rng):
    return _noisy([b_i * a_i @ c.T for a_i, b_i in zip(a, b, strict=True)], noise, rng), (a, b, c)


def planted_slices(count, rows, columns, rank, noise=0.1, seed=0, positive=False):
    """Slices with between `rows[0]` and `rows[1]` rows, and their factors."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(rows[0], rows[1] + 1, count)
    h = np.linalg.cholesky(0.6 * np.eye(rank) + 0.4).T
    b = [np.linalg.qr(rng.standard_normal((length, rank)))[0] @ h for length in lengths]
    a, c = rng.uniform(0.2, 1.2, (count, rank)), rng.standard_normal((columns, rank))
    return _sliced(a, b, np.abs(c) if positive else c, noise, rng)


def chromatograms(count=20, scans=80, masses=60, rank=3, noise=0.05, seed=0, jitter=0.0):
    """Overlapping peaks that shift from run to run, and by `jitter` scans against each other."""
    rng = np.random.default_rng(seed)
    width, b = scans / 16, []
    for length in scans + rng.integers(-scans // 10, scans // 10 + 1, count):
        places = scans / 2 + 1.5 * width * (np.arange(rank) - (rank - 1) / 2)
        places = places + rng.uniform(-1.5, 1.5) * width + rng.uniform(-jitter, jitter, rank)
        b.append(np.exp(-0.5 * ((np.arange(length)[:, None] - places) / width) ** 2))
    return _sliced(
        rng.uniform(0.2, 1.2, (count, rank)), b, rng.random((masses, rank)) ** 4, noise, rng
    )


def tensor_and_matrix(shape, columns, rank, noise=0.1, seed=0, cosine=0.5):
    """A tensor and a matrix of norm 1 that share their first mode, and the four factors."""
    rng = np.random.default_rng(seed)
    mix = np.linalg.cholesky((1 - cosine) * np.eye(rank) + cosine).T
    a, b, c, d = factors = [rng.standard_normal((n, rank)) @ mix for n in (*shape, columns)]
    clean = np.einsum("ir,jr,kr->ijk", a, b, c, optimize=True), a @ d.T
    noisy = [_noisy([x], noise, rng)[0] for x in clean]
    return [x / np.linalg.norm(x) for x in noisy], factors


def sparse_slices(count, rows, columns, rank, per_row=10, seed=0):
    """Counts of cells by genes: each cell has one type, whose genes it draws `per_row` times."""
    rng = np.random.default_rng(seed)
    programs, slices = rng.dirichlet(np.full(columns, 0.1), rank).cumsum(axis=1), []
    for shares in rng.dirichlet(np.full(rank, 3.0), count):
        types = rng.choice(rank, rows, p=shares).repeat(per_row)
        genes = np.ravel(programs + np.arange(rank)[:, None]).searchsorted(
            types + rng.random(len(types))
        )
        coords = np.arange(rows).repeat(per_row), genes % columns
        slices.append(nmode.SparseTensor(coords, np.ones(len(types)), (rows, columns)))
    return slices
