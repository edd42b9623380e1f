"""Host reads and integer products, on CPU tensors that nmode takes for a GPU's."""

import numpy as np
import pytest

import nmode
from tests.boolean.definitions import planted
from tests.test_device_budgets import count  # noqa: F401


def test_reads_grow_with_neither_samples_nor_slices(count, rng):  # noqa: F811
    for slices, samples in [(12, 5), (60, 200)]:
        x, _ = planted(rng, (200, 150, slices), 4, noise=0.02)
        counts = count(lambda data, samples=samples: nmode.saboteur(data, 4, samples=samples), x)
        assert counts["reads"] <= 25
        assert counts["largest read"] <= 2 * 200 * slices  # counts of rows, and never the cells


def test_no_storage_multiplies_integers(count, storage, rng):  # noqa: F811
    x, _ = planted(rng, (20, 15, 10), 4, noise=0.1)
    assert count(lambda data: nmode.boolean_cp(data, 3), x)["integer products"] == 0


@pytest.mark.parametrize("fit", [nmode.saboteur, nmode.boolean_cp])
@pytest.mark.parametrize(("shape", "density"), [((60, 50, 30), 0.4), ((300, 200, 30), 0.03)])
def test_a_device_gives_the_model_of_the_host(count, rng, fit, shape, density):  # noqa: F811
    x, _ = planted(rng, shape, 5, density, noise=density**2 / 2)
    x[..., ::7], models = False, []
    count(lambda data: models.append(fit(data, 4, weight=2)), x)
    for ours, host in zip(models[0].factors, fit(x, 4, weight=2).factors, strict=True):
        np.testing.assert_array_equal(ours.numpy(), host)


def test_tucker_with_holes_multiplies_no_integers(count, short_search, rng):  # noqa: F811
    x = np.where(rng.random((6, 5, 4)) < 0.2, np.nan, rng.random((6, 5, 4)) < 0.4)
    assert count(lambda data: nmode.boolean_tucker(data, 2), x)["integer products"] == 0
