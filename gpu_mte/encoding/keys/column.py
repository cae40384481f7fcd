"""Keys that read one input column, under the policies for unseen and missing values."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from gpu_mte.arrays import Array, take, to_host
from gpu_mte.backends import FIRST, MISSING, UNKNOWN, Backend
from gpu_mte.data.column import Column, to_numpy
from gpu_mte.data.doubts.unseen import hint_for
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.keys.base import Calibration, Coder, Key, Recodings
from gpu_mte.encoding.keys.declared import narrow, read_declared, unite_declared
from gpu_mte.encoding.settings import Settings

MAX_CALIBRATION_ROWS = 2**20


@dataclass(frozen=True)
class SingleKey(Key):
    """A subclass says what it is called and how it turns a column's values into categories."""

    column: Any

    calibrates: ClassVar[bool] = False

    @property
    def samples_rows(self) -> bool:
        """Whether its calibration depends on the values, so that a Dask job must sample every partition."""
        return False

    def calibrate(self, sample: Column, backend: Backend) -> Calibration:
        """Asked once, if the key `calibrates`, with the `calibration_rows` of the first batch."""
        return ()

    @abstractmethod
    def categorise(self, column: Column, calibration: Calibration, backend: Backend) -> Column:
        """Each row's category."""

    def categorise_one(self, value: Any, calibration: Calibration) -> Any:
        """A quick `categorise` for one value, or `NotImplemented` to have it treated as a column."""
        return NotImplemented

    def resolved(self, resolve: Callable[[Any], Hashable]) -> Self:
        return replace(self, column=resolve(self.column))

    def first_used_code(self, settings: Settings) -> int:
        return MISSING if settings.handle_missing == "category" else FIRST

    def learn(self, coder: Coder) -> tuple[Vocabulary, Array]:
        return Vocabulary.learn(self._categories(coder), coder.backend)

    def find(self, codebook: Vocabulary, coder: Coder) -> Array:
        column, settings = self._categories(coder), coder.settings
        codes = codebook.find(column, coder.backend)
        if column.missing is not None and settings.handle_missing == "category" and not codebook.has_missing:
            codes[codes == MISSING] = UNKNOWN
        if settings.handle_unknown == "error" and bool((codes == UNKNOWN).any()):
            raise _unknown_error(column, codebook, to_host(coder.backend.xp.flatnonzero(codes == UNKNOWN)))
        if coder.watch is not None and self.kind == ColumnKey.kind:
            coder.watch(self.column, column, codes)
        return codes

    def unite(
        self, a: Vocabulary, b: Vocabulary, parts: Sequence[Any], settings: Settings, backend: Backend
    ) -> tuple[Vocabulary, Recodings]:
        united, ours, theirs = a.union(b, self.column, backend)
        return united, (ours, theirs)

    def to_vocabularies(self, codebook: Vocabulary) -> Sequence[Vocabulary]:
        return [codebook]

    def from_vocabularies(self, vocabularies: Sequence[Vocabulary], part_sizes: Sequence[int]) -> Vocabulary:
        (vocabulary,) = vocabularies
        return vocabulary

    def _categories(self, coder: Coder) -> Column:
        column = coder.column(self.column)
        if coder.settings.handle_missing == "error" and column.missing is not None:
            raise ValueError(
                f"Column {column.name!r} has missing values in {int(column.missing.sum()):,} rows. Fill them, or set "
                "handle_missing='category', 'prior' or 'nan'."
            )
        return self.categorise(column, coder.calibrations.get(self, ()), coder.backend)


class ColumnKey(SingleKey):
    """What a bare column name stands for: each distinct value is a category."""

    kind = "column"

    @property
    def given(self) -> Any:
        return self.column

    def label(self, labels: Mapping[Hashable, str]) -> str:
        return labels[self.column]

    def categorise(self, column: Column, calibration: Calibration, backend: Backend) -> Column:
        return column

    def categorise_one(self, value: Any, calibration: Calibration) -> Any:
        return value

    def learn(self, coder: Coder) -> tuple[Vocabulary, Array]:
        if self not in coder.declared:
            return super().learn(coder)
        return narrow(coder.declared[self], self.find(coder.declared[self], coder), coder.backend)

    def unite(
        self, a: Vocabulary, b: Vocabulary, parts: Sequence[Any], settings: Settings, backend: Backend
    ) -> tuple[Vocabulary, Recodings]:
        unite = unite_declared if settings.fixed_categories else Vocabulary.union
        united, ours, theirs = unite(a, b, self.column, backend)
        return united, (ours, theirs)


def as_key(value: Any) -> Key:
    return value if isinstance(value, Key) else ColumnKey(value)


def calibration_rows(n_rows: int) -> Array:
    """Evenly spaced, and the same however the rows are cut into partitions."""
    return np.arange(0, n_rows, max(1, -(-n_rows // MAX_CALIBRATION_ROWS)))


def fixed_vocabularies(categories: Any, keys: Sequence[ColumnKey], backend: Backend) -> dict[Key, Vocabulary]:
    """The `categories` parameter, in the order given."""
    if len(categories) != len(keys):
        names = [key.column for key in keys]
        raise ValueError(f"categories has {len(categories)} lists, but needs one for each of {names}.")
    return {key: read_declared(values, key.column, backend) for key, values in zip(keys, categories, strict=True)}


def rows_to_blank(codes: Array, settings: Settings) -> Array | None:
    """Flags for the rows of a single key that a "nan" policy applies to."""
    unknown, missing = settings.handle_unknown == "nan", settings.handle_missing == "nan"
    if unknown and missing:
        return codes < FIRST
    return codes == (UNKNOWN if unknown else MISSING) if unknown or missing else None


def _unknown_error(column: Column, codebook: Vocabulary, rows: Array) -> ValueError:
    is_gap = column.missing is not None and bool(column.missing[int(rows[0])])
    value = None if is_gap else to_numpy(column.type, take(column.decoded().values, rows[:1]))[0]
    return ValueError(
        f"Column {column.name!r} has unknown categories in {len(rows):,} rows, first {value} in row {rows[0]}. "
        f"{hint_for(column, rows, codebook)}Set handle_unknown='prior' or 'nan' to encode them."
    )
