"""Boolean fits and models. The error of a fit is its mismatches over the data's ones.

No installable package clusters Boolean tensors, so the baselines are the published algorithm in
benchmarks/popcount.py and plain NumPy. The published algorithm does not refine, so it stops at a
higher error than the default. The rows with refine=False compare the same algorithm.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

import nmode
from benchmarks import popcount
from benchmarks.harness import Bench, Row, Timing, peak_bytes
from benchmarks.problems import name
from examples.knowledge_graph import read_graph
from nmode_backends.kernels import bits, numpy_sparse

BACKENDS = ("numpy", "torch")


def planted(shape, k, density=0.05, noise=0.1):
    """k clusters of slices, with a share of the ones removed and as many added; and the truth."""
    rng = np.random.default_rng(0)
    a, b = (rng.random((size, k)) < density**0.5 for size in shape[:2])
    labels = rng.permutation(np.arange(shape[2]) % k)
    clean = np.ascontiguousarray(a[:, None, labels] & b[None, :, labels])
    draws = rng.random(shape, dtype=np.float32)
    return np.where(clean, draws > noise, draws < noise * density / (1 - density)), clean


def fitted(bench: Bench, fit) -> tuple[Timing, nmode.BooleanCP]:
    seconds, model = bench.time(fit)
    return Timing(seconds, model.info.mismatches / model.info.ones), model


def sampling(bench: Bench, x, k, remember=False) -> dict[str, Timing]:
    popcount.saboteur(x, k, samples=1)  # compiles
    seconds, mismatches = bench.time(lambda: popcount.saboteur(x, k, remember=remember))
    label = "popcount, each slice fitted once" if remember else "popcount"
    return {label: Timing(seconds, mismatches / np.count_nonzero(x))}


def planted_rows(bench: Bench) -> Iterator[Row]:
    for shape, k, variant, target in [
        ((700, 500, 50), 7, "", 2),
        ((600, 650, 45), 9, "", 2),
        ((700, 500, 50), 7, ", refine=False", 1),
        ((700, 500, 50), 7, ", Fortran order", 1),
        ((2000, 1500, 60), 7, "", 1),
        ((20, 20000, 20), 4, "", 1),
        ((20, 20000, 20), 4, ", refine=False", 1),
        ((40, 30, 3000), 7, "", 1),
        ((40, 30, 3000), 7, ", refine=False", 1),
        ((15, 15, 15), 3, "", 1),
        ((15, 15, 15), 3, ", refine=False", 1),
        ((100, 90, 80), 10, "", 1),
    ]:
        if bench.wants(case := f"saboteur, planted {name(shape)}, k = {k}{variant}"):
            x, clean = planted(shape, k, 0.05 if min(shape[:2]) > 100 else 0.2)
            x = np.asfortranarray(x) if "Fortran" in variant else x
            data, refine = bench.array(x), "refine" not in variant
            ours, model = fitted(
                bench, lambda d=data, k=k, r=refine: nmode.saboteur(d, k, refine=r)
            )
            found = np.array_equal(nmode.asarray(model.to_dense(), "numpy"), clean)
            note = "recovers the planted model" if found else "not the planted model"
            yield Row(case, ours, sampling(bench, x, k, remember=not refine), target, note)


def graph_rows(bench: Bench) -> Iterator[Row]:
    for graph, file, k, mode in [
        ("Nations", "nations.tsv", 10, "relation"),
        ("UMLS", "umls.tsv", 10, "relation"),
        ("FB15k-237", "fb15k237.tsv.gz", 20, "relation"),
        ("CoDEx-M", "codex_m.tsv.gz", 20, "relation"),
        ("WN18RR", "wn18rr.tsv.gz", 11, "relation"),  # it has only 11
        ("WN18RR", "wn18rr.tsv.gz", 20, "subject"),
    ]:
        for fit in (nmode.saboteur, nmode.boolean_cp)[: 1 + (mode == "relation")]:
            case = f"{fit.__name__}, {graph} by {mode}, k = {k}"
            if bench.wants(case) and (path := bench.data(f"binary/{file}")):
                x = read_graph(path).to(bench.library)

                def work(fit=fit, x=x, k=k, mode=mode):
                    return fit(x, k, mode=mode)

                ours, model = fitted(bench, work)
                note = f"{model.info.mismatches:,} mismatches, {model.info.ones:,} ones"
                if bench.library == "numpy":
                    note += f", peak {peak_bytes(work) / 1e6:.0f} MB"
                yield Row(case, ours, note=note)


def planted_tucker(seed, members=0.2, ones=0.25):
    """100^3 cells at ranks from 4 to 8, with 3% flipped; the ranks; and the number of flips.

    With `members=0` the groups are disjoint. A model that is over 90% ones is drawn again.
    """
    rng, clean = np.random.default_rng(seed), np.ones(1)

    def factor(rank):
        if members:
            return rng.random((100, rank)) < members
        return np.eye(rank, dtype=bool)[rng.integers(rank, size=100)]

    while clean.mean() > 0.9:
        ranks = rng.integers(4, 9, 3)
        clean = nmode.BooleanTucker(rng.random(ranks) < ones, [*map(factor, ranks)]).to_dense()
    flips = rng.random(clean.shape) < 0.03
    return clean ^ flips, ranks, flips.sum()


def tucker_rows(bench: Bench) -> Iterator[Row]:
    """The baseline is boolean_cp, which is faster and has more mismatches."""
    light = [(0, 0.3), (0.1, 0.1), (0.2, 0.1), (0.2, 0.25), (0.4, 0.1), (0.4, 0.25)]
    for members, ones in [*light, (0.1, 0.5), (0.2, 0.5), (0.3, 0.5), (0.4, 0.5)]:
        groups = f"factors {members:.0%} full" if members else "disjoint groups"
        case = f"boolean_tucker, planted 100^3, {groups}, core {ones:.0%} full"
        if bench.wants(case):
            times, found = [], 0
            for x, ranks, flips in (planted_tucker(100 + n, members, ones) for n in range(10)):
                seconds, model = bench.once(partial(nmode.boolean_tucker, bench.array(x), ranks))
                times.append(seconds)
                found += model.info.mismatches <= flips
            yield Row(case, Timing(np.median(times)), note=f"{found} of 10 reach the planted count")
    for graph, file, rank, target in [
        ("Nations", "nations.tsv", 10, 0),
        ("UMLS", "umls.tsv", 10, 0),
        ("FB15k-237", "fb15k237.tsv.gz", 20, 1 / 5),
    ]:
        case = f"boolean_tucker, {graph}, ranks {rank}"
        if bench.wants(case) and (path := bench.data(f"binary/{file}")):
            x = read_graph(path).to(bench.library)
            baseline, cp = fitted(bench, partial(nmode.boolean_cp, x, rank))
            ours, model = fitted(bench, work := partial(nmode.boolean_tucker, x, rank))
            note = f"{model.info.mismatches:,} mismatches against {cp.info.mismatches:,}"
            if bench.library == "numpy":
                note += f", peak {peak_bytes(work) / 1e6:.0f} MB"
            yield Row(case, ours, {"boolean_cp": baseline}, target, note)


def hole_rows(bench: Bench) -> Iterator[Row]:
    """The baseline is the same fit without holes, and may be 2.5 times as fast."""
    rng = np.random.default_rng(1)

    def row(case, whole, holed, clean=None):
        baseline, (ours, model) = fitted(bench, whole)[0], fitted(bench, holed)
        found = clean is not None and np.array_equal(model.to("numpy").to_dense(), clean)
        note = "recovers the planted model" * found
        return Row(case, ours, {"without holes": baseline}, 1 / 2.5, note)

    for shape, k, density in [((700, 500, 50), 7, 0.05), ((100, 90, 80), 10, 0.2)]:
        for hidden in (0.1, 0.6):
            if bench.wants(case := f"saboteur, planted {name(shape)}, {hidden:.0%} hidden"):
                x, clean = planted(shape, k, density)
                fit = partial(nmode.saboteur, bench.array(x), k)
                mask = bench.array(rng.random(shape) > hidden)
                yield row(case, fit, partial(fit, mask=mask), clean)
    case = "saboteur, FB15k-237, 10% of the facts hidden"
    if bench.wants(case) and (path := bench.data("binary/fb15k237.tsv.gz")):
        x = read_graph(path)
        holed = nmode.SparseTensor(x.coords, np.where(rng.random(x.nnz) < 0.1, np.nan, 1), x.shape)
        yield row(case, *(partial(nmode.saboteur, y.to(bench.library), 20) for y in (x, holed)))


def growth_rows(bench: Bench) -> Iterator[Row]:
    """The cost of sparse data follows its ones, not its cells."""
    rng = np.random.default_rng(0)
    for entries, shape in [
        (10**5, (10**4, 10**4, 100)),
        (10**5, (10**6, 10**6, 100)),
        (10**6, (10**6, 10**6, 100)),
        (10**4, (1000, 1000, 10**6)),  # nearly all slices are empty
    ]:
        if bench.wants(case := f"saboteur, {entries:,} skewed entries in {name(shape)}, k = 20"):
            coords = np.stack([(size ** rng.random(entries)).astype(int) - 1 for size in shape])
            x = nmode.SparseTensor(coords, bench.array(np.ones(entries, bool)), shape)
            yield Row(case, fitted(bench, lambda x=x: nmode.saboteur(x, 20))[0])


def other_fit_rows(bench: Bench) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    if bench.wants(case := "boolean_rank_one, planted 3000x2000"):
        matrix = planted((3000, 2000, 1), 1)[0][..., 0]
        data = bench.array(matrix)
        popcount.rank_one(matrix[:2])
        peer = Timing(bench.time(lambda: popcount.rank_one(matrix))[0])
        yield Row(
            case, Timing(bench.time(lambda: nmode.boolean_rank_one(data))[0]), {"popcount": peer}
        )
    if bench.wants(case := "boolean_rank_one, random 100x80, eps = 0.12"):
        data = bench.array(rng.random((100, 80)) < 0.5)
        yield Row(case, Timing(bench.time(lambda: nmode.boolean_rank_one(data, eps=0.12))[0]))
    rows = (rng.random((10, 500)) < 0.3)[np.arange(5000) % 10] ^ (rng.random((5000, 500)) < 0.1)
    data, columns = bench.array(rows), np.ascontiguousarray(rows.T[None])
    if bench.wants(case := "hypercube_segmentation, planted 5000x500, k = 10"):
        ours, _ = fitted(bench, lambda: nmode.hypercube_segmentation(data, 10))
        yield Row(case, ours, sampling(bench, columns, 10))
    if bench.wants(case := "saboteur, planted 5000x500, k = 10, refine=False"):
        ours, _ = fitted(bench, lambda: nmode.saboteur(data, 10, mode=0, refine=False))
        yield Row(case, ours, sampling(bench, columns, 10, remember=True))
    if bench.wants(case := "saboteur, planted 700x500x50, k = mdl"):
        data = bench.array(planted((700, 500, 50), 7)[0])
        ours, model = fitted(bench, lambda: nmode.saboteur(data, "mdl"))
        yield Row(case, ours, note=f"chooses k = {model.rank} of 7 planted")
    if bench.wants(case := "boolean_cp, planted 100x90x80, rank 10"):
        yield overlapping_row(bench, case, rng)


def overlapping_row(bench: Bench, case: str, rng) -> Row:
    from tensorly.decomposition import non_negative_parafac_hals

    x = nmode.BooleanCP([rng.random((size, 10)) < 0.2 for size in (100, 90, 80)]).to_dense()
    x ^= rng.random(x.shape) < 0.01
    data, numbers, tensorly = bench.array(x), bench.array(x.astype("f")), bench.tensorly()
    seconds, cp = bench.time(lambda: non_negative_parafac_hals(numbers, 10, tol=1e-4))
    rounded = nmode.asarray(tensorly.cp_to_tensor(cp), "numpy") > 0.5
    peer = Timing(seconds, np.sum(rounded != x) / np.sum(x))
    ours, _ = fitted(bench, lambda: nmode.boolean_cp(data, 10))
    return Row(case, ours, {"TensorLy non-negative CP, rounded": peer})


def model_rows(bench: Bench) -> Iterator[Row]:
    cases = ["to_dense", "entries", "norm", "inner", "predict"]
    if not any(bench.wants(f"Boolean model {case}") for case in cases):
        return
    x, _ = planted((700, 500, 50), 7)
    data = bench.array(x)
    clustering = nmode.saboteur(data, 7)
    model = nmode.BooleanCP(clustering.factors)
    a, b, c = model.to("numpy").factors
    i, j, s = coords = np.random.default_rng(0).integers(50, size=(3, 10**5))

    def built():
        pairs = (b[:, None] & c).reshape(-1, 7)
        return (a.astype("f") @ pairs.T.astype("f") > 0).reshape(x.shape)

    def nearest():
        blocks = (a[:, None] & b).reshape(-1, 7).astype("f")
        return (2 * blocks.T @ x.reshape(-1, 50).astype("f") - blocks.sum(0)[:, None]).argmax(0)

    works = [
        (model.to_dense, built),
        (lambda: model.entries(coords), lambda: (a[i] & b[j] & c[s]).any(axis=1)),
        (lambda: nmode.norm(model), lambda: np.count_nonzero(built()) ** 0.5),
        (lambda: nmode.inner(model, data), lambda: np.count_nonzero(built() & x)),
        (lambda: clustering.predict(data), nearest),
    ]
    for case, (ours, plain) in zip(cases, works, strict=True):
        if bench.wants(case := f"Boolean model {case}, 700x500x50, rank 7"):
            yield Row(case, Timing(bench.time(ours)[0]), {"NumPy": Timing(bench.time(plain)[0])})


def run(bench: Bench) -> Iterator[Row]:
    bits.LOOPS.spent = numpy_sparse.LOOPS.spent = math.inf
    nmode.saboteur(planted((100, 90, 80), 3)[0], 3)  # compiles, as the baseline is allowed to
    for rows in (
        planted_rows,
        graph_rows,
        tucker_rows,
        hole_rows,
        growth_rows,
        other_fit_rows,
        model_rows,
    ):
        yield from rows(bench)
