"""All that an encoder has learned, and what is derived from that on first use."""

import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import HOST, MISSING, Backend
from gpu_mte.backends.threads import cached_property
from gpu_mte.data.column import FLOAT, ValueType
from gpu_mte.data.frames import Frame
from gpu_mte.data.unseen import ColumnWatch, Watches
from gpu_mte.data.vocabulary import can_always_unite
from gpu_mte.encoding.accumulators import divide
from gpu_mte.encoding.as_of import AsOf
from gpu_mte.encoding.by_fold import OtherFolds, without_folds
from gpu_mte.encoding.keys.base import Codebook, Coder, ColumnKey, DeclaredPart, Key
from gpu_mte.encoding.leaks import warn_of_copies
from gpu_mte.encoding.listing import Listing
from gpu_mte.encoding.lookup import Lookups, coder_for
from gpu_mte.encoding.merging import add_due_labels, history_of, merge_states, require_not_late, unite_clocks
from gpu_mte.encoding.output import output_names
from gpu_mte.encoding.pruning import prune
from gpu_mte.encoding.settings import TrainingOptions
from gpu_mte.encoding.state import State, unite_folds
from gpu_mte.encoding.targets import fixed_priors, warn_of_doubtful_targets
from gpu_mte.encoding.times import Times, common_type
from gpu_mte.errors import DataWarning, warn
from gpu_mte.limits import explain_memory_errors
from gpu_mte.runtimes.python import RowEncoder

FEW_ROWS, MOST_FINISHED = 2048, 2**17
MEASUREMENT_VALUES, MEASUREMENT_SHARE = 30, 0.9
"""A column of fractions is a measurement if it has this many distinct values, and this many for each row."""


def warn_of_training_rows(state: State) -> None:
    """After a first fit: of copied rows, and of measurements that were taken for keys."""
    warn_of_copies(state.n_copies)
    for key in () if state.settings.fixed_categories else state.schema.plain_keys:
        vocabulary = state.codebooks[key]
        if vocabulary.type != FLOAT or len(vocabulary) < MEASUREMENT_VALUES or state.n_rows is None:
            continue
        gaps = state.row_counts(key)[MISSING] / state.row_counts(None)[0] if vocabulary.has_missing else 0
        n_rows = round(state.n_rows * (1 - gaps))
        if len(vocabulary) < MEASUREMENT_SHARE * n_rows:
            continue
        sample = to_host(vocabulary.values[:: 1 + len(vocabulary) // 100])
        if (sample.round() != sample).any():  # Whole numbers are ids that a gap has turned into floats.
            warn(
                f"Column {key.column!r} has {len(vocabulary):,} distinct fractional values in {n_rows:,} rows, so it "
                "looks like a measurement, and nearly every row will get the prior. Encode ranges of it with "
                f"Bins({key.column!r}, 20), or leave it out of columns.",
                DataWarning,
            )


class Fitted:
    """The states of batches are kept apart, and merged only with others of their own size or when needed.

    So a batch costs, on average, its own size times the logarithm of the number of batches. Threads that
    race to derive something compute equal results, and either may win.
    """

    def __init__(self, pieces: Sequence[State], backend_name: str, earlier: "Fitted | None" = None) -> None:
        self._pieces, self.backend_name = tuple(pieces), backend_name
        newest = pieces[-1]  # It was read with the classes of all earlier ones.
        self.settings, self.schema, self.targets = newest.settings, newest.schema, newest.targets
        self.names = output_names(self.schema, self.settings, self.targets)
        if len(self.settings.prior or ()) < sum(spec.width for spec in self.targets):
            fixed_priors(self.settings, self.targets)  # Refuses too few. Classes for spare priors may yet come.
        self._lookups: dict[bool, Lookups] = {}
        self._as_of: dict[tuple[ValueType, bool], AsOf] = {}
        self._warned: set[Hashable] = set() if earlier is None else earlier._warned
        self.categories: Any = None
        """The very object that the declared categories were read from. While it is in use, they are not read again."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Fitted, ([self.whole], self.backend_name)

    def __sizeof__(self) -> int:
        return sum(map(sys.getsizeof, self._pieces))

    @property
    def whole(self) -> State:
        """All that is merged and saved, with the sums by fold if there are any."""
        pieces = self._pieces
        if len(pieces) > 1:
            merged = pieces[-1]
            for piece in reversed(pieces[:-1]):
                merged = merge_states(piece, merged, HOST)
            self._pieces = pieces = (add_due_labels(merged, HOST),)
        return pieces[0]

    @cached_property
    def state(self) -> State:
        return self.whole if self.whole.folds is None else without_folds(self.whole)

    @cached_property
    def other_folds(self) -> OtherFolds:
        return OtherFolds(self.whole)

    def holds(self, batch_id: str | None) -> bool:
        return any(batch_id in piece.batch_ids for piece in self._pieces)

    def with_batch_id(self, batch_id: str | None) -> "Fitted":
        if batch_id is None:
            return self
        *earlier, last = self._pieces
        return Fitted([*earlier, replace(last, batch_ids=last.batch_ids | {batch_id})], self.backend_name, self)

    @cached_property
    def served(self) -> State:
        """What new rows meet. Categories under `min_count` stay in `state` alone, where later batches can add to them.

        With a history, which of them are rare depends on the time.
        """
        state = self.state
        is_whole = state.history is not None or not self.settings.min_count
        return state if is_whole else prune(state, self.settings.min_count)

    def extended(self, batch: State, backend: Backend) -> "Fitted":
        pieces = list(self._pieces)
        unite_clocks(pieces[-1].clock, batch.clock)
        unite_folds([*pieces, batch])
        if batch.history is not None and batch.n_rows:  # Labels without rows are late by nature.
            require_not_late(pieces, batch, backend)
        if not any(piece.n_copies for piece in pieces):
            warn_of_copies(batch.n_copies)
        # What a later merge might refuse is merged now, so that it is this batch that fails.
        must_merge = False
        for key in batch.schema.single_keys:
            must_merge |= not can_always_unite(key.column, [piece.codebooks[key] for piece in [*pieces, batch]])
        for key in batch.schema.plain_keys if self.settings.fixed_categories else ():
            if not isinstance(batch.codebooks[key], DeclaredPart):  # Refuses other lists now, not at a later merge.
                key.unite(pieces[0].codebooks[key], batch.codebooks[key], [], self.settings, backend)
        while pieces and (must_merge or pieces[-1].n_codes <= 2 * batch.n_codes):
            batch = merge_states(pieces.pop(), batch, backend)
        warn_of_doubtful_targets(batch.targets, self.targets, self.settings)
        return Fitted([*pieces, batch] if pieces else [add_due_labels(batch, backend)], backend.name, self)

    def declared(self, categories: Any) -> dict[Key, Codebook]:
        """The declared categories, if these are what they were read from. The first piece holds them all."""
        is_same = self.settings.fixed_categories and categories is self.categories
        return {key: self._pieces[0].codebooks[key] for key in self.schema.plain_keys} if is_same else {}

    def transform(
        self, frame: Frame, backend: Backend, fold_ids: Any = None, options: TrainingOptions | None = None
    ) -> Any:
        """With `fold_ids`, and the `options` that have the noise, these are training rows."""
        with explain_memory_errors(backend.on_device):
            if options is None:
                with self.watched_coder(frame, backend) as coder:
                    block = self.encode(frame, coder)
            else:
                block = self.other_folds.encode_given(frame, fold_ids, options, backend)
            return self.schema.build(frame, block, self.names)

    def encode(self, frame: Frame, coder: Coder) -> Array:
        """(output columns, rows), given the frame's `watched_coder`."""
        backend = coder.backend
        if frame.n_rows <= FEW_ROWS and not backend.on_device and self._finished_tables:
            return np.concatenate([table.take(coder.code(key), axis=1) for key, table in self._finished_tables])
        if (history := self.served.history) is None or not frame.n_rows:
            return self.lookups(backend).encode(frame, coder).finish()
        times = Times.read(coder.column(history.rule.time), backend)
        times = times.converted(common_type(history.rows.times, times))
        as_of = self.as_of(times.type, backend)
        return as_of.encode(as_of.no_earlier_than_latest(times.ticks), coder.code, backend)[0].finish()

    @cached_property
    def _finished_tables(self) -> list[tuple[Key, Array]]:
        """Where each key stands alone and is small, a few rows are served by looking their features up."""
        state, keys = self.served, self.schema.output_keys
        are_alone = state.history is None and set(keys) == set(self.schema.keys) == set(self.schema.single_keys)
        if not are_alone or state.n_codes * len(self.names) > MOST_FINISHED * len(keys):
            return []
        statistics, dtype = self.settings.statistics, self.settings.dtype
        return [(key, self.lookups().table(key, statistics, dtype).finish()) for key in keys]

    def as_of(self, type: ValueType | None = None, backend: Backend = HOST) -> AsOf:
        """For a state with a history: one for each type of time, on the host and on the device."""
        type = type or history_of(self.served).rows.times.type
        if (type, backend.on_device) not in self._as_of:
            self._as_of[type, backend.on_device] = AsOf(self.served, type, backend)
        return self._as_of[type, backend.on_device]

    @contextmanager
    def watched_coder(self, frame: Frame, backend: Backend) -> Iterator[Coder]:
        """A coder for new rows. Afterwards, each column that looks like a mistake gets its warning."""
        coder = coder_for(self.served, frame, backend)
        with self.watches.watching(frame.n_rows, backend.on_device) as coder.watch:
            yield coder

    def lookups(self, backend: Backend = HOST) -> Lookups:
        """One set for the host, which is the default, and one for the device. With a history, as of `as_of_`."""
        if backend.on_device not in self._lookups:
            state = self.served if self.served.history is None else self.as_of(None, backend).snapshot()
            self._lookups[backend.on_device] = Lookups(state, backend)
        return self._lookups[backend.on_device]

    def own_target_share(self, key: Key, backend: Backend) -> float:
        """How much of a training row's value is its own target, on average, where `transform` encodes it."""
        shares = []
        for evidence in self.lookups(backend).evidence[key]:
            n, total = evidence.table.n.astype("float64"), max(self.served.n_rows or 0, 1)
            strength = (n > 1) if evidence.strength is None else evidence.strength.min()  # "auto" trusts a lone row.
            shares.append(float(divide(n, n + strength).sum()) / total)
        return max(shares)

    @cached_property
    def listing(self) -> Listing:
        return Listing(self.lookups(), self.names)

    @cached_property
    def row_encoder(self) -> RowEncoder:
        source = self.lookups() if self.served.history is None else self.as_of
        return RowEncoder(self.served, self.names, source, self.watches)

    @cached_property
    def watches(self) -> Watches:
        state = self.served

        def watch(name: Hashable) -> ColumnWatch:
            key, total = ColumnKey(name), float(state.row_counts(None)[0])
            n_rows = state.n_rows or total  # In formats 1 and 2, counts are sums of weights.
            rows = state.row_counts(key) * (n_rows / total)
            return ColumnWatch(name, state.codebooks[key], rows, n_rows, state.settings.fixed_categories)

        return Watches(watch, self._warned)


def add_state(fitted: Fitted | None, state: State, backend: Backend) -> Fitted:
    """What is known after one more batch, which may be the first."""
    return Fitted([add_due_labels(state, backend)], backend.name) if fitted is None else fitted.extended(state, backend)
