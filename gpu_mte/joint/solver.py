"""Fitting the effects of a joint model: ridge regression by preconditioned conjugate gradients.

With X and y centred, which frees the intercept, the effects b minimise

    (y - Xb)' W (y - Xb) + sum over terms of strength * |the term's effects|^2

so they solve `(X'WX + strengths) b = X'Wy`. Each iteration of `_Descent`:

1. fits every term alone to the residual, as backfitting does (Ghosh, Hastie and Owen, 2022);
2. makes those fits conjugate to the last direction (Notay's flexible conjugate gradients, 2000). Plain backfitting
   crawls when keys are nested, as a cross is in its parts;
3. multiplies the direction by X'WX, in one sweep over the rows;
4. moves to the lowest loss along the direction;
5. under `smooth="bayes"`, re-estimates the strengths until they stop changing.

The models of all folds share each sweep and nothing else. Each has its own scale, strengths and stopping point, so
not even a rounding error carries a fold's targets into that fold's model.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import Response
from gpu_mte.joint.design import Design, Sample

N_TABLES = 8
"""About how many arrays of (models, target columns, effects) a fit holds at once."""
NO_PENALTY = 1e-6
"""Stands in for a strength of 0, so that effects which the rows cannot tell apart stay finite."""

# Estimating the strengths ends after `MAX_UPDATES`, or once none changes by more than the share `STABLE`.
MAX_UPDATES, STABLE = 8, 0.1
MAX_FACTOR, MIN_STRENGTH = 4.0, 0.1
USUAL_STRENGTH = 100.0
"""Each term is taken to have one more effect, of the size that this strength implies. It steadies few-valued keys."""


class Stopping(NamedTuple):
    max_iter: int = 500
    tol: float = 1e-3
    """How far an effect may be from the solution, in standard deviations of the target."""


class Solution(NamedTuple):
    effects: Array
    """(models, target columns, effects)."""
    intercepts: Array
    """(models, target columns)."""
    strengths: Array
    """The last model's, for each term and then for the slopes."""
    freedoms: Array
    """Likewise, the degrees of freedom that each would have alone."""
    n_sweeps: int
    has_converged: bool


def solve(
    design: Design,
    response: Response,
    sample: Sample,
    smooth: float | Array,
    stopping: Stopping,
    after_sweep: Callable[[], object],
) -> Solution:
    """Fit each model of `sample`. `smooth` is one strength, or to estimate them a random sign for each effect."""
    backend, xp, n_models, width = design.backend, design.backend.xp, sample.n_folds + 1, response.width
    sums, diagonal = design.moments(response, sample)
    totals, means, scales = _target_moments(design, response, sample)
    centres = sums[:, :1] / totals

    # The right-hand sides: X'Wy for each target column at unit variance, and with signs X'WX signs.
    sides = xp.empty((n_models, width + (not isinstance(smooth, float)), design.n_effects))
    sides[:, :width] = (sums[:, 1:] - sums[:, :1] * means) * _ratio(1.0, scales)
    del sums
    if not isinstance(smooth, float):
        signs = xp.ones((n_models, 1, 1)) * smooth
        sides[:, width:] = design.sweep(signs, -_dot(signs, centres)[..., 0], sample)

    # A GPU takes all models in one launch. On a CPU, large tables are faster with a thread for each model.
    is_together = backend.on_device or sides.size < 2**19
    groups = [slice(None)] if is_together else [slice(model, model + 1) for model in range(n_models)]
    directions = xp.zeros(sides.shape)
    descents = [
        _Descent(design, sides[at], directions[at], diagonal[at], centres[at], totals[at], smooth) for at in groups
    ]
    n_sweeps, has_converged = 0, False
    while n_sweeps < stopping.max_iter and not has_converged:
        intercepts = xp.concatenate(backend.map(_Descent.choose_direction, descents))
        if any(descent.n_updates_left for descent in descents):
            products = design.sweep(directions, intercepts, sample)
        else:  # The signs have done their work.
            targets_only = xp.ascontiguousarray(directions[:, :width])
            products = design.sweep(targets_only, xp.ascontiguousarray(intercepts[:, :width]), sample)
        moves = [(descent, products[models]) for descent, models in zip(descents, groups, strict=True)]
        has_converged = all(backend.map(lambda move: move[0].move(move[1], stopping.tol), moves))
        n_sweeps += 1
        after_sweep()

    effects = xp.concatenate([descent.effects[:, :width] for descent in descents]) * scales
    intercepts = (means - _dot(effects, centres))[..., 0]
    strengths, freedoms = to_host(xp.stack([descents[-1].strengths, descents[-1].freedoms_alone()]))[:, -1, 0]
    return Solution(effects, intercepts, strengths, freedoms, n_sweeps, has_converged)


class _Descent:
    """The iterations of some models. Arrays are (models, right-hand sides or 1, effects or terms or 1)."""

    def __init__(
        self,
        design: Design,
        sides: Array,
        direction: Array,
        diagonal: Array,
        centre: Array,
        total_weight: Array,
        smooth: float | Array,
    ) -> None:
        """`direction` is a view of the array that the sweep reads."""
        xp = design.backend.xp
        self._design, self._xp, self._sides, self._direction = design, xp, sides, direction
        self._centre, self._total_weight = centre, total_weight
        self._variation = (diagonal - total_weight * centre**2).clip(0, None)  # The diagonal of the centred X'WX.
        self._diagonal = xp.where(design.is_key, diagonal, self._variation)  # Step 1 centres the keys itself.
        self.effects, self._residual = xp.zeros(sides.shape), sides.copy()
        self._last: tuple[Array, Array] | None = None

        self._signs = None if isinstance(smooth, float) else smooth
        self.n_updates_left = 0 if self._signs is None else MAX_UPDATES
        self._is_done = xp.zeros(total_weight.shape, dtype=bool)
        self._error = xp.ones(total_weight.shape)  # The share of the target's variance that is left.
        self._is_stable = self._is_done | (self._signs is None)
        if self._signs is None:
            asked = design.backend.asarray(np.array([*[smooth] * len(design.terms), 0.0]))
            self._set_strengths(xp.maximum(asked, NO_PENALTY * total_weight / design.n_rows))
        else:
            self._set_strengths(self._first_strengths())

    def choose_direction(self) -> Array:
        """Steps 1 and 2. Returns the intercepts that centre the direction."""
        fits = self._residual * self._inverse
        fits -= self._design.spread(self._design.by_term(fits)) * self._share  # A key's effects add up to zero.
        if self._last is not None:
            product, curvature = self._last
            self._direction *= _ratio(-_dot(fits, product), curvature)
        self._direction += fits
        return -_dot(self._direction, self._centre)[..., 0]

    def move(self, product: Array, tol: float) -> bool:
        """Steps 4 and 5, given the direction times X'WX. Returns whether every model has converged."""
        if product.shape != self.effects.shape:
            product = self._xp.concatenate([product, self._xp.zeros(self._penalty.shape)], axis=1)
        product += self._penalty * self._direction
        curvature = _dot(self._direction, product)
        step = _ratio(_dot(self._direction, self._residual), curvature) * ~self._is_done
        self.effects += step * self._direction
        self._residual -= step * product
        self._last = product, curvature

        self._is_done |= self._is_stable & (self._distance_left() <= tol)
        if self.n_updates_left:
            self._update_strengths()
        return bool(self._is_done.all())

    def freedoms_alone(self) -> Array:
        return self._design.by_term(self._variation / (self._variation + self._penalty))

    def _distance_left(self) -> Array:
        """An estimate of how far an effect may still move.

        Between a category and those nested in it only the penalty decides, so there a residual r leaves the effects
        off by r / strength. Estimated strengths are too rough to be worth that: with them, held-out error
        stops falling at a far looser bound, the more so the noisier the target.
        """
        if self._signs is None:
            distances = self._xp.abs(self._residual) / (self._penalty + 1e-4 * self._diagonal)
        else:
            distances = self._xp.abs(self._residual[:, :-1]) * (self._inverse / (100 * self._error**0.5).clip(10, None))
        return distances.max(axis=(1, 2), keepdims=True)

    def _set_strengths(self, strengths: Array) -> None:
        design = self._design
        self.strengths, self._penalty = strengths, design.spread(strengths)
        self._inverse = 1 / (self._diagonal + self._penalty)
        shares = self._diagonal * self._inverse * design.is_key
        self._share = shares * design.spread(_ratio(1.0, design.by_term(shares)))

    def _first_strengths(self) -> Array:
        """By the method of moments, for each term as if it were alone."""
        is_used = self._variation > 1e-9 * self._total_weight / self._design.n_effects
        between = (self._sides[:, :-1] ** 2).sum(axis=1, keepdims=True) * is_used / (self._variation + ~is_used)
        excess, exposure = self._design.by_term(between - is_used), self._design.by_term(self._variation)
        return ((exposure + USUAL_STRENGTH) / (excess.clip(0, None) + 1)).clip(1, 1000)

    def _update_strengths(self) -> None:
        """Step 5. As in a model with crossed random effects, a term's strength is Var(error) / Var(its effects).

        The likelihood is highest where Var(its effects) is the sum of their squares over the term's degrees of freedom
        (MacKay's fixed point). Counting those for each term alone would count what keys share twice, and shrink a key
        away in favour of its crosses. So the last right-hand side is a target whose true effects are random signs: how
        much of a term's signs the fit recovers is that term's degrees of freedom (Hutchinson's estimate of a trace).
        """
        xp, by_term, effects, old = self._xp, self._design.by_term, self.effects[:, :-1], self.strengths
        alone = self.freedoms_alone()
        freedom = by_term(self.effects[:, -1:] * self._signs).clip(0.2 * alone, alone)  # One draw of signs is noisy.
        explained = _dot(effects, self._sides[:, :-1] + self._residual[:, :-1]).sum(axis=1, keepdims=True)
        self._error = (1 - explained / self._total_weight).clip(1e-12, None)
        new = (freedom + 1) / (by_term(effects**2).sum(axis=1, keepdims=True) / self._error + 1 / USUAL_STRENGTH)
        new = xp.minimum(new.clip(MIN_STRENGTH, None), self._total_weight.clip(2 * USUAL_STRENGTH, None))
        new = xp.where(self._is_stable, old, new.clip(old / MAX_FACTOR, old * MAX_FACTOR))

        self._residual -= self._design.spread(new - old) * self.effects
        self._set_strengths(new)
        self.n_updates_left -= 1
        is_stable = (xp.abs(new / old - 1) < STABLE).all(axis=-1, keepdims=True) | (not self.n_updates_left)
        self._direction *= is_stable == self._is_stable  # One made for other strengths would slow every later step.
        self._is_stable = is_stable
        if bool(is_stable.all()):
            self.n_updates_left = 0


def _target_moments(design: Design, response: Response, sample: Sample) -> tuple[Array, Array, Array]:
    """For each model: its weight, the mean of each target column, and the root of their total variance."""
    sums = design.sums(None, 1, response, sample)
    totals, means = sums[:, :1], sums[:, 1:] / sums[:, :1]
    squares: float | Array = 1.0
    if not response.n_classes:
        squared = Response(response.values.astype("float64") ** 2, response.weights)
        squares = design.sums(None, 1, squared, sample)[:, 1:] / totals
    variances = squares - (means**2).sum(axis=1, keepdims=True)
    return totals, means, (variances * (variances > 1e-12 * squares)) ** 0.5


def _dot(a: Array, b: Array) -> Array:
    """Along the last axis, which is kept. On the host, einsum needs no temporary array."""
    return (np.einsum("...i,...i->...", a, b) if isinstance(a, np.ndarray) else (a * b).sum(axis=-1))[..., None]


def _ratio(above: float | Array, below: Array) -> Array:
    """Zero where `below` is."""
    is_positive = below > 1e-200
    return above * is_positive / (below + ~is_positive)
