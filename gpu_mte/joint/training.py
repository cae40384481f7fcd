"""Fitting a joint model to a batch, and predicting each of its rows from the other folds."""

from collections.abc import Callable, Iterator

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from tqdm import tqdm

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import MAX_FOLDS, Response
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.schemes.folds import Folds, is_leave_one_out, make_folds
from gpu_mte.encoding.targets import Target
from gpu_mte.errors import warn
from gpu_mte.joint.design import Design, Sample
from gpu_mte.joint.model import Formula, JointModel
from gpu_mte.joint.signs import draw_signs
from gpu_mte.joint.solver import N_TABLES, Solution, Stopping, solve
from gpu_mte.limits import require_host_memory, require_summable


def joint_folds(batch: Batch) -> Folds:
    if is_leave_one_out(batch.options.cv) and batch.inputs.fold_ids is None:
        raise ValueError("Leave-one-out would take a joint model for each row, and it leaks. Use a fold count.")
    return make_folds(batch)


def fit_joint(
    batch: Batch, formula: Formula, folds: Folds | None, stopping: Stopping, verbose: bool
) -> tuple[JointModel, Array | None]:
    """The model of all rows and, given folds, each row's (columns, rows) prediction from the other folds.

    `batch` holds the codes of all keys.
    """
    if folds is not None and not batch.backend.on_device:
        width = sum(spec.width for spec in batch.specs)
        what = f"{width:,} joint columns for {batch.n_rows:,} rows"
        require_host_memory(16 * width * batch.n_rows, what, "Group the rare classes, or fit on a sample.")
    with tqdm(unit="sweep", disable=not verbose) as progress:
        return _fit_targets(batch, formula, folds, stopping, progress.update)


def _fit_targets(
    batch: Batch, formula: Formula, folds: Folds | None, stopping: Stopping, after_sweep: Callable[[], object]
) -> tuple[JointModel, Array | None]:
    backend, coder = batch.backend, batch.coder()
    design, vocabularies = formula.design(coder, batch.n_rows, {})
    smooth: float | Array = batch.settings.smooth
    if smooth == "bayes":
        codebooks = coder.codebooks | vocabularies
        smooth = backend.asarray(draw_signs([*formula.keys, *formula.words], codebooks, len(formula.quantities)))
    unfinished = []

    def fit(target: Target, sample: Sample) -> Solution:
        _require_room(design, target, sample)
        response = target.response._replace(weights=sample.weights)
        _require_rows(design, target, response, sample)
        solution = solve(design, response, sample, smooth, stopping, after_sweep)
        if not solution.has_converged:
            unfinished.append(target.spec.name)
        return solution._replace(intercepts=solution.intercepts + target.spec.shift)

    effects, intercepts, strengths, predictions, n_sweeps = [], [], [], [], 0
    for target in batch.targets:
        _require_squares(target)
        weights = target.response.weights
        if folds is not None and folds.count <= MAX_FOLDS and not folds.train_rows:
            solution = fit(target, Sample(weights, folds.ids, folds.count))
            predictions.append(design.predict(solution.effects, solution.intercepts, folds.ids))
        else:
            solution = fit(target, Sample(weights))
            if folds is not None:
                predictions.append(backend.xp.empty((target.spec.width, batch.n_rows)))
                for is_tested, sample in _each_split(folds, weights, batch):
                    backend.xp.copyto(predictions[-1], design.predict(*fit(target, sample)[:2]), where=is_tested)
        effects.append(to_host(solution.effects[-1]))
        intercepts.append(to_host(solution.intercepts[-1]))
        strengths.append(solution.strengths[:-1])
        n_sweeps = max(n_sweeps, solution.n_sweeps)
    if unfinished:
        warn(
            f"The joint model of target {unfinished[0]!r} did not converge in {stopping.max_iter} sweeps, so its "
            "column is less exact. Raise max_iter, smooth more, or drop keys that repeat one another.",
            ConvergenceWarning,
        )
    model = JointModel(
        formula, vocabularies, np.concatenate(effects), np.concatenate(intercepts), np.array(strengths), n_sweeps
    )
    return model, backend.xp.concatenate(predictions) if predictions else None


def _each_split(folds: Folds, weights: Array | None, batch: Batch) -> Iterator[tuple[Array, Sample]]:
    """For folds that cannot share a sweep: flags for each one's rows, and its training rows as weights."""
    for fold in range(folds.count):
        is_tested = folds.ids == fold
        uses = (
            batch.backend.xp.bincount(folds.train_rows[fold], minlength=batch.n_rows)
            if folds.train_rows
            else ~is_tested
        )
        yield is_tested, Sample(uses * (1.0 if weights is None else weights))


def _require_rows(design: Design, target: Target, response: Response, sample: Sample) -> None:
    if response.weights is not None and not bool((design.sums(None, 1, response, sample)[:, 0] > 0).all()):
        raise ValueError(
            f"Some rows cannot be encoded: outside their fold, target {target.spec.name!r} is always missing or has "
            "zero weight. Pass more rows with a target, or choose other folds."
        )


def _require_squares(target: Target) -> None:
    """The solver scales the target by its spread, whatever `smooth` is."""
    values, weights, _ = target.response
    low, high = float(values.min()), float(values.max())
    total_weight = float(len(values) if weights is None else weights.sum())
    require_summable(target.spec.name, max(-low, high), high - low, total_weight, takes_squares=True)


def _require_room(design: Design, target: Target, sample: Sample) -> None:
    if not design.backend.on_device:
        n_entries = max(design.n_effects, sum(term.n_codes for term in design.terms))
        require_host_memory(
            8 * N_TABLES * n_entries * (sample.n_folds + 1) * (target.spec.width + 1),
            f"A joint model of {design.n_effects:,} effects for each of {target.spec.width:,} target columns",
            "Group the rare categories or classes, use fewer folds, or use TargetEncoder.",
        )
