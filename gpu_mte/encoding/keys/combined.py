"""Keys whose categories are combinations of the categories of other keys."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any, Self

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import FIRST, MISSING, UNKNOWN, Backend, pair_words
from gpu_mte.backends.threads import cached_property
from gpu_mte.data.column import INTEGER, Column, array_column
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.keys.base import Codebook, Coder, Key, United, as_key
from gpu_mte.encoding.settings import Settings


@dataclass(frozen=True)
class Combinations:
    """Coded one part at a time, (a, b) and then ((a, b), c), so that no product of sizes can overflow."""

    steps: tuple[Vocabulary, ...]
    """Each holds the pairs `code so far * next part's size + next part's code`."""
    part_sizes: tuple[int, ...]
    """Of the parts after the first."""

    @property
    def size(self) -> int:
        return self.steps[-1].size

    @classmethod
    def learn(
        cls, codes: Sequence[Array], sizes: Sequence[int], gaps: Array | None, backend: Backend
    ) -> tuple["Combinations", Array]:
        """The combinations of parts with these codes and sizes, and their codes. Rows in `gaps` are `UNKNOWN`."""
        steps, left = list[Vocabulary](), codes[0]
        for right, size in zip(codes[1:], sizes[1:], strict=True):
            if gaps is None and len(left):
                left, pairs = backend.factorize_pairs(left, right, steps[-1].size if steps else sizes[0], size)
                steps.append(Vocabulary(INTEGER, pairs))
            else:
                step, left = Vocabulary.learn(array_column("", INTEGER, pair_words(left, right, size), gaps), backend)
                steps.append(replace(step, has_missing=False))
        if gaps is not None:
            left[gaps] = UNKNOWN
        return cls(tuple(steps), tuple(sizes[1:])), left

    def find(self, codes: Sequence[Array], backend: Backend) -> Array:
        left = codes[0]
        for step, right, size in zip(self.steps, codes[1:], self.part_sizes, strict=True):
            left = step.find(Column("", INTEGER, pair_words(left, right, size)), backend)
        return left

    def part_codes(self) -> list[Array]:
        """On the host, for each part: its code in each combination."""
        parts, left = [], np.arange(self.size)
        for step, size in zip(self.steps[::-1], self.part_sizes[::-1], strict=True):
            pairs = np.append(np.full(FIRST, UNKNOWN), to_host(step.values))
            left, right = np.divmod(pairs[left], size)
            parts.append(right)
        return [part.astype(np.int32) for part in [left, *reversed(parts)]]


@dataclass(frozen=True, init=False, repr=False)
class CombinedKey(Key):
    """A subclass says what it is called, and which `parts` and `parents` it has."""

    members: tuple[Any, ...]
    """Column names or keys, as the user gave them."""

    def __init__(self, *members: Any) -> None:
        object.__setattr__(self, "members", members)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.members!r}"

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.members

    def resolved(self, resolve: Callable[[Any], Hashable]) -> Self:
        members = [as_key(member).resolved(resolve).given for member in self.members]
        if repeated := [member for member in members if members.count(member) > 1]:
            raise ValueError(f"{self.given!r} lists {repeated[0]!r} twice. Remove the duplicate.")
        return type(self)(*members)

    def learn(self, coder: Coder) -> tuple[Combinations, Array]:
        unused = [coder.codes[part] < part.first_used_code(coder.settings) for part in self.parts_with_gaps(coder)]
        codes, sizes = [coder.codes[part] for part in self.parts], [coder.codebooks[part].size for part in self.parts]
        return Combinations.learn(codes, sizes, reduce(or_, unused) if unused else None, coder.backend)

    def parts_with_gaps(self, coder: Coder) -> Sequence[Key]:
        """The parts that may have unknown or missing rows, which belong to no combination."""
        if coder.settings.fixed_categories:
            return self.parts
        parts = () if coder.settings.handle_missing == "category" else self.parts
        return [part for part in parts if any(coder.codebooks[leaf].has_missing for leaf in part.leaves)]

    def find(self, codebook: Combinations, coder: Coder) -> Array:
        return codebook.find([coder.codes[part] for part in self.parts], coder.backend)

    def unite(self, a: Codebook, b: Codebook, parts: Sequence[United], settings: Settings, backend: Backend) -> United:
        codes = [
            backend.xp.concatenate([recode_a[backend.asarray(in_a)], recode_b[backend.asarray(in_b)]])
            for (_, (recode_a, recode_b)), in_a, in_b in zip(parts, a.part_codes(), b.part_codes(), strict=True)
        ]
        united, both = Combinations.learn(codes, [codebook.size for codebook, _ in parts], codes[0] == UNKNOWN, backend)
        # No row has the missing code here, but two old codes must not share a new one.
        both[MISSING] = both[a.size + MISSING] = MISSING
        return united, (both[: a.size], both[a.size :])


class Cross(CombinedKey):
    """Each combination of its members is a category, which shrinks toward their average."""

    kind = "cross"

    @cached_property
    def parts(self) -> tuple[Key, ...]:
        return tuple(map(as_key, self.members))

    @property
    def parents(self) -> tuple[Key, ...]:
        return self.parts

    @property
    def given(self) -> Any:
        return self.members

    def label(self, labels: Mapping[Hashable, str]) -> str:
        return "_x_".join(part.label(labels) for part in self.parts)


def with_pairs_learned(keys: Sequence[Key], coder: Coder, n_rows: int) -> Iterator[Sequence[Key]]:
    """For a device: the keys in groups, whose pairs are learned ahead so that one wait brings all their sizes."""
    step = max(1, 2**25 // max(n_rows, 1))  # A group's codes are all held at once.
    books, codes = coder.codebooks, coder.codes
    for start in range(0, len(keys), step):
        group = keys[start : start + step]
        new = [key for key in group if isinstance(key, CombinedKey) and key not in books]
        parts = {key: key.parts for key in new if len(key.parts) == 2 and not key.parts_with_gaps(coder)}
        pairs = [(codes[left], codes[right], books[left].size, books[right].size) for left, right in parts.values()]
        for key, (own, words) in zip(parts, coder.backend.factorize_all_pairs(pairs) if pairs else (), strict=True):
            books[key], codes[key] = Combinations((Vocabulary(INTEGER, words),), (books[key.parts[1]].size,)), own
        yield group
