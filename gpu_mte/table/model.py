"""A fitted `TableEncoder`: features that need no target, then means and counts, then the joint model."""

import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends import Backend
from gpu_mte.backends.threads import cached_property
from gpu_mte.data.column import TEXT, is_missing
from gpu_mte.data.frames import Frame
from gpu_mte.encoding.keys.base import Coder, ColumnKey
from gpu_mte.encoding.output import Layout, new_block
from gpu_mte.errors import ExportError
from gpu_mte.joint.model import JointModel
from gpu_mte.joint.quantities import Quantity
from gpu_mte.runtimes.fitted import Fitted
from gpu_mte.runtimes.python import RowCoder
from gpu_mte.runtimes.trace import Tidying, Trace, total
from gpu_mte.storage.parameters import from_json, to_json
from gpu_mte.table.parsing import Parsing, Spellings, parse, parse_one, read_raw

MAX_SPELLINGS = 100_000
SMALLEST_SHARE = 0.01
"""About where the log odds of a class go over to a gentler curve, since the joint model can pass 0 and 1."""


class Flag(NamedTuple):
    """A column that is 1 for the rows of one category."""

    column: Hashable
    code: int
    label: str


@dataclass(frozen=True, eq=False)
class TableModel:
    fitted: Fitted
    parsings: Mapping[Hashable, Parsing]
    numbers: Sequence[Quantity]
    gaps: Sequence[Hashable]
    """The columns that have a flag which is 1 where they are missing."""
    flags: Sequence[Flag]
    joint: JointModel | None
    plan: Mapping[str, list[Any]]
    fills_means: bool = False
    """In time, the means of amounts are NaN until a label is known. Whether they become 0, with a flag after them."""

    def default_names(self, labels: Mapping[Hashable, str]) -> list[str]:
        state = self.fitted.state
        names = [labels[quantity.column] for quantity in self.numbers]
        names += [f"{labels[name]}_missing" for name in self.gaps]
        names += [f"{labels[flag.column]}_is_{flag.label}" for flag in self.flags]
        layout = Layout.of(state.schema, state.settings, state.targets)
        for key in layout.keys:
            *means, count = replace(layout, keys=[key]).names(labels)
            start = key.label(labels)
            names += [*(f"{start}_mean{name.removeprefix(start)}" for name in means), count]
        names += ["mean_missing"] * self.fills_means
        return _distinct(names + ([] if self.joint is None else self.joint.default_names(labels)))

    def parsed(self, frame: Frame, backend: Backend) -> Frame:
        """New rows, with each column read as its fitted kind."""
        names, columns = self.fitted.schema.match(frame), {}
        for name, parsing in self.parsings.items():
            column = read_raw(frame, names[name], backend)
            columns[names[name]], _ = parse(column, parsing, self._spellings.get(name), backend)
        return frame.with_columns(columns)

    def encode(self, frame: Frame, backend: Backend) -> Array:
        """(output columns, rows)."""
        frame = self.parsed(frame, backend)
        width = len(self.default_names(self.fitted.schema.labels))
        block = new_block(width, frame.n_rows, self.fitted.settings.dtype, backend)
        with self.fitted.watched_coder(frame, backend) as coder:
            coder.kept = set(self.fitted.schema.keys)
            block[self._means] = self.fitted.encode(frame, coder)
        return self.complete(block, coder, None if self.joint is None else self.joint.predict(coder, frame.n_rows))

    def complete(self, block: Array, coder: Coder, joint: Array | None) -> Array:
        """Fill the columns around the means and counts, for the rows whose codes `coder` holds."""
        backend, positions = coder.backend, iter(range(len(block)))
        for quantity in self.numbers:
            block[next(positions)] = quantity.values(coder.column(quantity.column), backend) - quantity.origin
        for name in self.gaps:
            missing = coder.column(name).missing
            block[next(positions)] = 0 if missing is None else backend.asarray(missing)
        for flag in self.flags:
            block[next(positions)] = coder.codes[ColumnKey(flag.column)] == flag.code
        if self.fills_means:
            is_gap = backend.xp.isnan(block[self._means])
            block[self._means][is_gap], block[self._means.stop] = 0, is_gap.any(axis=0)
        if joint is not None:
            block[self._means.stop :] = self._on_output_scale(joint)
        return block

    def traced(self, trace: Trace, means: list[Any]) -> list[Any]:
        """`complete`, for an export."""
        for name, parsing in self.parsings.items():
            if parsing.kind == "text":
                spellings = self._spellings[name].safe if name in self._spellings else {}
                trace.tidied[name] = Tidying(spellings, parsing.from_text)
            elif parsing.from_text or parsing.kind == "seconds":
                raise ExportError(f"Column {name!r} is parsed as {parsing}, which an export cannot do. Parse it first.")
        columns = [quantity.traced(trace) - quantity.origin for quantity in self.numbers]
        for name in self.gaps:
            is_text = name not in trace.kinds and self.parsings.get(name, Parsing("text")).kind == "text"
            columns.append(trace.read("missing", name, "text" if is_text else trace.kinds.get(name, "number")))
        columns += [trace.codes[ColumnKey(flag.column)] == flag.code for flag in self.flags]
        if self.fills_means:
            gaps = [np.where(np.isnan(column), 1.0, 0.0) for term in means for column in term.columns]
            means = [*(np.where(np.isnan(term), 0.0, term) for term in means), total(gaps) > 0]
        joint = [] if self.joint is None else self.joint.traced(trace)[0].columns
        types = [spec.type for spec in self.fitted.targets for _ in range(spec.width)][: len(joint)]
        scaled = [own if type == "continuous" else _log_odds(own) for own, type in zip(joint, types, strict=True)]
        return [*columns, *means, *scaled]

    def encode_one(self, row: Mapping[Any, Any]) -> list[float]:
        coder, flag_keys = self._serving
        parsed = {
            name: parse_one(coder.value(row, name), name, parsing, self._spellings.get(name))
            for name, parsing in self.parsings.items()
        }
        row = {**row, **parsed}
        codes = coder.codes(row)
        values = [quantity.value(coder.value(row, quantity.column)) - quantity.origin for quantity in self.numbers]
        values += [float(is_missing(coder.value(row, name))) for name in self.gaps]
        values += [float(codes[key] == flag.code) for key, flag in zip(flag_keys, self.flags, strict=True)]
        means = list(self.fitted.row_encoder.encode(row).values())
        if self.fills_means:
            means = [*(0.0 if math.isnan(mean) else mean for mean in means), float(any(map(math.isnan, means)))]
        values += means
        if self.joint is not None:
            values += self._on_output_scale(self.joint.predict_one(row, coder, codes)).tolist()
        return values

    def to_parts(self) -> tuple[dict[str, Any], dict[str, pa.Array]]:
        joint, arrays = (None, {}) if self.joint is None else self.joint.to_parts()
        entries = {
            "parsings": list(self.parsings.items()),
            "numbers": list(map(astuple, self.numbers)),
            "gaps": self.gaps,
            "flags": self.flags,
            "fills_means": self.fills_means,
            "plan": list(self.plan.items()),
        }
        return {name: to_json(entry) for name, entry in entries.items()} | {"joint": joint}, arrays

    @classmethod
    def from_parts(cls, fitted: Fitted, saved: Mapping[str, Any], arrays: Mapping[str, pa.Array]) -> Self:
        return cls(
            fitted,
            {
                name: Parsing.from_format_2(parsing) if isinstance(parsing, str) else Parsing(*parsing)
                for name, parsing in from_json(saved["parsings"])
            },
            [Quantity(*entry) for entry in from_json(saved["numbers"])],
            from_json(saved["gaps"]),
            [Flag(*entry) for entry in from_json(saved["flags"])],
            saved["joint"] and JointModel.from_parts(fitted, saved["joint"], arrays),
            dict(from_json(saved["plan"])),
            saved.get("fills_means", False),
        )

    def _on_output_scale(self, joint: Array) -> Array:
        """Shares of classes become log odds, which is the scale that a logistic model adds on."""
        start = 0
        for spec in self.fitted.targets:
            shares = joint[start : (start := start + spec.width)]
            if spec.type != "continuous":
                shares[...] = _log_odds(shares)
        return joint

    @property
    def _means(self) -> slice:
        start = len(self.numbers) + len(self.gaps) + len(self.flags)
        return slice(start, start + len(self.fitted.names))

    @cached_property
    def _serving(self) -> tuple[RowCoder, list[int]]:
        state = self.fitted.state
        return RowCoder(state), [state.schema.keys.index(ColumnKey(flag.column)) for flag in self.flags]

    @cached_property
    def _spellings(self) -> dict[Hashable, Spellings]:
        vocabularies = {key.column: self.fitted.state.codebooks[key] for key in self.fitted.schema.plain_keys}
        return {
            name: Spellings.of(vocabulary.to_numpy().tolist())
            for name, vocabulary in vocabularies.items()
            if name in self.parsings and vocabulary.type == TEXT and len(vocabulary) <= MAX_SPELLINGS
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


def _log_odds(shares: Array) -> Array:
    xp = namespace(shares)
    return xp.arcsinh(shares / (2 * SMALLEST_SHARE)) - xp.arcsinh((1 - shares) / (2 * SMALLEST_SHARE))


def _distinct(names: Iterable[str]) -> list[str]:
    """Without repeats, and without the characters that LightGBM or XGBoost refuse."""
    result: dict[str, None] = {}
    for name in names:
        name = re.sub(r'[\[\]{}<",:]', "_", name)
        while name in result:
            name += "_"
        result[name] = None
    return list(result)
