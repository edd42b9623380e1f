"""Runs GenTen's stochastic Poisson CP in a process of its own, since it may abort at exit."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def genten_poisson(x, rank, steps):
    """The CPU time, weights and factors of so many steps; None without `pygenten`."""
    if importlib.util.find_spec("pygenten") is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tensor.npz")
        subs = np.ascontiguousarray(x.coords.T, dtype=np.uint64)
        np.savez(path, subs=subs, values=x.values[:, None] * 1.0, shape=x.shape)
        command = [sys.executable, "-P", __file__, str(path), str(rank), str(steps)]
        env = os.environ | {"OMP_NUM_THREADS": "1", "OMP_PROC_BIND": "false"}
        subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=True, timeout=600)
        with np.load(path) as result:
            seconds, weights, *factors = result.values()
    return float(seconds), weights, factors


def _main(path, rank, steps):
    import pygenten

    data = dict(np.load(path))
    start = time.process_time()
    x = pygenten.Sptensor(tuple(data["shape"].tolist()), data["subs"], data["values"], copy=False)
    model = pygenten.gcp_sgd(
        x, rank=rank, type="poisson", maxiters=1, epoch_iters=steps, printitn=0
    )[0]
    factors = [np.array(model[n]) for n in range(len(data["shape"]))]
    np.savez(path, time.process_time() - start, np.array(model.weights), *factors)
    os._exit(0)


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
