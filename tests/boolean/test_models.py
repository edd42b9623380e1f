import numpy as np
import pytest

import nmode
from nmode.models import coverage
from tests.boolean.definitions import dense, sparse
from tests.reference import cp_dense


def random_factors(rng, shape, rank, density=0.5):
    return [rng.random((size, rank)) < density for size in shape]


@pytest.fixture(params=["overlapping", "high rank", "clustering"])
def pair(request, on, rng):
    """A model and its tensor."""
    high = request.param == "high rank"
    factors = random_factors(rng, (5, 7, 4), 130 if high else 3, 0.2 if high else 0.5)
    if request.param != "clustering":
        return nmode.BooleanCP([on(f) for f in factors]), dense(factors)
    factors[1] = rng.integers(3, size=(7, 1)) == np.arange(3)
    return nmode.BooleanClustering([on(f) for f in factors], -2), dense(factors)


def test_indexing_and_entries(on, pair, rng):
    model, x = pair
    for key in [..., 2, (slice(None), slice(None, None, -2), -1), (1, 2, 3), slice(0, 0)]:
        assert model[key].dtype == on.xp.bool
        np.testing.assert_array_equal(on.numpy(model[key]), x[key])
    coords = rng.integers(4, size=(3, 20))
    np.testing.assert_array_equal(on.numpy(model.entries(coords)), x[tuple(coords)])


def test_norm_inner_and_mttkrp(on, pair, rng):
    model, x = pair
    assert model.count_ones() == x.sum()
    on.assert_close(nmode.norm(model), np.sqrt(x.sum()))
    numbers = [rng.standard_normal((size, 2)) * (1 + 1j) for size in x.shape]
    y, other = cp_dense(numbers), random_factors(rng, x.shape, 2)
    cp = nmode.CPTensor(None, [on(factor) for factor in numbers])
    for form in (on(y), cp, cp.to_tucker()):
        on.assert_close(nmode.inner(model, form), np.sum(x * y))
        on.assert_close(nmode.inner(form, model), np.sum(x * y.conj()))
    for form in (
        nmode.BooleanCP([on(f) for f in other]),
        sparse(on, dense(other)),
        on(dense(other)),
    ):
        on.assert_close(nmode.inner(model, form), np.sum(x & dense(other)))
    expected = np.einsum("ijk,ir,kr->jr", x, numbers[0], numbers[2])
    on.assert_close(nmode.mttkrp(model, [on(factor) for factor in numbers], 1), expected)


def test_blocks_of_regions_and_of_cells(on_native, rng, monkeypatch):
    for module in ("coverage", "boolean"):
        monkeypatch.setattr(f"nmode.models.{module}.block_entries", lambda backend, x: 5)
    factors = random_factors(rng, (6, 9, 8, 7), 6)
    model = nmode.BooleanCP([on_native(f) for f in factors])
    assert model.count_ones() == dense(factors).sum()
    assert float(nmode.inner(model, on_native(dense(factors)))) == dense(factors).sum()


@pytest.mark.parametrize(("shape", "rank"), [((50, 40, 45), 8), ((300, 400), 21), ((7,) * 6, 3)])
def test_a_large_model_is_built_from_bytes(on, rng, shape, rank):
    factors, other = random_factors(rng, shape, rank, 0.3), rng.random(shape) < 0.5
    model = nmode.BooleanCP([on(f) for f in factors])
    np.testing.assert_array_equal(on.numpy(model.to_dense()), dense(factors))
    assert float(nmode.inner(model, on(other))) == np.sum(dense(factors) & other)


def test_a_huge_model_is_measured_but_not_built(on_native, monkeypatch):
    index = np.arange(10**5)
    factor = on_native(np.stack([index < 3000, (index >= 2000) & (index < 6000)], axis=1))
    model = nmode.BooleanCP([factor] * 3)
    assert model.count_ones() == 3000**3 + 4000**3 - 1000**3 == float(nmode.inner(model, model))
    with pytest.raises(ValueError, match="limit"):
        model.to_dense()
    monkeypatch.setattr(coverage, "MAX_REGION_PAIRS", 10)
    with pytest.raises(ValueError, match="limit"):
        nmode.norm(model)


def test_conversion_keeps_everything(on, rng):
    fitted = nmode.saboteur(on(rng.random((4, 5, 6)) < 0.5), 2, mode=1)
    model = fitted.to("numpy", dtype=bool)
    assert (type(model), model.mode, model.info) == (nmode.BooleanClustering, 1, fitted.info)
    np.testing.assert_array_equal(model.labels, on.numpy(fitted.labels))
    assert f"mismatches={model.info.mismatches}, ones={model.info.ones}" in repr(model)
    with pytest.raises(ValueError, match="dtype must be bool"):
        model.to(dtype="float32")
    with pytest.raises(AttributeError, match="immutable"):
        model.mode = 0


def test_vectors_and_numbers_are_factors():
    model = nmode.BooleanCP([[1, 0], [0.0, 1.0, 1.0]])
    assert model.to_dense().tolist() == [[False, True, True], [False] * 3]
    assert model.info is None
    assert float(nmode.norm(nmode.BooleanCP([[[1, 1], [0, 0], [0, 1]]])) ** 2) == pytest.approx(2)


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ([], "empty"),
        ([[[1, 0]], [[1]]], "one column for each component"),
        ([np.ones((2, 0))], "one column for each component"),
        ([[[2]], [[1]]], "only 0 and 1"),
        ([[[1, 0]], [[1, 1]]], "exactly one True"),
        ([[[1, 0]], [[0, 0]]], "exactly one True"),
    ],
)
def test_bad_factors(factors, message):
    with pytest.raises(ValueError, match=message):
        nmode.BooleanClustering(factors)
