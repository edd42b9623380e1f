"""What `gcp` shares with every fit: options, refusals, files, new slices and studies."""

import numpy as np
import pytest

import nmode
from nmode import constraints as c
from tests.generalized.problems import LOSSES, SHAPE, planted, sparse


class Squares(nmode.Loss):
    def evaluate(self, xp, x, m):
        return (m - x) ** 2, 2 * (m - x)


class Halved(nmode.Loss):
    def evaluate(self, xp, x, m):
        return (m - x) ** 2, m - x


@pytest.mark.parametrize("name", LOSSES)
def test_a_loaded_model_gives_its_data_its_own_rows(rng, tmp_path, name):
    x, _ = planted(name)
    x[rng.random(SHAPE) < 0.2] = np.nan
    model = nmode.gcp(x, 2, name, tol=1e-9)
    nmode.save(tmp_path / "model.npz", model)
    loaded = nmode.load(tmp_path / "model.npz").transpose([1, 0, 2])
    assert (loaded.info.loss, loaded.info.deviance) == (model.info.loss, model.info.deviance)
    rows = loaded.transform(x[:, :4].transpose(1, 0, 2))
    np.testing.assert_allclose(rows, model.factors[1][:4], atol=1e-3)


def test_new_slices_are_scored_on_their_own_backend(on):
    x, _ = planted("negative_binomial")
    model = nmode.gcp(x, 2, "negative_binomial")
    on.assert_close(model.transform(on(x[:3])), model.factors[0][:3], 1e-2)


def test_a_users_loss_is_saved_by_name(tmp_path):
    x, _ = planted("huber")
    nmode.save(tmp_path / "model.npz", nmode.gcp(x, 1, Squares()))
    with pytest.raises(ValueError, match=r"no code.*Squares"):
        nmode.load(tmp_path / "model.npz").transform(x)


@pytest.mark.parametrize(
    ("name", "value"), [("poisson", -1), ("negative_binomial", -1), ("gamma", 0), ("bernoulli", 2)]
)
def test_data_outside_the_domain_is_located(on, name, value):
    x = np.ones((4, 5, 6))
    model = nmode.gcp(x, 1, name)
    x[1, 2, 3] = value
    for data in (on(np.asfortranarray(x)), sparse(x).to(on(x)), sparse(x, x < 9).to(on(x))):
        with pytest.raises(ValueError, match=rf"is {value} at \(1, 2, 3\)"):
            nmode.gcp(data, 1, name)
    with pytest.raises(ValueError, match=rf"x_new is {value} at \(1, 2, 3\)"):
        model.transform(x)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"loss": "normal"}, ValueError, "one of .*poisson"),
        ({"loss": nmode.losses.Huber}, TypeError, "instance"),
        ({"x": np.ones((3, 3), complex)}, (TypeError, ValueError), "real data"),
        ({"loss": Halved(), "x": np.eye(3)}, ValueError, "changes 2 times as fast"),
        ({"x": np.full((3, 3), 1e-20, np.float32)}, ValueError, "float64"),
        ({"x": nmode.SparseTensor([[9000], [5]], [-1], (9999, 9))}, ValueError, r"\(9000, 5\)"),
        ({"init": "svd"}, ValueError, "init must be"),
        ({"batch_dims": 1}, TypeError, "batch_dims"),
        ({"constraints": {0: c.Known([[0.0], [np.nan], [np.nan]])}}, ValueError, "zero where x"),
        ({"init": (None, [-np.ones((3, 1))] * 2), "fixed_modes": [0]}, ValueError, "not negative"),
    ],
)
def test_bad_arguments_are_named(options, error, words):
    with pytest.raises(error, match=words):
        nmode.gcp(**{"x": np.ones((3, 3)), "rank": 1, "loss": "poisson"} | options)


def test_gradients_of_new_rows_and_dask_are_refused():
    torch, dask = pytest.importorskip("torch"), pytest.importorskip("dask.array")
    x = torch.ones(3, 3, requires_grad=True)
    with pytest.raises(ValueError, match="no gradient"):
        nmode.gcp(x.detach(), 1, "poisson").transform(x)
    with pytest.raises(TypeError, match="in memory"):
        nmode.gcp(dask.ones((3, 3)), 1, "poisson")


@pytest.mark.parametrize("name", ["poisson", "bernoulli", "negative_binomial", "huber"])
@pytest.mark.parametrize("storage", [np.asarray, sparse])
def test_zeros_alone_are_predicted(name, storage):
    model = nmode.gcp(storage(np.zeros((6, 5, 4))), 2, name)
    assert np.abs(model.info.loss.mean(np, model.to_dense())).max() < 0.1


def test_stopping_and_starts():
    x, _ = planted("gamma")
    with pytest.warns(nmode.ConvergenceWarning, match="gcp reached max_iter=1"):
        rough = nmode.gcp(x, 4, "gamma", max_iter=1)
    assert not rough.info.converged
    same = nmode.gcp(x, 4, "gamma", init=rough, max_iter=0)
    np.testing.assert_allclose(same.to_dense(), rough.to_dense())
    seen = []
    stopped = nmode.gcp(x, 4, "gamma", callback=lambda m: seen.append(m.info) or len(seen) == 2)
    assert stopped.info.history == tuple(info.error for info in seen)
    assert seen[1].deviance < seen[0].deviance
    info = nmode.gcp(x, 2, "gamma", starts=3).info
    assert (info.starts, info.starts_at_best) == (3, 3)


@pytest.mark.parametrize(("loss", "sparse"), [("gamma", False), ("poisson", True)])
def test_info_counts_the_starts_of_a_race(loss, sparse):
    x, _ = planted(loss)
    x = nmode.SparseTensor(np.nonzero(x), x[x != 0], x.shape) if sparse else x
    info = nmode.gcp(x, 2, loss).info
    assert info.starts > 1
    assert 1 <= info.starts_at_best <= info.starts
    assert nmode.gcp(x, 2, loss, starts=1).info.starts == 1


def test_ctrl_c_keeps_the_model():
    def interrupt(model):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        nmode.gcp(planted("poisson")[0], 2, "poisson", callback=interrupt)
    assert caught.value.model.info.iterations == 1


def test_an_unobserved_slice_gets_a_zero_row():
    x, _ = planted("poisson")
    x[:, 2] = np.nan
    with pytest.warns(UserWarning, match="slice 2 of mode 1"):
        assert not nmode.gcp(x, 2, "poisson").factors[1][2].any()


@pytest.mark.parametrize("name", ["poisson", "bernoulli"])
def test_held_out_deviance_finds_the_rank(name):
    x, _ = planted(name, (24, 20, 16))
    study = nmode.select_rank(x, [1, 2, 3], fit=nmode.gcp, loss=name, folds=1)
    assert study.best == 2
    assert study.rows[1].held_out_error < 0.95 * study.rows[0].held_out_error < 0.95
    assert isinstance(study.model.info.loss, type(LOSSES[name]))


def test_diagnostics_do_not_take_log_odds_for_data():
    x, _ = planted("bernoulli")
    model = nmode.gcp(x, 1, "bernoulli")
    for diagnostic in (nmode.core_consistency, nmode.slice_diagnostics, nmode.explained_variance):
        with pytest.raises(ValueError, match="not in the data's units"):
            diagnostic(x, model)


def test_bootstrap_refits_under_the_models_loss():
    x, _ = planted("huber")
    bands = nmode.bootstrap(x, nmode.gcp(x, 2, LOSSES["huber"]), draws=8)
    assert np.max(bands.high[1] - bands.low[1]) < 0.1  # least squares follows the outliers
