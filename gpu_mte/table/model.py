"""A fitted `TableEncoder`: features that need no target, then means and counts, then the joint model."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple, Self

import pyarrow as pa

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends import Backend
from gpu_mte.data.frames import Frame
from gpu_mte.data.plain_columns import is_missing
from gpu_mte.encoding.keys.base import Coder, ColumnKey
from gpu_mte.encoding.output import Layout
from gpu_mte.joint.model import JointModel
from gpu_mte.joint.quantities import Quantity
from gpu_mte.runtimes.fitted import Fitted
from gpu_mte.runtimes.python import RowCoder
from gpu_mte.sharing import cached_property
from gpu_mte.storage.parameters import from_json, to_json
from gpu_mte.table.parsing import ParsedFrame, parse_one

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
    parsings: Mapping[Hashable, str]
    numbers: Sequence[Quantity]
    gaps: Sequence[Hashable]
    """The numbers that have a column which is 1 where they are missing."""
    flags: Sequence[Flag]
    joint: JointModel | None
    plan: Mapping[str, list[Any]]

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
        return _distinct(names + ([] if self.joint is None else self.joint.default_names(labels)))

    def encode(self, frame: Frame, backend: Backend) -> Array:
        state = self.fitted.state
        names = state.schema.match(frame)
        frame = ParsedFrame(frame, {names[name]: parsing for name, parsing in self.parsings.items()})
        with self.fitted.watched_coder(frame, backend) as coder:
            coder.kept = set(state.schema.keys)
            means = self.fitted.encode(frame, coder)
        return self.assemble(coder, means, None if self.joint is None else self.joint.predict(coder, frame.n_rows))

    def assemble(self, coder: Coder, means: Array, joint: Array | None) -> Array:
        """All columns, for the rows whose codes `coder` holds."""
        backend = coder.backend
        block = backend.xp.zeros(
            (len(self.default_names(self.fitted.schema.labels)), means.shape[1]), dtype=self.fitted.settings.dtype
        )
        positions = iter(range(len(block)))
        for quantity in self.numbers:
            block[next(positions)] = quantity.values(coder.column(quantity.column), backend)
        for name in self.gaps:
            missing = coder.column(name).missing
            block[next(positions)] = 0 if missing is None else backend.asarray(missing)
        for flag in self.flags:
            block[next(positions)] = coder.codes[ColumnKey(flag.column)] == flag.code
        start = len(self.numbers) + len(self.gaps) + len(self.flags)
        block[start : start + len(means)] = means
        if joint is not None:
            block[start + len(means) :] = self._on_output_scale(joint)
        return block

    def encode_one(self, row: Mapping[Any, Any]) -> list[float]:
        coder, flag_keys = self._serving
        if self.parsings:
            parsed = {name: parse_one(coder.value(row, name), name, how) for name, how in self.parsings.items()}
            row = {**row, **parsed}
        codes = coder.codes(row)
        values = [quantity.value(coder.value(row, quantity.column)) for quantity in self.numbers]
        values += [float(is_missing(coder.value(row, name))) for name in self.gaps]
        values += [float(codes[key] == flag.code) for key, flag in zip(flag_keys, self.flags, strict=True)]
        values += self.fitted.row_encoder.encode(row).values()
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
            "plan": list(self.plan.items()),
        }
        return {name: to_json(entry) for name, entry in entries.items()} | {"joint": joint}, arrays

    @classmethod
    def from_parts(cls, fitted: Fitted, saved: Mapping[str, Any], arrays: Mapping[str, pa.Array]) -> Self:
        return cls(
            fitted,
            dict(from_json(saved["parsings"])),
            [Quantity(*entry) for entry in from_json(saved["numbers"])],
            from_json(saved["gaps"]),
            [Flag(*entry) for entry in from_json(saved["flags"])],
            saved["joint"] and JointModel.from_parts(fitted, saved["joint"], arrays),
            dict(from_json(saved["plan"])),
        )

    def _on_output_scale(self, joint: Array) -> Array:
        """Shares of classes become log odds, which is the scale that a logistic model adds on."""
        xp, start = namespace(joint), 0
        for spec in self.fitted.targets:
            shares = joint[start : (start := start + spec.width)]
            if spec.type != "continuous":
                shares[...] = xp.arcsinh(shares / (2 * SMALLEST_SHARE)) - xp.arcsinh(
                    (1 - shares) / (2 * SMALLEST_SHARE)
                )
        return joint

    @cached_property
    def _serving(self) -> tuple[RowCoder, list[int]]:
        state = self.fitted.state
        return RowCoder(state), [state.schema.keys.index(ColumnKey(flag.column)) for flag in self.flags]

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


def _distinct(names: Iterable[str]) -> list[str]:
    """Without repeats, and without the characters that LightGBM or XGBoost refuse."""
    result: dict[str, None] = {}
    for name in names:
        name = re.sub(r'[\[\]{}<",:]', "_", name)
        while name in result:
            name += "_"
        result[name] = None
    return list(result)
