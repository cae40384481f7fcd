"""Encoding the partitions that were fitted, after checking that they are still the same."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.data.frames import read_frame
from gpu_mte.distributed.parts import Part
from gpu_mte.encoding.batch import Plan


@dataclass(frozen=True)
class SecondPass:
    plan: Plan
    backend_name: str
    names: list[str]
    fingerprints: list[str]
    """Of each partition when it was fitted."""
    encode_block: Callable[..., Array]

    @property
    def knows_parts_apart(self) -> bool:
        filled = list(filter(None, self.fingerprints))
        return len(set(filled)) == len(filled)

    def encode(self, part: Part, number: int | None, *extras: Any) -> Any:
        """Without a `number`, the partition is recognised by its fingerprint."""
        fingerprint = part.fingerprint(self.plan.columns_read)
        if number is None and fingerprint in self.fingerprints:
            number = self.fingerprints.index(fingerprint)
        if number is None or fingerprint != self.fingerprints[number]:
            raise ValueError(
                "A partition has other rows, or another order, than when it was fitted, so rows would meet their own "
                "targets. A shuffle, merge, sample or random column does this: persist X, or save it, before "
                "fit_transform."
            )
        block = np.empty((len(self.names), 0), self.plan.settings.dtype)
        if len(part):
            block = self.encode_block(part, self.plan, self.backend_name, number, *extras)
        return self.plan.schema.build(read_frame(part.rows["X"]), block, self.names)
