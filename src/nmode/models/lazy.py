"""A model's tensor as a Dask array, which is built a block at a time."""

from typing import Any

import numpy as np

from nmode_backends import Array


def dask_array(model: Any, chunks: Any) -> Any:
    """The work of `Model.to_dask`."""
    import dask.array
    from dask.delayed import delayed

    if not isinstance(model.dtype, np.dtype):  # Dask computes only with NumPy's types
        model = model.to("numpy")
    return dask.array.map_blocks(
        _block,
        delayed(model, traverse=False),  # one task, so each worker gets the model once
        chunks=dask.array.core.normalize_chunks(chunks, model.shape, dtype=model.dtype),
        meta=model.backend.xp.empty((0,) * model.ndim, dtype=model.dtype),
    )


def _block(model: Any, block_info: Any = None) -> Array:
    return model[tuple(slice(*span) for span in block_info[None]["array-location"])]
