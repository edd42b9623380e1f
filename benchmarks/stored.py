"""Large tensors on disk, for the suites that read them block by block."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

RANK = 10


@contextmanager
def stored_tensor(size: int) -> Iterator[Path]:
    """A temporary .npy file of size^3 doubles: CP rank `RANK`, and 10% of uniform noise."""
    rng = np.random.default_rng(0)
    first, second, third = rng.standard_normal((3, size, RANK))
    header = {"descr": "<f8", "fortran_order": False, "shape": (size,) * 3}
    with TemporaryDirectory() as folder:
        path = Path(folder, "x.npy")
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for row in first:
                noise = (rng.random((size, size), np.float32) - 0.5) * (0.1 * (12 * RANK) ** 0.5)
                file.write(((second * row) @ third.T + noise).data)
        yield path
