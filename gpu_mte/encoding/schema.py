"""Which input columns play which part, and how a later frame's columns are matched to them."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, is_instance
from gpu_mte.backends import Backend
from gpu_mte.backends.threads import cached_property
from gpu_mte.data.frames import Frame, convert_output
from gpu_mte.encoding.keys.base import Calibration, ColumnKey, Key, SingleKey, as_key, calibration_rows
from gpu_mte.encoding.keys.combined import Cross
from gpu_mte.errors import DataWarning, quote, warn
from gpu_mte.limits import is_whole


@dataclass(frozen=True)
class Schema:
    names: tuple[Hashable, ...]
    """Every column of the training frame."""
    has_names: bool
    side_columns: tuple[Hashable, ...]
    """Those that held the target, weights, groups, folds or time."""
    columns: tuple[Key, ...]
    crosses: tuple[Key, ...]
    kept: tuple[Hashable, ...]
    library: str
    """Whose frames `table` returns."""
    calibrations: Mapping[Key, Calibration] = field(default_factory=dict)
    unwritten: tuple[Key, ...] = ()
    """Keys that get codes and sums for a joint model, and no output columns."""
    also_read: tuple[Hashable, ...] = ()
    """Columns that are used as numbers, words or the time."""
    keeps_all: bool = False
    """Whether the output begins with all the columns of whichever frame is encoded."""

    @cached_property
    def output_keys(self) -> list[Key]:
        return [*self.columns, *self.crosses]

    @cached_property
    def stages(self) -> list[list[Key]]:
        """Every key that needs codes. The single keys come first, and each other key in a stage after its parts."""
        stage_of: dict[Key, int] = {}

        def visit(key: Key) -> int:
            return stage_of.setdefault(key, 1 + max(map(visit, key.parts), default=-1))

        last = max(map(visit, [*self.output_keys, *self.unwritten]), default=-1)
        return [[key for key, own in stage_of.items() if own == stage] for stage in range(last + 1)]

    @cached_property
    def keys(self) -> list[Key]:
        return [key for stage in self.stages for key in stage]

    @cached_property
    def single_keys(self) -> list[SingleKey]:
        return [key for key in self.keys if isinstance(key, SingleKey)]

    @cached_property
    def plain_keys(self) -> list[ColumnKey]:
        """Those that `categories` has a list for."""
        return [key for key in self.keys if isinstance(key, ColumnKey)]

    @cached_property
    def parts(self) -> set[Key]:
        return {part for key in self.keys for part in key.parts}

    @cached_property
    def read_columns(self) -> list[Hashable]:
        return list(dict.fromkeys([*(key.column for key in self.single_keys), *self.also_read]))

    @cached_property
    def labels(self) -> dict[Hashable, str]:
        return {name: str(name) if self.has_names else f"x{name}" for name in self.names}

    def calibrated(self, frame: Frame, backend: Backend) -> "Schema":
        """With what its keys take from the first rows, such as the edges of bins."""

        def calibrate(key: SingleKey) -> Calibration:
            return key.calibrate(frame.column(key.column).take(calibration_rows(frame.n_rows)), backend)

        keys = [key for key in self.single_keys if not isinstance(key, ColumnKey)]
        return replace(self, calibrations=dict(zip(keys, backend.map(calibrate, keys), strict=True)))

    def match(self, frame: Frame, side_columns: Sequence[Hashable] = ()) -> dict[Hashable, Hashable]:
        """What `frame` calls each training column that is needed."""
        needed = [*self.read_columns, *self.kept]
        if self.has_names and frame.has_names:
            if absent := [name for name in needed if name not in frame]:
                raise ValueError(f"X lacks the columns {quote(absent)}, which it had in training. Add or rename them.")
            return {name: name for name in needed}
        if not frame.n_rows and frame.names == [0]:  # An empty list of records.
            return dict.fromkeys(needed, 0)
        pairs = self.by_position(frame, side_columns)
        if not pairs:
            raise ValueError(
                f"X has {len(frame.names)} features, but gpu_mte is expecting {len(self.names)} features as input. "
                "Without names, columns are matched by position. Reshape your data, or pass a frame."
            )
        if len(pairs) > 1 and all(isinstance(name, str) for name in pairs):
            warn("X does not have valid feature names, unlike in training, so it is matched by position.", DataWarning)
        return pairs

    def by_position(self, frame: Frame, side_columns: Sequence[Hashable] = ()) -> dict[Hashable, Hashable]:
        """Pairs the columns without the side columns or else with them. Empty if neither number agrees."""
        own = [name for name in self.names if name not in self.side_columns]
        theirs = [name for name in frame.names if name not in side_columns]
        if len(own) != len(theirs):
            own, theirs = list(self.names), frame.names
        return dict(zip(own, theirs, strict=True)) if len(own) == len(theirs) else {}

    def build(self, frame: Frame, block: Array, names: Sequence[str]) -> Any:
        """The encoded block in the frame's kind of container, with the columns that are kept or pass through."""
        if self.keeps_all:
            if taken := [name for name in names if frame.has_names and name in frame]:
                raise ValueError(f"X has a column {taken[0]!r}, which is the name of a feature. Drop it, or rename it.")
            return frame.build(block, names, range(len(frame.names)), kept_first=True)
        own = self.match(frame) if self.kept else {}
        return frame.build(block, names, [frame.position(own[name]) for name in self.kept])

    def resolve(self, key: Any) -> Key:
        """The output key that a user means by a column name, a position, or several of them."""
        wanted = {_resolve_key(member, self.names, "key") for member in _as_list(key, self.names)}
        for known in self.output_keys:
            if wanted == (set(known.parts) if isinstance(known, Cross) else {known}):
                return known
        raise ValueError(f"{quote(key)} is not encoded. Choose from {quote([key.given for key in self.output_keys])}.")

    def resolve_single(self, key: Any) -> SingleKey:
        """Likewise for a key that reads one column, which may be only a part of others."""
        wanted = _resolve_key(key, self.names, "key")
        if not isinstance(wanted, SingleKey) or wanted not in self.single_keys:
            choices = quote([key.given for key in self.single_keys])
            raise ValueError(f"{quote(key)} has no categories. Choose from {choices}.")
        return wanted


def wants_search(crosses: Any) -> bool:
    return isinstance(crosses, str) and crosses == "auto"


def build_schema(
    frame: Frame,
    columns: Any,
    crosses: Any,
    remainder: str,
    side_columns: Sequence[Hashable],
    also_read: Sequence[Hashable] = (),
    time: Hashable = None,
) -> Schema:
    """The schema that the parameters ask for. With `crosses="auto"`, the crosses are still to be filled in."""
    if not frame.names:
        raise ValueError(f"Found X with 0 feature(s) (shape=({frame.n_rows}, 0)) while a minimum of 1 is required.")
    if time is not None:  # Unlike the other side columns it is needed for every row, and may be a key if named.
        also_read = [*also_read, time]
    unlisted = [*side_columns, *([] if time is None else [time])]
    others = [name for name in frame.names if name not in unlisted]
    if callable(columns):
        columns = [name for name in _select(columns, frame) if not _is_name(name, unlisted)]
    chosen = tuple(map(as_key, others)) if columns is None else resolve_columns(columns, frame.names)
    chosen, keys = resolve_keys(chosen, None if wants_search(crosses) else crosses, frame.names)
    encoded = set(chosen)
    kept = [name for name in others if ColumnKey(name) not in encoded] if remainder == "passthrough" else []
    schema = Schema(tuple(frame.names), frame.has_names, tuple(side_columns), chosen, keys, tuple(kept), frame.library)
    schema = replace(schema, also_read=tuple(also_read), keeps_all=remainder == "keep")
    used = schema.read_columns
    if not set(used) - {time} and not schema.keys and not (wants_search(crosses) and len(others) > 1):
        raise ValueError("There is nothing to encode. Name at least one column in `columns` or `crosses`.")
    if both := [name for name in used if name in side_columns]:
        raise ValueError(
            f"{both} cannot both be encoded and serve as the target, weights, groups, folds or time. "
            "Leave it out of `columns` and `crosses`, or pass its values rather than its name."
        )
    for name in [*used, *kept]:
        frame.position(name)  # Refuses a name that several columns share.
    return schema


def _select(selector: Any, frame: Frame) -> list[Any]:
    table = frame.native
    if is_instance(selector, "sklearn.compose", "make_column_selector") and frame.has_names:
        table = convert_output(getattr(table, "iloc", table)[:0], "pandas")  # It knows only the types of pandas.
    selected = _as_list(selector(table), frame.names)
    if len(selected) == len(frame.names) and all(isinstance(flag, bool | np.bool_) for flag in selected):
        return list(compress(frame.names, selected))
    return selected


def resolve_columns(columns: Any, names: Sequence[Hashable], parameter: str = "columns") -> tuple[Key, ...]:
    chosen = tuple(_resolve_key(value, names, parameter) for value in _as_list(columns, names))
    if repeated := [key.given for key, count in Counter(chosen).items() if count > 1]:
        raise ValueError(f"{parameter} lists {repeated[0]!r} twice. Remove the duplicate.")
    return chosen


def resolve_crosses(crosses: Any, names: Sequence[Hashable]) -> tuple[Key, ...]:
    """The order of a cross's members makes no other cross, and a cross of one column is that column."""
    if crosses is None:
        return ()
    if not _is_list(crosses) or not all(_is_list(cross) and len(cross) for cross in crosses):
        raise ValueError(
            f"crosses must be None, 'auto' or a list of tuples of columns, such as [('a', 'b')], got {quote(crosses)}."
        )
    distinct: dict[frozenset[Key], Key] = {}
    for cross in crosses:
        key = _resolve_key(Cross(*cross), names, "crosses")
        distinct.setdefault(frozenset(key.parts), key if len(key.parts) > 1 else key.parts[0])
    return tuple(distinct.values())


def resolve_keys(
    columns: tuple[Key, ...], crosses: Any, names: Sequence[Hashable]
) -> tuple[tuple[Key, ...], tuple[Key, ...]]:
    """The columns, joined by any crosses of one column, and the other crosses."""
    keys = resolve_crosses(crosses, names)
    singles = [key for key in keys if not isinstance(key, Cross)]
    return tuple(dict.fromkeys([*columns, *singles])), tuple(key for key in keys if isinstance(key, Cross))


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and hasattr(value, "__len__") and not isinstance(value, str | bytes)


def _as_list(value: Any, names: Sequence[Hashable]) -> list[Any]:
    return list(value) if _is_list(value) and not _is_name(value, names) else [value]


def _is_name(value: Any, names: Sequence[Hashable]) -> bool:
    is_label = isinstance(value, tuple) or not _is_list(value)
    return is_label and not isinstance(value, bool | np.bool_) and value in names


def _resolve_key(value: Any, names: Sequence[Hashable], parameter: str) -> Key:
    def resolve(column: Any) -> Hashable:
        if _is_name(column, names):  # A name wins over a position.
            return names[names.index(column)]
        if is_whole(column) and -len(names) <= column < len(names):
            return names[int(column)]
        what = f"{parameter} names {quote(column)}, which is no column or position of X"
        raise ValueError(f"{what}. Its columns are {quote(list(names), 120)}.")

    return as_key(value).resolved(resolve)
