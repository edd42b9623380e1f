"""A start in other units, or a poor one, must not be taken for noise and end at the zero model."""

import numpy as np
import pytest

import nmode

FITS = {
    "parafac2": lambda x, **options: nmode.parafac2(x, 2, **options),
    "coupled_cp": lambda x, **options: nmode.coupled_cp([x, x[:, :, 0]], 2, starts=1, **options),
    "gcp": lambda x, **options: nmode.gcp(x, 2, "huber", **options),
    "hooi": lambda x, **options: nmode.hooi(x, 2, **options),
    "tt_als": lambda x, **options: nmode.tt_als(x, 2, **options),
    "nonnegative_tucker": lambda x, **options: nmode.nonnegative_tucker(x, 2, **options),
}


@pytest.fixture(scope="module")
def holed():
    """Rank 2, with noise of under 1% and a second component of 17%."""
    rng = np.random.default_rng(1)
    x = np.einsum("ir,jr,kr->ijk", *(rng.random((size, 2)) for size in (6, 7, 5)))
    x += 0.01 * rng.random(x.shape)
    return np.where(rng.random(x.shape) < 0.2, np.nan, x)


@pytest.mark.parametrize("name", FITS)
def test_the_units_of_a_start_do_not_matter(holed, name):
    model = FITS[name](holed)
    for units in (1e-60 if name == "gcp" else 1e-200, 0.3, 1e6):
        assert FITS[name](holed * units, init=model).info.error < 0.01


@pytest.mark.parametrize("name", FITS)
def test_components_of_a_start_that_are_zero_come_to_life(holed, name):
    fitted = FITS[name](holed, max_iter=0)
    for kept in (0, 1):

        def cut(array, kept=kept):
            return array * (np.arange(array.shape[-1]) < kept)

        init = [m._map(cut) for m in fitted] if name == "coupled_cp" else fitted._map(cut)
        assert FITS[name](holed, init=init).info.error < 0.17 / 2


def test_parafac2_keeps_both_components_of_a_random_start(holed, rng):
    drawn = rng.random((6, 2)), rng.standard_normal((6, 7, 2)), rng.standard_normal((5, 2))
    for init in ("random", (None, (drawn[0], list(drawn[1]), drawn[2]))):
        assert nmode.parafac2(holed, 2, init=init).info.error < 0.17 / 2
