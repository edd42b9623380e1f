"""Every fit on an imitation of Apple's MPS: no double precision, and no spectral routines."""

import numpy as np
import pytest

import nmode
from nmode_backends import get_backend
from tests.reference import low_rank

torch = pytest.importorskip("torch")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::nmode.DegeneracyWarning")
# These have no MPS kernel in the native_functions.yaml of torch 2.13.
MISSING = {"_linalg_eigh", "_linalg_svd", "linalg_lstsq", "segment_reduce", "geqrf", "take", "put_"}


class Limits(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name in MISSING and not getattr(args[0], "on_the_host", False):
            raise NotImplementedError(f"MPS has no {name}")
        result = operator(*args, **kwargs or {})
        for part in tree_leaves(result):
            if getattr(part, "dtype", None) in (torch.float64, torch.complex128):
                raise TypeError(f"MPS has no double precision, which {name} made")
        return result


@pytest.fixture
def mps(monkeypatch):
    backend = get_backend("torch")
    from_numpy = backend.from_numpy

    def to_host(x):
        copy = x.clone()
        copy.on_the_host = True
        return copy

    def upload(x, device=None, dtype=None):  # a type is narrowed before it reaches the device
        narrowed = x.astype(np.float32) if x.dtype == np.float64 else x
        return from_numpy(narrowed, device, dtype)

    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    monkeypatch.setattr(torch.Tensor, "cpu", to_host)
    monkeypatch.setattr(backend, "on_host", lambda x: False)
    monkeypatch.setattr(backend, "widest_float", lambda device: torch.float32)
    monkeypatch.setattr(backend, "from_numpy", upload)
    return Limits()


def holed(x):
    return torch.where(torch.arange(x.numel()).reshape(x.shape) % 7 == 0, torch.nan, x)


ORTHOGONAL = {0: nmode.constraints.Orthogonal(), 1: nmode.constraints.Smooth(1e-4)}
FITS = {
    "cp_als": lambda x: nmode.cp_als(x, 2),
    "cp_als with holes": lambda x: nmode.cp_als(holed(x), 2),
    "cp_als with constraints": lambda x: nmode.cp_als(x, 2, constraints=ORTHOGONAL),
    "cp_als with weights": lambda x: nmode.cp_als(x, 2, entry_weights=1 + x * x),
    "hosvd": lambda x: nmode.hosvd(x, max_error=0.06),
    "hooi": lambda x: nmode.hooi(x, 2),
    "hooi with holes": lambda x: nmode.hooi(holed(x), 2),
    "nonnegative_tucker": lambda x: nmode.nonnegative_tucker(x * x, 1),
    "gcp": lambda x: nmode.gcp(x * x, 1, "poisson"),
    "parafac2": lambda x: nmode.parafac2(x, 1),
    "coupled_cp": lambda x: nmode.coupled_cp([x, x[:, 0]], 2, modes=["ijk", "il"])[0],
    "tt_svd": lambda x: nmode.tt_svd(x, 2),
    "tt_als": lambda x: nmode.tt_als(holed(x), 2),
}


@pytest.mark.parametrize("fit", FITS)
def test_a_fit_needs_nothing_that_mps_lacks(request, rng, fit):
    x = torch.as_tensor(low_rank(rng, (9, 8, 10), 2, 0.05))
    in_double, x = FITS[fit](x), x.float()
    with request.getfixturevalue("mps"):
        error = nmode.norm(FITS[fit](x).to_dense() - x)
    assert error < 1.01 * nmode.norm(in_double.to_dense() - x)


def test_the_imitation_refuses_what_mps_does(mps):
    with mps, pytest.raises(NotImplementedError):
        torch.linalg.eigh(torch.eye(2))
    with mps, pytest.raises(TypeError):
        torch.eye(2).double()
