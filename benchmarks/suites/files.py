"""Text files beside pyttb, saved models beside NumPy, and tables beside pandas and xarray."""

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import nmode
from benchmarks.harness import Bench, Row, Timing
from nmode.io import parsers

BACKENDS = ("numpy", "torch")


def run(bench: Bench) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        if bench.name == "numpy":  # reading and tabulating do not depend on the backend
            yield from _reading(bench, Path(folder, "x.tns"))
            yield from _tables(bench)
        yield from _writing(bench, Path(folder, "x.tns"))
        yield from _models(bench, Path(folder, "model.npz"))
    yield from _plots(bench)


def _row(
    bench: Bench, case: str, ours: Callable[[], Any], peers: dict[str, Any], **fields: Any
) -> Iterator[Row]:
    if bench.wants(case):
        times = {k: Timing(t) for k, t in bench.times({"nmode": ours, **peers}, 0.15).items()}
        yield Row(case, times.pop("nmode"), times, **fields)


def _entries(count: int, shuffled: bool = False) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    cells = rng.choice(5000**3, count, replace=False)
    cells[0] = 5000**3 - 1
    coords = np.unravel_index(cells if shuffled else np.sort(cells), (5000,) * 3)
    return np.array(coords), rng.standard_normal(count)


def _reading(bench: Bench, path: Path) -> Iterator[Row]:
    import pyttb

    def sparse(count: int, shuffled: bool = False, counts: bool = False) -> None:
        coords, values = _entries(count, shuffled)
        values = np.ceil(np.abs(3 * values)) if counts else values
        x = pyttb.sptensor(coords.T, values[:, None], (5000,) * 3)
        pyttb.export_data(x, str(path), "%d" if counts else None)

    def dense() -> None:
        pyttb.export_data(pyttb.tensor(np.random.default_rng(0).random((100,) * 3)), str(path))

    peers = {"pyttb": lambda: pyttb.import_data(str(path))}
    for name, write, target in [
        ("10^6 lines, sorted", lambda: sparse(10**6), 3),
        ("10^6 lines, shuffled", lambda: sparse(10**6, shuffled=True), 3),
        ("10^6 lines, counts", lambda: sparse(10**6, counts=True), 3),
        ("10^6 lines, dense", dense, 3),
        ("10^4 lines", lambda: sparse(10**4), 1),
        ("100 lines", lambda: sparse(100), 1),
    ]:
        if bench.wants(case := f"read_tensor, {name}"):
            write()
            yield from _row(bench, case, lambda: nmode.read_tensor(path), peers, target=target)
            if target > 1:
                with mock.patch.object(parsers, "HAS_POLARS", False):
                    case += ", without Polars"
                    yield from _row(bench, case, lambda: nmode.read_tensor(path), peers)


def _writing(bench: Bench, path: Path) -> Iterator[Row]:
    import pyttb

    (coords, values), dense = _entries(10**5), np.random.default_rng(0).random((50,) * 3)
    sparse = nmode.SparseTensor(coords, bench.array(values), (5000,) * 3)
    for name, ours, theirs in [
        ("10^5 entries", sparse, pyttb.sptensor(coords.T, values[:, None], sparse.shape)),
        ("50^3 dense", bench.array(dense), pyttb.tensor(dense)),
    ]:
        yield from _row(
            bench,
            f"write_tensor, {name}",
            lambda x=ours: nmode.write_tensor(path, x),
            {"pyttb": lambda x=theirs: pyttb.export_data(x, str(path))},
        )


def _models(bench: Bench, path: Path) -> Iterator[Row]:
    plain = path.with_name("plain.npz")
    for size in (100, 100_000):
        arrays = [np.ones(16), *np.random.default_rng(0).random((3, size, 16))]
        model = nmode.CPTensor(arrays[0], arrays[1:]).to(bench.library)

        def savez(arrays: list[np.ndarray] = arrays) -> None:
            with plain.open("wb") as file:
                np.savez(file, *arrays)
                file.flush()
                os.fsync(file.fileno())

        def load() -> list[Any]:
            with np.load(plain) as archive:
                return [bench.array(array) for array in archive.values()]

        savez()
        nmode.save(path, model)
        for name, ours, peers in [
            ("save", lambda m=model: nmode.save(path, m), {"numpy.savez, fsync": savez}),
            ("load", lambda: nmode.load(path, bench.library), {"numpy.load": load}),
        ]:
            case, note = f"{name}, rank 16, 3 x {size} rows", "the baseline has the arrays alone"
            yield from _row(bench, case, ours, peers, note=note)


def _tables(bench: Bench) -> Iterator[Row]:
    import pandas as pd
    import polars as pl

    for size in (10, 100):
        rng = np.random.default_rng(0)
        i, j, k = np.unravel_index(rng.permutation(size**3), (size,) * 3)
        names = np.array([f"site {n}" for n in range(size)])
        table = pd.DataFrame({"site": names[i], "nm": 0.5 * j, "day": k, "v": rng.random(size**3)})
        modes = ["site", "nm", "day"]
        yield from _row(
            bench,
            f"from_table, {size**3} rows",
            lambda t=table, m=modes: nmode.from_table(t, m, "v"),
            {"pandas to_xarray": lambda t=table, m=modes: t.set_index(m)["v"].to_xarray()},
        )
        yield from _row(
            bench,
            f"from_table, {size**3} rows of Polars",
            partial(nmode.from_table, pl.DataFrame(table.to_dict("list")), modes, "v"),
            {"pandas to_xarray": lambda t=table, m=modes: t.set_index(m)["v"].to_xarray()},
        )
    factor, names = rng.random((10**5, 16)), np.array([f"site {n}" for n in range(10**5)], object)
    model = nmode.CPTensor(None, [factor, factor], mode_labels=[names, None])
    yield from _row(
        bench,
        "factor_table, 10^5 x 16",
        lambda: nmode.factor_table(model, 0),
        {"pandas.DataFrame": lambda: pd.DataFrame(factor, names, copy=True)},
    )


def _plots(bench: Bench) -> Iterator[Row]:
    if not bench.wants("plot.") and not bench.match.startswith("plot."):
        return
    from matplotlib import pyplot

    from nmode import plot

    def render(axes: Any) -> None:
        np.ravel(axes)[0].figure.canvas.draw()
        pyplot.close("all")

    def lines(count: int) -> None:
        size = (3.6 * count, 3)
        axes = pyplot.subplots(1, count, figsize=size, layout="constrained", squeeze=False)[1]
        for ax in axes.flat:
            ax.plot(np.eye(30, 3))
        render(axes)

    pyplot.switch_backend("agg")
    x = bench.array(np.random.default_rng(0).random((30, 30, 30)))
    cp, tucker = nmode.cp_als(x, 3, tol=0, max_iter=30), nmode.hosvd(x, 20)
    ones, selection = x > 0.5, nmode.select_rank(x[:6, :6, :6], [1, 2], starts=2)
    clustering = nmode.saboteur(ones, 3)
    for function, arguments, count in [
        (plot.factors, [cp], 3),
        (plot.convergence, [cp], 1),
        (plot.rank_choice, [selection], 2),
        (plot.spectra, [tucker], 1),
        (plot.residuals, [x, cp], 1),
        (plot.clusters, [ones, clustering], 3),
    ]:
        yield from _row(
            bench,
            f"plot.{function.__name__}",
            lambda f=function, a=arguments: render(f(*a)),
            {"matplotlib": lambda n=count: lines(n)},
            note=f"the baseline is bare lines; its panels: {count}",
        )
