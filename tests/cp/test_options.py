import numpy as np
import pytest
from scipy.optimize import nnls

import nmode
from benchmarks.harness import peak_bytes
from tests.cp.helpers import dense, design_matrix, host, true_error, unfolded
from tests.reference import cp_dense, low_rank

SHAPE = (8, 7, 6)


@pytest.fixture
def observed(rng):
    return rng.random(SHAPE) > 0.2


@pytest.fixture
def positive(rng):
    """A noisy tensor with non-negative factors, many of whose entries are zero."""
    factors = [np.maximum(rng.random((size, 3)) - 0.3, 0) for size in SHAPE]
    return cp_dense(factors) + 0.01 * rng.standard_normal(SHAPE), factors


def test_what_holes_hold_has_no_effect(on, rng, observed):
    x = low_rank(rng, SHAPE, 2)
    model = nmode.cp_als(on(np.where(observed, x, np.nan)), 2)
    assert true_error(x, model) < 1e-12
    assert model.info.missing == np.count_nonzero(~observed)
    for value in (0, -999, np.inf):
        same = nmode.cp_als(on(np.where(observed, x, value)), 2, mask=on(observed))
        np.testing.assert_array_equal(dense(same), dense(model))
    masked = nmode.cp_als(np.ma.array(np.where(observed, x, 5), mask=~observed), 2)
    np.testing.assert_allclose(dense(masked), x, atol=1e-10)


@pytest.mark.parametrize("options", [{}, {"nonnegative": True}, {"ridge": 0.01}])
def test_an_unobserved_slice_gets_a_zero_row(on, positive, options):
    x = positive[0]
    x[:, 4] = np.nan
    with pytest.warns(UserWarning, match="slice 4 of mode 1"):
        model = nmode.cp_als(on(x), 2, **options)
    assert not host(model).factors[1][4].any()


@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize("ridge", [0, 0.02])
@pytest.mark.parametrize(
    ("nonnegative", "fixed_modes"),
    [(True, ()), ([0], ()), ([1], [2]), (False, [0, 2]), (False, ())],
)
def test_options_meet_the_optimality_conditions(
    on, positive, observed, holes, ridge, nonnegative, fixed_modes
):
    x, start = positive
    start = [factor + 0.05 for factor in start]
    observed = observed | (not holes)
    options = {"nonnegative": nonnegative, "ridge": ridge, "fixed_modes": fixed_modes}
    fitted = nmode.cp_als(on(x), 3, init=(None, start), mask=observed, tol=1e-13, **options)
    model, free = host(fitted), [n for n in range(3) if n not in fixed_modes]
    assert model.info.error == pytest.approx(true_error(x, model, observed))
    spread = model.weights ** (1 / len(free))
    factors = [f * spread if n in free else f for n, f in enumerate(model.factors)]
    residual = (cp_dense(factors) - x) * observed
    for n in free:
        slope = unfolded(residual, n) @ design_matrix(factors, n) + ridge * factors[n]
        if n in model.info.nonnegative:
            assert factors[n].min() >= 0
            slope = np.minimum(slope, factors[n])
        assert np.abs(slope).max() < 1e-5
    for n in fixed_modes:
        np.testing.assert_array_equal(model.factors[n], start[n])
    for n in range(3):
        on.assert_close(
            fitted.transform(on(x), n, mask=observed), model.factors[n], 1e-4 if n in free else 1
        )


def test_a_ridge_does_not_collapse_a_random_start(rng):
    x = low_rank(rng, (40, 40, 40), 2, 0.1)
    assert nmode.cp_als(x, 2, init="random", ridge=20.0).info.error < 0.11


def test_transform_is_non_negative_least_squares(on, rng, positive):
    model = nmode.cp_als(on(positive[0]), 3, nonnegative=True)
    new, seen = rng.standard_normal((8, 20, 6)), rng.random((8, 20, 6)) > 0.3
    design = design_matrix(host(model).factors, 1) * host(model).weights
    rows = zip(unfolded(new, 1), unfolded(seen, 1), strict=True)
    expected = [nnls(design[keep], row[keep])[0] for row, keep in rows]
    on.assert_close(model.transform(on(np.where(seen, new, np.nan)), 1), expected, 1e-8)
    with pytest.raises(ValueError, match=r"\(n, 7, 6\)"):
        model.transform(on(new))


def test_starts_return_the_best(on, rng):
    x = rng.standard_normal((7, 6, 5))
    options = {"init": "random", "ridge": 1e-3, "tol": 1e-6}
    generator = np.random.default_rng(0)
    alone = [nmode.cp_als(x, 2, seed=generator, **options).info.error for _ in range(6)]
    model = nmode.cp_als(on(x), 2, starts=6, **options)
    assert model.info.error == pytest.approx(min(alone), rel=1e-4)
    assert model.info.error == pytest.approx(true_error(x, model))
    assert model.info.starts == 6
    assert model.info.starts_at_best == np.isclose(alone, min(alone), rtol=1e-4).sum() < 6


def test_starts_in_several_groups(on, rng, monkeypatch):
    x = low_rank(rng, SHAPE, 2, 0.1)
    together = nmode.cp_als(on(x), 2, starts=5)
    monkeypatch.setattr("nmode.cp.starts.temporary_budget", lambda size: 200)
    in_pairs = nmode.cp_als(on(x), 2, starts=5)
    assert in_pairs.info.starts_at_best == together.info.starts_at_best
    on.assert_close(in_pairs.to_dense(), dense(together), 1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"accelerate": False}, {"starts": 2}, {"nonnegative": [1], "ridge": 0.1}]
)
@pytest.mark.parametrize("holes", [False, True])
def test_each_item_of_a_batch_is_fitted_as_if_alone(on, rng, observed, options, holes):
    items = [
        low_rank(rng, SHAPE, 2, noise) * scale for noise, scale in [(0.1, 1), (0.3, 1e3), (0.01, 9)]
    ]
    x = np.stack([*items, np.zeros(SHAPE)]).reshape(2, 2, *SHAPE)
    x = np.where(observed | (not holes), x, np.nan)
    model = nmode.cp_als(on(x), 2, batch_dims=2, **options)
    assert model.info.converged.all()
    assert model.weights.shape == (2, 2, 2)
    for index in np.ndindex(2, 2):
        alone = nmode.cp_als(on(x[index]), 2, **options)
        on.assert_close(model[index], dense(alone), 1e-4)  # the root of tol
        assert model.info.error[index] == pytest.approx(alone.info.error)
    on.assert_close(
        model.transform(on(x), -1),
        host(model).factors[2] * (host(model).weights > 0)[..., None, :],
        1e-3,
    )


def test_a_labelled_start_in_another_order_is_refused(rng):
    xarray = pytest.importorskip("xarray")
    x = xarray.DataArray(low_rank(rng, (3, 3, 3), 2), {"site": list("cab")}, ("site", "b", "c"))
    model = nmode.cp_als(x, 2)
    for other in (x.T, x.sortby("site")):
        with pytest.raises(ValueError, match=r"init.*another order"):
            nmode.cp_als(other, 2, init=model, fixed_modes=[0])


@pytest.mark.parametrize("modes", [[0], [0, 1]])
def test_modes_of_free_sign_take_the_signs(on, rng, modes):
    x = -cp_dense([rng.random((size, 2)) for size in SHAPE])
    model = host(nmode.cp_als(on(x), 2, nonnegative=modes))
    assert model.info.error < 1e-10
    assert min(model.factors[n].min() for n in modes) >= 0


def test_a_scarcely_observed_item_gets_its_own_start(on_native, rng):
    x = low_rank(rng, (25, 25, 25), 2)
    scarce = np.where(rng.random(x.shape) < 0.06, x, np.nan)
    options = {"tol": 0, "max_iter": 2}
    together = nmode.cp_als(on_native(np.stack([x, x, scarce])), 2, batch_dims=1, **options)
    on_native.assert_close(together[2], dense(nmode.cp_als(scarce, 2, **options)), 1e-6)


def test_a_large_batch_needs_memory_of_its_own_order(rng):
    x = rng.random((600, 8, 8, 8))
    assert (
        peak_bytes(lambda: nmode.cp_als(x, 6, batch_dims=1, tol=0, max_iter=5, ridge=0.1))
        < 15 * x.nbytes
    )
