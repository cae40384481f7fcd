"""A category nested in others, such as a town in a land."""

from collections.abc import Hashable, Mapping
from typing import Any

from gpu_mte.backends.threads import cached_property
from gpu_mte.encoding.keys.base import Key, as_key
from gpu_mte.encoding.keys.combined import CombinedKey


class Within(CombinedKey):
    """A key for a child together with its parents, so that two towns of one name in different lands differ.

    Each level shrinks toward the one above, and an unseen child gets its parent's value. The output is the
    child's alone, and is named like `town_in_land`.

    Parameters
    ----------
    child, *parents : names, positions or keys
        The nearest parent comes first.
    """

    kind = "within"

    def __init__(self, child: Any, *parents: Any) -> None:
        if not parents:
            raise ValueError(f"Within needs the columns that {child!r} lies in, as in Within('town', 'land').")
        super().__init__(child, *parents)

    @cached_property
    def parts(self) -> tuple[Key, ...]:
        child, *above = self.members
        return as_key(child), Within(*above) if len(above) > 1 else as_key(above[0])

    @property
    def parents(self) -> tuple[Key, ...]:
        return self.parts[1:]

    def label(self, labels: Mapping[Hashable, str]) -> str:
        return "_in_".join(part.label(labels) for part in self.parts)
