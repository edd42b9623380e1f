import pytest

from nmode.boolean import intake, tucker_search
from nmode_backends import get_backend
from nmode_backends.kernels import bits


@pytest.fixture
def short_search(monkeypatch):
    """End the search of Boolean Tucker at its first failure."""
    monkeypatch.setattr(tucker_search, "_MOST_PATIENCE", 1)
    monkeypatch.setattr(tucker_search, "_RELAXED_PATIENCE", 1)


@pytest.fixture(params=["bytes", "bits", "coordinates"])
def storage(request, monkeypatch):
    """Hold data of any size and density in one way. Bits need Numba and the host's memory.

    In the other two ways, torch's tensors are taken for a GPU's.
    """
    if request.param == "bits":
        pytest.importorskip("numba")
    elif "torch" in request.config.backend_names:
        monkeypatch.setattr(get_backend("torch"), "on_host", lambda x: False)
    monkeypatch.setattr(intake, "_is_dense", lambda shape, ones: request.param != "coordinates")
    monkeypatch.setattr(bits, "_PACKED_FROM", 0 if request.param == "bits" else float("inf"))
    monkeypatch.setattr(bits.LOOPS, "spent", float("inf"))
    return request.param
