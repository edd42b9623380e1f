"""Times GenTen's sparse CP-ALS in a process of its own, since it may abort at exit."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def time_genten(coords, values, shape, rank, sweeps):
    """The best time of a whole call and its error, or None if `pygenten` is not installed."""
    if importlib.util.find_spec("pygenten") is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tensor.npz")
        subs = np.ascontiguousarray(coords.T, dtype=np.uint64)
        np.savez(path, subs=subs, values=values[:, None], shape=shape)
        command = [sys.executable, "-P", __file__, str(path), str(rank), str(sweeps)]
        alone = _result(command, {"OMP_NUM_THREADS": "1"}, None)
        try:  # on few cores, its threads can cost more than they gain
            return min(alone, _result(command, {}, alone[0] + 3))
        except subprocess.TimeoutExpired:
            return alone


def _result(command, settings, timeout):
    env = os.environ | {"OMP_PROC_BIND": "spread", "OMP_PLACES": "threads"} | settings
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True, timeout=timeout)
    return json.loads(done.stdout.splitlines()[-1])


def _main(path, rank, sweeps):
    import pygenten

    data = dict(np.load(path))
    times = []
    while sum(times) < 0.5:
        start = time.perf_counter()
        x = pygenten.Sptensor(
            tuple(data["shape"].tolist()), data["subs"], data["values"], copy=False
        )
        history = pygenten.cp_als(x, rank=rank, maxiters=sweeps, tol=0.0, printitn=0)[2]
        times.append(time.perf_counter() - start)
    print(json.dumps([min(times), 1 - history.lastEntry().fit]), flush=True)
    os._exit(0)


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
