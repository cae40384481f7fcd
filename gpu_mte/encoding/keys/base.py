"""A key is anything that gives each row a code. Its codebook is what it has learned: which code stands for what."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

from gpu_mte.arrays import Array
from gpu_mte.backends import Backend
from gpu_mte.data.column import Column
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.settings import Settings

Codebook = Any
"""A `Vocabulary` for a single key, and `Combinations` for a combined one. Both have a `size`."""

Calibration = tuple[Any, ...]
"""Numbers or text that a key takes from its column before it can give codes, such as the edges of bins."""

Recodings = tuple[Array, Array]
"""For each of two merged codebooks, a table from its codes to the new ones."""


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

    @abstractmethod
    def label(self, labels: Mapping[Hashable, str]) -> str:
        """The start of its output names, from those of the input columns."""

    @abstractmethod
    def resolved(self, resolve: Callable[[Any], Hashable]) -> Self:
        """With `resolve` applied to each column name or position in it."""

    @abstractmethod
    def first_used_code(self, settings: Settings) -> int:
        """Rows with a lower code than this are encoded as if their category had no rows."""

    @abstractmethod
    def learn(self, coder: "Coder") -> tuple[Codebook, Array]:
        """The codebook of these rows, and their codes."""

    @abstractmethod
    def find(self, codebook: Codebook, coder: "Coder") -> Array:
        """The codes of these rows."""

    @abstractmethod
    def unite(
        self,
        a: Codebook,
        b: Codebook,
        parts: Sequence[tuple[Codebook, Recodings]],
        settings: Settings,
        backend: Backend,
    ) -> tuple[Codebook, Recodings]:
        """One codebook for both. `parts` is what this gave for each of the key's parts."""

    @abstractmethod
    def to_vocabularies(self, codebook: Codebook) -> Sequence[Vocabulary]:
        """The codebook as it is saved."""

    @abstractmethod
    def from_vocabularies(self, vocabularies: Sequence[Vocabulary], part_sizes: Sequence[int]) -> Codebook:
        """The reverse. It raises a ValueError if they could not have been saved."""


@dataclass
class Coder:
    """Gives the rows of one frame their codes, a key at a time. A key's parts must come before it."""

    column: Callable[[Hashable], Column]
    calibrations: Mapping[Key, Calibration]
    settings: Settings
    backend: Backend
    kept: Collection[Key]
    """The keys whose codes are needed again. Other codes are not held, to save memory."""
    codebooks: dict[Key, Codebook]
    """A key that has none here learns one."""
    codes: dict[Key, Array] = field(default_factory=dict)
    declared: Mapping[Key, Vocabulary] = field(default_factory=dict)
    """For keys that may learn only these categories."""
    watch: Callable[[Hashable, Column, Array], None] | None = None
    """Is shown the name of each plain column, its values and the codes that were found for them."""

    def code(self, key: Key) -> Array:
        codes = self.codes.pop(key, None)
        if codes is None and key in self.codebooks:
            codes = key.find(self.codebooks[key], self)
        elif codes is None:
            self.codebooks[key], codes = key.learn(self)
        if key in self.kept:
            self.codes[key] = codes
        return codes
