"""From `cv`, `groups` and `fold_ids` to a fold for each row, and the schemes that encode a row from the other folds."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, is_instance, to_host
from gpu_mte.backends import FIRST, MAX_FOLDS, Backend, Order, Window, fold_dtype
from gpu_mte.backends import Folds as Folds
from gpu_mte.data.column import Column, to_numpy
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.accumulators import (
    SPREAD,
    Cells,
    Quantiles,
    Summary,
    leave_folds_out,
    summarise,
    summarise_windows,
)
from gpu_mte.encoding.batch import Batch, Inputs
from gpu_mte.encoding.evidence import Centre, Evidence
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.schemes.base import OrderedScheme, Scheme, TargetRows, random_order, require_other_rows
from gpu_mte.encoding.settings import TrainingOptions
from gpu_mte.encoding.targets import Target
from gpu_mte.limits import require_host_memory

_FOLD_GROUPS = 5
"""A "bayes" strength for each fold would cost a fit each. So a group of folds shares one, from the other groups."""
_BACKWARDS = slice(None, None, -1)


def is_leave_one_out(cv: Any) -> bool:
    is_p_of_one = is_instance(cv, "sklearn.model_selection", "LeavePOut") and cv.p == 1
    return is_p_of_one or is_instance(cv, "sklearn.model_selection", "LeaveOneOut")


def make_folds(batch: Batch) -> Folds:
    """Rows without any target get a last fold of their own, and so are encoded from all labelled rows."""
    folds, xp = keep_twins_together(_folds_asked_for(batch), batch), batch.backend.xp
    if batch.unlabelled is None:
        return folds
    ids = xp.where(batch.unlabelled, folds.count, folds.ids.astype("int32"))
    return Folds(ids, folds.count + 1, folds.train_rows and [*folds.train_rows, xp.arange(batch.n_rows)])


def keep_twins_together(folds: Folds, batch: Batch) -> Folds:
    """Twins take the fold of the first of them, or of a random one where that spreads the copied rows more evenly.

    It does where folds go by position and the rows were shuffled: a row with many copies then first appears early.
    """
    if batch.copies is None:
        return folds
    xp, first = batch.backend.xp, batch.copies.first
    order = random_order(batch.n_rows, batch.options.seed, batch.backend)
    firsts, positions = xp.unique(first[order], return_index=True)

    def unevenness(ids: Array) -> float:
        n_rows, n_distinct = (xp.bincount(own, minlength=folds.count) for own in (ids, ids[firsts]))
        return float((n_rows**2 / n_distinct.clip(1, None)).sum()) if int(n_rows.max()) < len(ids) else np.inf

    of_first, of_any = folds.ids[first], folds.ids[order[positions][xp.searchsorted(firsts, first)]]
    ids = of_any if unevenness(of_any) < 0.98 * unevenness(of_first) else of_first
    train_rows = folds.train_rows and [rows[ids[rows] != fold] for fold, rows in enumerate(folds.train_rows)]
    return Folds(ids, folds.count, train_rows)


def _folds_asked_for(batch: Batch) -> Folds:
    inputs, options, backend = batch.inputs, batch.options, batch.backend
    cv, n_rows, target = options.cv, batch.n_rows, stratifying_target(batch)
    is_count = isinstance(cv, int | np.integer)
    if inputs.fold_ids is not None:
        vocabulary, codes = learn_labels(inputs.fold_ids, backend)
        return Folds(backend.take(backend.asarray(folds_of_ids(vocabulary)), codes), len(vocabulary))
    if inputs.groups is not None and is_count:
        vocabulary, codes = learn_labels(inputs.groups, backend)
        sizes = to_host(backend.xp.bincount(codes, minlength=vocabulary.size))
        return Folds(backend.take(backend.asarray(folds_of_groups(vocabulary, sizes, options)), codes), int(cv))
    if is_count:
        require_enough(n_rows, int(cv), "rows")
        if not options.shuffle:
            return block_folds(0, n_rows, n_rows, int(cv), backend)
        return random_folds(n_rows, int(cv), target, options.seed, backend)
    if inputs.groups is not None and (is_leave_one_out(cv) or not hasattr(cv, "split")):
        raise ValueError("This cv cannot keep groups together. Use a fold count or a group splitter, or drop groups.")
    if cv is None:
        return Folds(backend.xp.zeros(n_rows), 1, [backend.xp.arange(n_rows)])
    if is_leave_one_out(cv):
        require_enough(n_rows, 2, "rows")
        return Folds(backend.xp.arange(n_rows), n_rows)
    if inputs.groups is not None and is_instance(cv, "sklearn.model_selection", "LeaveOneGroupOut"):
        vocabulary, codes = learn_labels(inputs.groups, backend)  # Its own splits take a pass for each group.
        require_enough(len(vocabulary), 2, "groups")
        return Folds(backend.take(backend.asarray(folds_of_ids(vocabulary)), codes), len(vocabulary))
    if is_instance(cv, "sklearn.model_selection", "TimeSeriesSplit"):
        raise ValueError(
            "TimeSeriesSplit leaves the first rows out of every test set, so they could not be encoded. "
            "Use cv=Expanding() with time=, or with shuffle=False if the rows are in time order."
        )
    return _from_pairs(_split(cv, inputs, target) if hasattr(cv, "split") else cv, n_rows, backend)


def stratifying_target(batch: Batch) -> Target:
    """Later twins join the stratum of rows without a class, so that the classes of the rows that count are balanced."""
    target = next((target for target in batch.targets if target.strata is not None), batch.targets[0])
    if batch.copies is None or target.strata is None:
        return target
    strata = batch.backend.xp.where(batch.copies.is_first, target.strata, len(target.spec.classes or ()))
    return replace(target, strata=strata.astype("int32"))


def block_folds(first_row: int, n_rows: int, n_all_rows: int, count: int, backend: Backend) -> Folds:
    """Contiguous folds over `n_all_rows`, of which these are `n_rows` from `first_row` on."""
    size, n_longer = divmod(n_all_rows, count)
    starts = np.array([fold * size + min(fold, n_longer) - first_row for fold in range(1, count)])
    steps = backend.xp.zeros(n_rows, dtype=fold_dtype(count))
    steps[backend.asarray(starts[(starts > 0) & (starts < n_rows)])] = 1
    steps[0] = int((starts <= 0).sum())
    return Folds(steps.cumsum(dtype=fold_dtype(count)), count)


def random_folds(n_rows: int, count: int, target: Target, seed: int, backend: Backend) -> Folds:
    xp = backend.xp
    n_strata = len(target.spec.classes or ()) + 1
    if count <= MAX_FOLDS:
        return backend.assign_folds(target.strata, n_strata, n_rows, count, seed)
    order = random_order(n_rows, seed, backend)
    if target.strata is not None:
        order = order[xp.argsort(target.strata[order], kind="stable")]
    ids = xp.empty(n_rows, dtype="int32")
    ids[order] = xp.arange(n_rows, dtype="int32") % count
    return Folds(ids, count)


def learn_labels(column: Column, backend: Backend) -> tuple[Vocabulary, Array]:
    if column.missing is not None:
        raise ValueError(f"{column.name!r} has missing values. Give every row a label.")
    return Vocabulary.learn(column, backend)


def folds_of_ids(labels: Vocabulary) -> Array:
    """A host table from each `fold_ids` code to its fold."""
    if len(labels) < 2:
        raise ValueError("fold_ids has a single value, which leaves no rows to encode from. Use two or more folds.")
    return np.append([0] * FIRST, labels.sorted()[1]).astype(fold_dtype(len(labels)))


def folds_of_groups(groups: Vocabulary, sizes: Array, options: TrainingOptions) -> Array:
    """A host table from each group's code to its fold. It depends on the labels and sizes, not on the codes."""
    count = int(options.cv)
    require_enough(len(groups), count, "groups")
    order = groups.sorted_positions() + FIRST
    if options.shuffle:
        order = order[np.random.RandomState(options.seed).permutation(len(order))]  # A stream that never changes.
    order = order[np.argsort(-sizes[order], kind="stable")]
    turn = np.arange(len(order)) % (2 * count)  # Largest first, back and forth, keeps the folds about even.
    table = np.zeros(groups.size, dtype=fold_dtype(count))
    table[order] = np.minimum(turn, 2 * count - 1 - turn)
    return table


def require_enough(available: int, n_folds: int, what: str) -> None:
    if available < n_folds:
        raise ValueError(
            f"Cannot make {n_folds} folds from {available} {what} (n_samples={available}). Pass more {what}, "
            "lower cv, or use fit and then transform on other rows."
        )


def _split(splitter: Any, inputs: Inputs, target: Target) -> Iterable[tuple[Any, Any]]:
    X = inputs.source if hasattr(inputs.source, "shape") else np.zeros((inputs.frame.n_rows, 1))
    y = to_host(target.response.values) + target.spec.shift if target.strata is None else to_host(target.strata)
    if inputs.groups is None:
        return splitter.split(X, y)  # type: ignore[no-any-return]
    if inputs.groups.missing is not None:
        raise ValueError(f"{inputs.groups.name!r} has missing values. Give every row a group.")
    return splitter.split(X, y, to_numpy(inputs.groups.type, inputs.groups.decoded().values))  # type: ignore[no-any-return]


def _from_pairs(pairs: Iterable[Any], n_rows: int, backend: Backend) -> Folds:
    ids = np.full(n_rows, -1, dtype=np.int32)
    partial: dict[int, Array] = {}
    count = n_tested = n_listed = 0
    for pair in pairs:
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError("cv must give (train, test) pairs of row numbers. Pass a fold per row as fold_ids.")
        train, test = (row_numbers(rows, n_rows) for rows in pair)
        if not len(test):
            continue
        in_train = np.zeros(n_rows, dtype=bool)
        in_train[train] = True
        if in_train[test].any():
            raise ValueError(f"Split {count} of cv has rows in both its training and test set, which leaks. Part them.")
        if not len(train):
            raise ValueError(f"Split {count} of cv has no training rows. Give each some, or use Expanding().")
        if not len(train) == np.count_nonzero(in_train) == n_rows - len(test):
            partial[count], n_listed = train, n_listed + len(train)
            require_host_memory(8 * n_listed, "The lists of training rows of cv", "Use fewer splits, or fold_ids.")
        if ids[test].max() >= 0:  # At once, since a splitter such as LeavePOut has no end in sight.
            raise _not_once(f"split {count} repeats row {test[ids[test].argmax()]:,}")
        ids[test] = count
        count, n_tested = count + 1, n_tested + len(test)
    if n_tested != n_rows or ids.min() < 0:
        n_repeats = n_tested - np.count_nonzero(ids >= 0)
        raise _not_once(f"{np.count_nonzero(ids < 0):,} rows are in none and there are {n_repeats:,} repeats")
    if not partial:
        return Folds(backend.asarray(ids), count)
    train_rows = [partial[fold] if fold in partial else np.flatnonzero(ids != fold) for fold in range(count)]
    return Folds(backend.asarray(ids), count, [backend.asarray(rows) for rows in train_rows])


def _not_once(fault: str) -> ValueError:
    return ValueError(
        f"The test sets of cv must cover each row exactly once, but {fault}. Use a K-fold splitter, a list rather "
        "than a used-up generator, or Expanding() for ordered rows."
    )


def row_numbers(rows: Any, n_rows: int) -> Array:
    rows = np.asarray(to_host(rows))
    if rows.dtype == bool and rows.shape == (n_rows,):
        return np.flatnonzero(rows)
    if rows.size and (rows.ndim != 1 or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= n_rows):
        raise ValueError(f"The splits of cv must hold row positions from 0 to {n_rows - 1}, not index labels.")
    return rows.astype(np.int64, copy=False)


class KFoldScheme(Scheme):
    """One pass fills a table of sums by code and fold, which serves all rows."""

    def __init__(self, batch: Batch, folds: Folds) -> None:
        super().__init__(batch)
        self.folds, self.n_folds = folds, folds.count
        self.others, self.overall, self.baselines = {}, {}, {}
        self.centres: dict[TargetRows, Centre] = {}
        for target in self.targets:
            self.others[target], self.overall[target] = self.other_folds(target, None, 1)
            on_host = self.others[target].map(to_host)  # A few numbers, for which a device is slower.
            require_other_rows(target.spec, self.settings, on_host)
            self.centres[target] = Centre.of(on_host, target.spec.type, self.backend)
            self.baselines[target] = self.baseline(target, self.others[target].map(lambda part: part[0]), by_row=False)

    def cross_fit(self, target: TargetRows, key: Key, codes: Array, size: int) -> tuple[Evidence, Summary]:
        if self.settings.smooth == "bayes" and not target.accumulators(codes):
            table, total, strength = self.sums_and_strength(target, codes, size)
        else:
            table, total = self.other_folds(target, codes, size)
            strength = target.strength([(table, self.others[target])], self.n_folds)
        table.clear(slice(key.first_used_code(self.settings)))
        return Evidence(table, codes, self.folds.ids, self.baselines[target], strength), total

    def sums_and_strength(self, target: TargetRows, codes: Array, size: int) -> tuple[Summary, Summary, Array]:
        """`other_folds` and the "bayes" strength, from one pass over the table."""
        backend, centre = self.backend, self.centres[target]
        sums = self.folds.sums(codes, size, target.response, backend)
        totals, profile = backend.sum_others_and_profile(sums, centre.mean)
        return Summary(sums), Summary(totals[:, None]), backend.likeliest_strength(profile, centre.squares)

    def other_folds(self, target: TargetRows, codes: Array | None, size: int) -> tuple[Summary, Summary]:
        """For each (code, fold) the summary of the other folds, and for each code the total."""
        accumulators, response, backend = target.accumulators(codes), target.response, self.backend
        if not accumulators:
            return leave_folds_out(Summary(self.folds.sums(codes, size, response, backend)), backend)
        cells = Cells(codes, size, self.folds.ids, self.n_folds)
        mergeable = [accumulator for accumulator in accumulators if not isinstance(accumulator, Quantiles)]
        others, total = leave_folds_out(summarise(cells, response, mergeable, backend), backend)
        for accumulator in accumulators:
            if isinstance(accumulator, Quantiles):
                of_others, of_all = accumulator.of_other_folds(cells, response, backend)
                others, total = others.with_part(accumulator, of_others), total.with_part(accumulator, of_all)
        return others, total


class ManyFoldScheme(OrderedScheme):
    """Leave-one-out, and more folds than a table should have.

    With rows in order of fold, the other folds are the rows before a row's own fold and the rows after it.
    """

    def __init__(self, batch: Batch, folds: Folds) -> None:
        super().__init__(batch, Order(batch.backend.xp.argsort(folds.ids, kind="stable")))
        ordered_ids = self.order.arrange(folds.ids)
        self._before = self.backend.count_earlier(ordered_ids.astype("int64"))
        self._from_end = self.backend.count_earlier(-ordered_ids[_BACKWARDS].astype("int64"))
        self.baselines = {}
        for target in self.targets:
            others = self.usable(target, None, 1).map(self.order.restore)
            require_other_rows(target.spec, self.settings, others)
            self.baselines[target] = self.baseline(target, others, by_row=True)
        if self.settings.smooth == "bayes":
            self._groups = (folds.ids % _FOLD_GROUPS).astype("uint8")
            self._ordered_groups = self.order.arrange(self._groups)
            self._overall_by_group = {target: self._other_groups(target, None, 1) for target in self.targets}

    def usable(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        response, backend = self.ordered[target], self.backend
        accumulators = self.row_accumulators(target) if codes is None else target.accumulators(codes)
        mergeable = [accumulator for accumulator in accumulators if not isinstance(accumulator, Quantiles)]
        forwards = Window(codes, size, self._before)
        backwards = Window(None if codes is None else codes[_BACKWARDS], size, self._from_end)
        later = summarise_windows(backwards, response.take(_BACKWARDS), mergeable, backend)
        summary = summarise_windows(forwards, response, mergeable, backend) + later.map(lambda part: part[_BACKWARDS])
        for kind in accumulators:
            if isinstance(kind, Quantiles):
                n_rows = self.batch.n_rows
                from_end = backend.xp.arange(n_rows, dtype="int64") if self._from_end is None else self._from_end
                both_sides = backend.running_quantiles(forwards, n_rows - from_end[_BACKWARDS], response, kind.levels)
                summary = summary.with_part(kind, both_sides)
        return summary

    def strength(self, target: TargetRows, codes: Array, total: Summary) -> tuple[Array | None, Array | None]:
        if self.settings.smooth != "bayes":
            return target.strength([], 1), None
        by_group = self._other_groups(target, codes, len(total.sums))
        return target.strength([(by_group, self._overall_by_group[target])], _FOLD_GROUPS), self._groups

    def _other_groups(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        cells = Cells(codes, size, self._ordered_groups, _FOLD_GROUPS)
        accumulators = [SPREAD] if codes is None and SPREAD in target.accumulators(None) else []
        return leave_folds_out(summarise(cells, self.ordered[target], accumulators, self.backend), self.backend)[0]


class SplitScheme(Scheme):
    """A separate fit for each split of a splitter whose training rows are not all the other rows."""

    def __init__(self, batch: Batch, folds: Folds) -> None:
        super().__init__(batch)
        self.folds, self.baselines = folds, {}
        self._overalls = {target: list(self._each_split(target, None, 1)) for target in self.targets}
        for target, overalls in self._overalls.items():
            by_split = Summary.join(overalls).map(lambda part: part[:, 0])
            require_other_rows(target.spec, self.settings, by_split)
            self.baselines[target] = self.baseline(target, by_split, by_row=False)

    def cross_fit(self, target: TargetRows, key: Key, codes: Array, size: int) -> tuple[Evidence, Summary]:
        xp, ids = self.backend.xp, self.folds.ids
        strengths, pieces, tested = [], [], []
        for fold, table in enumerate(self._each_split(target, codes, size)):
            strengths.append(target.strength([(table, self._overalls[target][fold])], 1))
            table.clear(slice(key.first_used_code(self.settings)))
            tested.append(xp.flatnonzero(ids == fold))
            pieces.append(table.take(codes[tested[-1]]))
        cells = xp.empty(len(codes), dtype="int32")
        cells[xp.concatenate(tested)] = xp.arange(len(codes), dtype="int32")
        strength = None if strengths[0] is None else xp.concatenate(strengths)
        evidence = Evidence(Summary.join(pieces), cells, ids, self.baselines[target], strength)
        return evidence, self.total(target, codes, size)

    def _each_split(self, target: TargetRows, codes: Array | None, size: int) -> Iterator[Summary]:
        for rows in self.folds.train_rows or ():
            yield target.summarise(Cells(None if codes is None else codes[rows], size), target.response.take(rows))
