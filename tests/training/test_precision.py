"""Fits keep float32's digits where a training script has asked for TF32 products."""

import threading

import numpy as np
import pytest

import nmode
from tests.reference import low_rank

torch = pytest.importorskip("torch")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from nmode_backends import torch_precision  # noqa: E402

PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.addmm, torch.ops.aten.baddbmm)


class TF32(TorchDispatchMode):
    """Rounds the operands of products to 10 bits, as a card does and most CPUs do not."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in PRODUCTS and args[0].dtype == torch.float32:
            bits = (x.contiguous().view(torch.int32) for x in args)
            args = [((x + 4096) >> 13 << 13).view(torch.float32) for x in bits]
        return func(*args, **(kwargs or {}))


@pytest.fixture
def _high():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


pytestmark = pytest.mark.usefixtures("_high")


@pytest.mark.parametrize("fit", [nmode.hosvd, nmode.hooi, nmode.cp_als])
def test_the_error_is_true_and_at_the_noise(on_torch, rng, fit):
    x = low_rank(rng, (40, 30, 20), 3, noise=1e-4)
    with TF32():
        model = fit(on_torch(x, np.float32), 3)
        rows = model.transform(on_torch(x, np.float32))
    error = np.linalg.norm(model.to("numpy", "float64").to_dense() - x) / np.linalg.norm(x)
    assert model.info.error == pytest.approx(error, rel=0.01)
    assert error < 1.1e-4
    on_torch.assert_close(rows, on_torch.numpy(model.factors[0]), 1e-5)


def test_the_gradient_keeps_its_digits(on_torch, rng):
    x = low_rank(rng, (9, 8, 7), 2, noise=0.1)
    single, double = (on_torch(x, dtype).requires_grad_() for dtype in (np.float32, np.float64))
    with TF32():
        for each in (single, double):
            nmode.hosvd(each, 2).core.square().sum().backward()
    on_torch.assert_close(single.grad, on_torch.numpy(double.grad), 1e-5)


def test_other_threads_are_left_alone(on_torch, rng):
    seen, factor = [], on_torch([[1 + 2**-15]], np.float32)

    def train():
        with TF32():
            seen.append((torch.get_float32_matmul_precision(), (factor @ factor).item()))

    def callback(model):
        (thread := threading.Thread(target=train)).start()
        thread.join()
        return True

    nmode.cp_als(on_torch(rng.random((4, 3, 2)), np.float32), 2, callback=callback)
    assert set(seen) == {("high", 1.0)}


@pytest.mark.parametrize(
    "shapes",
    [
        [(50, 3), (3, 4)],
        [(3, 50), (50, 4)],
        [(3, 4), (4, 50)],
        [(3, 4), (50, 4, 2)],
        [(9, 1, 3, 4), (8, 4, 9)],
        [(50,), (50, 4)],
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_large_products_are_taken_in_blocks(on_torch, rng, monkeypatch, shapes, dtype):
    monkeypatch.setattr(torch_precision, "_BLOCK", 20)
    a, b = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
    with TF32(), on_torch.backend.computing(on_torch.device):
        product = on_torch(a) @ on_torch(b)
    assert product.dtype == on_torch(a).dtype
    on_torch.assert_close(product, a @ b, 1e-6)


def test_a_weight_on_the_meta_device_under_autocast():
    with torch.autocast("cpu"):
        assert nmode.nn.TuckerConv(4, 6, 3, (2, 2), device="meta").weight.shape == (6, 4, 3, 3)
