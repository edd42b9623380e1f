"""HOSVD and HOOI: the whole default call against each peer's quickest way to the same error."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import nmode
from benchmarks.harness import Bench, Row, Timing, peak_bytes, relative_error

BACKENDS = ("numpy", "torch")

# A peer has the same error if it comes within this share of ours.
SAME_ERROR = 0.003
SWEEPS = (1, 2, 3, 5, 8, 13, 21, 34, 55, 89)

# Runs a peer for the number of sweeps in its first argument, and returns its core and factors.
Setting = partial[tuple[Any, Any]]


class Case(NamedTuple):
    """A tensor, of these ranks plus 1% of noise; or `flat` noise, or `fading` components."""

    shape: tuple[int, ...]
    ranks: tuple[int | None, ...]
    dtype: type = np.float64
    target: float = 1.0
    flat: bool = False
    fading: bool = False
    order: str = "C"

    def __str__(self) -> str:
        ranks = ",".join(str(rank or "-") for rank in self.ranks)
        kind = " flat" * self.flat + " fading" * self.fading + " Fortran" * (self.order == "F")
        return f"{'x'.join(map(str, self.shape))} ranks {ranks} {self.dtype.__name__}{kind}"


CASES = [
    Case((300, 250, 200), (20, 16, 12), target=3),
    Case((300, 250, 200), (20, 16, 12), np.float32, target=3),
    Case((260, 230, 210), (20, 20, 20), target=3, fading=True),
    Case((800, 600, 30), (24, 20, 8), target=3, order="F"),
    Case((80, 60, 50, 45), (10, 8, 8, 6), target=3),
    Case((80, 60, 50, 45), (10, 8, 8, 6), np.float32, target=3),
    Case((15, 15, 15), (4, 4, 4)),
    Case((60, 50, 40), (8, 8, 8), np.complex128),
    Case((40, 1, 30, 20), (5, 1, 5, 4)),
    Case((10, 9, 8, 8, 7, 6), (3, 3, 3, 3, 3, 3)),
    Case((12, 10, 8), (30, 6, 4), np.float32),  # a rank above its mode's size
    Case((30000, 20, 20), (10, 5, 5), target=3),
    Case((512, 512, 3, 3), (128, 128, None, None), np.float32, flat=True),
]


def run(bench: Bench) -> Iterator[Row]:
    """Yield the rows that `bench` wants."""
    for case in CASES:
        names = [name for name in ("hooi", "hosvd") if bench.wants(f"{name} {case}")]
        if names:
            x = tensor(bench, case)
            peers = Peers(bench, x, case.ranks)
            for name in names:
                call = partial(getattr(nmode, name), x, case.ranks)
                yield compared(bench, f"{name} {case}", call, peers, case.target)
    for name, rows in EXTRAS.items():
        if bench.wants(name):
            yield from rows(bench, name)


def tensor(bench: Bench, case: Case) -> Any:
    """The data of a case, on the backend under test."""
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Any:
        values = rng.standard_normal(shape)
        if np.issubdtype(case.dtype, np.complexfloating):
            values = values + 1j * rng.standard_normal(shape)
        return bench.array(values.astype(case.dtype))

    flip = slice(None, None, -1 if case.order == "F" else 1)
    shape, ranks = case.shape[flip], case.ranks[flip]
    if case.flat:
        return normal(*shape)
    if case.fading:
        count = 4 * max(ranks)
        weights = bench.array(np.logspace(0, -4, count, dtype=case.dtype))
        return nmode.CPTensor(weights, [normal(size, count) for size in shape]).to_dense()
    x = nmode.TuckerTensor(normal(*ranks), list(map(normal, shape, ranks))).to_dense()
    noise = bench.array(rng.random(shape, dtype=np.float32) - 0.5)
    x = x + noise * (0.01 * float(nmode.norm(x)) * math.sqrt(12 / math.prod(shape)))
    return bench.backend.xp.permute_dims(x, tuple(range(x.ndim))[flip])


def compared(
    bench: Bench, name: str, call: Callable[[], Any], peers: "Peers", target: float
) -> Row:
    """Time our call, and the peers to its error."""
    seconds, model = bench.time(call)
    error = peers.error(model.core, model.factors)
    row = Row(name, Timing(seconds, error), peers.reaching(error), target)
    if bench.name == "numpy" and peers.x.nbytes >= 10**8:
        row.note = f"peak extra memory {peak_bytes(call) / peers.x.nbytes:.2f}x"
    return row


class Peers:
    """Each peer's settings, as ladders of rising effort, with every rung timed at most once."""

    def __init__(self, bench: Bench, x: Any, ranks: Any, observed: Any = None) -> None:
        self.bench, self.x, self.ranks, self.observed = bench, x, ranks, observed
        self.timings: dict[tuple[str, int], Timing] = {}
        self.ladders = self._tensorly(bench.library, x)
        if bench.name == "numpy":
            self.ladders |= self._tensorly("torch", nmode.asarray(x, "torch"))
            if observed is None and None not in ranks and np.isrealobj(x):
                self.ladders |= self._pyttb()

    def _tensorly(self, library: str, x: Any) -> dict[str, list[Setting]]:
        import tensorly
        from tensorly.decomposition import partial_tucker

        modes = [mode for mode, rank in enumerate(self.ranks) if rank]
        mask = None
        if self.observed is not None:
            mask = nmode.asarray(self.observed, library, device=x.device, dtype=x.dtype)

        def fit(sweeps: int, **options: Any) -> tuple[Any, Any]:
            tensorly.set_backend("pytorch" if library == "torch" else library)
            ranks = [self.ranks[mode] for mode in modes]
            (core, factors), _ = partial_tucker(
                x, ranks, modes, sweeps, tol=0, random_state=0, mask=mask, **options
            )
            return core, [factors.pop(0) if rank else None for rank in self.ranks]

        starts = {"random start": {"init": "random"}, "randomized SVD": {"svd": "randomized_svd"}}
        if math.prod(x.shape) < 10**6:  # on larger tensors this start alone takes far longer
            starts |= {"SVD": {}}
        return {
            f"TensorLy on {library}, {name}": [
                partial(fit, sweeps, **options)
                for sweeps in (0,) * ("init" not in options) + SWEEPS
            ]
            for name, options in starts.items()
        }

    def _pyttb(self) -> dict[str, list[Setting]]:
        import pyttb

        data, ranks = pyttb.tensor(self.x), list(self.ranks)

        def fit(sweeps: int) -> tuple[Any, Any]:
            np.random.seed(0)  # noqa: NPY002
            if sweeps:
                model = pyttb.tucker_als(data, ranks, 0.0, sweeps, printitn=0)[0]
            else:
                model = pyttb.hosvd(data, 0.0, 0, ranks=ranks)
            return model.core.data, model.factor_matrices

        if max(data.shape) > 5000:  # it forms the Gram matrix of every mode
            return {}
        return {
            "pyttb, tucker_als": [partial(fit, n) for n in SWEEPS],
            "pyttb, hosvd": [partial(fit, 0)],
        }

    def error(self, core: Any, factors: Any) -> float:
        """The error of any library's model, from its dense reconstruction."""
        model = nmode.TuckerTensor(core, list(factors))
        fitted = model.to(self.bench.library, device=self.x.device, dtype=self.x.dtype).to_dense()
        if self.observed is not None:
            return relative_error(self.x, fitted, self.observed)
        return float(nmode.norm(self.x - fitted) / nmode.norm(self.x))

    def reaching(self, error: float) -> dict[str, Timing]:
        """For each library, the quickest setting that reaches `error`, or its closest."""
        best: dict[str, tuple[bool, float, str, Timing]] = {}
        for name in self.ladders:
            library = name.partition(",")[0]
            missed, fastest = best.get(library, (True, math.inf))[:2]
            for sweeps, timing in self._climb(name):
                short = timing.error > error * (1 + SAME_ERROR)
                label = f"{name}, {sweeps} sweep{'s' * (sweeps != 1)}"
                entry = (short, timing.error if short else timing.seconds, label, timing)
                best[library] = min(best.get(library, entry), entry)
                if not short or (not missed and timing.seconds > fastest):
                    break
        return {name: timing for _, _, name, timing in best.values()}

    def _climb(self, name: str) -> Iterable[Any]:
        for setting in self.ladders[name]:
            rung = setting.args[0]
            if (name, rung) not in self.timings:
                with warnings.catch_warnings(action="ignore"):
                    seconds, model = self.bench.once(setting)
                    if seconds < 0.4:
                        seconds = min(seconds, self.bench.once(setting)[0])
                    if seconds < 0.02:
                        seconds = self.bench.time(setting, budget=0.04)[0]
                self.timings[name, rung] = Timing(seconds, self.error(*model))
            yield rung, self.timings[name, rung]


def to_a_target(bench: Bench, name: str) -> Iterator[Row]:
    """Peers are told the ranks that we had to find."""
    if path := bench.data("dense/indian_pines.npz"):
        x = bench.array(np.load(path)["X"].astype(np.float64))
        call = partial(nmode.hooi, x, max_error=0.05)
        yield compared(bench, name, call, Peers(bench, x, call().ranks), 1)


def with_holes(bench: Bench, name: str) -> Iterator[Row]:
    """40% of the entries are hidden."""
    case = Case((60, 50, 40), (5, 5, 5))
    x, observed = tensor(bench, case), np.random.default_rng(1).random(case.shape) > 0.4
    x = x * bench.array(observed)
    call = partial(nmode.hooi, x, case.ranks, mask=bench.array(observed))
    yield compared(bench, name, call, Peers(bench, x, case.ranks, observed), 2)


def batch(bench: Bench, name: str) -> Iterator[Row]:
    """One call for many small tensors, against a loop of two TensorLy sweeps from the SVD."""
    from tensorly.decomposition import tucker

    count, looped = 256, 64
    x = tensor(bench, Case((count, 16, 16, 16), (16, 4, 4, 4)))
    seconds, model = bench.time(lambda: nmode.hooi(x, 4, batch_dims=1))
    bench.tensorly()
    loop = bench.time(lambda: [tucker(item, [4] * 3, n_iter_max=2) for item in x[:looped]])[0]
    peers = {"TensorLy loop": Timing(loop * count / looped)}
    note = f"the loop is timed on {looped} of {count} tensors"
    yield Row(name, Timing(seconds, float(np.mean(model.info.error))), peers, 2, note)


def classic(bench: Bench, name: str) -> Iterator[Row]:
    """The textbook HOSVD, which is TensorLy's start."""
    from tensorly.decomposition import tucker

    x = tensor(bench, Case((120, 100, 80), (10, 10, 10)))
    bench.tensorly()
    peer = bench.time(lambda: tucker(x, [10] * 3, n_iter_max=0))[0]
    ours = bench.time(lambda: nmode.hosvd(x, 10, sequential=False))[0]
    yield Row(name, Timing(ours), {"TensorLy": Timing(peer)}, 2)


def same_sweeps(bench: Bench, name: str) -> Iterator[Row]:
    """Equal work on a tiny tensor: the HOSVD and three sweeps, TensorLy's fewest by default."""
    from tensorly.decomposition import tucker

    x = tensor(bench, Case((15, 15, 15), (4, 4, 4)))
    bench.tensorly()
    peer = bench.time(lambda: tucker(x, [4] * 3, n_iter_max=3))[0]
    ours = bench.time(lambda: nmode.hooi(x, 4, tol=0, max_iter=3))[0]
    yield Row(name, Timing(ours), {"TensorLy": Timing(peer)})


def transform(bench: Bench, name: str) -> Iterator[Row]:
    """No peer has it, so the baseline is TensorLy's products and a pseudo-inverse."""
    tensorly = bench.tensorly()
    x = tensor(bench, Case((200, 150, 100), (10, 10, 10)))
    model = nmode.hosvd(x, 10)

    def baseline() -> Any:
        y = tensorly.tenalg.multi_mode_dot(x, list(model.factors), skip=0, transpose=True)
        return tensorly.unfold(y, 0) @ bench.backend.xp.linalg.pinv(tensorly.unfold(model.core, 0))

    peers = {"TensorLy's multi_mode_dot and pinv": Timing(bench.time(baseline)[0])}
    yield Row(name, Timing(bench.time(lambda: model.transform(x))[0]), peers)


EXTRAS = {
    "hooi Indian Pines max_error 0.05": to_a_target,
    "hooi 60x50x40 ranks 5,5,5 with holes": with_holes,
    "hooi batch of 16x16x16 ranks 4,4,4": batch,
    "hooi three sweeps 15x15x15 ranks 4,4,4": same_sweeps,
    "hosvd classic 120x100x80 ranks 10,10,10": classic,
    "TuckerTensor.transform 200x150x100 ranks 10,10,10": transform,
}
