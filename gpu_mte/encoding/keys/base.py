"""A key is anything that gives each row a code. Its codebook is what it has learned: which code stands for what."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

from gpu_mte.arrays import Array, take, to_host
from gpu_mte.backends import FIRST, MISSING, UNKNOWN, Backend
from gpu_mte.data.column import Column
from gpu_mte.data.frames import read_column
from gpu_mte.data.unseen import Watcher, hint_for
from gpu_mte.data.vocabulary import Vocabulary, recode
from gpu_mte.encoding.settings import Settings
from gpu_mte.errors import show

Codebook = Any
"""A `Vocabulary` for a single key, and `Combinations` for a combined one. Both have a `size`."""

Calibration = tuple[Any, ...]
"""Numbers or text that a key takes from its column before it can give codes, such as the edges of bins."""

Recodings = tuple[Array, Array]
"""For each of two merged codebooks, a table from its codes to the new ones."""

United = tuple[Codebook, Recodings]


@dataclass(frozen=True)
class Key(ABC):
    """Subclass `SingleKey` or `CombinedKey`."""

    kind: ClassVar[str]
    """Its name in the saved file."""

    @property
    def parts(self) -> tuple["Key", ...]:
        """The keys whose codes it is made of."""
        return ()

    @property
    def parents(self) -> tuple["Key", ...]:
        """Those of its parts that it shrinks toward. Without any it shrinks toward the prior."""
        return ()

    @property
    def leaves(self) -> tuple["Key", ...]:
        """The single keys that it rests on."""
        return tuple(dict.fromkeys(leaf for part in self.parts for leaf in part.leaves)) or (self,)

    @property
    def ancestors(self) -> tuple["Key", ...]:
        return tuple(ancestor for parent in self.parents for ancestor in (parent, *parent.ancestors))

    @property
    def given(self) -> Any:
        """As a user writes it."""
        return self

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Those of its constructor, which is how it is saved."""
        return tuple(getattr(self, item.name) for item in fields(self))

    def first_used_code(self, settings: Settings) -> int:
        """Rows with a lower code than this are encoded as if their category had no rows."""
        return MISSING if settings.handle_missing == "category" and not self.parts else FIRST

    @abstractmethod
    def label(self, labels: Mapping[Hashable, str]) -> str:
        """The start of its output names, from those of the input columns."""

    @abstractmethod
    def resolved(self, resolve: Callable[[Any], Hashable]) -> Self:
        """With `resolve` applied to each column name or position in it."""

    @abstractmethod
    def learn(self, coder: "Coder") -> tuple[Codebook, Array]:
        """The codebook of these rows, and their codes."""

    @abstractmethod
    def find(self, codebook: Codebook, coder: "Coder") -> Array:
        """The codes of these rows."""

    @abstractmethod
    def unite(self, a: Codebook, b: Codebook, parts: Sequence[United], settings: Settings, backend: Backend) -> United:
        """One codebook for both. `parts` is what this gave for each of the key's parts."""


@dataclass
class Coder:
    """Gives the rows of one frame their codes, a key at a time. A key's parts must come before it."""

    column: Callable[[Hashable], Column]
    calibrations: Mapping[Key, Calibration]
    settings: Settings
    backend: Backend
    kept: Collection[Key]
    """The keys whose codes are needed again. Others are dropped, to save memory."""
    codebooks: dict[Key, Codebook]
    """A key that has none here learns one."""
    codes: dict[Key, Array] = field(default_factory=dict)
    declared: Mapping[Key, Vocabulary] = field(default_factory=dict)
    """For keys that may learn only these categories."""
    watch: Watcher | None = None

    def code(self, key: Key) -> Array:
        codes = self.codes.pop(key, None)
        if codes is None and key in self.codebooks:
            codes = key.find(self.codebooks[key], self)
        elif codes is None:
            self.codebooks[key], codes = key.learn(self)
        if key in self.kept:
            self.codes[key] = codes
        return codes


MAX_CALIBRATION_ROWS = 2**20


@dataclass(frozen=True)
class SingleKey(Key):
    """A subclass says what it is called and how it turns a column's values into categories."""

    column: Hashable

    @property
    def samples_rows(self) -> bool:
        """Whether its calibration depends on the values, so that a Dask job must sample every partition."""
        return False

    def calibrate(self, sample: Column, backend: Backend) -> Calibration:
        """Asked once of any but a `ColumnKey`, with the `calibration_rows` of the first batch."""
        return ()

    @abstractmethod
    def categorise(self, column: Column, calibration: Calibration, backend: Backend) -> Column:
        """Each row's category."""

    def categorise_one(self, value: Any, calibration: Calibration) -> Any:
        """A quick `categorise` for one value, or `NotImplemented` to have it treated as a column."""
        return NotImplemented

    def resolved(self, resolve: Callable[[Any], Hashable]) -> Self:
        return replace(self, column=resolve(self.column))

    def learn(self, coder: Coder) -> tuple[Vocabulary, Array]:
        return Vocabulary.learn(self._categories(coder), coder.backend)

    def find(self, codebook: Vocabulary, coder: Coder) -> Array:
        column, settings = self._categories(coder), coder.settings
        codes = codebook.find(column, coder.backend)
        if column.missing is not None and settings.handle_missing == "category" and not codebook.has_missing:
            codes[codes == MISSING] = UNKNOWN
        if settings.handle_unknown == "error" and bool((codes == UNKNOWN).any()):
            rows = to_host(coder.backend.xp.flatnonzero(codes == UNKNOWN))
            (value,) = column.take(rows[:1]).to_list()
            raise ValueError(
                f"Column {column.name!r} has unknown categories in {len(rows):,} rows, first {show(value)} in row "
                f"{rows[0]}. {hint_for(value, codebook)}Set handle_unknown='prior' or 'nan' to encode them."
            )
        if coder.watch is not None and isinstance(self, ColumnKey):
            coder.watch(self.column, column, codebook, codes)
        return codes

    def unite(self, a: Codebook, b: Codebook, parts: Sequence[United], settings: Settings, backend: Backend) -> United:
        unite = _unite_declared if settings.fixed_categories and isinstance(self, ColumnKey) else Vocabulary.union
        united, ours, theirs = unite(a, b, self.column, backend)
        return united, (ours, theirs)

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
        declared, backend = coder.declared[self], coder.backend
        positions, used = backend.factorize(self.find(declared, coder))
        is_value = (used := to_host(used)) >= FIRST
        new_codes = np.where(is_value, FIRST - 1 + is_value.cumsum(), used).astype(np.int32)
        part = DeclaredPart(declared.type, take(declared.values, used[is_value] - FIRST), declared.has_missing)
        return part, recode(positions, backend.asarray(new_codes), backend)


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
    vocabularies: dict[Key, Vocabulary] = {}
    for key, values in zip(keys, categories, strict=True):
        vocabulary, codes = Vocabulary.learn(read_column(values, f"categories of {key.column}"), backend)
        if len(np.unique(codes := to_host(codes))) < len(codes):
            raise ValueError(f"The categories of column {key.column!r} have duplicate values. List each once.")
        vocabularies[key] = replace(vocabulary, values=to_host(vocabulary.values).take(codes[codes >= FIRST] - FIRST))
    return vocabularies


def rows_to_blank(codes: Array, settings: Settings) -> Array | None:
    """Flags for the rows of a single key that a "nan" policy applies to."""
    unknown, missing = settings.handle_unknown == "nan", settings.handle_missing == "nan"
    if unknown and missing:
        return codes < FIRST
    return codes == (UNKNOWN if unknown else MISSING) if unknown or missing else None


class DeclaredPart(Vocabulary):
    """Those declared categories that a later batch holds, so that its tables need no cell for all the others."""


def _unite_declared(a: Vocabulary, b: Vocabulary, name: Hashable, backend: Backend) -> tuple[Vocabulary, Array, Array]:
    """As `Vocabulary.union`, but a whole list keeps its order."""
    if isinstance(a, DeclaredPart) and isinstance(b, DeclaredPart):
        united, ours, theirs = a.union(b, name, backend)
        return DeclaredPart(united.type, united.values, united.has_missing), ours, theirs
    if isinstance(a, DeclaredPart):
        whole, theirs, ours = _unite_declared(b, a, name, backend)
        return whole, ours, theirs
    same = backend.xp.arange(a.size, dtype="int32")
    if isinstance(b, DeclaredPart):
        found = [a.find(Column(name, b.type, b.values), backend)] if len(b) else []
        return a, same, backend.xp.concatenate([same[:FIRST], *found])
    _, ours, theirs = a.union(b, name, backend)
    if a.has_missing != b.has_missing or not np.array_equal(to_host(ours), to_host(theirs)):
        raise ValueError(f"Cannot merge encoders with different categories for column {name!r}. Use the same lists.")
    return a, same, same
