"""Data with few holes, which are kept as a list."""

import tracemalloc

import numpy as np
import pytest

import nmode
from nmode.operands import in_memory
from nmode.operands.few_holes import FewHolesOperand
from tests.reference import cp_dense, low_rank, normal, relative_error


@pytest.fixture
def listed(monkeypatch):
    """Call it, and from then on the holes of even a tiny tensor are a list."""
    return lambda: monkeypatch.setattr(in_memory, "are_few", lambda holes, entries: True)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_normal_matrices_keep_their_digits_where_the_holes_hold_most(on, rng, listed, dtype):
    seen = rng.random((7, 6, 5)) > 0.1
    seen[2], seen[:, 4], seen[2, 0, 0] = False, False, True
    factors = [normal(rng, (2, 3, size), dtype) for size in seen.shape]  # two starts
    factors[1][:, 0, 4] *= 300
    listed()
    x = on(np.asfortranarray(np.where(seen, 1, np.nan), dtype))
    operand = in_memory.in_memory_operand(on.backend, x)
    assert isinstance(operand, FewHolesOperand)
    pairs = [f.conj()[:, :, None].astype(complex) * f[:, None] for f in factors]
    for mode, found in enumerate(operand.normal_matrices([on(f) for f in factors], range(3))):
        others = [part for n in range(3) if n != mode for part in (pairs[n], [3, 4, 5, n])]
        expected = np.einsum(seen, [0, 1, 2], *others, [3, mode, 4, 5])
        rtol = 1e-6 if dtype == np.float32 else 1e-7
        errors = np.abs(on.numpy(found) - expected).max(axis=(2, 3))
        assert np.all(errors <= rtol * np.abs(expected).max(axis=(2, 3)))


@pytest.mark.filterwarnings("ignore:nothing is observed")
@pytest.mark.parametrize(
    ("ranks", "noise", "dtype"), [(2, 0.1, np.complex128), ((None, 2, 2), 1e-6, np.float64)]
)
def test_a_list_gives_the_tucker_fit_of_a_mask(on, rng, listed, ranks, noise, dtype):
    x = np.asfortranarray(low_rank(rng, (9, 8, 7), 2, noise, dtype))
    seen = rng.random(x.shape) > 0.1
    seen[:, 3] = False
    expected = nmode.hooi(x, ranks, mask=seen, tol=0, max_iter=3).to_dense()
    listed()
    model = nmode.hooi(on(x), ranks, mask=seen, tol=0, max_iter=3)
    on.assert_close(model.to_dense(), expected, rtol=1e-7)
    assert model.info.error == pytest.approx(relative_error(x, expected, seen), rel=1e-6)


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hooi])
def test_a_list_gives_the_gradient_of_a_mask(on_torch, rng, listed, fit):
    values = low_rank(rng, (7, 6, 5), 2, 0.1, np.float32)
    values[rng.random(values.shape) < 0.1] = np.nan

    def gradient():
        x = on_torch(values).requires_grad_()
        fit(x, 2).to_dense().abs().sum().backward()
        return x.grad

    expected = on_torch.numpy(gradient())
    listed()
    on_torch.assert_close(gradient(), expected, rtol=1e-2)


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hooi])
def test_exact_data_of_several_blocks_is_completed_in_little_memory(rng, fit):
    x = cp_dense([normal(rng, (size, 2)) for size in (200, 170, 140)])
    holed = np.where(rng.random(x.shape) < 0.008, np.nan, x)
    fit(holed[:20], 2)  # loads the sparse kernels
    tracemalloc.start()
    model = fit(holed, 2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * x.nbytes
    assert np.abs(x - model.to_dense()).max() < 1e-11


def test_single_precision_is_finished_without_a_copy_in_double(rng):
    x = cp_dense([1 + 0.2 * normal(rng, (size, 3)) for size in (200, 170, 140)])
    holed = (x + 1e-3 * normal(rng, x.shape)).astype(np.float32)
    holed[:20, :20, :60] = np.nan
    nmode.cp_als(holed[:, :, 59:70], 1)  # loads the sparse kernels
    tracemalloc.start()
    model = nmode.cp_als(holed, 3)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * holed.nbytes
    assert np.abs(x - model.to_dense()).max() < 1e-3


def test_one_hole_adds_next_to_no_sweeps(rng):
    factors = [normal(rng, (size, 40)) for size in (70, 65, 60)]
    x = cp_dense([factors[0] * 0.93 ** np.arange(40), *factors[1:]])
    complete = nmode.hooi(x, 8, tol=5e-5).info
    x[1, 2, 3] = np.nan
    holed = nmode.hooi(x, 8, tol=5e-5).info
    assert holed.iterations <= complete.iterations + 1
    assert holed.error == pytest.approx(complete.error, rel=1e-4)
