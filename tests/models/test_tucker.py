"""Building Tucker models, and changing their bases."""

import numpy as np
import pytest

import nmode
from tests.models.samples import sample
from tests.reference import normal

CORE, A = np.ones((2, 2)), np.ones((3, 2))


def test_ranks_and_compression_ratio():
    model = nmode.TuckerTensor(np.ones((2, 3, 4)), [np.ones((10, 2)), None, np.ones((20, 4))])
    assert (model.shape, model.ranks) == ((10, 3, 20), (2, 3, 4))
    assert model.compression_ratio == 600 / (24 + 20 + 80)


def test_writing_to_the_dense_tensor_leaves_the_model_alone():
    model = nmode.TuckerTensor(np.ones((2, 2)), [None, None])
    model.to_dense()[0, 0] = model[0][1] = 5
    np.testing.assert_array_equal(model.core, 1)


@pytest.mark.parametrize("kind", ["tucker", "tucker2", "tucker batch"])
def test_change_basis_keeps_the_tensor(on, rng, kind):
    model, dense = sample(on, rng, kind)
    matrices = [on(normal(rng, (rank, rank), np.complex128)) for rank in model.ranks[:-1]]
    changed = model.change_basis([*matrices, None])
    on.assert_close(changed.to_dense(), dense)
    modes = range(model.batch_dims, 3)
    on.assert_close(changed.core, on.numpy(nmode.multi_mode_product(model.core, matrices, modes)))


def test_change_basis_of_each_model_of_a_batch(on, rng):
    model, dense = sample(on, rng, "tucker batch")
    on.assert_close(model.change_basis([None, on(normal(rng, (2, 2, 2))), None]).to_dense(), dense)


def test_change_basis_takes_badly_scaled_matrices_and_those_of_numpy(on):
    model = nmode.TuckerTensor(on(CORE), [on(A), on(A)])
    on.assert_close(
        model.change_basis([np.diag([1e-20, 1e20]), None]).to_dense(), np.full((3, 3), 4)
    )


@pytest.mark.parametrize("matrix", [np.arange(1.0, 10).reshape(3, 3) / 10, np.ones((3, 3)), np.nan])
def test_change_basis_refuses_singular_matrices(on_native, matrix):
    model = nmode.TuckerTensor(on_native(np.ones((2, 3))), [None, None])
    with pytest.raises(ValueError, match=r"matrices\[1\] must be finite and invertible"):
        model.change_basis([None, on_native(matrix * np.ones((3, 3)))])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nmode.TuckerTensor(CORE, [A, A, A]), "each of the 3 factors"),
        (lambda: nmode.TuckerTensor(CORE, [A]), "for each mode of the core"),
        (lambda: nmode.TuckerTensor(CORE, [A, A.T]), r"factors\[1\] must have 2 columns"),
        (lambda: nmode.TuckerTensor(CORE[:0], [None, A]), "not empty"),
        (lambda: nmode.TuckerTensor(CORE, [A, A]).change_basis([CORE]), "each of the 2 modes"),
        (lambda: nmode.TuckerTensor(CORE, [A, A]).change_basis([A, None]), r"shape \(2, 2\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
