import numpy as np
import pytest

import nmode
from nmode.boolean import intake
from tests.boolean.definitions import checked, cost, dense


@pytest.mark.parametrize("shape", [(40, 30, 20), (90, 80), (15, 14, 13, 12)])
def test_recovers_overlapping_components(on_native, storage, rng, shape):
    clean = dense([rng.random((size, 4)) < 0.35 for size in shape])
    x = clean ^ (rng.random(shape) < 0.01)
    model = nmode.boolean_cp(on_native(x), 4)
    np.testing.assert_array_equal(checked(on_native, model, x), clean)
    assert model.info.mismatches < nmode.saboteur(x, 4).info.mismatches / 1.5


def test_the_model_does_not_depend_on_the_storage(on_native, rng, monkeypatch):
    x = rng.random((17, 9, 12)) < 0.5
    expected = nmode.boolean_cp(x, 5).to_dense()
    monkeypatch.setattr(intake, "_is_dense", lambda shape, ones: False)
    np.testing.assert_array_equal(
        checked(on_native, nmode.boolean_cp(on_native(x), 5), x), expected
    )


def test_no_single_flip_helps(rng):
    x = rng.random((6, 5, 7)) < 0.45
    factors = [factor.copy() for factor in nmode.boolean_cp(x, 4, weight=1.5).factors]
    least = cost(x, dense(factors), 1.5)
    for factor in factors:
        for index in np.ndindex(factor.shape):
            factor[index] ^= True
            assert cost(x, dense(factors), 1.5) >= least
            factor[index] ^= True


@pytest.mark.parametrize("rank", [5, 9])
def test_a_rank_above_the_number_of_slices(on, rank):
    x = np.kron(np.eye(5), np.ones((2, 3)))[..., None] > 0
    model = nmode.boolean_cp(on(x), rank)
    np.testing.assert_array_equal(checked(on, model, x), x)
    assert model.rank == rank


def test_spare_components_replace_false_ones(rng):
    x = rng.random((5, 4, 3)) < 0.8
    assert nmode.saboteur(x, 3).info.mismatches > 0
    assert nmode.boolean_cp(x, 60).info.mismatches == 0
