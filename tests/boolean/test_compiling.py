"""A short fit does not wait for Numba."""

import os
import subprocess
import sys

import numpy as np
import pytest

import nmode
from nmode.boolean import clustering
from nmode_backends.kernels import bits, postponed
from tests.boolean.definitions import planted

numba = pytest.importorskip("numba")

FIRST_FITS = """
import sys, numpy as np, nmode
rng = np.random.default_rng(0)
dense = rng.random((90, 80, 80)) < 0.1
sparse = nmode.SparseTensor(rng.integers(500, size=(3, 2000)), [True] * 2000, (500,) * 3)
nmode.saboteur(dense, 2, samples=1, refine=False)
assert "numba" not in sys.modules
import numba
nmode.saboteur(dense, 2, samples=1, refine=False), nmode.saboteur(sparse, 3)
"""


def test_first_fits_compile_nothing(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", FIRST_FITS], env=environment, check=True)
    assert not list(tmp_path.rglob("*.nbc"))


def test_loops_are_due_once_they_are_repaid_or_cost_nothing():
    loop, loops = numba.njit(lambda: 1), postponed.Loops(compile_seconds=5)
    assert loops.are_due(loop)  # where rounding could differ
    with postponed.exact_counts():
        assert not loops.are_due(loop)
        assert not loop.signatures
        assert loops.are_due(loop, expected=5)
        with loops.done_without():
            loop()
        assert loops.spent > 0
        assert postponed.Loops(compile_seconds=5).are_due(loop)


def test_a_change_of_kernel_within_a_fit_changes_nothing(rng, monkeypatch):
    x, _ = planted(rng, (20, 15, 10), 3, noise=0.1)
    expected, refined, kinds = nmode.saboteur(x, 3), clustering.refined, []

    def switched(fits, *arguments):
        monkeypatch.setattr(bits, "_PACKED_FROM", 0)
        monkeypatch.setattr(bits.LOOPS, "spent", float("inf"))
        kinds.append(type(fits.objective.slices._matrix).__name__)
        return refined(fits, *arguments)

    monkeypatch.setattr(clustering, "refined", switched)
    np.testing.assert_array_equal(nmode.saboteur(x, 3).to_dense(), expected.to_dense())
    assert kinds == ["PackedMatrix"]
