"""All that an encoder has learned, and what is derived from that on first use."""

import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from gpu_mte.backends.numpy_backend import NumpyBackend
from gpu_mte.backends.protocol import Backend
from gpu_mte.data.frames import Frame
from gpu_mte.data.vocabulary import can_always_unite
from gpu_mte.encoding.fitted.listing import Listing
from gpu_mte.encoding.fitted.lookup import Lookup, build_lookups, encode
from gpu_mte.encoding.fitted.merging import merge_states, unite_clocks
from gpu_mte.encoding.fitted.serving import RowEncoder
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.naming import output_names
from gpu_mte.encoding.reading.targets import fixed_priors
from gpu_mte.encoding.state import State
from gpu_mte.limits import explain_memory_errors


class Fitted:
    """The states of batches are kept apart, and merged only with others of their own size or when needed.

    So a batch costs, on average, its own size times the logarithm of the number of batches. Threads that
    race to derive something compute equal results, and either may win.
    """

    def __init__(self, pieces: Sequence[State], backend_name: str) -> None:
        self._pieces, self.backend_name = tuple(pieces), backend_name
        newest = pieces[-1]  # It was read with the classes of all earlier ones.
        self.settings, self.schema, self.targets = newest.settings, newest.schema, newest.targets
        self.names = output_names(self.schema, self.settings, self.targets)
        if len(self.settings.prior or ()) < sum(spec.width for spec in self.targets):
            fixed_priors(self.settings, self.targets)  # Refuses too few. Classes for spare priors may yet come.
        self._lookups: dict[bool, dict[Key, Lookup]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Fitted, ([self.state], self.backend_name)

    def __sizeof__(self) -> int:
        return sum(map(sys.getsizeof, self._pieces))

    @property
    def state(self) -> State:
        pieces = self._pieces
        if len(pieces) > 1:
            merged = pieces[-1]
            for piece in reversed(pieces[:-1]):
                merged = merge_states(piece, merged, NumpyBackend())
            self._pieces = pieces = (merged,)
        return pieces[0]

    def extended(self, batch: State, backend: Backend) -> "Fitted":
        pieces = list(self._pieces)
        unite_clocks(pieces[-1].clock, batch.clock, self.settings)
        # What a later merge might refuse is merged now, so that it is this batch that fails.
        must_merge = False
        for key in batch.schema.single_keys:
            must_merge |= not can_always_unite(key.column, [piece.codebooks[key] for piece in [*pieces, batch]])
        if self.settings.fixed_categories:
            for key in batch.schema.plain_keys:  # Refuses other lists now, and not at some later merge.
                key.unite(pieces[-1].codebooks[key], batch.codebooks[key], [], self.settings, backend)
        while pieces and (must_merge or pieces[-1].n_codes <= 2 * batch.n_codes):
            batch = merge_states(pieces.pop(), batch, backend)
        return Fitted([*pieces, batch], backend.name)

    def transform(self, frame: Frame, backend: Backend) -> Any:
        with explain_memory_errors(backend.on_device):
            block = encode(self.state, self.lookups(backend), frame, backend).finish()
            return self.schema.build(frame, block, self.names)

    def lookups(self, backend: Backend | None = None) -> dict[Key, Lookup]:
        """One set for the host, which is the default, and one for the device."""
        backend = backend or NumpyBackend()
        if backend.on_device not in self._lookups:
            self._lookups[backend.on_device] = build_lookups(self.state, backend)
        return self._lookups[backend.on_device]

    @cached_property
    def listing(self) -> Listing:
        return Listing(self.state, self.lookups())

    @cached_property
    def row_encoder(self) -> RowEncoder:
        return RowEncoder(self.state, self.lookups())
