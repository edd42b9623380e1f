"""Blocks that live wherever Dask's active scheduler puts them."""

import math
import uuid
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import dask.array
from dask.base import get_scheduler, is_dask_collection, optimize
from dask.callbacks import Callback
from dask.core import flatten
from dask.task_spec import DataNode, List, Task, TaskRef

from nmode.operands.chunked.blocks import Blocks, Job, Region, Report, Terms, added, extent, grid
from nmode.operands.chunked.storage import read

# The most results that one task adds, or that come back to the client.
_FAN_IN = 16

Graph = Mapping[Any, Any]


class DaskBlocks(Blocks):
    """Each pass is one task for each block and a tree of sums, on top of a fixed graph.

    No pass refers to an earlier one. So graphs do not grow, and what a lost worker held can be
    computed again from the data alone.

    Args:
        graph: The tasks that produce the blocks.
        sources: For each region, what its task takes from `graph`: a reference or a list of them.
        get: The scheduler.
    """

    def __init__(self, regions: list[Region], graph: Graph, sources: list[Any], get: Any) -> None:
        self.regions, self._graph, self._sources, self._get = regions, graph, sources, get
        self._client = getattr(get, "__self__", None)  # only a cluster's `get` is a method

    @property
    def processes(self) -> int:
        return max(len(self._client.nthreads()), 1) if self._client else 1

    def add_up(self, job: Job, report: Report) -> Terms:
        tasks = self._tasks(job)
        keys = list(tasks)
        while len(keys) > _FAN_IN:
            starts = range(0, len(keys), _FAN_IN)
            sums = _named("sum", [(added, _refs(keys[at : at + _FAN_IN])) for at in starts])
            tasks, keys = tasks | sums, list(sums)
        results = self._run(tasks, keys, report)
        return added(self._gathered(results, report) if self._client else results)

    def keep(self, job: Job, report: Report) -> "DaskBlocks":
        tasks = self._tasks(job)
        held = dict(zip(tasks, self._run(tasks, list(tasks), report), strict=True))
        if not self._client:  # so that Dask does not search the values for keys
            held = {key: DataNode(key, value) for key, value in held.items()}
        return DaskBlocks(self.regions, held, [TaskRef(key) for key in held], self._get)

    def _tasks(self, job: Job) -> dict[Any, Any]:
        pairs = zip(self.regions, self._sources, strict=True)
        return _named("block", [(job(region), source) for region, source in pairs])

    def _run(self, tasks: Graph, keys: list[Any], report: Report) -> Any:
        """The values of `keys`, or on a cluster their futures."""
        graph, waiting = {**self._graph, **tasks}, set(tasks)
        if self._client:
            return self._get(graph, keys, sync=False)

        def after_task(key: Any, *state: Any) -> None:
            waiting.discard(key)
            report(1 - len(waiting) / len(tasks))

        return self._get(graph, keys, callbacks=[*Callback.active, (*[None] * 3, after_task, None)])

    def _gathered(self, futures: list[Any], report: Report) -> Any:
        from distributed import as_completed

        for done, future in enumerate(as_completed(futures, loop=self._client.loop), 1):
            if future.status == "error":  # `gather` raises it, without waiting for the rest
                break
            report(done / len(futures))
        return self._client.gather(futures)


def dask_blocks(arrays: Sequence[Any], whole: int | None = None) -> DaskBlocks:
    """The blocks of a Dask array, each in a list with the same region of the other `arrays`.

    Args:
        whole: An axis that every block must span. Dask then moves data between its workers.
    """
    x, *others = arrays
    if whole is not None:
        x = x.rechunk({axis: -1 if axis == whole else "auto" for axis in range(x.ndim)})
    aligned = optimize(x, *(_chunked_as(other, x.chunks) for other in others))
    graph = {key: task for array in aligned for key, task in array.__dask_graph__().items()}
    keys = zip(*(flatten(array.__dask_keys__()) for array in aligned), strict=True)
    sources = [_refs(group) for group in keys]
    regions = grid(x.chunks)
    used = [n for n, region in enumerate(regions) if math.prod(extent(region))] or [0]
    get = get_scheduler(collections=[x])
    return DaskBlocks([regions[n] for n in used], graph, [sources[n] for n in used], get)


def _chunked_as(array: Any, chunks: Any) -> Any:
    if is_dask_collection(array):
        return array.rechunk(chunks)
    if hasattr(array, "chunks"):
        return dask.array.from_array(array, chunks, name=False)
    # `from_array` would copy an array in memory or a memory map, and send it with every pass.
    name, indices = _name("piece"), product(*(range(len(sizes)) for sizes in chunks))
    views = {
        (name, *at): read(array, region) for at, region in zip(indices, grid(chunks), strict=True)
    }
    return dask.array.Array(views, name, chunks, dtype=bool).persist()


def _name(kind: str) -> str:
    return f"nmode-{kind}-{uuid.uuid4().hex}"


def _refs(keys: Iterable[Any]) -> Any:
    return List(*map(TaskRef, keys))


def _named(kind: str, calls: list[Any]) -> dict[Any, Any]:
    name = _name(kind)
    return {(name, n): Task((name, n), *call) for n, call in enumerate(calls)}
