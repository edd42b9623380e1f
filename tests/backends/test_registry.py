"""Finding, registering and converting between array libraries."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nmode
from nmode_backends import backend_of, registry
from tests.reference import normal

X = np.arange(6.0).reshape(2, 3)


@pytest.fixture
def strict(monkeypatch):
    """A library without an adapter, whose registration ends with the test."""
    monkeypatch.setattr(registry, "_by_name", dict(registry._by_name))
    monkeypatch.setattr(registry, "_by_type", dict(registry._by_type))
    return pytest.importorskip("array_api_strict")


def test_import_and_a_call_load_no_optional_library():
    code = (
        f"import sys; sys.path[:] = {sys.path}; import nmode; nmode.available_backends();"
        "nmode.norm([1.0]);"
        "print(*{'torch', 'cupy', 'scipy', 'numba', 'dask', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_a_registered_backend_is_named_and_used(strict):
    calls = []

    class Counting(nmode.Backend):
        def dot(self, x, y):
            calls.append(x.shape)
            return super().dot(x, y)

    x = strict.asarray(X)
    nmode.inner(x, x)  # the generic backend is now cached for this type
    nmode.register_backend(Counting("counting", strict, type(x)))
    assert nmode.available_backends()[0] == "numpy"
    assert "counting" in nmode.available_backends()
    assert float(nmode.inner(x, nmode.asarray(X, "counting"))) == 55
    assert calls == [(2, 3)]


def test_asarray_round_trip(on):
    for x in (X, X.T, X[::-1], X.astype(">f8"), np.broadcast_to(X, (2, 2, 3)), X > 1, X * 1j):
        np.testing.assert_array_equal(on.numpy(on(x)), x)


@pytest.mark.parametrize("dtype", ["float32", np.float32, np.dtype("float32")])
def test_asarray_takes_a_type_in_any_spelling(on, dtype):
    assert nmode.asarray(on(X), dtype=dtype).dtype == on.xp.float32
    assert nmode.asarray(on(X), dtype=on.xp.complex64).device == on.device


def test_asarray_shares_memory_and_keeps_the_graph():
    torch = pytest.importorskip("torch")
    x = X.copy()
    assert nmode.asarray(x) is x
    assert np.shares_memory(nmode.asarray(nmode.asarray(x, "torch"), "numpy"), x)
    parameter = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    assert nmode.asarray(parameter, dtype="float64").requires_grad
    assert nmode.asarray(parameter, "numpy").tolist() == [1, 1]
    assert nmode.asarray(torch.tensor([1j]).conj(), "numpy").tolist() == [-1j]


def test_two_libraries_are_an_error_that_names_both():
    torch = pytest.importorskip("torch")
    tensor, model = torch.asarray(X), nmode.CPTensor(None, [X, X.T @ X]).to("torch")
    for call in (
        lambda: nmode.mode_product(tensor, X, 1),
        lambda: nmode.hadamard([tensor, X]),
        lambda: nmode.inner(tensor, X),
        lambda: nmode.inner(model, X),
        lambda: nmode.mttkrp(tensor, [X, X], 1),
        lambda: nmode.CPTensor(None, [tensor, X]),
    ):
        with pytest.raises(TypeError, match="both torch and numpy"):
            call()


def test_two_devices_are_an_error_that_names_both(strict):
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match="both cpu and meta"):
        nmode.inner(torch.ones(2), torch.ones(2, device="meta"))
    with pytest.raises(ValueError, match=r"CPU_DEVICE.*device1"):
        nmode.outer([strict.ones(2), strict.ones(2, device=strict.Device("device1"))])


def test_libraries_in_several_threads(on, rng):
    x, u = normal(rng, (6, 7, 8)), normal(rng, (3, 7))

    def work(convert):
        return nmode.mode_product(convert(x), convert(u), 1)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, [on, np.asarray] * 20))
    for ours, host in zip(results[::2], results[1::2], strict=True):
        assert backend_of(host).name == "numpy"
        on.assert_close(ours, np.einsum("ijk,lj->ilk", x, u))


def test_one_singular_item_does_not_spoil_a_stack(on):
    stack = on(np.stack([2 * np.eye(2), np.ones((2, 2))]))
    on.assert_close(on.backend.inverse(stack)[0, ...], np.eye(2) / 2)
    on.assert_close(on.backend.solve(stack, stack)[0, ...], np.eye(2))


def test_replaced_functions_follow_the_standard(on, rng):
    xp, x = on.xp, normal(rng, (2, 3, 4), np.complex128)
    for source, destination in [(0, -1), (-1, 1), (1, 1), (-3, -2), ((0, 1), (2, 0))]:
        moved = xp.moveaxis(on(x), source, destination)
        on.assert_close(moved, np.moveaxis(x, source, destination))
    on.assert_close(xp.stack([on(x)] * 2, axis=-1), np.stack([x, x], axis=-1))
    on.assert_close(xp.sum(on(x), axis=(0, 2), keepdims=True), x.sum((0, 2), keepdims=True))
    on.assert_close(xp.prod(on([200, 2], np.uint8)), 400)
    on.assert_close(xp.vecdot(on(x), on(x[0]), axis=-2), np.sum(x.conj() * x[0], axis=-2))
    on.assert_close(
        xp.matmul(on(x[0].real.T @ x[0].real), on(x).mT), x[0].real.T @ x[0].real @ x.mT
    )
    real, order = x.real.copy(), np.array([2, 0, 2])
    for axis in (0, 1, -1):
        for name in ("max", "min", "argmax"):
            result = getattr(xp, name)(on(real), axis=axis, keepdims=True)
            on.assert_close(result, getattr(np, name)(real, axis=axis, keepdims=True))
        on.assert_close(xp.take(on(x), on(order % 2), axis=axis), x.take(order % 2, axis))
    for indices in (real.argmax(axis=1, keepdims=True), order[None, :, None]):
        on.assert_close(
            xp.take_along_axis(on(x), on(indices), axis=1), np.take_along_axis(x, indices, 1)
        )
    on.assert_close(xp.vecdot(on(x), on(x[::-1])), np.sum(x.conj() * x[::-1], axis=-1))
    assert xp.clip(on(real, np.float32), 0.0, 0.5).dtype == xp.float32
    assert int(xp.argmax(on([[1.0, 3, 3]]), axis=1)[0]) == 1
    np.testing.assert_array_equal(on.numpy(xp.sign(on([-2, 0, np.nan]))), [-1, 0, np.nan])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nmode.asarray(X, "pytorch"), ValueError, "'pytorch' is unknown; use one of"),
        (lambda: nmode.asarray(X, np), TypeError, "backend must be one of"),
        (lambda: nmode.asarray(X, dtype="sum"), TypeError, "dtype 'sum' is not a type"),
        (lambda: nmode.asarray({}), TypeError, "expected an array"),
        (lambda: nmode.asarray(np.ma.masked_equal(X, 1)), TypeError, "masked"),
        (lambda: nmode.register_backend("numpy"), TypeError, "must be an nmode.Backend"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
