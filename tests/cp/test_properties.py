"""What every fit promises, over shapes, types, layouts, scales and pairs of options."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import nmode
from tests.cp.helpers import host, true_error
from tests.reference import low_rank

OPTIONS = ["holes", "nonnegative", "ridge", "fixed_modes", "starts", "textbook"]


@pytest.mark.filterwarnings("ignore::UserWarning")  # random problems are often degenerate
@given(
    shape=st.lists(st.integers(1, 6), min_size=2, max_size=5),
    rank=st.integers(1, 7),
    dtype=st.sampled_from([np.float32, np.float64, np.complex64, np.complex128]),
    order=st.sampled_from("CF"),
    scale=st.sampled_from([1e-20, 1.0, 1e15]),
    chosen=st.sets(st.sampled_from(OPTIONS), max_size=2),
    seed=st.integers(0, 1000),
)
@example(shape=[1, 1, 1], rank=7, dtype=np.complex64, order="C", scale=1e-20, chosen=set(), seed=2)
def test_invariants(on, shape, rank, dtype, order, scale, chosen, seed):
    rng, eps = np.random.default_rng(seed), float(np.finfo(dtype).eps)
    x = np.asarray(low_rank(rng, shape, 2, 0.3, dtype) * scale, dtype, order=order)
    observed = (rng.random(shape) > 0.2) | ("holes" not in chosen)
    observed.flat[0] = True
    start = [rng.random((size, rank)).astype(dtype) for size in shape]
    fixed = [len(shape) - 1] if "fixed_modes" in chosen else []
    free = len(shape) - len(fixed)
    options = {
        "init": (None, start) if fixed else "auto",
        "fixed_modes": fixed,
        "nonnegative": "nonnegative" in chosen and not np.iscomplexobj(x),
        "ridge": 0.01 * scale ** (2 - 2 / free) * ("ridge" in chosen),
        "starts": 1 + 2 * ("starts" in chosen),
        "accelerate": "textbook" not in chosen,
    }
    data = on(np.where(observed, x, np.nan).astype(dtype, order=order))
    model = host(nmode.cp_als(data, rank, max_iter=12, seed=seed, **options))

    weights, info = model.weights.real, model.info
    assert model.dtype == dtype
    assert info.missing == np.count_nonzero(~observed)
    assert info.history[-1] == info.error <= 1 + 10 * eps
    rounding = 100 * eps * max(1, float(weights.max()) / scale)
    assert info.error == pytest.approx(true_error(x, model, observed), rel=1e-3, abs=rounding)
    if not options["ridge"]:
        assert np.diff(np.square(info.history)).max(initial=0) < rounding
    assert weights.min() >= 0
    assert fixed or (np.diff(weights) <= 0).all()
    for mode, factor in enumerate(model.factors):
        if mode in fixed:
            np.testing.assert_array_equal(factor, start[mode])
        else:
            np.testing.assert_allclose(np.linalg.norm(factor[:, weights > 0], axis=0), 1, 100 * eps)
            assert not options["nonnegative"] or factor.min() >= 0


def test_fits_on_two_backends_in_two_threads(rng):
    torch = pytest.importorskip("torch")
    tensors = [low_rank(rng, (8, 7, 6), 2) for _ in range(8)]
    inputs = [torch.asarray(x) if n % 2 else x for n, x in enumerate(tensors)]
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(lambda x: nmode.cp_als(x, 2), inputs))
    for x, data, model in zip(tensors, inputs, models, strict=True):
        assert type(model.weights) is type(data)
        assert true_error(x, model) < 1e-13
