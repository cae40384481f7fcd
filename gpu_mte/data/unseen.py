"""Noticing that new rows hold far more unseen keys than training led one to expect, and saying how they differ.

The share of training rows whose category was seen once estimates the share of new rows that will be unseen (Good and
Turing's estimate). A call only counts the unseen codes among some of its rows. Values are read when that count is odd.
"""

import math
import sys
from collections import Counter, deque
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.special import bdtrc

from gpu_mte.arrays import Array, is_cudf, is_cupy, take
from gpu_mte.backends import FIRST, MISSING, UNKNOWN
from gpu_mte.data.column import FLOAT, Column, ValueType, to_python
from gpu_mte.data.spelling import MISSING_SPELLING, KnownSpellings, means_missing
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.errors import DataWarning, show, warn
from gpu_mte.sharing import cached_property

MOST_KNOWN_COMPARED = 20_000
MOST_UNSEEN_COMPARED = 512
SURPRISE_TO_LOOK = 3.0
"""In standard deviations of the expected count."""
SURPRISE_TO_WARN = 5.0
LOST_SHARE_TO_WARN = 0.3
"""Of the rows that should have been known. Ordinary drift stays well below it."""
COMMON_SHARE, COMMON_ROWS = 0.01, 10
"""A category is common if it has this share and number of the training rows, and should have as many now."""
POOLED_ROWS = 100
"""Rows that come a few at a time are judged in runs of this many."""

_STEPS = (1, 3, 7, 17, 31, 61, 127, 257, 509, 1021, 2039, 4099, 8191, 16_381, 32_749, 65_521, 131_071,
          262_147, 524_287, 1_048_583, 2_097_169, 4_194_301)  # fmt: skip


@lru_cache(maxsize=256)
def rows_to_watch(n_rows: int, is_first_call: bool) -> slice:
    """The first call is slow anyway, and may be the only one. A prime step avoids a table's own period."""
    most = 16_384 if is_first_call else 1024 if n_rows <= 3072 else 640  # Rows far apart cost more to read.
    return slice(None, None, next(step for step in _STEPS if n_rows <= most * step))


class UnseenWatch:
    """One column's watch. Threads may share it: a race costs at most a look too many or too few."""

    def __init__(
        self,
        name: Hashable,
        vocabulary: Vocabulary,
        weights: Array,
        total_weight: float,
        n_rows: float,
        is_declared: bool,
    ) -> None:
        """`weights` is each code's weight in training, on the host.

        `is_declared` says that the vocabulary was given, so that a category seen once says nothing of new ones.
        """
        self._name, self._vocabulary, self._n_rows = name, vocabulary, n_rows
        self._weights, self._mean_weight = weights, total_weight / n_rows
        self._is_declared = is_declared
        self._values_met = 0
        self._cleared_surprise = 0.0
        self.usual: dict[int, float] = {}
        """For a size of sample, how many unseen rows in it a call may let pass without asking."""
        self._run_start = self._unseen_in_run = 0
        self._values_in_run: list[Any] | None = None
        self._markers_met: set[Any] = set()
        self._spellings_by_rounding: dict[bool, KnownSpellings] = {}

    def doubt(self, column: Column, codes: Array, step: int, is_full_check: bool) -> str | None:
        """The warning, if one is due. `codes`, on the host, are those of every `step`th row."""
        n_unseen = len(codes) - int(np.count_nonzero(codes))
        if self._has_new_gaps(column):
            n_unseen += int(np.count_nonzero(codes == MISSING))
        if not n_unseen:
            return None
        expected, deviation = self._expected_share, self._deviation(len(codes))
        surprise = (n_unseen / len(codes) - expected) / deviation
        self.usual[len(codes)] = len(codes) * (expected + SURPRISE_TO_LOOK * deviation)
        # Too few training rows make nothing a surprise.
        is_half_lost = is_full_check and not self._expected_rows and 2 * n_unseen >= len(codes)
        if surprise > SURPRISE_TO_LOOK or is_half_lost:
            # After a look that found nothing, like calls are mostly let through, so that drift costs little.
            if not is_full_check and surprise < 1.5 * self._cleared_surprise:
                return None
            self._cleared_surprise = surprise
        elif not is_full_check or n_unseen < COMMON_ROWS or not len(self._vanished(codes)):
            return None
        unseen = Counter(self.unseen_values(column, codes, step))
        return (
            self._respelled(unseen, len(codes), column.type)
            or self._replaced(unseen, codes)
            or self._mostly_unseen(unseen, len(codes))
        )

    def doubt_of_one(self, value: Any) -> str | None:
        """The same for a single unseen value, where only another spelling can show, and only a quick look will do."""
        self._values_met += 1
        is_cheap = isinstance(value, str) and self._values_met <= 16 and len(self._vocabulary) <= 1000
        is_first_marker = means_missing(value) and value not in self._markers_met
        if is_first_marker:
            self._markers_met.add(value)
        return self._respelled(Counter([value]), 1, self._vocabulary.type) if is_cheap or is_first_marker else None

    def pool(self, n_unseen: int, n_pooled_rows: int) -> bool:
        """Count a small call's unseen rows, and say whether `doubt_of_pooled` wants their values.

        It does for one run of rows, after a run that had far too many.
        """
        if self._values_in_run is not None:
            return True
        self._unseen_in_run += n_unseen
        if (n_rows := n_pooled_rows - self._run_start) >= POOLED_ROWS:
            self._values_in_run = [] if self._is_far_more(self._unseen_in_run, n_rows) else None
            self._run_start, self._unseen_in_run = n_pooled_rows, 0
        return False

    def doubt_of_pooled(self, values: list[Any], n_pooled_rows: int) -> str | None:
        if (in_run := self._values_in_run) is None:
            return None
        in_run += values
        if (n_rows := max(n_pooled_rows - self._run_start, len(in_run))) < POOLED_ROWS:
            return None
        self._run_start, self._values_in_run, unseen = n_pooled_rows, None, Counter(in_run)
        return self._respelled(unseen, n_rows, self._vocabulary.type) or self._mostly_unseen(unseen, n_rows)

    def unseen_values(self, column: Column, codes: Array, step: int) -> list[Any]:
        return _values_at(column, step * np.flatnonzero(codes <= (MISSING if self._has_new_gaps(column) else UNKNOWN)))

    def _has_new_gaps(self, column: Column) -> bool:
        return column.missing is not None and not self._vocabulary.has_missing

    def _deviation(self, n_rows: int) -> float:
        """Of the unseen share. Both these rows and the training rows are samples, and each adds its variance."""
        expected = self._expected_share
        return math.sqrt(expected * (1 - expected) * (1 / n_rows + 1 / self._n_rows))

    def _is_far_more(self, n_unseen: int, n_rows: int) -> bool:
        expected = self._expected_share
        excess = max(expected, LOST_SHARE_TO_WARN * (1 - expected), SURPRISE_TO_WARN * self._deviation(n_rows))
        return n_unseen >= max(COMMON_ROWS, (expected + excess) * n_rows)

    def _respelled(self, unseen: Counter[Any], n_rows: int, type: ValueType) -> str | None:
        known = self._spellings(_may_be_rounded(type, self._vocabulary.type))
        alike = {
            value: likeness
            for value, _ in unseen.most_common(MOST_UNSEEN_COMPARED)
            if (likeness := known.resembled_by(value)) and likeness.known != value
        }
        count = sum(unseen[value] for value in alike)
        # Where training had stray spellings of its own, as free text does, so will new rows.
        strays = sum(self._most_common[value] < 1.5 for value in known.variants) + self._rows_left_out
        enough, chance = (5, 1e-6) if known.variants or strays else (min(5, n_rows / 10), 0.01)
        if not (known.variants or strays) and 2 * count >= n_rows:
            chance = 1  # However few the training rows, half of these are no slip.
        if count < enough or bdtrc(count - 1, n_rows, min((strays + 0.5) / (self._n_rows + 1), 1)) > chance:
            return None
        value, (old, difference) = next(iter(alike.items()))
        remedy = (
            "Read both tables with the same reader and options, or replace one spelling by the other."
            if difference == MISSING_SPELLING
            else "Keys match exactly, so clean or store the column the same way in training and here."
        )
        return (
            f"Column {self._name!r} has {show(value)} where training had {show(old)}. They differ in {difference}, "
            f"and so do not match. {self._shares(unseen, n_rows)} {remedy}"
        )

    def _replaced(self, unseen: Counter[Any], codes: Array) -> str | None:
        vanished, ((value, count),) = self._vanished(codes), unseen.most_common(1)
        # When many vanish, the rows are a slice of the table, or the whole vocabulary has changed.
        if not 0 < len(vanished) <= min(3, len(self._common_codes) - 1) or count < COMMON_ROWS:
            return None
        shares = self._rows[vanished] / self._n_rows
        ratios = np.abs(np.log2(shares * len(codes) / count))
        if ratios.min() > 1:
            return None
        (old,) = self._values_of(vanished[[ratios.argmin()]])
        return (
            f"Column {self._name!r} no longer has {show(old)}, which was {shares[ratios.argmin()]:.1%} of the training "
            f"rows, and has the unseen {show(value)} in {count / len(codes):.1%} of these. If they are one category, "
            "replace one by the other; if not, fit on newer rows."
        )

    def _mostly_unseen(self, unseen: Counter[Any], n_rows: int) -> str | None:
        # The many rows of one new customer are one surprise, not many.
        if len(unseen) < min(5, len(self._vocabulary)) or not self._is_far_more(unseen.total(), n_rows):
            return None
        new = ", ".join(show(value) for value, _ in unseen.most_common(3))
        old = ", ".join(map(show, list(self._most_common)[:3]))
        return (
            f"Column {self._name!r} has many values that training did not, such as {new}; training had {old}. "
            f"{self._shares(unseen, n_rows)} Check that it is coded as in training, or fit on newer rows."
        )

    def _shares(self, unseen: Counter[Any], n_rows: int) -> str:
        if n_rows == 1:
            return "The value is encoded as unknown."
        return (
            f"{unseen.total() / n_rows:.0%} of the rows are unseen and are encoded as unknown, where training "
            f"led one to expect {self._expected_rows / self._n_rows:.0%}."
        )

    def _vanished(self, codes: Array) -> Array:
        """The codes of the common categories that none of these rows has."""
        common = self._common_codes
        common = common[self._rows[common] * len(codes) >= COMMON_ROWS * self._n_rows]
        present = np.sort(codes)
        return common[present.take(present.searchsorted(common), mode="clip") != common]

    @cached_property
    def _rows(self) -> Array:
        """Each code's number of training rows. Under weights it is an estimate."""
        return self._weights if self._mean_weight == 1 else self._weights / self._mean_weight

    @cached_property
    def _rows_left_out(self) -> int:
        """Training rows whose category was not declared, or was pruned."""
        return max(round(self._n_rows - float(self._rows.sum())), 0)

    @cached_property
    def _expected_rows(self) -> float:
        """How many training rows would have been unseen, had each been left out in turn."""
        alone = 0 if self._is_declared else int(np.count_nonzero((self._rows > 0) & (self._rows < 1.5)))
        return min(self._rows_left_out + alone, self._n_rows)

    @cached_property
    def _expected_share(self) -> float:
        return float(self._expected_rows + 0.5) / (self._n_rows + 1)

    @cached_property
    def _common_codes(self) -> Array:
        return np.flatnonzero(self._rows >= max(COMMON_SHARE * self._n_rows, COMMON_ROWS))

    @cached_property
    def _most_common(self) -> dict[Any, float]:
        """Known values and their rows, most common first."""
        codes = np.arange(MISSING if self._vocabulary.has_missing else FIRST, self._vocabulary.size)
        if len(codes) > MOST_KNOWN_COMPARED:
            codes = codes[np.argpartition(-self._rows[codes], MOST_KNOWN_COMPARED)[:MOST_KNOWN_COMPARED]]
        codes = codes[np.argsort(-self._rows[codes], kind="stable")]
        return dict(zip(self._values_of(codes), self._rows[codes].tolist(), strict=True))

    def _spellings(self, with_rounding: bool) -> KnownSpellings:
        if with_rounding not in self._spellings_by_rounding:
            self._spellings_by_rounding[with_rounding] = KnownSpellings(self._most_common, with_rounding)
        return self._spellings_by_rounding[with_rounding]

    def _values_of(self, codes: Array) -> list[Any]:
        vocabulary = self._vocabulary
        values = iter(to_python(vocabulary.type, take(vocabulary.values, codes[codes >= FIRST] - FIRST)))
        return [next(values) if code >= FIRST else None for code in codes.tolist()]


def hint_for(column: Column, unseen_rows: Array, vocabulary: Vocabulary) -> str:
    """For an error's message: a sentence on what the first unseen value resembles, if anything."""
    (value,) = _values_at(column, unseen_rows[:1])
    values = to_python(vocabulary.type, take(vocabulary.values, np.arange(min(len(vocabulary), MOST_KNOWN_COMPARED))))
    known = KnownSpellings([None] * vocabulary.has_missing + values, _may_be_rounded(column.type, vocabulary.type))
    likeness = known.resembled_by(value)
    if likeness is None or likeness.known == value:
        return ""
    return f"Training had {show(likeness.known)}, from which it differs in {likeness.difference}. "


def _may_be_rounded(new: ValueType, known: ValueType) -> bool:
    return FLOAT in (new, known) or new.name == "datetime"


def _values_at(column: Column, rows: Array) -> list[Any]:
    part = column.take(rows).decoded()
    values = to_python(part.type, part.values)
    gaps = [False] * len(values) if part.missing is None else part.missing.tolist()
    return [None if is_gap else value for value, is_gap in zip(values, gaps, strict=True)]


CALLS_BETWEEN_FULL_CHECKS, ALWAYS_FULLY_CHECKED = 32, 2**22
"""Looking for a vanished category would show in the time of a call with fewer rows, so those take it in turn."""
FEW_ROWS = 32
"""Calls with fewer say little alone, so they are also judged together."""
MOST_ROWS_HELD = 2**17
"""Up to here, columns are looked at together once all are encoded, which costs half as much as between other work."""


class Trained(NamedTuple):
    """What training saw of one column."""

    vocabulary: Vocabulary
    weights: Array
    """Of each code's rows."""
    is_declared: bool


class Watches:
    def __init__(
        self, columns: Mapping[Hashable, Trained], total_weight: Array, n_rows: int | None, warned: set[Hashable]
    ) -> None:
        """`n_rows` is None where it is not known; a unit of weight is then taken for a row."""
        self.columns, self._n_rows, self.warned = columns, n_rows, warned
        self._total_weight = _HostCopy(total_weight)
        self._weights = {name: _HostCopy(trained.weights) for name, trained in columns.items()}
        self.made: dict[Hashable, UnseenWatch] = {}
        """A column's watch is made when its first unseen value comes."""
        self.under_way: dict[Hashable, _Sample] = {}
        self.n_calls = self.largest_call = 0
        self.n_pooled_rows = 0
        """All rows so far of `transform_one` and of calls with `FEW_ROWS`."""

    def meet(self, name: Hashable, value: Hashable) -> None:
        """For an unseen value that is served alone. None stands for missing."""
        if name in self.warned:
            return
        watch = self.made.get(name) or self.watch(name)
        if value is None or isinstance(value, str):
            self.warn(name, watch.doubt_of_one(value))
        if watch.pool(1, self.n_pooled_rows):
            self.warn(name, watch.doubt_of_pooled([value], self.n_pooled_rows))

    def warn(self, name: Hashable, message: str | None) -> None:
        if message is not None and name not in self.warned:
            warn(message, DataWarning)
            self.warned.add(name)  # Not reached where warnings are errors, so that every such call fails.

    def watch(self, name: Hashable) -> UnseenWatch:
        if name not in self.made:
            vocabulary, _, is_declared = self.columns[name]
            total = float(self._total_weight.read().sum())
            weights, n_rows = self._weights[name].read(), self._n_rows or total
            self.made[name] = UnseenWatch(name, vocabulary, weights, total, n_rows, is_declared)
        return self.made[name]


class Look:
    """One call's look at its columns. Each step on the way of clean rows shows in the time of a small call."""

    __slots__ = ("_findings", "_held", "_is_full_check", "_n_rows", "_rows", "_watches")

    def __init__(self, watches: Watches, n_rows: int) -> None:
        # A trial with a few rows must not use up the close look that the first call gets.
        is_first_of_its_size = n_rows > 2 * watches.largest_call
        self._watches, self._n_rows, self._rows = watches, n_rows, rows_to_watch(n_rows, is_first_of_its_size)
        self._is_full_check = (
            is_first_of_its_size or n_rows >= ALWAYS_FULLY_CHECKED or not watches.n_calls % CALLS_BETWEEN_FULL_CHECKS
        )
        self._findings: dict[Hashable, str | _Sample | None] = {}
        self._held: list[tuple[Hashable, Column, Array]] = []
        if n_rows < FEW_ROWS:
            watches.n_pooled_rows += n_rows

    def see(self, name: Hashable, column: Column, codes: Array) -> None:
        """Take a column's codes, from any thread. They must stay as they are until `report`."""
        if self._n_rows <= MOST_ROWS_HELD:
            self._held.append((name, column, codes))
        else:
            self._look_at(name, column, codes)

    def _look_at(self, name: Hashable, column: Column, codes: Array) -> None:
        rows, watches = self._rows, self._watches
        sample = codes if rows.step == 1 else codes[rows]
        if not isinstance(sample, np.ndarray):
            if name not in watches.warned:
                self._findings[name] = _Sample(column, _HostCopy(sample), rows.step, self._is_full_check)
            return
        size = len(sample)
        n_unseen = size - int(np.count_nonzero(sample))
        if column.missing is not None and not watches.columns[name].vocabulary.has_missing:
            n_unseen += int(np.count_nonzero(sample == MISSING))
        if not n_unseen or name in watches.warned:
            return
        watch = watches.made.get(name) or watches.watch(name)
        if self._is_full_check or n_unseen > watch.usual.get(size, 0):
            self._findings[name] = watch.doubt(column, sample, rows.step, self._is_full_check)
        if size < FEW_ROWS and watch.pool(n_unseen, watches.n_pooled_rows) and not self._findings.get(name):
            self._findings[name] = watch.doubt_of_pooled(watch.unseen_values(column, sample, 1), watches.n_pooled_rows)

    def report(self) -> None:
        """Warn, from the caller's thread. A sample that is still on its way from a GPU is left for the next call.

        Only the first call waits for it, as it has already waited for its tables, and may be the only call.
        """
        watches = self._watches
        for held in self._held:
            self._look_at(*held)
        for name in watches.columns if self._findings or watches.under_way else ():
            for finding in (watches.under_way.pop(name, None), self._findings.get(name)):
                if not isinstance(finding, _Sample):
                    watches.warn(name, finding)
                elif watches.largest_call and not finding.codes.has_arrived:
                    watches.under_way.setdefault(name, finding.detached())
                else:
                    column, codes, step, is_full_check = finding
                    watches.warn(name, watches.watch(name).doubt(column, codes.read(), step, is_full_check))
        watches.n_calls += 1
        if self._n_rows > watches.largest_call:
            watches.largest_call = self._n_rows


class _HostCopy:
    """An array on the host, or on its way there while the host goes on."""

    _under_way: ClassVar[deque["_HostCopy"]] = deque()
    """CuPy would lend a dropped copy's pinned memory to an upload, which the late copy would then overwrite."""

    def __init__(self, array: Array) -> None:
        self._array, self._arrival = array, None
        if is_cupy(array):
            import cupyx

            cupy = sys.modules["cupy"]
            pinned = cupyx.empty_pinned(array.shape, array.dtype)
            self._array = cupy.ascontiguousarray(array).get(out=pinned, blocking=False)
            self._arrival = cupy.cuda.get_current_stream().record()
            with suppress(IndexError):
                while (oldest := self._under_way.popleft()).has_arrived:
                    pass
                self._under_way.appendleft(oldest)
            self._under_way.append(self)

    @property
    def has_arrived(self) -> bool:
        return self._arrival is None or bool(self._arrival.done)

    def read(self) -> Array:
        if self._arrival is not None and not self.has_arrived:
            self._arrival.synchronize()
        return self._array


class _Sample(NamedTuple):
    column: Column
    codes: _HostCopy
    step: int
    """The codes are those of every `step`th row of the column."""
    is_full_check: bool

    def detached(self) -> "_Sample":
        """With its own copy of the rows, which the caller is then free to change or release."""
        if is_cudf(self.column.values) and self.column.indices is None:
            return self  # cuDF would wait to take them.
        return self._replace(column=self.column.take(np.arange(0, len(self.column), self.step)), step=1)
