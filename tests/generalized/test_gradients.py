"""The gradient of `gcp`, against finite differences of whole fits."""

from functools import partial

import numpy as np
import pytest

import nmode
from nmode import constraints as c
from tests.generalized.problems import LOSSES, planted

torch = pytest.importorskip("torch")

SHAPE = (7, 6, 5)
SEEN = np.random.default_rng(1).random(SHAPE) < 0.8


class Shares(nmode.losses.Bernoulli):
    """Takes data between 0 and 1, so that it can be moved a little."""

    def accepts(self, xp, x):
        return xp.isfinite(x)


def score(model):
    """Depends on the tensor, the weights and a factor."""
    return (model.to_dense() ** 3).mean() + model.weights[0] + model.factors[0][1].sum()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("poisson", {}),
        ("poisson", {"mask": SEEN, "ridge": 0.1}),
        ("poisson", {"init": planted("poisson", SHAPE)[1], "fixed_modes": [1]}),
        ("gamma", {}),
        ("negative_binomial", {"entry_weights": 1.0 + SEEN}),
        ("bernoulli", {"mask": SEEN, "ridge": 0.5, "nonnegative": [1]}),
        ("huber", {"ridge": 1.0}),
    ],
)
def test_gradients_are_those_of_finite_differences(rng, name, options):
    x = np.asfortranarray(planted(name, SHAPE)[0])
    fit = partial(nmode.gcp, rank=2, loss=Shares() if name == "bernoulli" else LOSSES[name])
    data = torch.tensor(x, requires_grad=True)
    model = fit(data, **options)
    score(model).backward()
    step = 1e-3 * rng.standard_normal(SHAPE) * (x if LOSSES[name].nonnegative else 1)
    again = options | {"init": model.detach().to("numpy"), "tol": 1e-15}
    above, below = (score(fit(x + sign * step, **again)) for sign in (1, -1))
    changes = data.grad.numpy() * step
    assert abs(changes.sum() - (above - below) / 2) < 5e-3 * np.linalg.norm(changes)
    assert not data.grad[~options.get("mask", x == x)].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_rates_add_up_to_the_counts_even_where_those_are_zero(rng, dtype):
    x = torch.tensor(rng.poisson(0.1, (12, 10, 8)), dtype=dtype, requires_grad=True)
    nmode.gcp(x, 1, "poisson").to_dense().sum().backward()
    np.testing.assert_allclose(x.grad, 1, atol=2e-3)


@pytest.mark.parametrize(
    ("loss", "options", "words"),
    [
        ("negative_binomial", {}, r"NegativeBinomial\(dispersion\)"),
        (LOSSES["huber"], {}, "set ridge"),
        ("poisson", {"mask": SEEN}, "set ridge"),
        ("poisson", {"constraints": {0: c.Unimodal()}}, "constraints"),
    ],
)
def test_what_has_no_derivative_is_named(loss, options, words):
    with pytest.raises(ValueError, match=f"{words}.* has no gradient"):
        nmode.gcp(torch.ones(SHAPE, requires_grad=True), 1, loss, **options)
