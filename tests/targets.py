"""The backends and devices that tests run on."""

import importlib.util
from dataclasses import dataclass
from functools import cache

import numpy as np

import nmode
from nmode_backends import backend_of

# array-api-strict runs on a device other than its default, which catches a forgotten `device=`.
NAMES = ("numpy", "torch", "strict-device1", "torch-cuda", "cupy")
# CPU tensors that nmode takes for a GPU's, and so sends down its routes. Run only on request.
IMITATED_GPU = "torch-as-gpu"


@dataclass(frozen=True)
class Target:
    """One library on one device. Calling it converts a NumPy array."""

    name: str
    sample: object

    @property
    def backend(self):
        return backend_of(self.sample)

    @property
    def xp(self):
        return self.backend.xp

    @property
    def device(self):
        return self.sample.device

    def __call__(self, x, dtype=None):
        return nmode.asarray(np.asarray(x, dtype=dtype), self.backend, device=self.device)

    def numpy(self, x):
        """Return a result on the host, after checking that it is on this target."""
        assert backend_of(x).name == self.backend.name
        assert x.device == self.device
        return nmode.asarray(x, "numpy")

    def assert_close(self, actual, expected, rtol=1e-10):
        """Check library, device, shape, and values relative to the largest expected one."""
        actual, expected = self.numpy(actual), np.asarray(expected)
        assert actual.shape == expected.shape
        atol = rtol * np.abs(expected).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, equal_nan=False)


@cache
def find_target(name):
    """Return the target of that name, or None if this machine lacks it."""
    library, _, device = ("torch" if name == IMITATED_GPU else name).partition("-")
    module = "array_api_strict" if library == "strict" else library
    if importlib.util.find_spec(module) is None:
        return None
    xp = importlib.import_module(module)
    if name == "torch-cuda" and not xp.cuda.is_available():
        return None
    if name == "cupy" and not xp.cuda.is_available():
        return None
    if library == "strict" and device:
        device = xp.Device(device)
    return Target(name, xp.zeros(1, device=device) if device else xp.zeros(1))
