"""Fitting the effects of a joint model: ridge regression by preconditioned conjugate gradients.

With X and y centred, which frees the intercept, the effects b solve `(X'WX + strengths) b = X'Wy`. Each step fits
every term alone to what is left to explain, as backfitting does, and one sweep over the rows then tells how far to
move along all of those fits at once. Plain backfitting crawls when keys are nested, as a cross is in its parts.

The models of all folds share each sweep and nothing else. Each has its own scale, strengths and stopping point, so
not even a rounding error carries a fold's targets into that fold's model.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import Response
from gpu_mte.joint.design import Design, Sample
from gpu_mte.joint.strengths import Strengths

N_TABLES = 8
"""About how many arrays of (models, target columns, effects) a fit holds at once."""

WEAKEST = 1e-6
"""The strength that stands in for none, so that effects which the rows cannot tell apart stay finite. It is in
rows of mean weight.
"""


class Stopping(NamedTuple):
    max_iter: int = 500
    tol: float = 1e-3
    """How far an effect may still be from its place, in standard deviations of the target."""


class Solution(NamedTuple):
    effects: Array
    """(models, target columns, effects)."""
    intercepts: Array
    """(models, target columns)."""
    strengths: Array
    """On the host: the last model's, for each term and then for the slopes."""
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
    xp, n_models, width = design.backend.xp, sample.n_folds + 1, response.width
    sums, diagonals = design.moments(response, sample)
    totals, means, variances = _describe_target(design, response, sample)
    centres = sums[:, 0] / design.backend.asarray(totals)[:, None]
    signs = None if isinstance(smooth, float) else smooth

    # A goal is a right-hand side: one for each target column, and with signs one more for `Strengths`.
    goals = xp.empty((n_models, width + (signs is not None), design.n_effects))
    scales = design.backend.asarray(np.sqrt(variances))
    goals[:, :width] = sums[:, 1:] - sums[:, :1] * means[..., None]
    goals[:, :width] *= ((scales > 0) / (scales + (scales == 0)))[:, None, None]
    del sums
    if signs is not None:
        probes = xp.ones((n_models, 1, 1)) * signs
        goals[:, width:] = design.sweep(probes, -_dot(probes, centres[:, None]), sample)

    directions = xp.zeros(goals.shape)
    descents = [
        _Descent(design, goals[model], directions[model], diagonals[model], centres[model], totals[model], smooth)
        for model in range(n_models)
    ]
    n_sweeps, products = 0, directions
    while n_sweeps < stopping.max_iter and not all(descent.is_done for descent in descents):
        intercepts = xp.stack(design.backend.map(_Descent.choose_direction, descents))
        products = design.sweep(directions, intercepts, sample)
        design.backend.map(lambda pair: pair[0].move(pair[1], stopping.tol), list(zip(descents, products, strict=True)))
        n_sweeps += 1
        after_sweep()

    effects = xp.stack([descent.effects[:width] for descent in descents]) * scales[:, None, None]
    is_done = all(descent.is_done for descent in descents)
    return Solution(effects, means - _dot(effects, centres[:, None]), descents[-1].strengths, n_sweeps, is_done)


class _Descent:
    """One model's way to its solution. Arrays are (goals, effects); `direction` is a view that the sweep reads."""

    def __init__(
        self,
        design: Design,
        goals: Array,
        direction: Array,
        diagonal: Array,
        centre: Array,
        total_weight: float,
        smooth: float | Array,
    ) -> None:
        self._design, self._xp = design, design.backend.xp
        self._goals, self._direction, self._centre, self._total_weight = goals, direction, centre, total_weight
        self._key_spans = [span for term, span in zip(design.terms, design.spans[:-1], strict=True) if term.bag is None]
        self._variation = (diagonal - total_weight * centre**2).clip(0, None)
        self._diagonal = self._variation.copy()
        for span in self._key_spans:  # `_fit_terms_alone` centres these.
            self._diagonal[span] = diagonal[span]

        self.effects, self.is_done = self._xp.zeros(goals.shape), False
        self._residual = goals.copy()
        self._last: tuple[Array, Array] | None = None
        if isinstance(smooth, float):
            self._estimate, self._width = None, len(goals)
            weakest = WEAKEST * total_weight / design.numbers.shape[1]
            self._set_strengths(np.array([*[max(smooth, weakest)] * len(design.terms), weakest]))
        else:
            self._estimate, self._width = Strengths(design.spans, self._variation, total_weight, smooth), len(goals) - 1
            self._set_strengths(self._estimate.first_guess(goals[:-1]))

    def choose_direction(self) -> Array:
        """Set the direction, and return the intercepts that centre it."""
        if not self.is_done:
            fits = self._fit_terms_alone()
            if self._last is not None:  # Keep what the last step gained.
                product, curvature = self._last
                self._direction *= _ratio(-_dot(fits, product), curvature)
            self._direction += fits
        return -_dot(self._direction, self._centre)

    def move(self, product: Array, tol: float) -> None:
        """Go to the lowest loss along the direction, given its product with X'WX."""
        if self.is_done:
            return
        product += self._penalty * self._direction
        curvature = _dot(self._direction, product)
        step = _ratio(_dot(self._direction, self._residual), curvature)
        self.effects += step * self._direction
        self._residual -= step * product
        self._last = product, curvature

        if self._estimate is not None and not self._estimate.is_settled:
            explained = _dot(self.effects[:-1], self._goals[:-1]) + _dot(self.effects[:-1], self._residual[:-1])
            before = self._penalty
            self._set_strengths(self._estimate.improve(self.strengths, self.effects, float(explained.sum())))
            self._residual -= (self._penalty - before) * self.effects
            if self._estimate.is_settled:  # A direction made for other strengths would slow every later step.
                self._direction[...] = 0
        else:
            self.is_done = self._distance_left() <= tol

    def _fit_terms_alone(self) -> Array:
        fits = self._residual * self._inverse
        # With an intercept of its own to share, a key's effects add up to zero.
        for span in self._key_spans:
            fits[:, span] -= fits[:, span].sum(axis=1, keepdims=True) * self._share[span]
        return fits

    def _distance_left(self) -> float:
        """An estimate of how far an effect may still move.

        Between a category and those nested in it only the penalty decides, so there a residual r leaves the effects
        off by r / strength. Estimated strengths are too rough to be worth that: with them, held-out error
        stops falling at a far looser bound.
        """
        grip = self._penalty + 1e-4 * self._diagonal if self._estimate is None else 10 / self._inverse
        return float((self._xp.abs(self._residual[: self._width]) / grip).max())

    def _set_strengths(self, strengths: Array) -> None:
        self.strengths, self._penalty = strengths, self._xp.empty(len(self._diagonal))
        for span, strength in zip(self._design.spans, strengths.tolist(), strict=True):
            self._penalty[span] = strength
        self._inverse = 1 / (self._diagonal + self._penalty)
        self._share = self._diagonal * self._inverse
        for span in self._key_spans:
            self._share[span] /= self._share[span].sum()


def _describe_target(design: Design, response: Response, sample: Sample) -> tuple[Array, Array, Array]:
    """For each model: its weight (on the host), the mean of each target column, and their total variance (host)."""
    sums = design.sums(None, 1, response, sample)[..., 0]
    totals = to_host(sums[:, 0])
    means = sums[:, 1:] / sums[:, :1]
    if response.n_classes:
        squares = np.ones(len(totals))
    else:
        squared = Response(response.values.astype("float64") ** 2, response.weights)
        squares = to_host(design.sums(None, 1, squared, sample)[:, 1, 0]) / totals
    variances = squares - to_host((means**2).sum(axis=1))
    return totals, means, np.where(variances > 1e-12 * squares, variances, 0.0)


def _dot(a: Array, b: Array) -> Array:
    """Along the last axis. On the host, einsum needs no temporary array."""
    return np.einsum("...i,...i->...", a, b) if isinstance(a, np.ndarray) else (a * b).sum(axis=-1)


def _ratio(above: Array, below: Array) -> Array:
    """As a column; zero for a goal that is met already."""
    is_open = below > 1e-200
    return (above * is_open / (below + ~is_open))[:, None]
