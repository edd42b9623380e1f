import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nmode_backends import get_backend
from nmode_backends.kernels import postponed
from tests.reference import normal

DTYPES = [np.float64, np.float32, np.complex128]


def skewed_problem(rng, count, sizes, width, dtype, rows=9):
    """Entries whose first row is long and whose last is empty, and their contraction."""
    index = ((rows - 1) * rng.random(count) ** 4).astype(np.int64)
    columns = [rng.integers(size, size=count, dtype=np.int32) for size in sizes]
    values, matrices = normal(rng, count, dtype), [normal(rng, (n, width), dtype) for n in sizes]
    terms = np.prod([m[c] for m, c in zip(matrices, columns, strict=True)], axis=0)
    expected = (index == np.arange(rows)[:, None]) * values @ terms
    return (index, columns, values, matrices), expected


def contract(on, index, columns, values, matrices, rows=9):
    matrix = on.backend.sparse.by_row(on(index), [on(c) for c in columns], on(values), rows)
    return matrix.multiply([on(m) for m in matrices])


@given(
    count=st.sampled_from([0, 1, 2, 33, 200]),
    sizes=st.lists(st.integers(1, 5), min_size=1, max_size=3),
    width=st.integers(1, 5),
    dtype=st.sampled_from(DTYPES),
)
def test_contraction_matches_its_definition(on, count, sizes, width, dtype):
    problem, expected = skewed_problem(np.random.default_rng(count), count, sizes, width, dtype)
    on.assert_close(contract(on, *problem), expected, rtol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 15, 16, 35])
@pytest.mark.parametrize("compiled", [True, False])
def test_long_rows_with_and_without_numba(on_native, rng, monkeypatch, compiled, width, dtype):
    if not compiled:
        monkeypatch.setattr(postponed, "has_numba", lambda: False)
    problem, expected = skewed_problem(rng, 20_000, (50, 7), width, dtype)
    on_native.assert_close(contract(on_native, *problem), expected, rtol=300 * np.finfo(dtype).eps)


def test_a_long_float32_row_keeps_its_digits(on_native):
    index, terms = on_native(np.zeros(10**6, dtype=np.int64)), on_native(np.full(10**6, 0.1, "f4"))
    on_native.assert_close(on_native.backend.sparse.segment_sum(index, terms, 1), [1e5], 1e-5)
    total = on_native.backend.sparse.segment_sum(index, terms[:, None], 1)
    on_native.assert_close(total, [[1e5]], 1e-5)


def test_integer_segment_sums_are_exact(on):
    index, terms = np.arange(300) % 3 * 2, 2**53 + np.arange(300)
    expected = [sum(terms[index == row].tolist()) for row in range(6)]
    assert on.numpy(on.backend.sparse.segment_sum(on(index), on(terms), 6)).tolist() == expected


@pytest.mark.parametrize("bound", [5, 2**62])
def test_sort_is_stable(on, rng, bound):
    keys = rng.integers(5, size=100) * (bound // 5)
    ordered, order = on.backend.sparse.sort(on(keys), bound)
    assert on.numpy(order).tolist() == sorted(range(100), key=keys.__getitem__)
    assert on.numpy(ordered).tolist() == sorted(keys)


def test_threads_and_prefetching_change_no_bit(rng, monkeypatch):
    pytest.importorskip("numba")
    from nmode_backends.kernels import numba_sparse

    (index, columns, values, matrices), _ = skewed_problem(rng, 20_000, (50, 7), 16, float, 500)
    matrix = get_backend("numpy").sparse.by_row(index, columns, values, 500)
    alone = matrix.multiply(matrices)
    monkeypatch.setattr(numba_sparse, "_PER_THREAD", 2**12)
    monkeypatch.setattr(numba_sparse, "_CACHED", 0)
    monkeypatch.setattr(numba_sparse, "_thread_limit", lambda: 3)
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(matrix.multiply, [matrices] * 6):
            np.testing.assert_array_equal(result, alone)


@pytest.mark.parametrize(
    "setup",
    [
        "sys.modules.update(numba=None, llvmlite=None, scipy=None)",
        "os.environ['NUMBA_DISABLE_JIT'] = '1'",
    ],
)
def test_large_input_where_numba_cannot_run(setup):
    code = f"""
import os, sys
{setup}
import numpy as np, nmode
x = nmode.SparseTensor(np.indices((2, 50000)).reshape(2, -1), np.ones(10**5), (2, 50000))
assert nmode.mttkrp(x, [np.ones((2, 1)), np.ones((50000, 1))], 0).tolist() == [[50000]] * 2
assert nmode.saboteur(np.ones((128, 128, 128), bool), 1).info.mismatches == 0
"""
    subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path}{code}"], check=True)


@pytest.mark.parametrize("dtype", [*DTYPES, np.int64])
@pytest.mark.parametrize("sizes", [(4,), (4, 3, 5)])
def test_the_accelerator_form_of_torch(on_torch, rng, monkeypatch, sizes, dtype):
    from nmode_backends.kernels import torch_sparse

    monkeypatch.setattr(torch_sparse.TorchSparseKernels, "_views", lambda *_: None)
    monkeypatch.setattr(torch_sparse, "_BLOCK", 400)
    problem, expected = skewed_problem(rng, 200, sizes, 5, dtype)
    on_torch.assert_close(contract(on_torch, *problem), expected, rtol=1e-5)
