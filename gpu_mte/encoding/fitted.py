"""All that an encoder has learned, and what is derived from that on first use."""

import sys
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

from gpu_mte.backends.numpy_backend import NumpyBackend
from gpu_mte.backends.protocol import Backend
from gpu_mte.data.column import EMPTY, require_same_kind
from gpu_mte.data.frames import Frame
from gpu_mte.encoding.merging import merge_states, unite_clocks, unite_columns
from gpu_mte.encoding.model import Model
from gpu_mte.encoding.output import output_names
from gpu_mte.encoding.serving import RowEncoder
from gpu_mte.encoding.state import State
from gpu_mte.encoding.tables import Tables
from gpu_mte.encoding.targets import fixed_priors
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
        self._models: dict[bool, Model] = {}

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
        changes = [self._changes_unit(name, batch) for name in batch.vocabularies]
        must_merge = any(changes)
        if self.settings.fixed_categories:
            for name, vocabulary in batch.vocabularies.items():
                unite_columns(name, pieces[-1].vocabularies[name], vocabulary, self.settings, backend)
        while pieces and (must_merge or pieces[-1].n_codes <= 2 * batch.n_codes):
            batch = merge_states(pieces.pop(), batch, backend)
        return Fitted([*pieces, batch], backend.name)

    def transform(self, frame: Frame, backend: Backend) -> Any:
        with explain_memory_errors(backend.on_device):
            return self.schema.build(frame, self.model(backend).encode(frame, backend).block, self.names)

    def model(self, backend: Backend) -> Model:
        if backend.on_device not in self._models:
            self._models[backend.on_device] = Model(self.state, backend)
        return self._models[backend.on_device]

    @cached_property
    def tables(self) -> Tables:
        backend = NumpyBackend()
        return Tables(self.model(backend), backend)

    @cached_property
    def row_encoder(self) -> RowEncoder:
        return RowEncoder(self.tables)

    def _changes_unit(self, name: Hashable, batch: State) -> bool:
        """Checks the kind now, so that a later merge cannot fail. Only a change of time unit still could."""
        now = batch.vocabularies[name].type
        earlier = {piece.vocabularies[name].type for piece in self._pieces} - {EMPTY}
        for type in earlier:
            require_same_kind(name, type, now)
        return bool(now.unit) and any(type.unit != now.unit for type in earlier)
