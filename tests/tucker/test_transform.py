"""Factor rows for new slices."""

import numpy as np
import pytest

import nmode
from tests.reference import normal
from tests.tucker.helpers import times, tucker_tensor, unfolded


@pytest.mark.parametrize("mode", [0, -1])
def test_the_training_data_gives_back_the_factor(on, rng, mode):
    x = on(tucker_tensor(rng, (9, 8, 7), (3, 3, 2), noise=0.05))
    model = nmode.hooi(x, (3, None, 2), tol=1e-14)
    on.assert_close(model.transform(x, mode), on.numpy(model.factors[mode]), rtol=1e-7)


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.parametrize(("shape", "ranks"), [((9, 8), 3), ((9, 8, 7), (3, None, None))])
def test_a_hosvd_that_is_a_best_fit_gives_back_its_factor(on, rng, shape, ranks, sequential):
    x = on(normal(rng, shape))
    model = nmode.hosvd(x, ranks, sequential=sequential)
    on.assert_close(model.transform(x), on.numpy(model.factors[0]))


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.parametrize("noise", [1e-4, 0.01, 0.3])
def test_other_hosvds_give_it_back_to_second_order_in_the_error(rng, noise, sequential):
    x = tucker_tensor(rng, (9, 8, 7), (3, 3, 2), noise)
    model = nmode.hosvd(x, (3, 3, 2), sequential=sequential)
    for mode, factor in enumerate(model.factors):
        weakest = np.linalg.svd(unfolded(model.core, mode), compute_uv=False)[-1]
        bound = (np.linalg.norm(x - model.to_dense()) / weakest) ** 2 / 2
        assert np.linalg.norm(model.transform(x, mode) - factor) <= bound


@pytest.mark.parametrize("hidden", [0, 0.4])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_rows_solve_least_squares_on_observed_entries(on, rng, hidden, dtype):
    core = normal(rng, (2, 3, 4, 2), dtype) * 1e20
    factors = [normal(rng, (2, size, rank), dtype) for size, rank in [(6, 3), (9, 4), (5, 2)]]
    new = normal(rng, (2, 6, 3, 5), dtype)
    mask = rng.random(new.shape) >= hidden
    expected = np.empty((2, 3, 4), dtype)
    for item, row in np.ndindex(2, 3):
        design = unfolded(times(core[item], [factors[0][item], None, factors[2][item]]), 1).T
        seen = mask[item, :, row].ravel()
        expected[item, row] = np.linalg.lstsq(design[seen], new[item, :, row].ravel()[seen])[0]
    rows = nmode.TuckerTensor(core, factors).transform(on(new), 1, mask=mask)
    on.assert_close(rows, expected)


def test_components_without_weight_and_slices_without_data_get_zeros(on, rng):
    x = tucker_tensor(rng, (8, 7, 6), (2, 2, 2))
    model = nmode.hosvd(on(x), 3)
    expected = on.numpy(model.factors[0]) * [1, 1, 0]
    x[4], expected[4] = np.nan, 0
    with pytest.warns(UserWarning, match="slice 4 of mode 0"):
        on.assert_close(model.transform(on(x)), expected)


def test_bad_data_and_modes_are_refused(rng):
    model = nmode.hosvd(normal(rng, (6, 5, 4)), (2, None, 2))
    with pytest.raises(ValueError, match=r"x_new must have shape \(n, 5, 4\)"):
        model.transform(np.ones((3, 5, 3)))
    with pytest.raises(ValueError, match="mode 1 was left whole"):
        model.transform(np.ones((6, 5, 4)), 1)


def test_gradients_match_finite_differences(on_torch, rng):
    import torch

    def rows(new, core, factor):
        return nmode.TuckerTensor(core, [on_torch(np.ones((4, 2))), factor, None]).transform(new)

    inputs = [on_torch(normal(rng, s)).requires_grad_() for s in [(2, 3, 2), (2, 2, 2), (3, 2)]]
    assert torch.autograd.gradcheck(rows, inputs)


def test_new_slices_with_holes_have_gradients(on_torch, rng):
    import torch

    model = nmode.hooi(on_torch(normal(rng, (6, 5, 4))), 2)
    new, mask = on_torch(normal(rng, (2, 5, 4))).requires_grad_(), rng.random((2, 5, 4)) > 0.3
    assert torch.autograd.gradcheck(lambda new: model.transform(new, mask=mask), new)
