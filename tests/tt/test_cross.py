"""Cross approximation, judged on entries that the test draws itself."""

import numpy as np
import pytest

import nmode
from tests.tt.helpers import dense, distance, random_cores, smooth, train


def held_out_error(model, function):
    coords = np.random.default_rng(9).integers(model.shape, size=(3000, model.ndim)).T
    return distance(function(coords), model.to("numpy").entries(coords))


@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.float32])
@pytest.mark.parametrize("shape", [(7,), (9, 8), (6, 1, 5, 7, 4), (2,) * 12])
def test_a_train_is_recovered_from_its_entries(on, rng, shape, dtype):
    true = train(on, random_cores(rng, shape, 4, dtype=dtype))
    target = 1e-4 if dtype == np.float32 else 1e-10
    model = nmode.tt_cross(true.entries, shape, max_error=target)
    assert (model.dtype, model.device, model.info.converged) == (true.dtype, true.device, True)
    assert distance(dense(true), dense(model)) < target
    assert max(model.ranks, default=1) <= 4


@pytest.mark.parametrize(
    ("function", "shape", "rank"),
    [
        (lambda c: np.sin(c.sum(axis=0) / 7), (5,) * 100, 2),
        (lambda c: 1.0 + c[0] * c[-1] + c[3] * c[20], (4,) * 30, 3),
        (lambda c: 1e100 * np.exp(-np.sum((c / 3 - 1) ** 2, axis=0)), (7,) * 40, 1),
        (lambda c: 1 / (1 + 0.5 ** np.arange(1, 41) @ c), (2,) * 40, 8),
        (lambda c: 1.0 * (c[5] == c[9]), (6,) * 12, 6),
    ],
    ids=["sine", "distant pairs", "peak", "quantized", "equality"],
)
def test_functions_of_many_variables(function, shape, rank):
    model = nmode.tt_cross(function, shape, max_error=1e-8)
    assert held_out_error(model, function) <= 1e-8
    assert max(model.ranks) <= rank


def test_the_error_is_that_of_entries_not_used(rng):
    x = smooth((8,) * 4) + 1e-3 * rng.standard_normal((8,) * 4)
    calls = []

    def function(coords):
        calls.append(set(map(tuple, coords.T.tolist())))
        return x[tuple(coords)]

    with pytest.warns(nmode.ConvergenceWarning, match="not max_error=1e-06"):
        model = nmode.tt_cross(function, x.shape, ranks=5, max_iter=1)
    assert not calls[-1] & set().union(*calls[:4])
    assert not model.info.converged
    assert model.info.error == pytest.approx(distance(x, dense(model)), rel=0.5)


def test_noise_ends_the_sweeps_at_the_bound(rng):
    with pytest.warns(nmode.ConvergenceWarning):
        model = nmode.tt_cross(lambda c: rng.random(c.shape[1]), (5,) * 8, ranks=6)
    assert max(model.ranks) <= 6
    assert model.info.iterations < 10


def test_zero_seeds_and_callbacks():
    assert nmode.tt_cross(lambda c: 0 * c[0], (3, 4, 5)).info.error == 0
    x, seen = smooth((9,) * 4), []
    a, b = (nmode.tt_cross(lambda c: x[tuple(c)], x.shape, seed=n) for n in (1, 1))
    assert np.array_equal(dense(a), dense(b))
    model = nmode.tt_cross(lambda c: x[tuple(c)], x.shape, callback=lambda m: not seen.append(m))
    assert (len(seen), model.info.iterations, model.info.converged) == (1, 1, False)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda c: np.where(c[0] == 2, np.nan, 1.0), r"returned nan at \(2, \d, \d\)"),
        (lambda c: c.sum(axis=1), r"shape \(9,\).*first of which is \(0, \d, \d\).*got shape \(3,"),
        (lambda c: None, "got None"),
        (np.ones(3), "function must map"),
    ],
)
def test_bad_functions(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nmode.tt_cross(function, (3, 4, 5))
