"""A fitted joint model: its predictions for new rows, and its part of the saved file (docs/file-format.md)."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import FIRST, UNKNOWN, Backend
from gpu_mte.backends.threads import cached_property
from gpu_mte.data.column import TEXT
from gpu_mte.data.frames import Frame
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.keys.base import Coder, ColumnKey, Key
from gpu_mte.encoding.keys.words import NO_WORDS, Words
from gpu_mte.encoding.output import Layout
from gpu_mte.encoding.statistics import MEAN
from gpu_mte.errors import ExportError
from gpu_mte.joint.design import spans
from gpu_mte.joint.quantities import Quantity
from gpu_mte.runtimes.fitted import Fitted
from gpu_mte.runtimes.python import RowCoder
from gpu_mte.runtimes.trace import Trace, total
from gpu_mte.storage.parameters import from_json, to_json


@dataclass(frozen=True, eq=False)
class JointModel:
    """`intercept + effect of each key + effects of the words + slopes * quantities`, for each target column."""

    keys: Sequence[Key]
    words: Mapping[Words, Vocabulary]
    quantities: Sequence[Quantity]
    effects: Array
    """(target columns, effects), on the host: those of the keys, of the words, and the slopes. Unknown codes get 0."""
    intercepts: Array
    strengths: Array
    """(targets, keys and words)."""
    n_sweeps: int
    own_shares: Sequence[tuple[Words, float]]
    """For each text, how much of a training row's value is its own target. It is not saved."""
    fitted: Fitted
    """It holds the codebooks of the keys."""
    keeps_marks: bool = True
    """How texts are split; see `Words.split`."""

    @cached_property
    def tables(self) -> dict[Key | Quantity, Array]:
        """`effects`, cut into (target columns, codes) for each key and text, and (target columns, 1) for each slope."""
        sizes = [self.fitted.state.codebooks[key].size for key in self.keys]
        sizes += [words.size for words in self.words.values()] + [1] * len(self.quantities)
        if sum(sizes) != self.effects.shape[1]:
            raise ValueError("the joint model has the wrong number of effects")
        terms: list[Key | Quantity] = [*self.keys, *self.words, *self.quantities]
        return {term: self.effects[:, span] for term, span in zip(terms, spans(sizes), strict=True)}

    def default_names(self, labels: Mapping[Hashable, str]) -> list[str]:
        """Those that the means of a column called "joint" would have."""
        return Layout([ColumnKey("joint")], [MEAN], self.fitted.targets).names({"joint": "joint"})

    def encode(self, frame: Frame, backend: Backend) -> Array:
        """(target columns, rows)."""
        with self.fitted.watched_coder(frame, backend) as coder:
            coder.kept = set(self.fitted.schema.keys)
            for stage in self.fitted.schema.stages:
                backend.map(coder.code, stage)
        return self.predict(coder, frame.n_rows)

    def predict(self, coder: Coder, n_rows: int) -> Array:
        """`encode`, for the rows whose codes `coder` holds."""
        backend = coder.backend
        tables = {term: backend.asarray(table) for term, table in self.tables.items()}
        out = backend.asarray(self.intercepts)[:, None] + backend.xp.zeros(n_rows)
        for key in self.keys:
            out += tables[key].take(coder.codes[key], axis=1)
        for key, vocabulary in self.words.items():
            codes, n_codes, bag = key.bag(coder.column(key.column), vocabulary, backend, self.keeps_marks)
            out += backend.linked_sums(tables[key], bag.words, bag.texts, bag.shares, n_codes).take(codes, axis=1)
        for quantity in self.quantities:
            out += tables[quantity] * quantity.standardised(quantity.values(coder.column(quantity.column), backend))
        return out

    def traced(self, trace: Trace, means: Sequence[Any] = ()) -> list[Any]:
        """`predict`, for an export."""
        for key in self.words:
            raise ExportError(f"Column {key.column!r} is split into words, which an export cannot do. Leave it out.")
        terms = [trace.codes[key].take_from(self.tables[key], axis=1) for key in self.keys]
        terms += [self.tables[one] * one.standardised(one.traced(trace)) for one in self.quantities]
        return [total(terms) + self.intercepts]

    def encode_one(self, row: Mapping[Any, Any]) -> list[float]:
        return list(self.predict_one(row, self._row_coder, self._row_coder.codes(row)).tolist())

    def predict_one(self, row: Mapping[Any, Any], coder: RowCoder, codes: Sequence[int]) -> Array:
        """`codes` are the row's, in the order of the schema's keys."""
        out = self.intercepts + sum(table[codes[position]] for position, table in self._key_tables)
        for key, known in self._word_codes.items():
            split = key.split_value(coder.value(row, key.column), self.keeps_marks)
            words = [known.get(word, UNKNOWN) for word in split]
            out += self.tables[key].take(np.array(words, "int64"), axis=1).sum(axis=1) / max(len(words), 1) ** 0.5
        values = [one.standardised(one.value(coder.value(row, one.column))) for one in self.quantities]
        return out + self.effects[:, self.effects.shape[1] - len(values) :] @ values

    def to_parts(self) -> tuple[dict[str, Any], dict[str, pa.Array]]:
        description = {
            "keys": to_json(list(self.keys)),
            "words": to_json(list(self.words)),
            "quantities": [to_json(astuple(quantity)) for quantity in self.quantities],
            "intercepts": self.intercepts.tolist(),
            "strengths": self.strengths.tolist(),
            "n_sweeps": self.n_sweeps,
            "keeps_marks": self.keeps_marks,
        }
        arrays = {f"joint/words{at}": pa.array(to_host(words.values)) for at, words in enumerate(self.words.values())}
        return description, arrays | {"joint/effects": pa.array(self.effects.reshape(-1))}

    @classmethod
    def from_parts(cls, fitted: Fitted, saved: Mapping[str, Any], arrays: Mapping[str, pa.Array]) -> Self:
        """Raises a ValueError or a LookupError if the parts do not suit one another."""
        words = {}
        for number, key in enumerate(from_json(saved["words"])):
            values = arrays[f"joint/words{number}"]
            if values.null_count or (len(values) and values.type != pa.large_string()):
                raise ValueError("a list of words has gaps, or is not text")
            words[key] = Vocabulary(TEXT, values) if len(values) else NO_WORDS
        quantities = [Quantity(*from_json(entry)) for entry in saved["quantities"]]
        if {term.column for term in (*words, *quantities)} - set(fitted.schema.also_read):
            raise ValueError("the joint model reads a column that the schema lacks")
        width = sum(spec.width for spec in fitted.targets)
        effects = arrays["joint/effects"].cast(pa.float64()).to_numpy().reshape(width, -1)
        intercepts, strengths = np.array(saved["intercepts"], "float64").reshape(width), np.array(saved["strengths"])
        keys, keeps_marks = from_json(saved["keys"]), saved.get("keeps_marks", False)
        model = cls(keys, words, quantities, effects, intercepts, strengths, saved["n_sweeps"], (), fitted, keeps_marks)
        model.tables  # noqa: B018  Checks the number of effects.
        return model

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def _row_coder(self) -> RowCoder:
        return RowCoder(self.fitted.state, self.fitted.watches)

    @cached_property
    def _key_tables(self) -> list[tuple[int, Array]]:
        return [(self.fitted.schema.keys.index(key), self.tables[key].T) for key in self.keys]

    @cached_property
    def _word_codes(self) -> dict[Words, dict[str, int]]:
        return {
            key: {word: code for code, word in enumerate(vocabulary.to_numpy().tolist(), FIRST)}
            for key, vocabulary in self.words.items()
        }
