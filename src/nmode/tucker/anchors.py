"""The starts of a non-negative Tucker fit, and their race on a small model of the data."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nmode.algebra.products import multiply_modes
from nmode.fitting.driver import Stopping, iterate_unseen
from nmode.operands.base import Operand
from nmode.progress import Progress
from nmode.tucker.admm import Admm, Goal
from nmode.tucker.point import Point
from nmode_backends import backend_of

# For each round of a race: how many starts stay in it, and its most sweeps.
_ROUNDS = (8, 15), (4, 20), (2, 1000)
# The entries of all the starts that run side by side.
_ROOM = 2**23
# Starts whose errors agree this closely have found the same minimum.
_SAME = 1e-3


def start(guide: Point, number: int, rng: np.random.Generator) -> Point:
    """One of a series of non-negative models that stray ever further from the guide.

    The first is the guide in bases that are the identity at a few anchor rows, with its negative
    entries dropped. Its core is the part of the tensor at those rows, and so hardly negative.
    """
    backend, like = backend_of(guide.core), guide.core
    xp, factors, anchors = backend.xp, list(guide.bases), list(guide.bases)
    scrambled = number % 2 == 1
    blur = 0 if scrambled else number // 2 % 4
    for n in guide.modes:
        rows = backend.to_numpy(guide.bases[n]).astype(np.float64)
        picked = rows[_anchors(rows, rng if number else None)]
        factor, lengths = _unit_columns(np.maximum(rows @ np.linalg.pinv(picked), 0))
        if blur:
            factor, _ = _unit_columns(factor + blur * _unit_columns(rng.random(rows.shape) ** 4)[0])
        factors[n], anchors[n] = (
            backend.from_numpy(a, like.device, like.dtype)
            for a in (factor, picked * lengths[:, None] / (1 + blur))
        )
    core = xp.clip(multiply_modes(backend, guide.core, anchors), min=0.0)
    if scrambled:
        draw = backend.from_numpy(rng.random(core.shape) ** 4, like.device, like.dtype)
        core = draw * (xp.mean(core) / xp.mean(draw))
    return Point(core, factors)


def _anchors(rows: np.ndarray, rng: np.random.Generator | None) -> list[int]:
    """The most distinct rows, by successive projection (Gillis and Vavasis, 2014), or some."""
    picks = []
    for _ in range(rows.shape[1]):
        sizes = np.vecdot(rows, rows)
        picks.append(int(np.argmax(sizes if rng is None else sizes * rng.random(len(sizes)) ** 2)))
        rows = rows - np.outer(rows @ rows[picks[-1]], rows[picks[-1]] / (sizes[picks[-1]] or 1))
    return picks


def _unit_columns(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.linalg.norm(matrix, axis=0)
    return matrix / np.where(lengths > 0, lengths, 1), lengths


def field_size(guide: Point) -> int:
    """How many starts a race has room for."""
    entries = sum(math.prod(a.shape) for a in (guide.core, *guide.bases) if a is not None)
    return min(max(_ROOM // entries, _ROUNDS[-1][0]), _ROUNDS[0][0])


def race(
    operand: Operand, goal: Goal, entrants: Sequence[Point], stopping: Stopping, progress: Progress
) -> tuple[Point, int]:
    """The best fit of the guide, and how many starts were level with it when they left the race."""
    backend, xp, agreed = operand.backend, operand.xp, 0
    field = Point.zipped(lambda *arrays: xp.stack(arrays), *entrants)
    for (_, sweeps), (staying, _) in zip(_ROUNDS, [*_ROUNDS[1:], (1, 0)], strict=True):
        progress.update(0, "finding a start")
        rule = replace(stopping, max_iter=min(sweeps, stopping.max_iter))
        solver = Admm(operand, goal, field)
        (core, *bases), errors = iterate_unseen(solver, rule, field.core.shape[0])
        order = np.argsort(errors, kind="stable")
        agreed += int(level_with_best(errors, operand.eps)[order[staying:]].sum())
        field = Point(core, bases).take(xp, backend.from_numpy(order[:staying], operand.device))
    return field.map(lambda array: array[0, ...]), 1 + agreed


def level_with_best(errors: np.ndarray, eps: float) -> np.ndarray:
    """Which starts have the least error, as nearly as a fit can tell."""
    return np.asarray(errors <= errors.min() * (1 + _SAME) + eps**0.5)
