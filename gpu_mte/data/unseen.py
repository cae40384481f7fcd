"""Warnings for new rows that hold far more unseen keys than training predicts, with how the keys differ.

The share of training rows whose category was seen once estimates the share of new rows that will be unseen (Good and
Turing's estimate). A call only counts the unseen codes in a sample of its rows, and reads values if there are too many.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import count
from typing import Any

import numpy as np
from scipy.special import bdtrc

from gpu_mte.arrays import Array, namespace, take, to_host
from gpu_mte.backends import FIRST, MISSING, UNKNOWN
from gpu_mte.backends.threads import cached_property
from gpu_mte.data.column import FLOAT, Column, ValueType, to_python
from gpu_mte.data.spelling import MISSING_SPELLING, KnownSpellings, means_missing
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.errors import DataWarning, show, warn

SAMPLE_ROWS = 4096
FULL_CHECK_EVERY = 32
"""In calls. Only a full check looks for a vanished category, or waits for a GPU."""
FEW_ROWS, WINDOW_ROWS = 32, 100
"""Calls with fewer rows than the first say little alone, so they are also judged in windows of the second."""
MOST_KNOWN_COMPARED, MOST_UNSEEN_COMPARED = 20_000, 512
SURPRISE_TO_LOOK, SURPRISE_TO_WARN = 3.0, 5.0
"""In standard deviations of the expected count."""
LOST_SHARE_TO_WARN = 0.3
"""Of the rows that should have been known. Ordinary drift stays well below it."""
COMMON_SHARE, COMMON_ROWS = 0.01, 10
"""A category is common if it has this share and number of the training rows, and should have as many now."""

Watcher = Callable[[Hashable, Column, Vocabulary, Array], None]
"""Is shown a column's name, values and fitted vocabulary, and the codes that were found for it."""


@lru_cache(maxsize=256)
def sample_step(n_rows: int) -> int:
    """Every so many rows are sampled. A step without small factors does not fall in with a table's own period."""
    return next(step for step in count(max(1, -(-n_rows // SAMPLE_ROWS))) if step < 4 or math.gcd(step, 210) == 1)


class ColumnWatch:
    """Judges one column. Threads may share it: a race costs at most a check too many or too few."""

    def __init__(self, name: Hashable, vocabulary: Vocabulary, rows: Array, n_rows: float, is_declared: bool) -> None:
        """`rows` has each code's training rows. Where categories are declared, one seen once predicts no new ones."""
        self._name, self._vocabulary, self._rows, self._n_rows = name, vocabulary, rows, n_rows
        self._rows_left_out = max(round(n_rows - float(rows.sum())), 0)  # Their category is undeclared, or pruned.
        alone = 0 if is_declared else int(np.count_nonzero((rows > 0) & (rows < 1.5)))
        self._expected_rows = min(self._rows_left_out + alone, n_rows)
        self._expected_share = (self._expected_rows + 0.5) / (n_rows + 1)
        self._spellings = cache(lambda with_rounding: KnownSpellings(self._most_common, with_rounding))
        self._harmless_surprise = 0.0
        self._n_single_values, self._markers_met = 0, set[Any]()
        self._window_start = self._unseen_in_window = 0
        self._values_in_window: list[Any] | None = None

    def check_sample(
        self, codes: Array, n_unseen: int, values: Callable[[], list[Any]], type: ValueType, is_full: bool
    ) -> str | None:
        """The warning, if one is due. `values` reads the unseen values among the rows with these codes."""
        surprise = (n_unseen / len(codes) - self._expected_share) / self._deviation(len(codes))
        # With few training rows nothing is a surprise, so losing half of the rows must do.
        if surprise > SURPRISE_TO_LOOK or (is_full and not self._expected_rows and 2 * n_unseen >= len(codes)):
            # Steady drift would otherwise have its values read in every call.
            if not is_full and surprise < 1.5 * self._harmless_surprise:
                return None
            self._harmless_surprise = surprise
        elif not is_full or n_unseen < COMMON_ROWS or not len(self._vanished(codes)):
            return None
        unseen = Counter(values())
        return (
            self._respelled(unseen, len(codes), type)
            or self._replaced(unseen, codes)
            or self._mostly_unseen(unseen, len(codes))
        )

    def check_value(self, value: Hashable) -> str | None:
        """One value can show only another spelling, or rounding. To keep `transform_one` quick, few are compared."""
        if isinstance(value, float) and 2**53 <= abs(value) < math.inf and self._n_single_values <= 16:
            self._n_single_values += 1
            return self._respelled(Counter([value]), 1, FLOAT)
        if value is not None and not isinstance(value, str):
            return None
        self._n_single_values += 1
        if means_missing(value) and value not in self._markers_met:
            self._markers_met.add(value)
        elif value is None or self._n_single_values > 16 or len(self._vocabulary) > 1000:
            return None
        return self._respelled(Counter([value]), 1, self._vocabulary.type)

    def check_window(self, n_unseen: int, values: Callable[[], list[Any]], n_pooled_rows: int) -> str | None:
        """For small calls. After a window with many unseen keys, record the next window's values and judge those."""
        recorded, n_rows = self._values_in_window, n_pooled_rows - self._window_start
        self._unseen_in_window += n_unseen
        if recorded is not None:
            recorded += values()
        if n_rows < WINDOW_ROWS:
            return None
        self._values_in_window = [] if recorded is None and self._is_far_more(self._unseen_in_window, n_rows) else None
        self._window_start, self._unseen_in_window = n_pooled_rows, 0
        if not recorded:
            return None
        unseen, n_rows = Counter(recorded), max(n_rows, len(recorded))
        return self._respelled(unseen, n_rows, self._vocabulary.type) or self._mostly_unseen(unseen, n_rows)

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
            chance = 1  # However few the training rows, half of the new ones cannot be typing errors.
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

    def _values_of(self, codes: Array) -> list[Any]:
        vocabulary = self._vocabulary
        values = iter(to_python(vocabulary.type, take(vocabulary.values, codes[codes >= FIRST] - FIRST)))
        return [next(values) if code >= FIRST else None for code in codes.tolist()]


class Watches:
    """The watches on the plain columns of one fitted encoder. Each is made when first needed, and warns once."""

    def __init__(self, make_watch: Callable[[Hashable], ColumnWatch], warned: set[Hashable]) -> None:
        self._watch, self._warned = cache(make_watch), warned
        self._n_calls = self._largest_call = 0
        self.n_pooled_rows = 0
        """All rows so far of `transform_one` and of calls with `FEW_ROWS`."""

    def meet(self, name: Hashable, value: Hashable) -> None:
        """For an unseen value that is served alone. None stands for missing."""
        if name not in self._warned:
            watch = self._watch(name)
            message = watch.check_value(value)
            self._warn(name, message or watch.check_window(1, lambda: [value], self.n_pooled_rows))

    @contextmanager
    def watching(self, n_rows: int, on_device: bool) -> Iterator[Watcher | None]:
        """For one call: a function to show each column's codes to, from any thread. Warnings come at the end."""
        # A trial with a few rows must not use up the full check of the first real call.
        is_full = n_rows > 2 * self._largest_call or not self._n_calls % FULL_CHECK_EVERY
        self._n_calls, self._largest_call = self._n_calls + 1, max(self._largest_call, n_rows)
        self.n_pooled_rows += n_rows if n_rows < FEW_ROWS and not on_device else 0
        step, messages, on_hold = sample_step(n_rows), {}, []

        def see(name: Hashable, column: Column, vocabulary: Vocabulary, codes: Array) -> None:
            # Keep this cheap: every transform runs it.
            sample, has_new_gaps = codes[::step], column.missing is not None and not vocabulary.has_missing
            if name in self._warned:
                return
            if on_device:
                on_hold.append((sample.copy(), (name, column, has_new_gaps, step, is_full)))
            elif has_new_gaps or np.count_nonzero(sample) < len(sample):
                messages[name] = self._check(sample, name, column, has_new_gaps, step, is_full)

        yield see if is_full or not on_device else None
        if on_hold:
            samples, details = zip(*on_hold, strict=True)
            on_host = to_host(namespace(samples[0]).stack(samples))  # One wait for all columns.
            messages = {own[0]: self._check(sample, *own) for sample, own in zip(on_host, details, strict=True)}
        for name in sorted(messages, key=str):
            self._warn(name, messages[name])

    def _check(
        self, codes: Array, name: Hashable, column: Column, has_new_gaps: bool, step: int, is_full: bool
    ) -> str | None:
        is_unseen = codes <= (MISSING if has_new_gaps else UNKNOWN)
        if not (n_unseen := int(np.count_nonzero(is_unseen))):
            return None

        def values() -> list[Any]:
            return column.take(step * np.flatnonzero(is_unseen)).to_list()

        message = self._watch(name).check_sample(codes, n_unseen, values, column.type, is_full)
        if message is None and len(codes) < FEW_ROWS:
            return self._watch(name).check_window(n_unseen, values, self.n_pooled_rows)
        return message

    def _warn(self, name: Hashable, message: str | None) -> None:
        if message is not None and name not in self._warned:
            warn(message, DataWarning)
            self._warned.add(name)  # Not reached where warnings are errors, so that every such call fails.


def hint_for(column: Column, unseen_rows: Array, vocabulary: Vocabulary) -> str:
    """For an error's message: a sentence on what the first unseen value resembles, if anything."""
    (value,) = column.take(unseen_rows[:1]).to_list()
    values = to_python(vocabulary.type, take(vocabulary.values, np.arange(min(len(vocabulary), MOST_KNOWN_COMPARED))))
    known = KnownSpellings([None] * vocabulary.has_missing + values, _may_be_rounded(column.type, vocabulary.type))
    likeness = known.resembled_by(value)
    if likeness is None or likeness.known == value:
        return ""
    return f"Training had {show(likeness.known)}, from which it differs in {likeness.difference}. "


def _may_be_rounded(new: ValueType, known: ValueType) -> bool:
    return FLOAT in (new, known) or new.name == "datetime"
