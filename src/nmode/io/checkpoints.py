"""Pickles a model of PyTorch's tensors in a form that `torch.load` takes with `weights_only`.

That form is the one of `save`: JSON and arrays. So only one function has to be allowed, and the
constructors check all that it is given.
"""

import copyreg
import io
import json
import sys
from typing import Any

import numpy as np

from nmode.io.serialization import RECORDS, decode, encode
from nmode.models.base import Model
from nmode.models.coupled import CoupledModels


def restore_model(header: str, arrays: dict[str, Any]) -> Any:
    """Undo the pickling of a model. Checkpoints name this function, so it must not move."""

    def array(name: str) -> Any:
        held = arrays[name]
        return np.load(io.BytesIO(held), allow_pickle=False) if isinstance(held, bytes) else held

    return decode(json.loads(header), array)


def allow_in_checkpoints() -> None:
    """Let `torch.load` restore models, if PyTorch has been imported."""
    if serialization := sys.modules.get("torch.serialization"):
        serialization.add_safe_globals([restore_model])


def _reduced(model: Model | CoupledModels) -> Any:
    if (model[0] if isinstance(model, CoupledModels) else model).backend.name != "torch":
        return model.__reduce_ex__(2)
    arrays: dict[str, Any] = {}
    try:
        header = json.dumps(encode(model, "model", arrays))
    except TypeError:  # a label of a class that only pickle itself can hold
        return model.__reduce_ex__(2)
    allow_in_checkpoints()
    return restore_model, (header, {name: _packed(array) for name, array in arrays.items()})


def _packed(array: Any) -> Any:
    """NumPy's arrays, which are labels and errors, as the bytes that `torch.load` allows."""
    if not isinstance(array, np.ndarray):
        return array
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def register() -> None:
    """Tell pickle of this form for every class of model."""
    for kind, _ in RECORDS.values():
        if issubclass(kind, Model | CoupledModels):
            copyreg.pickle(kind, _reduced)
    allow_in_checkpoints()
