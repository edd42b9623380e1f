"""What a coupled fit minimizes: Σ_t share_t (‖x_t − [[w_t; its factors]]‖² + its penalty).

Each x_t has norm 1. Factors are rank-first: one for each joint mode, and then the weights (R, T).
As for one tensor, a ridge counts each component as if its norm were spread evenly over the modes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple, Self

import numpy as np

from nmode.algebra.arrays import real_dot
from nmode.coupled.inputs import Input, Joined
from nmode.cp import ridge
from nmode.cp.accelerated import AcceleratedALS
from nmode.cp.als import Start
from nmode.cp.problem import Problem
from nmode.fitting.blocks import Equations
from nmode_backends import Array


class Rows(NamedTuple):
    """Where a tensor's slices lie in a joint mode, the reverse, and 1 where it has the slice."""

    places: Array
    sources: Array
    present: Array


class Term:
    """One tensor's part of the equations."""

    def __init__(self, given: Input, sizes: Sequence[int], share: float) -> None:
        operand, self.modes, self.share = given.intake.operand, given.modes, share
        self.problem, self.rows = Problem(operand, range(len(self.modes))), dict[int, Rows]()
        self._taken: dict[int, tuple[Array, Array]] = {}
        for k, places in enumerate(given.places):
            if places is not None:
                sources, present = np.zeros((2, sizes[self.modes[k]]), np.int64)
                sources[places], present[places] = np.arange(len(places)), 1
                indices = (operand.backend.from_numpy(x, operand.device) for x in (places, sources))
                self.rows[k] = Rows(*indices, ridge.beside(operand, present))  # type: ignore[call-arg]

    def own(self, factors: Sequence[Array]) -> list[Array]:
        """Its factors. They stay the same objects, so that the operand can reuse its passes."""
        own = [factors[n] for n in self.modes]
        for k, rows in self.rows.items():
            if k not in self._taken or self._taken[k][0] is not own[k]:
                self._taken[k] = own[k], self.problem.operand.xp.take(own[k], rows.places, axis=-1)
            own[k] = self._taken[k][1]
        return own

    def in_joint_mode(self, k: int, equations: Equations, weights: Array) -> Equations:
        """The equations of its mode k with its weights (..., R, 1), for the joint mode's rows."""
        xp, weighted = self.problem.operand.xp, weights * self.share
        pairs = weighted * weights.mT
        gram = equations.gram * (pairs[..., None, :, :] if equations.by_row else pairs)
        mttkrp = equations.mttkrp * weighted
        if k not in self.rows:
            return Equations(gram, mttkrp)
        _, sources, present = self.rows[k]
        gram = xp.take(gram, sources, axis=-3) if equations.by_row else gram[..., None, :, :]
        return Equations(gram * present[:, None, None], xp.take(mttkrp, sources, axis=-1) * present)

    def of_weights(self, equations: Equations, factor: Array) -> Equations:
        """The equations of its weights, from those of any mode and that mode's factor."""
        xp = self.problem.operand.xp
        if equations.by_row:
            gram = xp.sum(
                equations.gram * factor.mT[..., :, None] * factor.mT[..., None, :], axis=-3
            )
        else:
            gram = equations.gram * (factor @ factor.mT)
        return Equations(gram * self.share, real_dot(xp, factor, equations.mttkrp) * self.share)

    def squared_residual(self, factors: Sequence[Array], weights: Array) -> Array:
        """Its squared relative error, for weights (..., R, 1)."""
        first, *others = self.own(factors)
        return self.problem.squared_residual([first * weights, *others])


@dataclass(frozen=True)
class CoupledProblem(Problem):
    """Several terms. `operand` is the first one's, and tells only the type and the device.

    Attributes:
        uses: (modes, T): 1 where a term has a mode.
        energy: The squared norm of all terms together, which is 1 unless one is zero.
        ridges: For each term, what the ridge is multiplied by.
        powers: For each term, the power of a component's squared norm that is penalized.
    """

    terms: Sequence[Term] = field(kw_only=True)
    uses: Array = field(kw_only=True)
    energy: Array = field(kw_only=True)
    ridges: Array = None
    powers: Array = None

    @classmethod
    def of(cls, data: Joined, shares: Sequence[float], nonnegative: Sequence[int]) -> Self:
        """The problem without a penalty. If any signs are constrained, so are the weights'."""
        terms = [Term(x, data.sizes, share) for x, share in zip(data.inputs, shares, strict=True)]
        operand, count = terms[0].problem.operand, len(data.sizes)
        uses = np.array([[n in term.modes for term in terms] for n in range(count)], float)
        return cls(
            operand,
            # Modes that few terms have go first: they can improve their term at no cost to others.
            [*np.argsort(uses.sum(axis=1), kind="stable").tolist(), count],
            [*nonnegative, count] if nonnegative else (),
            terms=terms,
            uses=ridge.beside(operand, uses),
            energy=sum(term.share * term.problem.operand.energy for term in terms),
        )

    def penalized(self, ridges: np.ndarray, powers: np.ndarray, follows: bool = True) -> Self:
        """With these ridges for the terms, times the squared error if the ridge `follows` that."""
        shares = np.array([term.share for term in self.terms])
        one, ridges, powers = (
            ridge.beside(self.operand, x) for x in (np.ones(()), ridges * shares, powers)
        )
        common = {"strength": one} if follows else {"ridge": one}
        return replace(self, ridges=ridges, powers=powers, **common)

    def equations(self, factors: list[Array], modes: Sequence[int]) -> Iterator[Equations]:
        xp, latest = self.operand.xp, dict[int, tuple[int, Equations]]()

        def of_term(t: int, k: int) -> Equations:
            term = self.terms[t]
            latest[t] = k, next(term.problem.equations(term.own(factors), [k]))
            return latest[t][1]

        for mode in modes:
            parts = []
            for t, term in enumerate(self.terms):
                if mode in term.modes:
                    k = term.modes.index(mode)
                    parts.append(term.in_joint_mode(k, of_term(t, k), factors[-1][..., t : t + 1]))
                elif mode == len(factors) - 1:
                    k, equations = latest.get(t) or (0, of_term(t, 0))
                    parts.append(term.of_weights(equations, term.own(factors)[k]))
            if mode < len(factors) - 1:
                yield reduce(_added, parts)
            else:
                grams, sums = zip(*parts, strict=True)
                yield Equations(xp.stack(grams, axis=-3), xp.stack(sums, axis=-1))

    def squared_error(self, equations: Equations, factor: Array) -> Array:
        return self.operand.xp.abs(self.energy - self._explained(equations, factor, 2))

    def squared_errors(self, factors: list[Array]) -> Array:
        """Those of the terms, (..., T), from their norms."""
        xp, (equations,) = self.operand.xp, self.equations(factors, [len(factors) - 1])
        explained = xp.unstack(self._explained(equations, factors[-1], 1), axis=-1)
        pairs = zip(self.terms, explained, strict=True)
        return xp.abs(xp.stack([t.problem.operand.energy - x / t.share for t, x in pairs], axis=-1))

    def _explained(self, equations: Equations, weights: Array, axes: int) -> Array:
        parts = weights * (equations.mttkrp + equations.residual(weights))
        return self.operand.xp.sum(parts, axis=(-2, -1)[:axes], dtype=self.energy.dtype)

    def squared_residual(self, factors: Sequence[Array]) -> Array:
        return sum(
            term.share * term.squared_residual(factors, factors[-1][..., t : t + 1])
            for t, term in enumerate(self.terms)
        )

    def in_terms(self, by_mode: Array) -> Array:
        """Each term's product of its modes' positive numbers: (..., R, modes) to (..., R, T)."""
        xp = self.operand.xp
        return xp.exp(xp.log(by_mode) @ self.uses)

    def squared_lengths(self, factors: Sequence[Array]) -> Array:
        """Those of the factors' columns, as (..., R, modes). None is quite zero."""
        xp = self.operand.xp
        return xp.stack([real_dot(xp, f, f) for f in factors[:-1]], axis=-1) + self.operand.eps**4

    def squared_norms(self, factors: Sequence[Array], lengths: Array = None) -> Array:
        """Those of each component in each term, (..., R, T)."""
        lengths = self.squared_lengths(factors) if lengths is None else lengths
        return self.in_terms(lengths) * (factors[-1] ** 2 + self.operand.eps**4)

    def squared_weights(self, factors: Sequence[Array]) -> Array:
        xp, norms = self.operand.xp, self.squared_norms(factors)
        return xp.sum(norms, axis=(-2, -1), dtype=self.energy.dtype) / len(self.terms)

    @property
    def is_scale_free(self) -> bool:
        return self.ridge is not None

    @property
    def guessed(self) -> Sequence[int]:
        return self.free if self.nonnegative else self.free[1:]

    def _ridged_squares(self, factors: Sequence[Array]) -> Array:
        penalties = self.squared_norms(factors) ** self.powers * (self.ridges / self.powers)
        return self.operand.xp.sum(penalties, axis=(-2, -1))

    def seen_from(self, mode: int, factors: Sequence[Array]) -> tuple[Array, Array]:
        lengths = self.squared_lengths(factors)
        ridges = self.squared_norms(factors, lengths) ** self.powers * self.ridges
        ridges = ridges * self.ridge[..., None, None]  # type: ignore[index]
        if mode == len(factors) - 1:
            return (ridges / (factors[-1] ** 2 + self.operand.eps**4)).mT, None
        return (ridges @ self.uses[mode, :]) / lengths[..., mode], None

    def take(self, items: Array) -> Self:
        return self  # its items are starts, and the solver sets their ridges from their errors


def _added(first: Equations, second: Equations) -> Equations:
    grams = first.gram, second.gram
    if first.by_row != second.by_row:
        grams = tuple(x.gram if x.by_row else x.gram[..., None, :, :] for x in (first, second))
    return Equations(grams[0] + grams[1], first.mttkrp + second.mttkrp)


class CoupledALS(AcceleratedALS):
    """Accelerated sweeps of a `CoupledProblem`."""

    problem: CoupledProblem

    def __init__(
        self, problem: CoupledProblem, factors: Sequence[Array], tol: float | None, start: Start
    ) -> None:
        super().__init__(replace(problem, strength=None), factors, tol, start, math.inf, False)
        if problem.strength is not None:  # only the weights' equations give the whole error
            (equations,) = problem.equations(self.factors, problem.free[-1:])
            self.whole_problem, error = problem, problem.squared_error(equations, factors[-1])
            self._set_ridge(self.xp.minimum(error, problem.energy))

    def _rescaled(self, guess: list[Array]) -> list[Array]:
        """Move the scale of the factors to the weights, and that of the guess alike."""
        lengths = self.xp.sqrt(self.problem.squared_lengths(self.factors))
        gains = self.problem.in_terms(lengths)

        def rescaled(factors: list[Array]) -> list[Array]:
            units = [rows / lengths[..., n : n + 1] for n, rows in enumerate(factors[:-1])]
            return [*units, factors[-1] * gains]

        self.factors = rescaled(self.factors)
        return rescaled(guess)
