"""Contractions of sparse data, in portable form."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nmode_backends.base import Backend


class SparseKernels:
    """What a backend does with index and value arrays."""

    def __init__(self, backend: "Backend") -> None:
        self.backend = backend
