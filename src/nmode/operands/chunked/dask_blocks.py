"""Blocks that live wherever Dask's active scheduler puts them."""

import math
import pickle
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import call
from typing import Any

import dask.array
from dask.base import get_scheduler, is_dask_collection, optimize, persist
from dask.callbacks import Callback
from dask.core import flatten
from dask.delayed import delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef

from nmode.operands.chunked.blocks import (
    Blocks,
    Job,
    Region,
    Report,
    Tiles,
    added,
    checked,
    extent,
    grid,
    read,
)

# The most results that one task adds, or that come back to the client.
_FAN_IN = 16
# The most entries of the blocks that share a task.
_BUNDLE_ENTRIES = 2**27

Graph = Mapping[Any, Any]
# The regions of one task, and a reference to the list of their blocks.
Bundle = tuple[list[Region], Any]


class DaskBlocks(Blocks):
    """Each pass is a layer of tasks and a tree of sums, on top of a fixed graph.

    No pass refers to an earlier one. So graphs do not grow, and what a lost worker held can be
    computed again from the data alone.

    Args:
        graph: The tasks that produce the blocks.
        bundles: Tells, before each pass, which blocks share a task.
        get: The scheduler.
        pending: The keys that `keep` has added to the graph. To spare a trip to the scheduler,
            they are computed with the first pass that uses them, and held from then on.
    """

    def __init__(
        self,
        regions: list[Region],
        graph: Graph,
        bundles: Callable[[], list[Bundle]],
        get: Any,
        pending: Sequence[Any] = (),
    ) -> None:
        self.regions, self._graph, self._bundles, self._get = regions, graph, bundles, get
        self._client, self._pending = _client_of(get), pending
        self._last_trip: list[Any] = []

    @property
    def processes(self) -> int:
        return max(len(self._client.nthreads()), 1) if self._client else 1

    def release(self) -> None:
        self._last_trip.clear()

    def keep(self, job: Job, report: Report) -> "DaskBlocks":
        bundles = self._bundles()
        tasks = _tasks(_results, job, bundles)
        refs = [(regions, TaskRef(key)) for (regions, _), key in zip(bundles, tasks, strict=True)]
        kept = DaskBlocks(
            self.regions, _on_top(self._graph, tasks), lambda: refs, self._get, [*tasks]
        )
        kept._last_trip = self._last_trip
        return kept

    def _added_tiles(self, job: Job, report: Report) -> Tiles:
        tasks = _tasks(_added_results, job, self._bundles())
        keys = list(tasks)
        while len(keys) > _FAN_IN:
            starts = range(0, len(keys), _FAN_IN)
            sums = _named("sum", [(added, _refs(keys[at : at + _FAN_IN])) for at in starts])
            tasks, keys = tasks | sums, list(sums)
        results, held = self._run(tasks, [keys, list(self._pending)], report)
        if held:  # as a DataNode, a value is not searched for keys
            pairs = zip(self._pending, held, strict=True)
            self._graph = {k: value if self._client else DataNode(k, value) for k, value in pairs}
            self._pending = ()
        if not self._client:
            return added(results)
        # The client sends one batch in 10 ms, so freeing old futures first would delay this trip.
        self._last_trip[:] = results, self._graph
        return added(self._gathered(results, report))

    def _run(self, tasks: Graph, keys: list[Any], report: Report) -> Any:
        """The values of `keys`, or on a cluster their futures."""
        graph = _on_top(self._graph, tasks)
        if self._client:
            return self._get(graph, keys, sync=False)
        waiting = {*tasks, *self._pending}
        count = len(waiting)

        def after_task(key: Any, *state: Any) -> None:
            waiting.discard(key)
            report(1 - len(waiting) / count)

        return self._get(graph, keys, callbacks=[*Callback.active, (*[None] * 3, after_task, None)])

    def _gathered(self, futures: list[Any], report: Report) -> Any:
        from distributed import as_completed

        finished = as_completed(futures, loop=self._client.loop)  # type: ignore[no-untyped-call]
        for done, future in enumerate(finished, 1):
            if future.status == "error":  # `gather` raises it, without waiting for the rest
                break
            report(done / len(futures))
        return self._client.gather(futures)


def dask_blocks(x: Any, others: Sequence[Any]) -> DaskBlocks:
    """The blocks of a Dask array, each in a list with the same region of the `others`."""
    get = get_scheduler(collections=[x])
    client, regions = _client_of(get), grid(x.chunks)
    sources = [x, *(_chunked_as(other, x.chunks, client) for other in others)]
    arrays = [source for source in sources if not isinstance(source, list)]
    pieces = [piece for source in sources if isinstance(source, list) for piece in source]
    graph, array_keys = _graph_of(arrays)
    graph = _on_top(graph, _merged(pieces)) if pieces else graph
    keys = [[p.key for p in s] if isinstance(s, list) else array_keys.pop(0) for s in sources]
    blocks = list(zip(regions, zip(*keys, strict=True), strict=True))
    blocks = [block for block in blocks if math.prod(extent(block[0]))] or blocks[:1]
    futures = client.futures_of(arrays + pieces) if client else []  # this keeps their data alive
    bundles = partial(_bundles, blocks, client, futures)
    return DaskBlocks([region for region, _ in blocks], graph, bundles, get)


def _graph_of(arrays: Sequence[Any]) -> tuple[Graph, list[Iterable[Any]]]:
    """The tasks of the arrays, and for each the keys of its blocks."""
    graphs = [array.__dask_graph__() for array in arrays]
    if not all(isinstance(graph, HighLevelGraph) for graph in graphs):  # Dask's query planning
        graph = _merged(arrays)
    elif not any(layer.annotations for graph in graphs for layer in graph.layers.values()):
        graph = _merged(arrays := optimize(*arrays))
    else:  # annotations belong to layers, which fusing would drop
        graph = HighLevelGraph.merge(*graphs)
    return graph, [flatten(array.__dask_keys__()) for array in arrays]


def _merged(collections: Iterable[Any]) -> Graph:
    return {key: task for each in collections for key, task in each.__dask_graph__().items()}


def _on_top(graph: Graph, tasks: Graph) -> Graph:
    if not isinstance(graph, HighLevelGraph):
        return {**graph, **tasks}
    name, below = _name("pass"), set(graph.layers)
    return HighLevelGraph({**graph.layers, name: tasks}, {**graph.dependencies, name: below})


def _bundles(blocks: list[tuple[Region, Any]], client: Any, futures: list[Any]) -> list[Bundle]:
    """Persisted blocks on one worker share tasks, since a task can cost more than its work."""
    homes = client.who_has(futures) if futures else {}
    threads = client.nthreads() if futures else {}
    neighbors: dict[Any, list[Any]] = {}
    for region, keys in blocks:
        neighbors.setdefault(min(homes.get(keys[0]) or [keys[0]]), []).append((region, keys))
    bundles = []
    for home, members in neighbors.items():
        entries = sum(math.prod(extent(region)) for region, _ in members)
        width = threads.get(home, 1)
        count = min(width * math.ceil(entries / width / _BUNDLE_ENTRIES), len(members)) or 1
        for first in range(count):
            share = members[first::count]
            sources = [Task(None, partial(checked, region), _refs(keys)) for region, keys in share]
            bundles.append(([region for region, _ in share], List(*sources)))
    return bundles


def _client_of(get: Any) -> Any:
    """The cluster's client, if the scheduler is a method of one."""
    owner = getattr(get, "__self__", None)
    return owner if hasattr(owner, "futures_of") else None


def _tasks(run: Callable[..., Any], job: Job, bundles: list[Bundle]) -> dict[Any, Any]:
    return _named("block", [(partial(run, [*map(job, regions)]), ref) for regions, ref in bundles])


def _results(functions: list[Any], blocks: list[Any]) -> list[Any]:
    return list(map(call, functions, blocks))


def _added_results(functions: list[Any], blocks: list[Any]) -> Tiles:
    return added(map(call, functions, blocks))


def _chunked_as(array: Any, chunks: Any, client: Any) -> Any:
    """A Dask array of these chunks, or a list with a `Delayed` for each of them."""
    if is_dask_collection(array):
        return array if array.chunks == chunks else array.rechunk(chunks)
    if hasattr(array, "chunks") and (not client or _can_be_sent(array)):
        return dask.array.from_array(array, chunks, name=False)
    # `from_array` would copy an array in memory or a memory map, and send it with every pass.
    pieces = (delayed(read(array, at), _name("piece"), traverse=False) for at in grid(chunks))
    return list(persist(*pieces))


def _can_be_sent(array: Any) -> bool:
    """Whether workers can open a stored array themselves, as they can Zarr's but not h5py's."""
    try:
        pickle.dumps(array)
    except (TypeError, AttributeError, pickle.PicklingError):
        return False
    return True


def _name(kind: str) -> str:
    return f"nmode-{kind}-{uuid.uuid4().hex}"


def _refs(keys: Iterable[Any]) -> Any:
    return List(*map(TaskRef, keys))


def _named(kind: str, calls: list[Any]) -> dict[Any, Any]:
    name = _name(kind)
    return {(name, n): Task((name, n), *call) for n, call in enumerate(calls)}
