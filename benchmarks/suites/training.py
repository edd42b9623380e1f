"""Gradients through fits beside TensorLy, and layers and compression beside TensorLy-Torch."""

import copy
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import nn

import nmode
import nmode.nn
from benchmarks.harness import Bench, Row, Timing, relative_error
from examples.compress_resnet import pretrained, resnet18
from tests.reference import low_rank

BACKENDS = ("torch",)

FITS = [
    ("cp_als", (100, 100, 100), 10, np.float64),
    ("cp_als", (30, 30, 30, 30), 8, np.float32),
    ("cp_als", (20, 20, 20), 5, np.float64),
    ("hooi", (100, 100, 100), (10, 10, 10), np.float64),
    ("hooi", (256, 128, 3, 3), (32, 32, 3, 3), np.float32),
    ("hooi", (20, 20, 20), (5, 5, 5), np.float64),
    ("hosvd", (100, 100, 100), (10, 10, 10), np.float64),
]
# Batch, channels, image size and rank.
CONVOLUTIONS = [(16, 64, 56, 32), (16, 256, 14, 96), (4, 16, 8, 4)]


def run(bench: Bench) -> Iterator[Row]:
    bench.tensorly()
    torch.manual_seed(0)
    for rows in (_fits, _entries, _refresh, _convolutions, _linear, _from_module, _compress):
        yield from rows(bench)


def _saved_megabytes(work) -> float:
    """What autograd keeps for the backward pass."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        work()
    return sum(storages.values()) / 1e6


def _entries(bench: Bench) -> Iterator[Row]:
    if not bench.wants(case := "backward through 65,536 entries of tables with 200,000 rows"):
        return
    tables = [torch.randn(size, 64, requires_grad=True) for size in (200_000, 100, 200_000)]
    coords = torch.stack([torch.randint(len(table), (65536,)) for table in tables])

    def lookups() -> None:
        a, b, c = map(nn.functional.embedding, coords, tables)
        (a * b * c).sum(1).sum().backward()

    def ours() -> None:
        nmode.CPTensor(None, tables).entries(coords).sum().backward()

    times = bench.times({"ours": ours, "lookups": lookups}, 1)
    yield Row(case, Timing(times["ours"]), {"three lookups": Timing(times["lookups"])})


def _refresh(bench: Bench) -> Iterator[Row]:
    if not bench.wants(case := "refresh a rank-128 basis of 3072x768"):
        return
    old, change = torch.randn(2, 3072, 768) / torch.arange(1, 769).sqrt()
    x, model = old + 0.1 * change, nmode.hooi(old, (128, None))
    works = {
        "ours": partial(nmode.hooi, x, init=model, max_iter=1),
        "bare": lambda: torch.linalg.qr(x @ (x.T @ model.factors[0])),
    }
    times = bench.times(works, 1)
    yield Row(case, Timing(times["ours"]), {"bare power step": Timing(times["bare"])}, 0.5)


def _peer_fit(name: str, rank):
    import tensorly as tl
    from tensorly.decomposition import parafac, tucker

    # Random starts and svd="symeig_svd" are several times slower on these cases.
    if name == "cp_als":
        return lambda x: tl.cp_to_tensor(parafac(x, rank, n_iter_max=1000))
    sweeps = 100 if name == "hooi" else 0
    return lambda x: tl.tucker_to_tensor(tucker(x, rank, n_iter_max=sweeps))


def _through_fit(bench: Bench, x, reconstruct) -> Timing:
    probe = torch.randn_like(x)

    def work():
        fitted = reconstruct(x)
        torch.autograd.grad(fitted, x, probe)
        return fitted

    seconds, fitted = bench.time(work)
    return Timing(seconds, relative_error(x, fitted))


def _fit_row(bench: Bench, case: str, name: str, data: np.ndarray, rank) -> Row:
    x, fit = bench.array(np.ascontiguousarray(data)).requires_grad_(), getattr(nmode, name)
    ours = _through_fit(bench, x, lambda x: fit(x, rank).to_dense())
    peers = {"tensorly": _through_fit(bench, x, _peer_fit(name, rank))}
    if name == "hosvd":
        return Row(case, ours, peers, target=2)
    kept = [_saved_megabytes(partial(fit, x, rank, tol=0, max_iter=n)) for n in (2, 20)]
    note = "graph holds {:.2f} MB after 2 sweeps, {:.2f} MB after 20".format(*kept)
    return Row(case, ours, peers, target=5, note=note)


def _fits(bench: Bench) -> Iterator[Row]:
    for name, shape, rank, dtype in FITS:
        case = f"backward through {name} {'x'.join(map(str, shape))} {dtype.__name__}"
        if bench.wants(case):
            data = low_rank(np.random.default_rng(0), shape, np.max(rank), 0.2, dtype)
            yield _fit_row(bench, case, name, data, rank)
    for name, source, rank in [("cp_als", "amino", 3), ("hooi", "indian_pines", (20, 20, 10))]:
        case = f"backward through {name} {source}"
        if bench.wants(case) and (path := bench.data(f"dense/{source}.npz")):
            yield _fit_row(bench, case, name, np.load(path)["X"].astype(np.float64), rank)


def _layer_row(bench: Bench, case: str, x, ours: nn.Module, peers: dict[str, nn.Module]) -> Row:
    """The layers call the same kernels, so they take turns, and each keeps its best time."""
    probe, layers = torch.randn_like(ours(x)), {"nmode": ours, **peers}
    best = dict.fromkeys(layers, np.inf)
    for name, layer in list(layers.items()) * 8:
        inputs = [x, *layer.parameters()]
        seconds, _ = bench.time(lambda f=layer, i=inputs: torch.autograd.grad(f(x), i, probe), 0.02)
        best[name] = min(best[name], seconds)
    return Row(case, Timing(best.pop("nmode")), {name: Timing(t) for name, t in best.items()})


def _convolutions(bench: Bench) -> Iterator[Row]:
    from tltorch import FactorizedConv

    for batch, channels, size, rank in CONVOLUTIONS:
        for kind, peer_kind, peer_rank, ways in [
            (nmode.nn.TuckerConv, "tucker", (rank, rank, 3, 3), ["factorized", "reconstructed"]),
            (nmode.nn.CPConv, "cp", rank, ["factorized", "mobilenet", "reconstructed"]),
        ]:
            case = f"layer {kind.__name__} rank {rank} on {batch}x{channels}x{size}x{size}"
            if not bench.wants(case):
                continue
            sizes, options = (channels, channels, (3, 3)), {"padding": 1, "bias": True}
            peer = partial(
                FactorizedConv, *sizes, factorization=peer_kind, rank=peer_rank, **options
            )
            peers = {f"tltorch {way}": peer(implementation=way) for way in ways}
            for layer in peers.values():
                layer.reset_parameters()
            x = torch.randn(batch, channels, size, size, requires_grad=True)
            yield _layer_row(bench, case, x, kind(*sizes, rank, **options), peers)


def _linear(bench: Bench) -> Iterator[Row]:
    from tltorch import FactorizedLinear

    for batch, features, rank in [(512, 1024, 128), (8, 64, 8)]:
        if bench.wants(case := f"layer LowRankLinear rank {rank} on {batch}x{features}"):
            # Its "factorized" implementation would need batch * features^2 * rank entries here.
            peer = FactorizedLinear(
                (features,), (features,), rank=rank, implementation="reconstructed"
            )
            x = torch.randn(batch, features, requires_grad=True)
            layer = nmode.nn.LowRankLinear(features, features, rank)
            yield _layer_row(bench, case, x, layer, {"tltorch reconstructed": peer})


def _peer_layer(dense: nn.Module, ranks, factorization: str = "tucker", **options) -> nn.Module:
    from tltorch import FactorizedConv, FactorizedLinear

    settings = {"factorization": factorization, "decomposition_kwargs": options}
    if isinstance(dense, nn.Linear):
        sizes = {"in_tensorized_features": (dense.in_features,)}
        sizes["out_tensorized_features"] = (dense.out_features,)
        return FactorizedLinear.from_linear(dense, ranks, False, **sizes, **settings)
    return FactorizedConv.from_conv(dense, ranks, **settings)


def _weight_error(dense: nn.Module, layer: nn.Module) -> float:
    weight = layer.weight if torch.is_tensor(layer.weight) else layer.weight.to_tensor()
    return relative_error(dense.weight, weight.reshape(dense.weight.shape))


def _from_module(bench: Bench) -> Iterator[Row]:
    for kind, name, rank, peer_rank, peer_kind in [
        (nmode.nn.TuckerConv, "layer3.1.conv1", 96, (96, 96, 3, 3), "tucker"),
        (nmode.nn.CPConv, "layer1.1.conv1", 32, 32, "cp"),
        (nmode.nn.LowRankLinear, "fc", 128, (128, 128), "tucker"),
    ]:
        if bench.wants(case := f"{kind.__name__}.from_module of ResNet-18 {name}, rank {rank}"):
            dense = pretrained().get_submodule(name)
            work = {
                "nmode": partial(kind.from_module, dense, rank),
                "tltorch": partial(_peer_layer, dense, peer_rank, peer_kind),
            }
            runs = {key: bench.time(call, 0.1) for key, call in work.items()}
            timings = {key: Timing(t, _weight_error(dense, new)) for key, (t, new) in runs.items()}
            yield Row(case, timings.pop("nmode"), timings, target=2)


def _compress(bench: Bench) -> Iterator[Row]:
    if not bench.wants("compress ResNet-18, load_compressed"):
        return
    network = pretrained()
    seconds, (small, report) = bench.time(lambda: nmode.nn.compress(network, ratio=3), 0.1)
    rows = [row for row in report if row.ranks]
    layers = [network.get_submodule(row.name) for row in rows]
    error = float(np.mean([row.error for row in rows]))

    def peer_layers() -> list[nn.Module]:
        copy.deepcopy(network)
        return [
            _peer_layer(dense, _all_ranks(dense, row.ranks))
            for dense, row in zip(layers, rows, strict=True)
        ]

    peer_seconds, new = bench.once(peer_layers)
    peers = {"tltorch": Timing(peer_seconds, float(np.mean(list(map(_weight_error, layers, new)))))}
    note = "errors are means over layers; the peer is given the ranks"
    yield Row("compress ResNet-18, choosing ranks", Timing(seconds, error), peers, 5, note)

    ranks = {row.name: row.ranks for row in rows}
    seconds, (_, report) = bench.time(lambda: nmode.nn.compress(network, ranks=ranks), 0.1)
    error = float(np.mean([row.error for row in report if row.ranks]))
    yield Row("compress ResNet-18 at given ranks", Timing(seconds, error), peers, 5, note)

    fresh, state = resnet18(), small.state_dict()
    loading = Timing(bench.time(lambda: nmode.nn.load_compressed(fresh, state))[0])
    yield Row("load_compressed ResNet-18", loading, {"compressing again": Timing(seconds)})


def _all_ranks(dense: nn.Module, ranks) -> tuple[int, ...]:
    if isinstance(dense, nn.Linear):
        return ranks[0], ranks[0]
    outputs, inputs, *kernel = dense.weight.shape
    return ranks[0] or outputs, ranks[1] or inputs, *kernel
