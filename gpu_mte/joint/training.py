"""Fitting a joint model to a batch, and predicting each of its rows from the other folds."""

import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache, partial

import numpy as np
import pyarrow as pa
from sklearn.exceptions import ConvergenceWarning
from tqdm import tqdm

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import FIRST, MAX_FOLDS, scramble
from gpu_mte.backends.threads import blocks
from gpu_mte.data.column import TEXT
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.keys.base import Codebook, Key, SingleKey
from gpu_mte.encoding.keys.words import Words
from gpu_mte.encoding.schemes.folds import Folds, is_leave_one_out, make_folds
from gpu_mte.encoding.targets import Target
from gpu_mte.errors import warn
from gpu_mte.joint.design import Design, Sample, Term
from gpu_mte.joint.model import JointModel
from gpu_mte.joint.quantities import Quantity
from gpu_mte.joint.solver import N_TABLES, Solution, Stopping, solve
from gpu_mte.limits import require_host_memory, require_summable
from gpu_mte.runtimes.fitted import Fitted

MAX_JOINT_FOLDS = 1000
ROWS_PER_WHITENED_NUMBER = 10


def joint_folds(batch: Batch) -> Folds:
    if is_leave_one_out(batch.options.cv) and batch.inputs.fold_ids is None:
        raise ValueError("Leave-one-out would take a joint model for each row, and it leaks. Use a fold count.")
    if not batch.backend.on_device:
        width = sum(spec.width for spec in batch.specs)
        what = f"{width:,} joint columns for {batch.n_rows:,} rows"
        require_host_memory(16 * width * batch.n_rows, what, "Group the rare classes, or fit on a sample.")
    folds = make_folds(batch)
    if folds.count > MAX_JOINT_FOLDS:
        raise ValueError(
            f"Each of the {folds.count:,} folds would take a joint model, and the limit is {MAX_JOINT_FOLDS:,}. Use "
            "5 to 20 folds: more buy almost nothing."
        )
    return folds


def fit_joint(
    batch: Batch,
    terms: tuple[Sequence[Key], Sequence[Words], Sequence[Quantity]],
    folds: Folds | None,
    stopping: Stopping,
    verbose: bool,
) -> tuple[Callable[[Fitted], JointModel], Array | None]:
    """The model of all rows and, given folds, each row's (target columns, rows) prediction from the other folds.

    `batch` holds the codes of all keys. The model is made by a call with their sums, so that those can wait.
    """
    (keys, words, quantities), backend, xp, coder = terms, batch.backend, batch.backend.xp, batch.coder()
    bags = {key: key.bag(coder.column(key.column), None, backend) for key in words}
    vocabularies = {key: bag.vocabulary for key, (_, _, bag) in bags.items()}
    numbers = xp.empty((len(quantities), batch.n_rows))
    for position, quantity in enumerate(quantities):
        numbers[position] = quantity.standardised(quantity.values(coder.column(quantity.column), backend))
    whitening = _whiten(numbers, batch)
    key_terms = [Term(coder.codes[key], coder.codebooks[key].size, None, frozenset(columns_of(key))) for key in keys]
    design = Design([*key_terms, *(Term(*bag) for bag in bags.values())], numbers, backend)
    smooth: float | Array = batch.settings.smooth
    if smooth == "bayes":
        hashes = [*hash_codes([*keys, *words], coder.codebooks | vocabularies), np.arange(len(quantities))]
        bits = np.concatenate([scramble(term + scramble(number + 1)) & 1 for number, term in enumerate(hashes)])
        smooth = backend.asarray(2.0 * bits - 1)

    solutions, predictions = [], []
    with tqdm(unit="sweep", disable=not verbose) as progress:
        for target in batch.targets:
            fit, weights = partial(_fit, design, target, smooth, stopping, progress), target.response.weights
            if folds is not None and folds.count <= MAX_FOLDS and not folds.train_rows:
                solutions.append(fit(Sample(weights, folds.ids, folds.count)))
                predictions.append(design.predict(*solutions[-1][:2], folds.ids))
                continue
            solutions.append(fit(Sample(weights)))
            if folds is not None:
                predictions.append(xp.empty((target.spec.width, batch.n_rows)))
                for is_tested, sample in _each_split(folds, weights, batch):
                    xp.copyto(predictions[-1], design.predict(*fit(sample)[:2]), where=is_tested)
    last = to_host(xp.concatenate([xp.column_stack([one.intercepts[-1], one.effects[-1]]) for one in solutions]))
    intercepts, effects = last[:, 0].copy(), last[:, 1:].copy()
    slopes = effects[:, effects.shape[1] - len(quantities) :]
    slopes[...] = slopes @ whitening
    strengths = np.array([solution.strengths[:-1] for solution in solutions])
    n_sweeps = max(solution.n_sweeps for solution in solutions)
    freedoms = np.max([solution.freedoms[len(keys) : -1] for solution in solutions], axis=0)
    shares = list(zip(words, (freedoms / batch.n_rows).tolist(), strict=True))
    model = partial(JointModel, keys, vocabularies, quantities, effects, intercepts, strengths, n_sweeps, shares)
    return model, xp.concatenate(predictions) if predictions else None


def _whiten(numbers: Array, batch: Batch) -> Array:
    """Make the numbers uncorrelated, in place. Returns the symmetric matrix that does it, on the host.

    Otherwise the penalty would wipe out a small difference of large numbers, such as a trip's end less its start.
    """
    backend, xp, weights = batch.backend, batch.backend.xp, batch.weights
    if not 1 < len(numbers) <= batch.n_rows / ROWS_PER_WHITENED_NUMBER:
        return np.eye(len(numbers))

    def product(a: Array, b: Array) -> Array:  # On a GPU, loading cuBLAS would take longer than the whole fit.
        return xp.stack([(row[:, None] * b).sum(axis=0) for row in a]) if backend.on_device else a @ b

    parts = blocks(batch.n_rows, batch.n_rows if backend.on_device else 2**15)
    shares = xp.full(batch.n_rows, 1 / batch.n_rows) if weights is None else weights / weights.sum()
    covariance = sum(product(numbers[:, rows] * shares[rows], numbers[:, rows].T) for rows in parts)
    variances, axes = np.linalg.eigh(to_host(covariance))
    is_real = variances > 1e-12
    whitening = (axes[:, is_real] / np.sqrt(variances[is_real])) @ axes[:, is_real].T
    for rows in parts:
        numbers[:, rows] = product(backend.asarray(whitening), numbers[:, rows])
    return whitening


def columns_of(key: Key) -> list[Hashable]:
    return [leaf.column for leaf in key.leaves if isinstance(leaf, SingleKey)]


def hash_codes(keys: Sequence[Key], codebooks: Mapping[Key, Codebook]) -> list[Array]:
    """For each key, a hash of each code's category, on the host. Unlike a code, it ignores row order and units."""

    @cache
    def hashes(key: Key) -> Array:
        combined, codebook = 0, codebooks[key]
        if key.parts:
            for part, codes in zip(key.parts, codebook.part_codes(), strict=True):
                combined = scramble(combined + hashes(part)[codes])
            return combined
        if codebook.type == TEXT:
            texts = to_host(codebook.values).cast(pa.large_binary()).to_pylist()
            words = np.fromiter(map(zlib.crc32, texts), "int64", len(texts))
        else:
            words = codebook.sorted()[1].astype("int64") + FIRST
        return np.append(np.arange(FIRST), scramble(words))

    return list(map(hashes, keys))


def _fit(
    design: Design, target: Target, smooth: float | Array, stopping: Stopping, progress: tqdm, sample: Sample
) -> Solution:
    spec, response = target.spec, target.response._replace(weights=sample.weights)
    low, high = map(float, to_host(design.backend.xp.stack([response.values.min(), response.values.max()])))
    total_weight = float(design.n_rows if sample.weights is None else sample.weights.sum())
    require_summable(spec.name, max(-low, high), high - low, total_weight, takes_squares=True)
    if sample.weights is not None and not bool((design.sums(None, 1, response, sample)[:, 0] > 0).all()):
        raise ValueError(
            f"Some rows cannot be encoded: outside their fold, target {spec.name!r} is always missing or has "
            "zero weight. Pass more rows with a target, or choose other folds."
        )
    if not design.backend.on_device:
        n_entries = max(design.n_effects, sum(term.n_codes for term in design.terms))
        require_host_memory(
            8 * N_TABLES * n_entries * (sample.n_folds + 1) * (spec.width + 1),
            f"A joint model of {design.n_effects:,} effects for each of {spec.width:,} target columns",
            "Group the rare categories or classes, use fewer folds, or use TargetEncoder.",
        )
    solution = solve(design, response, sample, smooth, stopping, progress.update)
    if not solution.has_converged:
        warn(
            f"The joint model of target {spec.name!r} did not converge in {stopping.max_iter} sweeps, so its "
            "column is less exact. Raise max_iter, smooth more, or drop keys that repeat one another.",
            ConvergenceWarning,
        )
    return solution._replace(intercepts=solution.intercepts + spec.shift)


def _each_split(folds: Folds, weights: Array | None, batch: Batch) -> Iterator[tuple[Array, Sample]]:
    """For folds that cannot share a sweep: flags for each one's rows, and its training rows as weights."""
    for fold in range(folds.count):
        is_tested, rows = folds.ids == fold, folds.train_rows
        uses = batch.backend.xp.bincount(rows[fold], minlength=batch.n_rows) if rows else ~is_tested
        yield is_tested, Sample(uses * (1.0 if weights is None else weights))
