"""The `weight` of a factorized layer: built only when its values are read, and never written."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# What a tensor without values can answer.
_METADATA = frozenset({
    "shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "dtype", "element_size",
    "is_floating_point", "is_complex", "device", "is_cpu", "is_cuda", "is_meta", "layout",
    "requires_grad",
})  # fmt: skip
_ASSIGNMENTS = frozenset({
    "__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__",
    "__ifloordiv__", "__imod__", "__ipow__", "register_hook",
})  # fmt: skip

READ_ONLY = (
    "the weight of a factorized layer is a product of its parameters, and cannot be changed; "
    "change those in layer.named_parameters(), or work on a copy from layer.weight.detach()"
)


class ReadOnly(torch.Tensor):
    """A tensor that refuses writes, as its views do. `detach()` gives an ordinary tensor."""

    def _values(self) -> torch.Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if name in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        first = next(iter((*args, *kwargs.values())))
        written = [first if in_place or kwargs.get("inplace") else None, kwargs.get("out")]
        if any(isinstance(tensor, ReadOnly) for tensor in tree_leaves(written)):
            raise RuntimeError(READ_ONLY)
        args, kwargs = tree_map_only(ReadOnly, lambda tensor: tensor._values(), (args, kwargs))
        result = func(*args, **kwargs)
        if not (isinstance(first, ReadOnly) and args) or name == "detach":
            return result
        if type(result) in (tuple, list) and name != "tolist":
            return type(result)(_locked(part, args[0]) for part in result)
        return _locked(result, args[0])


class LazyWeight(ReadOnly):
    """A tensor of the type and device of `like`, whose values come from `build` at each use."""

    _build: Callable[[], torch.Tensor]
    _is_param = True  # so that isinstance(weight, nn.Parameter) holds, as for a dense layer

    @staticmethod
    def __new__(
        cls: Any, build: Callable[[], torch.Tensor], shape: Any, like: torch.Tensor, learns: bool
    ) -> Any:
        weight = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=like.dtype, device=like.device, requires_grad=learns
        )
        weight._build = build
        return weight

    def _values(self) -> torch.Tensor:
        return self._build()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only by calls that bypass `__torch_function__`, which would lose the gradient."""
        raise RuntimeError(f"{func} needs the weight's values; pass layer.weight.clone()")


def _locked(result: Any, source: torch.Tensor) -> Any:
    """A result that refuses writes, if it is a view of `source`."""
    if isinstance(result, np.ndarray) and result.base is not None:
        result.flags.writeable = False
    views = type(result) is torch.Tensor and torch._C._is_alias_of(result, source)  # type: ignore[attr-defined]
    return result.as_subclass(ReadOnly) if views else result
