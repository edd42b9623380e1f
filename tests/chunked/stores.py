"""Ways to put a NumPy array on disk or on Dask, and a store that records what is read."""

import numpy as np
import pytest

KINDS = ("memmap", "fortran", "zarr", "h5py", "dask")


def stored(kind, x, path, chunks):
    chunks = tuple(min(chunk, size) for chunk, size in zip(chunks, x.shape, strict=False))
    if kind == "dask":
        return pytest.importorskip("dask.array").from_array(x, chunks)
    if kind == "zarr":
        zarr = pytest.importorskip("zarr")
        return zarr.create_array(path, data=x, chunks=chunks, compressors=None)
    if kind == "h5py":
        file = pytest.importorskip("h5py").File(path, "w")
        return file.create_dataset("x", data=x, chunks=chunks)
    np.save(path, np.asfortranarray(x) if kind == "fortran" else x)
    return np.load(f"{path}.npy", mmap_mode="r")


class Recorded:
    """An array with chunks, which lists its reads and fails at read number `fails_at`."""

    def __init__(self, x, chunks, fails_at=None):
        self.x, self.chunks, self.fails_at = x, chunks, fails_at
        self.shape, self.ndim, self.dtype = x.shape, x.ndim, x.dtype
        self.reads = []

    def __getitem__(self, region):
        if len(self.reads) == self.fails_at:
            raise OSError("the disk is gone")
        self.reads.append(region)
        return self.x[region].copy()

    @property
    def passes(self):
        return sum(self.x[region].size for region in self.reads) / self.x.size


def assert_same_model(model, expected, rtol=1e-7):
    dense = expected.to_dense()
    assert model.dtype == expected.dtype
    np.testing.assert_allclose(model.to_dense(), dense, rtol=0, atol=rtol * np.abs(dense).max())
    np.testing.assert_allclose(model.info.error, expected.info.error, rtol=rtol, atol=1e-12)
    assert model.info.missing == expected.info.missing
