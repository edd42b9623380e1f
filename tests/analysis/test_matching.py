import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

import nmode
from nmode.algebra.assignment import best_assignment
from tests.reference import normal


def random_pair(rng, rank, dtype=np.float64):
    weights = rng.uniform(1, 2, rank).astype(dtype)
    return weights, [normal(rng, (size, rank), dtype) for size in (6, 5, 4)]


def model(on, pair):
    return nmode.CPTensor(on(pair[0]), [on(factor) for factor in pair[1]])


@settings(max_examples=200)
@given(st.integers(1, 12), st.integers(0, 4), st.sampled_from([3, 1000]), st.integers(0, 10**6))
def test_assignments_are_optimal(rows, spare, levels, seed):
    scores = np.random.default_rng(seed).integers(levels, size=(rows, rows + spare)) / levels
    columns = best_assignment(scores)
    assert len(set(columns)) == rows
    best = scores[linear_sum_assignment(scores, maximize=True)].sum()
    assert scores[range(rows), columns].sum() == pytest.approx(best)


@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 1e25), (np.complex128, 1e200j)])
def test_order_and_scaling_have_no_effect(on, rng, dtype, scale):
    weights, (a, b, c) = pair = random_pair(rng, 4, dtype)
    order = [2, 0, 3, 1]
    other = weights[order], [a[:, order] * -scale, b[:, order] / scale, -c[:, order]]
    match = nmode.factor_match(model(on, other), model(on, pair))
    assert match.permutation == order
    assert match.score == pytest.approx(1, abs=1e-6)
    assert nmode.factor_match(other, model(on, pair)).permutation == order


@pytest.mark.parametrize("weights", [True, False])
@pytest.mark.parametrize("ranks", [(5, 5), (3, 6), (6, 3)])
def test_scores_are_those_of_tlviz(on, rng, ranks, weights):
    tools = pytest.importorskip("tlviz.factor_tools")
    a, b = (random_pair(rng, rank) for rank in ranks)
    score, permutation = tools.factor_match_score(
        a, b, consider_weights=weights, return_permutation=True, allow_smaller_rank=True
    )
    match = nmode.factor_match(model(on, a), model(on, b), weights=weights)
    assert match.score == pytest.approx(score)
    assert match.permutation == [
        None if p == tools.NO_COLUMN else p for p in permutation[: ranks[0]]
    ]


def test_norms_count_by_their_ratio_and_zero_matches_zero(rng):
    _, factors = random_pair(rng, 3)
    a, b = (np.array([1.0, 0, 3]), factors), (np.array([4.0, 0, 3]), factors)
    assert nmode.factor_match(a, b).scores == pytest.approx([0.25, 1, 1])
    assert nmode.factor_match(a, b, weights=False).score == pytest.approx(1)


def test_bad_models_are_named(rng):
    weights, factors = a = random_pair(rng, 3)
    with pytest.raises(ValueError, match=r"one shape.*\(6, 5, 4\) and \(4, 5, 6\)"):
        nmode.factor_match(a, (weights, factors[::-1]))
    with pytest.raises(ValueError, match="b must have finite"):
        nmode.factor_match(a, (weights * np.nan, factors))
    with pytest.raises(TypeError, match="a must be a CPTensor"):
        nmode.factor_match(factors[0], a)


def test_labels_in_another_order_are_refused():
    a, b = (nmode.CPTensor(None, [np.eye(2)] * 2, mode_names=list(names)) for names in ("ij", "ji"))
    with pytest.raises((TypeError, ValueError), match="order"):
        nmode.factor_match(a, b)


def test_skipped_modes_may_differ_in_size_labels_and_scale(on, rng):
    shared, names = [rng.random((size, 3)) for size in (6, 5)], ["sample", "band", "time"]
    a, b = (
        nmode.CPTensor(
            None,
            [on(f[:, order]) for f in (scale * rng.random((len(samples), 3)), *shared)],
            mode_names=names,
            mode_labels=[list(samples), None, None],
        )
        for samples, scale, order in [("abcd", 1, [0, 1, 2]), ("xyz", 9, [2, 0, 1])]
    )
    match = nmode.factor_match(a, b, skip="sample")
    assert (match.score, match.permutation) == (pytest.approx(1), [1, 2, 0])
    with pytest.raises(ValueError, match="leave a mode"):
        nmode.factor_match(a, b, skip=[0, 1, 2])
