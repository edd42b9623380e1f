"""Constraints against brute force, the conditions for an optimum, and planted models."""

import itertools
import pickle
import sys

import numpy as np
import pytest
from scipy import optimize

import nmode
from nmode.constraints import (
    Constraint,
    Known,
    Monotone,
    NonNegative,
    Orthogonal,
    Simplex,
    Smooth,
    Sparse,
    Unimodal,
)
from nmode_backends import backend_of
from tests.reference import cp_dense

pytestmark = pytest.mark.filterwarnings("ignore::nmode.DegeneracyWarning")
SHAPE = (9, 14, 8)


class Fraction(Constraint):
    def prox(self, factor, curvature):
        return backend_of(factor).xp.clip(factor, 0.0, 1.0)


def host(array):
    return nmode.asarray(array, "numpy")


def is_unimodal(factor):
    steps = np.diff(factor, axis=-2)
    return not np.any((steps > 0) & (np.cumsum(steps < 0, axis=-2) > 0))


def planted(kind, rng):
    """A middle factor that meets some constraints, and a test of them."""
    free, t = rng.random((14, 3)), np.arange(14)[:, None]
    peaks = np.exp(-(((t - np.array([3, 7, 10])) / 2.5) ** 2))
    values = np.where((t < 4) & np.array([False, True, True]), free, np.nan)
    seen, windows = ~np.isnan(values), np.where(peaks < 0.05, 0.0, np.nan)
    return {
        "unimodal": (peaks - 0.1, Unimodal(), is_unimodal),
        "peak": (peaks, [Unimodal(), NonNegative()], lambda f: is_unimodal(f) and f.min() >= 0),
        "rising": (np.cumsum(free**4, 0), Monotone(), lambda f: np.diff(f, axis=-2).min() >= 0),
        "falling": (-np.cumsum(free**4, 0), Monotone(True), lambda f: np.diff(f, 1, -2).max() <= 0),
        "columns": (free, Simplex(), lambda f: f.min() >= 0 and np.allclose(f.sum(-2), 1)),
        "rows": (
            free / free.sum(1, keepdims=True),
            Simplex(rows=True),
            lambda f: f.min() >= 0 and np.allclose(f.sum(-1), 1),
        ),
        "orthogonal": (
            np.linalg.qr(free)[0],
            Orthogonal(),
            lambda f: np.allclose(f.mT @ f, np.eye(3), atol=1e-5),
        ),
        "disjoint": (
            (free + 0.2) * (t % 3 == np.arange(3)),
            [Orthogonal(), NonNegative()],
            lambda f: f.min() >= 0 and np.count_nonzero(f, axis=-1).max() == 1,
        ),
        "known": (
            free,
            Known(values),
            lambda f: np.all(f[..., seen] == values[seen].astype(f.dtype)),
        ),
        "windows": (
            peaks * (peaks >= 0.05),
            [Known(windows), Unimodal(), NonNegative()],
            lambda f: is_unimodal(f) and f.min() >= 0 and not f[..., peaks < 0.05].any(),
        ),
        "summed": (
            free / free.sum(0),
            [Simplex(), Known(values / free.sum(0))],
            lambda f: (
                f.min() >= 0
                and np.allclose(f.sum(-2), 1)
                and np.all(f[..., seen] == (values / free.sum(0))[seen].astype(f.dtype))
            ),
        ),
        "own": (free, Fraction(), lambda f: f.min() >= 0 and f.max() <= 1),
    }[kind]


KINDS = ["unimodal", "peak", "rising", "falling", "columns", "rows", "orthogonal", "disjoint"]
KINDS += ["known", "windows", "summed", "own"]


def noisy_case(kind, rng, noise=0.05):
    middle, constraint, is_met = planted(kind, rng)
    x = cp_dense([rng.standard_normal((9, 3)), middle, rng.standard_normal((8, 3))])
    measured = x + noise * x.std() * rng.standard_normal(SHAPE)
    return x, measured, {1: constraint}, is_met


@pytest.mark.parametrize("kind", KINDS)
def test_a_constraint_is_met_and_the_fit_beats_the_truth(on, rng, kind):
    x, measured, constraints, is_met = noisy_case(kind, rng)
    model = nmode.cp_als(on(measured), 3, constraints=constraints)
    assert is_met(host(model.factors[1]))
    error = np.linalg.norm(host(model.to_dense()) - measured)
    assert error <= np.linalg.norm(x - measured)
    assert model.info.error == pytest.approx(error / np.linalg.norm(measured))
    assert model.info.converged


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("how", ["holes", "batch", "sparse", "starts", "single", "weights"])
def test_constraints_go_with_all_kinds_of_fit(rng, kind, how):
    x, measured, constraints, is_met = noisy_case(kind, rng)
    data, options = {
        "holes": (np.where(rng.random(SHAPE) < 0.3, np.nan, measured), {}),
        "batch": (np.stack([measured, 100 * measured]), {"batch_dims": 1}),
        "sparse": (
            nmode.SparseTensor(np.indices(SHAPE).reshape(3, -1), measured.ravel(), SHAPE),
            {},
        ),
        "starts": (measured, {"init": "random", "starts": 4}),
        "single": (measured.astype(np.float32), {}),
        "weights": (measured, {"entry_weights": 1 + rng.random(SHAPE)}),
    }[how]
    model = nmode.cp_als(data, 3, constraints=constraints, **options)
    assert is_met(model.factors[1])
    assert np.std(model.to_dense().reshape(-1, *SHAPE)[0] - x) < 0.03 * x.std()


@pytest.mark.parametrize("kind", KINDS)
def test_constraints_survive(rng, kind, tmp_path):
    _, measured, constraints, is_met = noisy_case(kind, rng)
    model = nmode.cp_als(measured, 3, constraints=constraints, tol=1e-12)
    nmode.save(tmp_path / "model.npz", model.transpose([1, 0, 2]))
    loaded = nmode.load(tmp_path / "model.npz")
    assert is_met(loaded.normalize().factors[0])
    assert is_met(pickle.loads(pickle.dumps(model)).normalize().factors[1])
    np.testing.assert_allclose(loaded.normalize().to_dense(), model.to_dense().swapaxes(0, 1))
    np.testing.assert_allclose(model.transform(measured), model.factors[0], atol=1e-4)
    if kind == "own":
        with pytest.raises(ValueError, match="Fraction"):
            loaded.transform(measured.swapaxes(0, 1))
    elif kind not in ("orthogonal", "disjoint", "known", "windows", "summed"):  # for old rows
        rows = loaded.transform(measured.swapaxes(0, 1))
        assert is_met(rows) or kind == "columns"
        np.testing.assert_allclose(rows, model.factors[1], atol=1e-4)


@pytest.mark.parametrize("kind", ["peak", "rows", "known"])
@pytest.mark.parametrize("max_iter", [0, 1])
def test_a_fit_that_is_cut_short_meets_its_constraints(rng, kind, max_iter):
    _, measured, constraints, is_met = noisy_case(kind, rng)
    for init in "auto", nmode.cp_als(measured, 3):
        model = nmode.cp_als(
            measured, 3, constraints=constraints, init=init, max_iter=max_iter, tol=0
        )
        assert is_met(model.factors[1])
        error = np.linalg.norm(model.to_dense() - measured) / np.linalg.norm(measured)
        assert model.info.error == pytest.approx(error)


@pytest.mark.parametrize("seed", range(20))
def test_projections_on_sequences_against_scipy(seed):
    rng = np.random.default_rng(seed)
    y, w = rng.standard_normal(size := 1 + seed), rng.random(size) + 0.01

    def isotonic(part, increasing=True):
        return optimize.isotonic_regression(y[part], weights=w[part], increasing=increasing).x

    def prox(constraint):
        return constraint.prox(y[:, None], w[:, None])[:, 0]

    np.testing.assert_allclose(prox(Monotone()), isotonic(slice(None)))
    peaks = [np.r_[isotonic(slice(k)), isotonic(slice(k, None), False)] for k in range(1, size)]
    peaks = peaks or [y]
    np.testing.assert_allclose(prox(Unimodal()), min(peaks, key=lambda f: w @ (f - y) ** 2))
    best = min(np.clip(peaks, 0, None), key=lambda f: w @ (f - y) ** 2)
    np.testing.assert_allclose(prox(Unimodal()._nonnegative()).clip(0), best)
    bends = np.diff(np.eye(size), 2, axis=0)
    smooth = np.linalg.solve(np.diag(w) + 3 * bends.T @ bends, w * y)
    np.testing.assert_allclose(prox(Smooth(3)), smooth)


def test_the_projection_on_the_simplex_against_every_support(rng):
    y, w = rng.standard_normal((2, 20, 4)) * [[[1]], [[0.3]]]
    rows = Simplex(rows=True).prox(y, w := np.exp(w))
    for target, weights, row in zip(y, w, rows, strict=True):
        supports = np.array(list(itertools.product([0, 1], repeat=4))[1:])
        shifts = (supports @ target - 1) / (supports @ (1 / weights))
        points = supports * (target - shifts[:, None] / weights)
        points = points[points.min(axis=1) >= 0]
        np.testing.assert_allclose(
            row, points[((points - target) ** 2 @ weights).argmin()], atol=1e-12
        )


@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize(("sparse", "smooth"), [(0.1, 0), (0, 3), (0.05, 0.1)])
def test_no_small_step_lowers_the_penalized_objective(rng, sparse, smooth, nonnegative):
    x = 1e3 * cp_dense([rng.random((9, 2)), planted("peak", rng)[0][:, :2], rng.random((8, 2))])
    x += 0.2 * x.std() * rng.standard_normal(SHAPE)

    def objective(a, b, c):
        sizes = np.linalg.norm(a, axis=0) * np.linalg.norm(c, axis=0)
        ones = 2 * sparse * np.linalg.norm(x) * np.abs(b * sizes).sum() / np.sqrt(14)
        bends = smooth * np.sum(np.diff(b * sizes, 2, axis=0) ** 2)
        return np.sum((x - cp_dense([a, b, c])) ** 2) + ones + bends

    constraints = {1: [Sparse(sparse)] * bool(sparse) + [Smooth(smooth)] * bool(smooth)}
    model = nmode.cp_als(x, 2, constraints=constraints, nonnegative=nonnegative, tol=1e-14)
    factors = [f * model.weights ** (1 / 3) for f in model.factors]
    least = objective(*factors)
    for n, step in itertools.product(range(3), (-1e-4, 1e-4)):
        for index in np.ndindex(factors[n].shape):
            moved = [f.copy() for f in factors]
            moved[n][index] += step
            if moved[n][index] >= 0 or not nonnegative:
                assert objective(*moved) >= least * (1 - 1e-11)


def test_a_fit_without_constraints_runs_none_of_their_code(rng):
    modules, before = set(), sys.getprofile()
    sys.setprofile(lambda frame, *_: modules.add(frame.f_globals.get("__name__", "")))
    try:
        nmode.cp_als(rng.random(SHAPE), 1, ridge=0.1)
    finally:
        sys.setprofile(before)
    assert "nmode.cp.als" in modules
    assert not [name for name in modules if name.startswith("nmode.constraints")]


def test_every_mode_may_be_constrained(rng):
    factors = [np.linalg.qr(rng.standard_normal((size, 3)))[0] for size in SHAPE]
    x = cp_dense(factors, np.array([3.0, 2, 1]))
    model = nmode.cp_als(x, 3, constraints=dict.fromkeys(range(3), Orthogonal()))
    np.testing.assert_allclose(model.weights, [3, 2, 1])
    x = cp_dense([rng.dirichlet(np.ones(size), 2).T for size in SHAPE], np.array([0.7, 0.3]))
    model = nmode.cp_als(x, 2, constraints=dict.fromkeys(range(3), Simplex()))
    np.testing.assert_allclose(model.weights, [0.7, 0.3], rtol=1e-6)


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({1: [Orthogonal(), Monotone()]}, "Orthogonal and Monotone of mode 1"),
        ({1: [Known(-np.ones((14, 3))), NonNegative()]}, "NonNegative and Known of mode 1"),
        ({1: [Known(np.eye(14, 3)), Monotone()]}, "Monotone and Known"),
        ({1: [Known(np.ones((14, 3))), Simplex()]}, "Simplex and Known"),
        ({1: [Known(np.zeros((14, 3))), Simplex()]}, "Simplex and Known"),
        ({1: Known(np.ones((3, 3)))}, r"shape \(14, 3\)"),
        (dict.fromkeys(range(3), Fraction()), "carry the weights"),
        ({1: Unimodal}, r"write Unimodal\(\)"),
        ([Unimodal()], "must map modes"),
        ({3: Unimodal()}, "out of range"),
    ],
)
def test_what_cannot_be_met_is_named(rng, constraints, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nmode.cp_als(rng.random(SHAPE), 3, constraints=constraints)


def test_a_gradient_is_refused_with_its_reason(on_torch, rng):
    x, known = on_torch(rng.random(SHAPE)).requires_grad_(), Known(np.eye(9, 1) * 0 + 1)
    for parts, reason in (Fraction(), "Fraction, whose"), ([Simplex(True), known], "both set"):
        with pytest.raises(ValueError, match=f"{reason}.* has no gradient"):
            nmode.cp_als(x, 1, constraints={0: parts})


@pytest.mark.parametrize("kind", [k for k in KINDS if k not in ("unimodal", "falling", "own")])
def test_gradients_against_finite_differences(on_torch, rng, kind):
    _, x, constraints, is_met = noisy_case(kind, rng, noise=0.2)
    assert is_met(
        checked_gradient(on_torch, rng, x, constraints=constraints, ridge=0.01).factors[1]
    )


@pytest.mark.parametrize("holes", [0, 0.3])
@pytest.mark.parametrize(
    "constraints", [{1: Sparse(0.2)}, {0: Sparse(0.1), 1: [Smooth(1), NonNegative()]}]
)
def test_gradients_under_penalties(on_torch, rng, constraints, holes):
    x, mask = noisy_case("peak", rng, noise=0.2)[1], rng.random(SHAPE) >= holes
    checked_gradient(on_torch, rng, x, constraints=constraints, mask=mask)


def checked_gradient(on_torch, rng, x, init="auto", **options):
    options["tol"] = 1e-15
    model = nmode.cp_als(tracked := on_torch(x).requires_grad_(), 3, init=init, **options)
    probes = [rng.standard_normal(a.shape) for a in (model.weights, *model.factors)]

    def loss(model, on=np.asarray):
        arrays = model.weights, *model.factors
        return sum((on(p) * a).sum() for p, a in zip(probes, arrays, strict=True))

    loss(model, on_torch).backward()
    start, step = model.detach().to("numpy"), 1e-4 * rng.standard_normal(x.shape)
    up, down = (loss(nmode.cp_als(x + s, 3, init=start, **options)) for s in (step, -step))
    assert np.sum(host(tracked.grad) * step) == pytest.approx((up - down) / 2, rel=2e-3, abs=3e-6)
    return start


@pytest.mark.parametrize("part", [Sparse(0.1), Smooth(1), Simplex(rows=True), Unimodal()])
def test_gradients_of_new_rows(on_torch, rng, part):
    x = noisy_case("rows", rng, noise=0.3)[1]
    model = nmode.cp_als(x, 3, constraints={1: part}, starts=1, tol=1e-3)
    probe, step = rng.standard_normal((14, 3)), 1e-6 * rng.standard_normal(SHAPE)
    for mask in None, rng.random(SHAPE) < 0.8:
        rows = model.transform(tracked := on_torch(x).requires_grad_(), 1, mask=mask)
        (rows * on_torch(probe)).sum().backward()
        up, down = (np.sum(probe * model.transform(x + s, 1, mask=mask)) for s in (step, -step))
        assert np.sum(host(tracked.grad) * step) == pytest.approx((up - down) / 2, rel=1e-3)


def mixtures(rng, how, noise=0.02):
    """A model, its measurement, and options that leave no mode free to take the weights."""
    shares, spectra = rng.dirichlet(np.ones(3), 9), planted("peak", rng)[0]
    truth = nmode.CPTensor([40, 10, 20], [shares, spectra, rng.random((8, 3))])
    options = {"constraints": {0: Simplex(rows=True)}}
    if how == "fixed":
        options |= {
            "init": (truth.weights, [rng.random((9, 3)), *truth.factors[1:]]),
            "fixed_modes": [1, 2],
        }
    elif how == "known":
        truth = nmode.CPTensor(None, [shares, spectra * truth.weights, truth.factors[2]])
        options["constraints"] |= {n: Known(truth.factors[n]) for n in (1, 2)}
    else:
        truth = nmode.CPTensor([40, -10, 20], truth.factors)
        halves = (np.where(np.arange(len(f))[:, None] % 2, np.nan, f) for f in truth.factors)
        options["constraints"] = dict(enumerate(map(Known, halves)))
    x = truth.to_dense()
    return truth, x + noise * x.std() * rng.standard_normal(SHAPE), options


@pytest.mark.parametrize("how", ["known", "entries"])
def test_weights_are_held_or_fitted_where_no_mode_can_take_them(on, rng, how, tmp_path):
    truth, x, options = mixtures(rng, how)
    nmode.save(tmp_path / "model.npz", nmode.cp_als(on(x), 3, starts=1, **options))
    model = nmode.load(tmp_path / "model.npz").normalize()
    assert np.linalg.norm(model.to_dense() - x) <= np.linalg.norm(truth.to_dense() - x)
    np.testing.assert_allclose(model.weights, truth.weights, rtol=0.03)
    for n in range(3) if how == "entries" else (1, 2):
        assert np.array_equal(model.factors[n][::2], truth.factors[n][::2])
    if how != "entries":
        for shares in model.factors[0], model.transform(x):
            np.testing.assert_allclose(shares.sum(axis=1), 1, rtol=1e-14)
            np.testing.assert_allclose(shares, truth.factors[0], atol=0.02)


@pytest.mark.parametrize("how", ["fixed", "entries"])
def test_such_weights_with_batches_losses_and_gradients(on_torch, rng, how):
    truth, x, options = mixtures(rng, how)
    units = 1 if how == "fixed" else 1e-9
    batch = np.where(rng.random(SHAPE) < 0.2, np.nan, [x, units * x])
    weights = nmode.cp_als(batch, 3, batch_dims=1, **options).weights / [[1], [units]]
    robust = nmode.gcp(x, 3, "huber", **options)
    for found in *weights, robust.weights:
        np.testing.assert_allclose(found, truth.weights, rtol=0.05)
    np.testing.assert_allclose(robust.factors[0], truth.factors[0], atol=0.03)
    checked_gradient(on_torch, rng, x, **options)


def fully_constrained(x, spectra):
    """SciPy's NNLS of each row's observed entries, with a heavy equation for the sum."""
    heavy = np.full((1, spectra.shape[1]), 1e6)
    pairs = ((spectra[~np.isnan(row)], row[~np.isnan(row)]) for row in x)
    return [optimize.nnls(np.r_[a, heavy], np.r_[b, 1e6])[0] for a, b in pairs]


@pytest.mark.parametrize("how", ["known", "fixed"])
def test_unmixing_is_fully_constrained_least_squares(on, rng, how):
    spectra, shares = planted("peak", rng)[0] + 3, rng.dirichlet([1, 1, 1e-9], 20)
    x = shares * rng.uniform(0.8, 1.1, (2, 20, 1)) @ spectra.T  # brightness is not in the model
    x[rng.random(x.shape) < 0.1] = np.nan
    weights, options = np.ones(3), {"constraints": {0: Simplex(rows=True), 1: Known(spectra)}}
    if how == "fixed":
        weights, options = np.array([2.0, 5, 1]), {"constraints": {0: Simplex(rows=True)}}
        options |= {"init": (weights, [shares * 0, spectra / weights]), "fixed_modes": [1]}
    model = nmode.cp_als(on(x), 3, batch_dims=1, **options).normalize()
    assert np.array_equal(host(model.weights), [weights] * 2)
    best = [fully_constrained(item, spectra) for item in x]
    np.testing.assert_allclose(host(model.factors[0]), best, atol=1e-6)
    with pytest.warns(UserWarning, match="give the spectra in the units of x"):
        nmode.cp_als(on(x[0] * 100), 3, **options)


@pytest.mark.parametrize("ridge", [None, 0.05])
def test_unmixing_finds_what_is_not_known_in_the_same_units(on_torch, rng, ridge):
    truth, x, _ = mixtures(rng, "known")
    spectra = np.where(np.arange(14)[:, None] % 2, np.nan, truth.factors[1])
    spectra[:, 2] = np.nan
    constraints = {0: Simplex(rows=True), 1: Known(spectra), 2: Known(truth.factors[2])}
    model = checked_gradient(on_torch, rng, x, constraints=constraints, ridge=ridge, starts=1)
    assert np.array_equal(model.weights, [1, 1, 1])
    np.testing.assert_allclose(
        model.factors[1], truth.factors[1], atol=0.05 * truth.factors[1].max()
    )


def test_similar_spectra_are_unmixed_in_single_precision(rng):
    spectra = 1 + 0.01 * rng.standard_normal((30, 8)).cumsum(axis=0).cumsum(axis=0) / 10
    x = rng.dirichlet(np.ones(8), 10) @ spectra.T + 0.02 * rng.standard_normal((10, 30))
    x, spectra = (a.astype(np.float32) for a in (x, spectra))
    model = nmode.cp_als(x, 8, constraints={0: Simplex(rows=True), 1: Known(spectra)})
    best = fully_constrained(x.astype(float), spectra.astype(float))
    np.testing.assert_allclose(model.factors[0], best, atol=1e-3)


def test_unmixing_with_a_shade(on_torch, rng):
    spectra, shares = planted("peak", rng)[0] * [1, 1, 0], rng.dirichlet(np.ones(3), 5)
    x, options = shares @ spectra.T, {"constraints": {0: Simplex(rows=True)}, "fixed_modes": [1]}
    model = nmode.cp_als(x, 3, init=(None, [shares * 0, spectra]), **options)
    np.testing.assert_allclose(model.factors[0], shares, atol=1e-8)
    with pytest.raises(ValueError, match="spectrum that is zero has no gradient"):
        nmode.cp_als(on_torch(x).requires_grad_(), 3, init=model, **options)
    with pytest.raises(ValueError, match="holds the weights of init"):
        nmode.cp_als(x, 3, init=([1, 1, 0], model.factors), **options)


def test_rows_that_sum_to_one_in_every_mode_leave_the_weights_to_the_fit(rng):
    truth = nmode.CPTensor([40, 20, 10], [rng.dirichlet([0.5] * 3, size) for size in SHAPE])
    x = truth.to_dense() + 0.01 * rng.standard_normal(SHAPE)
    constraints = dict.fromkeys(range(3), Simplex(rows=True))
    model = nmode.cp_als(x, 3, init=truth, constraints=constraints, tol=1e-4)
    np.testing.assert_allclose(model.weights, truth.weights, rtol=0.01)


def test_known_values_whose_squares_leave_the_range_are_refused(rng):
    x, known = rng.random(SHAPE, np.float32), Known(np.full((9, 1), 1e-20))
    with pytest.raises(ValueError, match="Known values must lie within 15 powers of ten"):
        nmode.cp_als(x, 1, constraints={0: known})


def test_a_spectrum_that_is_absent_gets_no_share(rng):
    spectra, shares = planted("peak", rng)[0], rng.dirichlet([1, 1, 1e-9], 30)
    x = shares @ spectra.T + 0.002 * rng.standard_normal((30, 14))
    model = nmode.cp_als(x, 3, constraints={0: Simplex(rows=True), 1: Known(spectra)})
    np.testing.assert_allclose(model.factors[0], shares, atol=0.02)


@pytest.mark.parametrize("penalty", [Sparse(0.1), Smooth(1)])
def test_transform_gives_back_the_rows_of_a_penalized_fit(on, rng, penalty, tmp_path):
    x = 1e3 * noisy_case("peak", rng)[1]
    x = on(np.stack([x, 5 * np.where(rng.random(SHAPE) < 0.5, x, 1.1 * x)]))
    model = nmode.cp_als(x, 3, constraints={1: penalty}, tol=1e-13, batch_dims=1)
    nmode.save(tmp_path / "model.npz", model)
    for mode in 0, 1:
        rows = nmode.load(tmp_path / "model.npz").transform(x, mode)
        np.testing.assert_allclose(host(rows), host(model.factors[mode]), atol=1e-4)


def test_a_sparse_code_does_not_depend_on_the_other_rows(rng):
    x = noisy_case("peak", rng)[1]
    model = nmode.cp_als(x, 3, constraints={0: Sparse(0.1)}, tol=1e-13)
    np.testing.assert_allclose(model.transform(x[:2]), model.factors[0][:2], atol=1e-4)


@pytest.mark.parametrize("signs", [[], [NonNegative()]])
def test_components_without_use_are_orthonormal_too(on, rng, signs):
    x = nmode.outer([rng.random(9), rng.random(14) * (np.arange(14) < 9), rng.random(8)])
    model = nmode.cp_als(on(x), 3, constraints={1: [Orthogonal(), *signs]}, ridge=0.3)
    factor = host(model.normalize().factors[1])
    assert host(model.weights)[-1] == 0
    np.testing.assert_allclose(factor.T @ factor, np.eye(3), atol=1e-6)


def test_a_distribution_without_use_keeps_its_known_zeros():
    zeros = np.where(np.eye(14, 3), 0, np.nan)
    factor = nmode.cp_als(np.zeros(SHAPE), 3, constraints={1: [Simplex(), Known(zeros)]}).factors[1]
    assert not factor.diagonal().any()
    np.testing.assert_allclose(factor.sum(axis=0), 1)


def test_clusters_beside_fixed_modes_are_the_best_for_each_row(rng):
    a, b, c = (rng.random((size, 3)) for size in SHAPE)
    x, weights = cp_dense([a, b, c]), rng.random(SHAPE)
    options = {"init": (None, [a, b[::-1], c]), "fixed_modes": [0, 2], "entry_weights": weights}
    model = nmode.cp_als(x, 3, constraints={1: [Orthogonal(), NonNegative()]}, **options)
    overlaps = np.einsum("ijk,ir,kr->jr", weights * x, a, c)
    gains = overlaps**2 / np.einsum("ijk,ir,kr->jr", weights, a**2, c**2)
    assert np.array_equal((model.factors[1] * model.weights).argmax(axis=1), gains.argmax(axis=1))


@pytest.mark.parametrize("kind", ["falling", "rows", "known", "windows", "summed"])
def test_a_fit_without_the_constraints_is_a_good_start(rng, kind):
    x, measured, constraints, _ = noisy_case(kind, rng)
    free = nmode.cp_als(measured, 3)
    for order in [0, 1, 2], [1, 2, 0]:
        init = free.weights[order], [factor[:, order] for factor in free.factors]
        model = nmode.cp_als(measured, 3, constraints=constraints, init=init)
        assert np.std(model.to_dense() - x) < 0.03 * x.std()


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_known_values_may_have_any_units_and_other_columns_have_length_1(rng, unit):
    x, measured, _, _ = noisy_case("peak", rng)
    values = np.full((14, 3), np.nan)
    values[[1, 3, 6], 0] = unit * planted("peak", rng)[0][[1, 3, 6], 0]
    model = nmode.cp_als(measured, 3, constraints={1: [Known(values), Unimodal(), NonNegative()]})
    assert np.std(model.to_dense() - x) < 0.03 * x.std()
    np.testing.assert_allclose(np.linalg.norm(model.factors[1][:, 1:], axis=0), 1)


def test_known_values_with_labels_must_be_in_the_order_of_the_data(rng):
    xr = pytest.importorskip("xarray")
    x = xr.DataArray(rng.random(SHAPE), dims=["a", "b", "c"], coords={"b": np.arange(14) + 300})
    values = xr.DataArray(np.where(np.eye(14, 1), 1, np.nan), {"b": x.b}, ["b", "component"])
    frame = values.to_pandas().convert_dtypes()
    for known in values, frame:
        assert nmode.cp_als(x, 1, constraints={"b": Known(known)}).factors[1][0, 0] == 1
        with pytest.raises(ValueError, match="labels"):
            nmode.cp_als(x, 1, constraints={"b": Known(known[::-1])})


@pytest.mark.parametrize(
    ("kind", "argument"), [(Monotone, "increasing"), (Simplex, "columns"), (Known, [[1j]])]
)
def test_an_argument_that_would_be_misread_is_refused(kind, argument):
    with pytest.raises(TypeError, match=kind.__name__):
        kind(argument)


def test_a_long_run_of_entries_does_not_move_a_known_one():
    values = np.full((400, 1), np.nan)
    values[[300, -1], 0] = 1e-3, 9
    x = np.outer(np.r_[np.linspace(2, 1, 300), np.linspace(0, 9, 100)], [1.0, 2.0])
    factor = nmode.cp_als(x, 1, constraints={0: [Monotone(), Known(values)]}).factors[0]
    assert np.all(factor[:301] == 1e-3)


def test_profiles_with_known_values_are_distributions_too(rng):
    factors = [rng.dirichlet(np.ones(6), 2).T for _ in range(3)]
    values = np.where(np.eye(6, 2) * [1, 0], factors[1], np.nan)
    model = nmode.parafac2(cp_dense(factors), 2, constraints={1: [Simplex(), Known(values)]})
    np.testing.assert_allclose(np.sum(model.factors[1], axis=1), 1)
