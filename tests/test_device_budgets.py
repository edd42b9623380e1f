"""Budgets for host reads and copies, counted on CPU tensors that nmode takes for a GPU's."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

import nmode
from nmode_backends import get_backend
from tests.reference import cp_dense, low_rank

torch = pytest.importorskip("torch")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

# The operators that make the host wait for a CUDA device.
READS = {"_local_scalar_dense", "_linalg_check_errors", "nonzero", "_linalg_eigh", "_linalg_svd"}
PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "baddbmm"}


class OperatorLog(TorchDispatchMode):
    """Counts kernels, reads, new arrays of at least `large` entries, and products of integers."""

    def __init__(self, large):
        super().__init__()
        self.large, self.counts = large, Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        self.counts["kernels"] += not (operator.is_view or "view" in name)
        self.counts["reads"] += name in READS
        if isinstance(result, torch.Tensor):
            self.counts["copies"] += not operator.is_view and result.numel() >= self.large
            self.counts["in place"] += name.endswith("_") and result.numel() >= self.large
            self.counts["integer products"] += name in PRODUCTS and not result.is_floating_point()
        return result


@pytest.fixture
def count(monkeypatch):
    """Run a fit on an imitated accelerator, and return what the log counted."""
    backend = get_backend("torch")
    to_numpy = backend.to_numpy

    def run(fit, x):
        log = OperatorLog(x.size)

        def counted(array):
            log.counts["reads"] += 1
            log.counts["largest read"] = max(log.counts["largest read"], array.numel())
            return to_numpy(array)

        data = torch.as_tensor(x)
        with monkeypatch.context() as patch, log:
            patch.setattr(backend, "on_host", lambda array: False)
            patch.setattr(backend, "to_numpy", counted)
            fit(data)
        return log.counts

    return run


OPTIONS = [
    {"accelerate": False},
    {},
    {"nonnegative": True},
    {"starts": 3, "ridge": 0.1},
    {"mask": np.random.default_rng(1).random((30, 25, 20)) > 0.3},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_cp_reads_once_in_ten_sweeps(count, rng, options):
    x = np.abs(low_rank(rng, (30, 25, 20), 5, 0.3))

    def fit(sweeps):
        return lambda data: nmode.cp_als(data, 3, init="random", tol=0, max_iter=sweeps, **options)

    short, long = count(fit(40), x), count(fit(80), x)
    assert long["reads"] - short["reads"] <= 0.1 * 40 + 1  # one if it turns to the residual
    assert long["reads"] <= 0.25 * 80
    assert long["largest read"] <= 100
    assert long["copies"] == short["copies"]


@pytest.mark.parametrize(
    ("options", "rank", "kernels"),
    [
        ({"accelerate": False}, 3, 30),
        ({"accelerate": False}, 16, 30),
        ({}, 3, 97),
        ({}, 12, 97),
        ({"nonnegative": True}, 3, 74),
        ({"nonnegative": True}, 12, 74 + 6 * 9),  # two for each component of each mode
    ],
)
@pytest.mark.filterwarnings("ignore::nmode.DegeneracyWarning")
def test_a_cp_sweep_launches_few_kernels(count, rng, options, rank, kernels):
    x = rng.random((16, 15, 14), np.float32)
    fit = partial(nmode.cp_als, rank=rank, init="random", tol=0, ridge=0, **options)
    short, long = (count(partial(fit, max_iter=n), x)["kernels"] for n in (10, 20))
    assert long - short <= 10 * kernels


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    "fit",
    [lambda x: nmode.cp_als(x, 3), lambda x: nmode.hosvd(x, 3), lambda x: nmode.hooi(x, 3)],
    ids=["cp_als", "hosvd", "hooi"],
)
def test_fits_never_copy_or_read_the_data(count, rng, fit, order):
    counts = count(fit, np.asarray(low_rank(rng, (170, 160, 150), 3, 0.3), order=order))
    assert counts["copies"] == 0
    assert counts["largest read"] <= 200


@pytest.mark.parametrize(("options", "order"), [({"ranks": 3}, "F"), ({"max_error": 0.4}, "C")])
def test_tt_svd_reads_only_spectra_and_never_copies(count, rng, options, order):
    x = np.asarray(low_rank(rng, (44, 40, 42, 45), 3, 0.1), order=order)
    counts = count(partial(nmode.tt_svd, **options), x)
    assert counts["copies"] == 0
    assert counts["reads"] <= 4 * x.ndim
    assert counts["largest read"] <= 200


def test_the_device_cadence_gives_the_same_model(count, rng):
    x, models = low_rank(rng, (9, 8, 7), 3, 0.1), []
    count(lambda data: models.append(nmode.cp_als(data, 3, tol=0, max_iter=25)), x)
    np.testing.assert_allclose(
        models[0].info.history, nmode.cp_als(x, 3, tol=0, max_iter=25).info.history
    )


def test_direct_steps_on_a_device_cross_a_swamp_as_those_on_the_host_do(count, rng):
    x, models = cp_dense([3 + rng.standard_normal((n, 9)) for n in (12, 11, 10)]), []
    fit = partial(nmode.cp_als, rank=9, init="random", max_iter=150, ridge=0)
    count(lambda data: models.append(fit(data)), x)
    assert max(models[0].info.error, fit(x).info.error) < 1e-12


def test_saboteur_multiplies_no_integers(count, rng):
    assert (
        count(lambda x: nmode.saboteur(x, 3), rng.random((20, 18, 9)) < 0.3)["integer products"]
        == 0
    )


@pytest.mark.parametrize("fill_value", [0, np.nan])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.filterwarnings("ignore::nmode.DegeneracyWarning")
def test_sparse_sweeps_seldom_read(rng, dtype, fill_value, count):
    def fit(sweeps):
        def run(dense):
            cells = dense.nonzero().T
            x = nmode.SparseTensor(cells, dense[tuple(cells)], dense.shape, fill_value=fill_value)
            nmode.cp_als(x, 3, init="random", tol=0, max_iter=sweeps)

        return count(run, dense)["reads"]

    dense = (rng.random((30, 25, 20)) * (rng.random((30, 25, 20)) < 0.3)).astype(dtype)
    assert fit(60) - fit(20) <= 0.25 * 40


SHARES = {0: nmode.constraints.Simplex(rows=True), 1: nmode.constraints.Sparse(0.01)}
# Each fit, and how often a sweep may read from the device and make an array of the data's size.
BUDGETS = {
    "constraints": (lambda x, **k: nmode.cp_als(x, 2, constraints=SHARES, **k), 0.2, 0),
    "entry_weights": (lambda x, **k: nmode.cp_als(x, 2, entry_weights=x + 1, **k), 0.2, 0),
    "coupled": (lambda x, **k: nmode.coupled_cp([x, x[:, 0]], 2, modes=["ijk", "il"], **k), 0.5, 0),
    "parafac2": (lambda x, **k: nmode.parafac2(x, 2, **k), 1.2, 0),
    "nonnegative_tucker": (lambda x, **k: nmode.nonnegative_tucker(x, 2, **k), 2, 0),
    "tt_als": (lambda x, **k: nmode.tt_als(x, 2, **k), 2, 3),
}


@pytest.mark.parametrize("name", BUDGETS)
@pytest.mark.filterwarnings("ignore::nmode.DegeneracyWarning")
def test_sweeps_keep_to_their_budgets(count, rng, name):
    (fit, reads, copies), x = BUDGETS[name], rng.poisson(3, (20, 25, 30)).astype(float)
    short, long = (count(partial(fit, tol=0, max_iter=n, starts=1), x) for n in (10, 20))
    assert long["reads"] - short["reads"] <= 10 * reads
    assert long["copies"] - short["copies"] <= 10 * copies


@pytest.mark.parametrize(("loss", "copies"), [("poisson", 70), ("bernoulli", 110)])
def test_gcp_reads_once_a_step(count, rng, loss, copies):
    """A sweep has ten steps."""
    x = 1.0 * (rng.random((20, 25, 30)) < 0.4)
    start = nmode.CPTensor(None, [rng.random((size, 3)) for size in x.shape])
    fit = partial(nmode.gcp, rank=3, loss=loss, init=start, tol=0)
    short, long = (count(partial(fit, max_iter=n), x) for n in (1, 2))
    sweep = long - short
    assert sweep["reads"] <= 16
    assert sweep["copies"] - sweep["in place"] <= copies
    assert long["largest read"] <= 100
