"""What a tuple in `crosses` stands for."""

from collections.abc import Hashable, Mapping
from typing import Any

from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.keys.column import as_key
from gpu_mte.encoding.keys.combined import CombinedKey
from gpu_mte.sharing import cached_property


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
