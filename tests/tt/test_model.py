"""The arithmetic, measures and rounding of trains and rings."""

import math

import numpy as np
import pytest

import nmode
from tests.models.samples import SHAPE, sample
from tests.tt.helpers import dense, distance, random_cores, smooth, textbook, train


@pytest.mark.parametrize("outers", [(1, 1), (1, 3), (2, 3)])
@pytest.mark.parametrize("shape", [(4,), (3, 4), (3, 1, 4, 2)])
def test_arithmetic_and_measures(on, rng, shape, outers):
    first, second = (random_cores(rng, shape, 2, outer, np.complex128) for outer in outers)
    a, b, x, y = train(on, first), train(on, second), dense(first), dense(second)
    for model, expected in [
        (a + b, x + y),
        (b - a, y - x),
        (a * b, x * y),
        (1 - np.float64(2) * a / 4, 1 - x / 2),
        (sum([a, b, -a]) + 2j, y + 2j),
        (a / nmode.norm(a), x / np.linalg.norm(x)),
    ]:
        on.assert_close(model.to_dense(), expected)
    on.assert_close(nmode.inner(a, b), np.vdot(x, y))
    on.assert_close(nmode.inner(on(x), b), np.vdot(x, y))
    on.assert_close(nmode.norm(b), np.linalg.norm(y))


def test_mttkrp(on, rng):
    cores, factors = random_cores(rng, (3, 4, 5), 3, 2), [rng.random((n, 2)) for n in (3, 4, 5)]
    expected = np.einsum("ijk,ir,kr->jr", dense(cores), factors[0], factors[2])
    on.assert_close(nmode.mttkrp(train(on, cores), [*map(on, factors)], 1), expected)


@pytest.mark.parametrize("kind", ["cp", "tucker", "tucker2"])
def test_other_models_convert(on, rng, kind):
    model, x = sample(on, rng, kind, np.complex128)
    on.assert_close(model.to_tt().to_dense(), x)
    cores = random_cores(rng, SHAPE, 2)
    on.assert_close(nmode.inner(model, train(on, cores)), np.vdot(x, dense(cores)))


def test_order_100(on):
    ones = train(on, [np.ones((1, 10**4, 1))] * 100)
    assert (ones.compression_ratio, len(repr(ones)) < 160) == (math.inf, True)
    on.assert_close(nmode.norm(ones), 1e200)
    on.assert_close(nmode.inner(ones * 1e-150, ones * 1e-150), 1e100)
    on.assert_close(ones[(5,) * 98 + (slice(2), slice(3))], np.ones((2, 3)))
    on.assert_close(ones[([1, 2],) + (5,) * 99], np.ones(2))
    with pytest.raises(ValueError, match="above the limit"):
        ones.to_dense()


def test_rounding_where_the_norm_is_beyond_the_type(on):
    ones = train(on, [np.ones((1, 10, 1), np.float32)] * 100)
    rounded = (ones + ones).round(max_error=1e-4)
    assert (set(rounded.ranks), rounded.dtype) == ({1}, on.xp.float32)
    on.assert_close(rounded[(3,) * 100], 2, 1e-4)


def test_the_norm_of_a_difference_keeps_its_digits(on, rng):
    a, b = (train(on, random_cores(rng, (4,) * 5, 3)) for _ in range(2))
    on.assert_close(nmode.norm(a + b * 1e-10 - a), 1e-10 * np.linalg.norm(dense(b)), 1e-4)


def test_gradients_of_measures_where_ranks_are_deficient(on_torch, rng):
    import torch

    def measures(*cores):
        model = nmode.TTTensor(cores)
        return nmode.norm(model + model), nmode.inner(model, model * model)

    cores = [on_torch(core).requires_grad_() for core in random_cores(rng, (2, 2, 2), 2)]
    assert torch.autograd.gradcheck(measures, cores, fast_mode=True)
    with pytest.raises(TypeError, match="detach"):
        nmode.TTTensor(cores).round(1)


def test_random_entries_have_the_deviation():
    for ring in (False, True):
        draws = [nmode.TTTensor.random((20,) * 3, 4, ring=ring, std=3, seed=n) for n in range(30)]
        assert np.std([dense(draw) for draw in draws]) == pytest.approx(3, rel=0.05)
        assert draws[0].outer_rank == (4 if ring else 1)


def test_rounding_is_the_tt_svd(on):
    x = smooth((6,) * 5)
    whole = nmode.tt_svd(on(x), 40)
    assert distance(x, dense(whole.round(3))) == pytest.approx(textbook(x, 3)[1], rel=1e-6)
    for target in (1e-2, 1e-7, 1e-12):
        rounded = whole.round(max_error=target)
        assert distance(x, dense(rounded)) <= target
        assert np.all(np.array(rounded.ranks) <= textbook(x, max_error=target)[0])
    with pytest.warns(UserWarning, match="cannot be met"):
        whole.round(2, max_error=1e-9)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("kind", ["multiples", "falling", "unrelated", "cancelling", "unbalanced"])
def test_rounding_a_sum_of_eight(on, rng, kind, dtype):
    terms = [random_cores(rng, (9,) * 5, 8, dtype=dtype) for _ in range(8)]
    a = [train(on, cores) for cores in terms]
    tilted = train(on, [terms[1][0] * 1e170, *terms[1][1:-1], terms[1][-1] * 1e-170])
    parts, rank = {
        "multiples": ([a[0] * n for n in range(8)], 8),
        "falling": ([term * 1e-4**n for n, term in enumerate(a)], 16),
        "unrelated": (a, 64),
        "cancelling": ([*a[:3], a[3] * 1e-6, a[3] * 1e-6, *[-term for term in a[:3]]], 8),
        "unbalanced": ([a[0]] * 7 + [tilted], 16),
    }[kind]
    rounded = sum(parts).round(max_error=1e-6)
    assert max(rounded.ranks) == rank
    assert distance(sum(map(dense, parts)), dense(rounded)) <= 1e-6


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("scale", [1, 1e-158])
def test_rounding_high_ranks_is_the_tt_svd(on, rng, dtype, scale):
    terms = [random_cores(rng, (7,) * 5, 6, dtype=dtype) for _ in range(9)]
    x = sum(dense(cores) * 0.2**n for n, cores in enumerate(terms))
    *cores, last = sum(train(on, cores) * 0.2**n for n, cores in enumerate(terms)).cores
    model = nmode.TTTensor([*cores, last * scale])
    for rank in (5, 20):
        error = distance(x, dense(model.round(rank)) / scale)
        assert error == pytest.approx(textbook(x, rank)[1], rel=1e-6)
    for target in (0.3, 1e-2, 1e-4, 1e-9):
        rounded = model.round(max_error=target)
        assert distance(x, dense(rounded) / scale) <= target
        assert np.all(np.array(rounded.ranks) <= textbook(x, max_error=target)[0])


def test_rounding_rings_and_zeros(on, rng):
    ring = train(on, random_cores(rng, (5,) * 4, 3, 2))
    rounded = (ring + ring).round()
    assert (rounded.ranks, rounded.outer_rank) == ((3, 3, 3), 2)
    on.assert_close(rounded.to_dense(), 2 * dense(ring))
    noisy = ring + train(on, random_cores(rng, (5,) * 4, 3)) * 0.01
    assert 0 < distance(dense(noisy), dense(noisy.round(max_error=0.1))) <= 0.1
    zero = (ring * 0).round(max_error=0.1)
    assert (zero.ranks, float(nmode.norm(zero))) == ((1, 1, 1), 0)


def test_labels_are_kept_and_must_agree(rng):
    cores, names = random_cores(rng, (2, 3), 2), ("site", "day")
    a = nmode.TTTensor(cores, mode_names=names, mode_labels=[["x", "y"], None])
    both = (nmode.TTTensor(cores) + a * a).round(1)
    assert (both.mode_names, both.mode_labels[0].tolist()) == (names, ["x", "y"])
    with pytest.raises(ValueError, match="same mode names and labels"):
        a + nmode.TTTensor(cores, mode_labels=[["y", "x"], None])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: nmode.TTTensor([np.ones((2, 2))]), r"cores\[0\] must have a shape"),
        (lambda a: nmode.TTTensor(a.cores[:2]), r"rank that cores\[1\] ends with"),
        (lambda a: a + nmode.TTTensor.random((3, 3, 4), 2), "same shape"),
        (lambda a: a * np.ones((3, 3, 3)), "tt_svd"),
        (lambda a: a.round([1, 2, 2, 1]), "without the outer 1s"),
        (lambda a: a.round(max_error=1e-17), "at least"),
        (lambda a: (a * np.nan).round(1), "finite"),
        (lambda a: nmode.CPTensor(np.ones((2, 1)), [np.ones((2, 3, 1))] * 2).to_tt(), "batch_dims"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(nmode.TTTensor.random((3, 3, 3), 2))
