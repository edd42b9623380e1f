"""Keeps products at the precision of their operands, whatever a training script has set."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_SINGLE = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_MATMULS = {torch.matmul, torch.mm, torch.bmm, torch.Tensor.matmul, torch.Tensor.__matmul__}
_WITH_PRODUCTS = {torch.tensordot, torch.addmm, torch.baddbmm, torch.linalg.pinv}
# The most entries of an operand or a result that are held in double precision at once.
_BLOCK = 2**22


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A context that turns autocast off."""
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """A context without autocast, in which float32 products are not cut to TF32 or bfloat16."""
    if torch.compiler.is_compiling() or not _products_are_cut(device):
        return without_autocast(device)
    return _in_double(device)


def _products_are_cut(device: torch.device) -> bool:
    if device.type not in ("cpu", "cuda"):
        return False
    if not hasattr(torch.backends, "fp32_precision"):  # before torch 2.9
        return torch.get_float32_matmul_precision() != "highest"
    library: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision not in ("ieee", "none")


@contextmanager
def _in_double(device: torch.device) -> Iterator[None]:
    with without_autocast(device), _ProductsInDouble():
        yield


class _ProductsInDouble(TorchFunctionMode):
    """The setting is the whole process's, so it is left alone. A mode is one thread's."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (func in _MATMULS or func in _WITH_PRODUCTS) and (dtype := args[0].dtype) in _SINGLE:
            if func in _MATMULS and args[0].ndim > 1 and args[1].ndim > 1:
                return _matmul(*args)
            wide = [_widened(x) if isinstance(x, torch.Tensor) else x for x in args]
            return func(*wide, **kwargs).to(dtype)
        return func(*args, **kwargs)


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(_SINGLE.get(x.dtype, x.dtype))


def _matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a @ b in double precision, cut along its longest axis until the copies are small."""
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    sizes = (*batch, a.shape[-2], b.shape[-1])
    largest = max(a.numel(), b.numel(), math.prod(sizes))
    if largest <= _BLOCK:
        return (_widened(a) @ _widened(b)).to(a.dtype)
    longest = max(*sizes, a.shape[-1])
    step = max(longest * _BLOCK // largest, 1)
    if longest == a.shape[-1]:
        products = map(_matmul, a.split(step, -1), b.split(step, -2))
        return sum(map(_widened, products), a.new_zeros(())).to(a.dtype)
    axis, result = sizes.index(longest) - len(sizes), a.new_empty(sizes)
    for start in range(0, longest, step):
        cut = (axis, start, min(step, longest - start))
        left = a.narrow(*cut) if axis != -1 and _spans(a, axis) else a
        right = b.narrow(*cut) if axis != -2 and _spans(b, axis) else b
        result.narrow(*cut).copy_(_matmul(left, right))
    return result


def _spans(x: torch.Tensor, axis: int) -> bool:
    return x.ndim >= -axis and x.shape[axis] > 1
