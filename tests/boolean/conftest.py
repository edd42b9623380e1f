import pytest

from nmode.boolean import intake
from nmode_backends import get_backend
from nmode_backends.kernels import bits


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
    return request.param
