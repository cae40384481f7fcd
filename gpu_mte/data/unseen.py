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

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import FIRST, MISSING, UNKNOWN
from gpu_mte.backends.threads import cached_property
from gpu_mte.data.column import Column
from gpu_mte.data.spelling import KnownSpellings, means_missing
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
        self._common_codes = np.flatnonzero(rows >= max(COMMON_SHARE * n_rows, COMMON_ROWS))
        self._harmless_surprise = 0.0
        self._compared: set[Any] = set()
        self._window_start, self._window = 0, list[Any]()

    def check_sample(self, codes: Array, column: Column, step: int, is_full: bool, n_pooled_rows: int) -> str | None:
        """The warning, if one is due. `codes` are those of every `step`th row of the column."""
        rows = step * np.flatnonzero(codes <= (UNKNOWN if self._vocabulary.has_missing else MISSING))
        message = None
        if len(rows) and self._is_worth_reading(len(rows), codes, is_full):
            unseen, n_rows = Counter(column.take(rows).to_list()), len(codes)
            message = self._respelled(unseen, n_rows) or self._replaced(unseen, codes) or self._many(unseen, n_rows)
        if len(rows) and len(codes) < FEW_ROWS:
            message = message or self._check_window(column.take(rows).to_list(), n_pooled_rows)
        return message

    def check_value(self, value: Hashable, n_pooled_rows: int) -> str | None:
        """One value can show only another spelling, or rounding. To keep `transform_one` quick, few are compared."""
        is_quick = isinstance(value, str) and len(self._vocabulary) <= 1000
        may_tell = (is_quick or (isinstance(value, float) and abs(value) >= 2**53)) and len(self._compared) < 16
        if (may_tell or means_missing(value)) and value not in self._compared:
            self._compared.add(value)
            if message := self._respelled(Counter([value]), 1):
                return message
        return self._check_window([value], n_pooled_rows)

    def _check_window(self, values: list[Any], n_pooled_rows: int) -> str | None:
        """The unseen values of small calls are judged together, once they stand for enough rows."""
        self._window += values
        n_rows = max(n_pooled_rows - self._window_start, len(self._window))
        if n_rows < WINDOW_ROWS:
            return None
        unseen, self._window_start, self._window = Counter(self._window), n_pooled_rows, []
        if not self._is_far_more(unseen.total(), n_rows):
            return None
        return self._respelled(unseen, n_rows) or self._many(unseen, n_rows)

    def _is_worth_reading(self, n_unseen: int, codes: Array, is_full: bool) -> bool:
        surprise = (n_unseen / len(codes) - self._expected_share) / self._deviation(len(codes))
        # Steady drift would otherwise have its values read in every call.
        if surprise > max(SURPRISE_TO_LOOK, 0 if is_full else 1.5 * self._harmless_surprise):
            self._harmless_surprise = surprise
            return True
        # With few training rows nothing is a surprise, so losing half of the rows must do.
        is_half = not self._expected_rows and 2 * n_unseen >= len(codes)
        return is_full and (is_half or (n_unseen >= COMMON_ROWS and len(self._vanished(codes)) > 0))

    def _deviation(self, n_rows: int) -> float:
        """Of the unseen share. Both these rows and the training rows are samples, and each adds its variance."""
        expected = self._expected_share
        return math.sqrt(expected * (1 - expected) * (1 / n_rows + 1 / self._n_rows))

    def _is_far_more(self, n_unseen: int, n_rows: int) -> bool:
        expected = self._expected_share
        excess = max(expected, LOST_SHARE_TO_WARN * (1 - expected), SURPRISE_TO_WARN * self._deviation(n_rows))
        return n_unseen >= max(COMMON_ROWS, (expected + excess) * n_rows)

    def _respelled(self, unseen: Counter[Any], n_rows: int) -> str | None:
        known, commonest = self._spellings, unseen.most_common(MOST_UNSEEN_COMPARED)
        alike = {value: likeness for value, _ in commonest if (likeness := known.resembled_by(value))}
        count = sum(unseen[value] for value in alike)
        # Where training had stray spellings of its own, as free text does, so will new rows.
        strays = sum(self._most_common[value] < 1.5 for value in known.variants) + self._rows_left_out
        enough, chance = (5, 1e-6) if known.variants or strays else (min(5, n_rows / 10), 0.01)
        if not (known.variants or strays) and 2 * count >= n_rows:
            chance = 1  # However few the training rows, half of the new ones cannot be typing errors.
        if count < enough or bdtrc(count - 1, n_rows, min((strays + 0.5) / (self._n_rows + 1), 1)) > chance:
            return None
        value, (old, difference) = next(iter(alike.items()))
        return (
            f"Column {self._name!r} has {show(value)} where training had {show(old)}. They differ in {difference}, and "
            f"so do not match. {self._shares(unseen, n_rows)} Read and clean the column as in training."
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
        (old,) = self._vocabulary.values_of(vanished[[ratios.argmin()]])
        return (
            f"Column {self._name!r} no longer has {show(old)}, which was {shares[ratios.argmin()]:.1%} of the training "
            f"rows, and has the unseen {show(value)} in {count / len(codes):.1%} of these. If they are one category, "
            "replace one by the other; if not, fit on newer rows."
        )

    def _many(self, unseen: Counter[Any], n_rows: int) -> str | None:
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
        share, expected = unseen.total() / n_rows, self._expected_rows / self._n_rows
        return f"{share:.0%} of the rows are unseen and encoded as unknown, against {expected:.0%} expected."

    def _vanished(self, codes: Array) -> Array:
        """The codes of the common categories that none of these rows has."""
        common = self._common_codes
        return np.setdiff1d(common[self._rows[common] * len(codes) >= COMMON_ROWS * self._n_rows], codes)

    @cached_property
    def _most_common(self) -> dict[Any, float]:
        """Known values and their rows, most common first."""
        codes = np.arange(MISSING if self._vocabulary.has_missing else FIRST, self._vocabulary.size)
        if len(codes) > MOST_KNOWN_COMPARED:
            codes = codes[np.argpartition(-self._rows[codes], MOST_KNOWN_COMPARED)[:MOST_KNOWN_COMPARED]]
        codes = codes[np.argsort(-self._rows[codes], kind="stable")]
        return dict(zip(self._vocabulary.values_of(codes), self._rows[codes].tolist(), strict=True))

    @cached_property
    def _spellings(self) -> KnownSpellings:
        return KnownSpellings(self._most_common)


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
            self._warn(name, self._watch(name).check_value(value, self.n_pooled_rows))

    @contextmanager
    def watching(self, n_rows: int, on_device: bool) -> Iterator[Watcher | None]:
        """For one call: a function to show each column's codes to, from any thread. Warnings come at the end."""
        # A trial with a few rows must not use up the full check of the first real call.
        is_full = n_rows > 2 * self._largest_call or not self._n_calls % FULL_CHECK_EVERY
        self._n_calls, self._largest_call = self._n_calls + 1, max(self._largest_call, n_rows)
        self.n_pooled_rows += n_rows if n_rows < FEW_ROWS and not on_device else 0
        step, messages = sample_step(n_rows), {}

        def see(name: Hashable, column: Column, vocabulary: Vocabulary, codes: Array) -> None:
            # Keep this cheap: every transform runs it.
            sample, has_new_gaps = to_host(codes[::step]), column.missing is not None and not vocabulary.has_missing
            if name not in self._warned and (has_new_gaps or np.count_nonzero(sample) < len(sample)):
                messages[name] = self._watch(name).check_sample(sample, column, step, is_full, self.n_pooled_rows)

        yield see if is_full or not on_device else None
        for name in sorted(messages, key=str):
            self._warn(name, messages[name])

    def _warn(self, name: Hashable, message: str | None) -> None:
        if message is not None and name not in self._warned:
            warn(message, DataWarning)
            self._warned.add(name)  # Not reached where warnings are errors, so that every such call fails.


def hint_for(value: Any, vocabulary: Vocabulary) -> str:
    """For an error's message: a sentence on what an unseen value resembles, if anything."""
    codes = np.arange(MISSING if vocabulary.has_missing else FIRST, min(vocabulary.size, MOST_KNOWN_COMPARED))
    likeness = KnownSpellings(vocabulary.values_of(codes)).resembled_by(value)
    return f"Training had {show(likeness[0])}, from which it differs in {likeness[1]}. " if likeness else ""
