"""Fitting on a source in one pass, and encoding its rows in a second. Memory follows the vocabulary, not the rows."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import reduce
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array
from gpu_mte.backends import Backend, Result, select_backend
from gpu_mte.batches import in_time
from gpu_mte.batches.sources import Source, checksum, is_plan
from gpu_mte.data.frames import read_frame
from gpu_mte.encoding import by_fold, training
from gpu_mte.encoding.batch import Batch, Inputs, Plan, TargetNames, as_target_names, is_name, read_inputs
from gpu_mte.encoding.by_fold import FoldRule, OtherFolds
from gpu_mte.encoding.keys.base import calibration_rows
from gpu_mte.encoding.merging import add_due_labels, require_mergeable
from gpu_mte.encoding.schema import build_schema, wants_search
from gpu_mte.encoding.settings import check_parameters
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.errors import NeedsAllRowsError, NoTargetError
from gpu_mte.runtimes.fitted import Fitted, add_state

_CHUNKS_IN_BATCH = 4
"""Merging costs as much as the vocabulary, so the first pass sums several chunks at once."""


def on_source(
    X: Any,
    params: dict[str, Any],
    arguments: dict[str, Any],
    run: "Callable[[SourceJob], Result]",
    plan: Plan | None = None,
) -> Result | None:
    """None if the source is to be read into memory: it is a Polars plan, and the job needs all rows."""
    try:
        with closing((job := SourceJob(X, params, arguments, plan)).source):
            return run(job)
    except NeedsAllRowsError:
        if is_plan(X):
            return None
        raise


class SourceJob:
    """One call on a source. `plan` is that of earlier batches, if any."""

    def __init__(self, X: Any, params: dict[str, Any], arguments: dict[str, Any], plan: Plan | None = None) -> None:
        self.source, self.params, self.plan = Source(X, params["verbose"]), params, plan
        self.arguments = {"groups": None, "fold_ids": None, **arguments}
        self.arguments["y"] = as_target_names(arguments["y"], self.source.names)
        for name, value in self.arguments.items():
            if not (value is None or is_name(value) or type(value) is TargetNames):
                raise NeedsAllRowsError(f"With a source that is read in batches, {name} must be the name of a column.")
        self.settings, self.options = check_parameters(params)
        require_mergeable(self.settings, self.settings)
        self.is_in_time = isinstance(self.options.cv, Expanding)
        if self.is_in_time and (self.source.library == "polars" or not self.settings.as_of):
            raise NeedsAllRowsError(
                "Expanding needs all rows in memory, unless it names the time: Expanding(time=...)."
            )
        if params["columns"] is None and self.source.index_columns:
            unlisted = [*self.source.index_columns, self.options.rule.time, self.options.rule.label_time]
            unlisted += self._inputs(self.source.no_rows).side_columns
            self.params = params | {"columns": [name for name in self.source.names if name not in unlisted]}
        self.columns = self._needed_columns()
        self._checksums: list[int] = []

    def fit(
        self,
        earlier: Fitted | None = None,
        rule: FoldRule | None = None,
        in_order: bool = False,
        needs_labels: bool = True,
    ) -> Fitted:
        """The first pass. With a `rule` the sums are kept by fold."""
        fitted, n_rows, samples = earlier, 0, []
        chunks = self.source.chunks(self.columns, "Summing") if self.plan else self._plan_and_read(needs_labels)
        while group := list(islice(chunks, _CHUNKS_IN_BATCH)):
            self._checksums += [checksum(chunk, self.columns) for chunk in group]
            rows = pa.concat_tables(group)
            batch = self._read(rows)
            if in_order and fitted and in_time.count_early_rows(fitted.state, batch):
                raise NeedsAllRowsError(f"The source is not in order of {self.options.rule.time!r}. Sort it by that.")
            state = training.fit(batch) if rule is None else by_fold.sum_by_fold(batch, rule.assign(batch, n_rows))
            fitted = add_state(fitted, state, batch.backend)
            self.plan = replace(batch.plan, known_targets=fitted.targets)
            # A sample for the check of copies. The share that it needs falls as more rows are read.
            positions = by_fold.sample_for_copies(len(rows), n_rows + len(rows), seed=n_rows)
            samples.append((len(rows), n_rows + positions, rows.take(positions)))
            n_rows += len(rows)
            del group, rows, batch, state
        assert fitted is not None
        if n_rows and self.source.can_reread and self.options.copies == "auto" and self.options.cv is not None:
            self._refuse_copies(samples, n_rows)
        return fitted

    def fit_transform(self) -> tuple[Fitted, Any]:
        """Fits now. The lazy result reads the source again."""
        if not self.source.can_reread:
            raise ValueError("fit_transform reads X twice, and a stream can be read only once. Pass a dataset.")
        if self.is_in_time:
            training.refuse_folds_with_expanding(self.arguments["groups"], self.arguments["fold_ids"])
        rule = None if self.is_in_time else self._fold_rule()
        fitted = self.fit(rule=rule, in_order=self.is_in_time)
        other_folds = None if rule is None else OtherFolds(fitted.whole, in_sample=rule.count == 1)
        schema, names = fitted.schema, fitted.names

        def encode() -> Iterator[pa.Table]:
            first_row, past, noise, seed = 0, None, self.options.noise, self.options.seed
            for rows in self._unchanged_chunks(None if schema.keeps_all else [*self.columns, *schema.kept]):
                batch = self._read(rows)
                frame, backend = batch.inputs.frame, batch.backend
                if rule is not None and other_folds is not None:
                    folds = rule.assign(batch, first_row)
                    block = other_folds.encode(frame, folds, batch.unlabelled, backend, (noise, seed, first_row))
                else:
                    past = in_time.append(past and add_due_labels(past, backend), in_time.waiting(batch), backend)
                    block = in_time.encode_appended(past, batch, seed, first_row)
                yield schema.build(frame, block, names)
                first_row += len(rows)

        empty = schema.build(read_frame(self.source.no_rows), np.empty((len(names), 0), self.settings.dtype), names)
        return Fitted([fitted.state], fitted.backend_name), self.source.lazily(encode, empty.schema)

    def _needed_columns(self) -> list[Hashable]:
        params, rule, empty = self.params, self.options.rule, self._inputs(self.source.no_rows)
        is_open = callable(params["columns"]) or wants_search(params["crosses"])
        if is_open or not self.source.can_reread:
            return list(self.source.names)
        keys = params["columns"], params["crosses"]
        read = build_schema(empty.frame, *keys, "drop", empty.side_columns, time=rule.time).read_columns
        if len(read) < 2 and self.options.copies == "auto":  # One key alone cannot tell copies from honest repeats.
            return list(self.source.names)
        return [*read, *empty.side_columns, rule.label_time]

    def _inputs(self, rows: pa.Table) -> Inputs:
        return read_inputs(rows, **self.arguments)

    def _backend(self, rows: pa.Table) -> Backend:
        return select_backend(self.params["backend"], "host", len(rows) * len(self.columns), self.params["n_jobs"])

    def _plan_and_read(self, needs_labels: bool) -> Iterator[pa.Table]:
        """The first chunk with labels settles the keys and the targets' types. Returns the chunks of the first pass."""
        source, chunks = self.source, self.source.chunks(self.columns, "Summing")
        for number, rows in enumerate(chunks):
            backend = self._backend(rows)
            try:
                first = Batch.first(
                    self.params | {"copies": "keep"}, self._inputs(rows), backend, needs_labels=needs_labels
                )
            except NoTargetError:
                if source.can_reread:
                    continue
                raise
            schema = replace(first.schema, library=source.library)
            if needs_sample := source.can_reread and any(key.samples_rows for key in schema.single_keys):
                sample = source.take(calibration_rows(source.count_rows()), self.columns)
                schema = schema.calibrated(read_frame(sample), backend)
            self.plan = replace(first.plan, schema=schema, known_targets=first.specs)
            return source.chunks(self.columns, "Summing") if number or needs_sample else chain([rows], chunks)
        raise NoTargetError("X is empty, or a target is missing or has zero weight in every row. Pass training rows.")

    def _read(self, rows: pa.Table) -> Batch:
        assert self.plan is not None
        # A batch lacks the other batches and the unread columns, so copies are looked for in `_refuse_copies`.
        options = replace(self.options, copies="keep") if self.source.can_reread else self.options
        return Batch.read(replace(self.plan, options=options), self._inputs(rows), self._backend(rows))

    def _fold_rule(self) -> FoldRule:
        def sizes() -> Any:
            chunks = self.source.chunks(self.columns, "Counting groups")
            return reduce(
                by_fold.add_group_sizes,
                (by_fold.group_sizes(self._inputs(rows), self._backend(rows)) for rows in chunks),
            )

        return FoldRule.of(self.options, self.arguments, sizes, self.source.count_rows)

    def _unchanged_chunks(self, columns: list[Hashable] | None) -> Iterator[pa.Table]:
        for rows, expected in zip_longest(self.source.chunks(columns, "Encoding"), self._checksums):
            if rows is None or checksum(rows, self.columns) != expected:
                raise ValueError(
                    "The source has changed since it was fitted, or gives its rows in another order, so rows would "
                    "meet their own targets. Fit again on files that stay as they are, or on a query with an order."
                )
            yield rows

    def _refuse_copies(self, samples: list[tuple[int, Array, pa.Table]], n_rows: int) -> None:
        """The other columns are read only if the needed ones look like copies."""
        kept = [(numbers, rows, len(by_fold.sample_for_copies(n_read, n_rows, 0))) for n_read, numbers, rows in samples]
        sample, index = pa.concat_tables(rows[:size] for _, rows, size in kept), self.source.index_columns
        unread = [name for name in self.source.names if name not in self.columns]
        if by_fold.shows_copies(self._read(sample), n_rows, [*index, *unread]):
            numbers = np.sort(np.concatenate([numbers[:size] for numbers, _, size in kept]))
            if by_fold.shows_copies(self._read(self.source.take(numbers)), n_rows, index):
                raise NeedsAllRowsError(by_fold.COPIES_ACROSS_BATCHES)
