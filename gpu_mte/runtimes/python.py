"""`transform_one`: a single row's encodings."""

import datetime as dt
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends import FIRST, MISSING, UNKNOWN, NumpyBackend, Parent
from gpu_mte.data.column import DECIMAL, EMPTY, FLOAT, INTEGER, ValueType, to_arrow
from gpu_mte.data.frames import read_column
from gpu_mte.data.plain_columns import is_missing
from gpu_mte.data.unseen import Watches
from gpu_mte.data.vocabulary import SortedIntegers, Vocabulary
from gpu_mte.encoding.accumulators import Summary
from gpu_mte.encoding.as_of import POSITION_BITS, POSITION_MASK, AsOf, KeySteps, warn_of_old_rows
from gpu_mte.encoding.evidence import Activity, without_rare
from gpu_mte.encoding.keys.base import Coder, ColumnKey, Key, SingleKey
from gpu_mte.encoding.keys.combined import Combinations
from gpu_mte.encoding.lookup import Lookup
from gpu_mte.encoding.merging import history_of
from gpu_mte.encoding.naming import names_by_key, output_names
from gpu_mte.encoding.output import Layout
from gpu_mte.encoding.state import State
from gpu_mte.encoding.statistics import DerivedStatistic, KeyStatistic, Mean, TargetStatistic
from gpu_mte.encoding.times import Times, common_type

# For these, Python's equality is exact and matches the encoder's, so a value not found really is new.
_PLAIN_TYPES: dict[str, set[type]] = {
    "number": {int, float, bool, np.int64, np.int32, np.float64},
    "text": {str, np.str_},
    "bytes": {bytes},
}


MOST_IN_DICTIONARIES = 2**17
"""Combinations, at about 200 bytes each. More are found by halving, which is slower and takes no memory."""


def has_many_combinations(state: State) -> bool:
    return sum(state.codebooks[key].size for key in state.schema.keys if key.parts) > MOST_IN_DICTIONARIES


class RowCoder:
    def __init__(self, state: State, watches: Watches | None = None) -> None:
        self._watches = watches
        self._state, keys = state, state.schema.keys
        self._singles = [
            (key, key.column, isinstance(key, ColumnKey), *_index(state.codebooks[key]))
            for key in state.schema.single_keys
        ]
        positions = {key: position for position, key in enumerate(keys)}
        are_many = has_many_combinations(state)
        self._combined = [
            ([positions[part] for part in key.parts], _index_combinations(state.codebooks[key], are_many))
            for key in keys
            if key.parts
        ]

    def codes(self, row: Mapping[Any, Any]) -> list[int]:
        """In the order of the schema's keys."""
        if self._watches is not None:
            self._watches.n_pooled_rows += 1
        codes = []
        for key, name, is_plain, known, plain_types in self._singles:
            try:
                value = row[name]
            except (KeyError, TypeError, IndexError):
                value = self.value(row, name)
            code = known.get(value) if is_plain and type(value) in plain_types else None
            codes.append(self._find(key, value, known, plain_types) if code is None else code)
        for positions, find in self._combined:
            codes.append(find(tuple([codes[position] for position in positions])) or UNKNOWN)
        return codes

    def value(self, row: Mapping[Any, Any], name: Any) -> Any:
        """A column goes by its name, or by its label such as "x0"."""
        label = self._state.schema.labels[name]
        try:
            return row[name]
        except KeyError:
            if label not in row:
                raise ValueError(
                    f"The row lacks the column {label!r}. Give it a value, or None if it is missing."
                ) from None
            return row[label]
        except (TypeError, IndexError):
            raise TypeError(f"transform_one takes a dict from column name to value, got {row!r}.") from None

    def _find(self, key: SingleKey, value: Any, known: dict[Any, int], plain_types: set[type]) -> int:
        settings = self._state.settings
        is_new_id = type(value) in (int, str) and type(value) in plain_types and key.kind == ColumnKey.kind
        if is_new_id and settings.handle_unknown != "error":  # The usual case, kept short.
            self._show_unseen(key, value)
            return UNKNOWN
        vocabulary, calibrations = self._state.codebooks[key], self._state.schema.calibrations
        if is_missing(value):
            is_unseen = settings.handle_missing == "category" and not vocabulary.has_missing
            if settings.handle_missing != "error" and not (is_unseen and settings.handle_unknown == "error"):
                if not vocabulary.has_missing:
                    self._show_unseen(key, None)
                return UNKNOWN if is_unseen else MISSING
        else:
            category = key.categorise_one(value, calibrations.get(key, ()))
            is_exact = type(category) in plain_types
            if (is_exact or type(category).__name__ in ("datetime", "Timestamp", "date")) and category in known:
                return known[category]
            if is_exact and settings.handle_unknown != "error":
                self._show_unseen(key, value)
                return UNKNOWN
        coder = Coder(lambda name: read_column([value], name), calibrations, settings, NumpyBackend(), (), {})
        code = int(key.find(vocabulary, coder)[0])
        if code == UNKNOWN and isinstance(value, Hashable):
            self._show_unseen(key, value)
        return code

    def _show_unseen(self, key: SingleKey, value: Hashable) -> None:
        if self._watches is not None and key.kind == ColumnKey.kind:
            self._watches.meet(key.column, value)


def _index(vocabulary: Vocabulary) -> tuple[dict[Any, int], set[type]]:
    """The code of each value, and the types that can be looked up there."""
    type = vocabulary.type
    values: list[Any] = []
    if type.kind in _PLAIN_TYPES:
        values = vocabulary.to_numpy().tolist()
    elif type.name == "datetime":
        # In a zone that turns its clocks back, Python takes the two 01:00s for one.
        values = to_arrow(replace(type, zone=type.zone and "UTC"), vocabulary.values).to_pylist()
    plain_types = set().union(*_PLAIN_TYPES.values()) if type == EMPTY else _PLAIN_TYPES.get(type.kind, set())
    if type == DECIMAL:
        plain_types = {int, float, bool, Decimal}  # Decimals cannot be compared with NumPy integers.
    return dict(zip(values, range(FIRST, FIRST + len(values)), strict=True)), plain_types


def _index_combinations(codebook: Combinations, are_many: bool) -> Callable[[tuple[int, ...]], int | None]:
    steps = [step for step in codebook.steps if isinstance(step, SortedIntegers)]
    if are_many and steps:
        return partial(_search, list(zip(steps, codebook.part_sizes, range(1, len(steps) + 1), strict=True)))
    parts = [codes[FIRST:].tolist() for codes in codebook.part_codes()]
    return {codes: code for code, codes in enumerate(zip(*parts, strict=True), FIRST)}.get


def _search(steps: list[tuple[SortedIntegers, int, int]], codes: tuple[int, ...]) -> int:
    code = codes[0]
    for step, size, position in steps:
        code = code and step.find_one(code * size + codes[position])
    return code


class ManyCrosses:
    """Works out the values from the sums on each call. To the statistics, each cross is a row with its own fold."""

    def __init__(self, lookups: Sequence[Lookup], parents: Array) -> None:
        """`parents` is (crosses, parents of each): their positions in what `values` is given."""
        self._first, self._parents, self._backend = lookups[0], parents.T, NumpyBackend()
        self._rows = np.arange(len(lookups), dtype="int32")
        self._counts = [lookup.state.sums[lookup.key].stored.counts for lookup in lookups]
        self._tables, self._evidence = [], []
        for by_cross in zip(*(lookup.evidence for lookup in lookups), strict=True):
            strength = None if by_cross[0].strength is None else np.concatenate([one.strength for one in by_cross])
            self._evidence.append(replace(by_cross[0], folds=self._rows, strength=strength))
            self._tables.append([one.table for one in by_cross])

    def values(self, codes: Sequence[int], parent_values: Array, are_known: Array) -> list[list[float]]:
        """What each `Lookup.values` would hold, from the parents' (columns, keys) and (targets, keys)."""
        layout, state = self._first.layout, self._first.state
        block = np.empty((layout.key_width, len(codes)))
        evidence = [
            replace(evidence, table=_gather(tables, codes))
            for evidence, tables in zip(self._evidence, self._tables, strict=True)
        ]
        if min_count := state.settings.min_count:
            evidence = [without_rare(one, min_count)[0] for one in evidence]
        for (stat, target), part in layout.parts.items():
            if isinstance(stat, KeyStatistic):
                counts = np.array([counts[code] for counts, code in zip(self._counts, codes, strict=True)], dtype=float)
                block[part] = stat.formula(Activity(counts, state.overall.counts, self._rows, self._backend))
            elif isinstance(stat, TargetStatistic):
                shift = state.targets[target].shift if stat.is_location else 0.0
                parents = [Parent(parent_values[part, at] - shift, are_known[None, target, at]) for at in self._parents]
                stat.write(evidence[target], parents, self._backend, block[part])
                block[part] += shift
        for column, derived, source in self._first.derived_columns:
            block[column] = derived.formula(block[source])
        return block.T.tolist()


def _gather(tables: Sequence[Summary], codes: Sequence[int]) -> Summary:
    cells = list(zip(tables, codes, strict=True))
    parts = {
        kind: np.array([table.parts[kind][code] for table, code in cells], dtype=float) for kind in tables[0].parts
    }
    return Summary(np.array([table.sums[code] for table, code in cells], dtype=float), parts)


class RowEncoder:
    """Keys go by their position in the schema here, which is quicker than hashing them."""

    def __init__(self, state: State, lookups: Mapping[Key, Lookup], watches: Watches | None = None) -> None:
        settings, schema = state.settings, state.schema
        positions = {key: position for position, key in enumerate(schema.keys)}
        self._coder, self._lookups = RowCoder(state, watches), [lookups[key] for key in schema.keys]
        self._parents = [[positions[parent] for parent in key.parents] for key in schema.keys]
        policies = {UNKNOWN: settings.handle_unknown, MISSING: settings.handle_missing}
        self._blank_codes = {code for code, policy in policies.items() if policy == "nan"}
        self._is_float32 = settings.dtype == "float32"
        self._outputs: list[tuple[int, list[str], list[int]]] = []
        self._plain_outputs = []
        for key, names in names_by_key(schema, settings, state.targets).items():
            if len(names) == 1 and not (key.parts or self._blank_codes or self._outputs):
                # With one number a key, a memoryview gives it several times faster than NumPy does.
                self._plain_outputs.append((positions[key], names[0], lookups[key].values[0].data))
            else:
                self._outputs.append((positions[key], names, [positions[leaf] for leaf in key.leaves]))
        self._many: list[tuple[list[int], ManyCrosses]] = []
        if has_many_combinations(state):
            self._work_out_on_demand(
                [positions[key] for key in schema.output_keys if key.parts and key not in schema.parts]
            )

    def encode(self, row: Mapping[Any, Any]) -> dict[str, float]:
        codes = self._coder.codes(row)
        result: dict[str, float] = {}
        for position, name, by_code in self._plain_outputs:
            result[name] = by_code[codes[position]]
        worked_out = self._work_out(codes) if self._many else None
        for position, names, leaves in self._outputs:
            values = (worked_out and worked_out.get(position)) or self._values(position, codes)
            if self._blank_codes and any(codes[leaf] in self._blank_codes for leaf in leaves):
                for column in self._lookups[position].layout.target_columns:
                    values[column] = math.nan
            result.update(zip(names, values, strict=False))
        if self._is_float32:
            return dict(zip(result, np.array(list(result.values()), dtype=np.float32).tolist(), strict=True))
        return result

    def _work_out_on_demand(self, crosses: list[int]) -> None:
        """Those with equally many parents are worked out together."""
        self._all_parents = sorted({parent for cross in crosses for parent in self._parents[cross]})
        for n_parents in {len(self._parents[cross]) for cross in crosses}:
            group = [cross for cross in crosses if len(self._parents[cross]) == n_parents]
            parents = np.searchsorted(self._all_parents, [self._parents[cross] for cross in group])
            self._many.append((group, ManyCrosses([self._lookups[cross] for cross in group], parents)))

    def _work_out(self, codes: list[int]) -> dict[int, list[float]]:
        values = np.array([self._values(parent, codes) for parent in self._all_parents]).T
        are_known = np.array([self._lookups[parent].is_known[:, codes[parent]] for parent in self._all_parents]).T
        return {
            cross: row
            for group, many in self._many
            for cross, row in zip(group, many.values([codes[cross] for cross in group], values, are_known), strict=True)
        }

    def _values(self, position: int, codes: list[int]) -> list[float]:
        lookup, parents = self._lookups[position], self._parents[position]
        if codes[position] != UNKNOWN or not parents:
            return lookup.values[:, codes[position]].tolist()  # type: ignore[no-any-return]
        are_known = [self._lookups[parent].is_known[:, codes[parent]].tolist() for parent in parents]
        return lookup.fall_back([self._values(parent, codes) for parent in parents], are_known)


_MICROSECOND = dt.timedelta(microseconds=1)
_EPOCHS = {False: dt.datetime(1970, 1, 1), True: dt.datetime(1970, 1, 1, tzinfo=dt.UTC)}


class RowEncoderAsOf:
    def __init__(self, state: State, as_of: Callable[[ValueType], AsOf], watches: Watches) -> None:
        self._state, self._as_of, self._coder = state, as_of, RowCoder(state, watches)
        self._times, self._names = (
            history_of(state).rows.times,
            output_names(state.schema, state.settings, state.targets),
        )
        settings, self._column = state.settings, history_of(state).rule.time
        sources = Layout.of(state.schema, settings, state.targets).sources
        self._is_plain = set(sources) <= {Mean()} and settings.smooth != "auto" and not settings.min_count
        self._datetime_type = common_type(self._times, replace(self._times, type=replace(self._times.type, unit="us")))
        self._by_type: dict[ValueType, _PlainMeans] = {}

    def encode(self, row: Mapping[Any, Any]) -> dict[str, float]:
        codes = self._coder.codes(row)
        tick, type = self._read_time(self._coder.value(row, self._column))
        plain = self._by_type.get(type) or self._by_type.setdefault(type, _PlainMeans(self._as_of(type)))
        if tick < plain.as_of.latest:
            warn_of_old_rows(plain.as_of.rows.times, 1, plain.as_of.latest)
            tick = plain.as_of.latest
        if self._is_plain:
            values = plain.encode(codes, tick)
        else:
            by_key = dict(zip(self._state.schema.keys, np.array(codes, dtype="int32")[:, None], strict=True))
            features, _ = plain.as_of.encode(np.array([tick]), by_key.__getitem__, plain.as_of.backend)
            values = features.finish()[:, 0].tolist()
        if self._state.settings.dtype == "float32":
            values = np.array(values, dtype=np.float32).tolist()
        return dict(zip(self._names, values, strict=True))

    def _read_time(self, value: Any) -> tuple[Any, ValueType]:
        """In the finer of its own unit and the state's."""
        own, kind = self._times.type, type(value)
        if kind is int and own == INTEGER and abs(value) < 2**62:
            return value, own
        if kind in (int, float, np.float64) and own in (INTEGER, FLOAT) and math.isfinite(value):
            return float(value), FLOAT
        is_datetime = kind is dt.datetime or (kind.__name__ == "Timestamp" and not value.nanosecond)
        if is_datetime and own.name == "datetime" and bool(own.zone) == (value.tzinfo is not None):
            # The subtraction of a Timestamp's own class takes several times as long.
            microseconds = dt.datetime.__sub__(value, _EPOCHS[bool(own.zone)]) // _MICROSECOND
            if own.unit != "ns" or abs(microseconds) < 2**63 // 1000:
                return microseconds * (1000 if own.unit == "ns" else 1), self._datetime_type
        times = Times.read(read_column([value], self._column), NumpyBackend())
        times = times.converted(common_type(self._times, times))
        return times.ticks.item(), times.type


class _KeyView:
    """A key's steps as memoryviews, whose items are read several times faster than NumPy's."""

    def __init__(self, steps: KeySteps) -> None:
        self.size, self.label_tags, self.seen_tags = (
            steps.by_label.size,
            steps.by_label.tags.data,
            steps.by_time.tags.data,
        )
        self.tracks = [
            (
                labels.table.sums.ravel().data,
                labels.table.sums.shape[1],
                labels.stamps.data,
                labels.rate,
                _listed(strengths),
            )
            for labels, strengths in zip(steps.labels, steps.strengths, strict=True)
        ]
        seen = steps.seen
        self.counts, self.stamps = seen.counts.data, seen.stamps.data
        self.recent = [] if seen.recent is None else [row.data for row in seen.recent]
        self.latest = None if seen.latest is None else seen.latest.data

    def cell(self, tags: Any, code: int, n_joined: int) -> int:
        """`Steps.cells` for one row."""
        last = bisect_left(tags, (code << POSITION_BITS) + n_joined) - 1
        return (
            int(self.size + (tags[last] & POSITION_MASK)) if last >= 0 and tags[last] >> POSITION_BITS == code else code
        )


class _PlainMeans:
    """`AsOf.encode` in plain Python for one row, where the mean is the only statistic made from evidence."""

    def __init__(self, as_of: AsOf) -> None:
        self.as_of, state, timeline = as_of, as_of.state, as_of.timeline
        self._settings = settings = state.settings
        schema = state.schema
        positions = {key: position for position, key in enumerate(schema.keys)}
        self._seen_due, self._labels_due = timeline.seen_due.data, timeline.labels_due.data
        self._overall = _KeyView(as_of.overall)
        self._keys = [(_KeyView(as_of.keys[key]), [positions[parent] for parent in key.parents]) for key in schema.keys]
        self._outputs = [(positions[key], [positions[leaf] for leaf in key.leaves]) for key in schema.output_keys]
        self._priors = [None if prior is None else prior[0].tolist() for prior in as_of.fixed_priors]
        self._shifts = [spec.shift for spec in state.tracks]
        self._layout = Layout.of(schema, settings, state.targets)
        self._may_blank = "nan" in (settings.handle_unknown, settings.handle_missing)
        self._takes_categories = [settings.fixed_categories and key in schema.plain_keys for key in schema.keys]
        self._statistics = [
            (stat, isinstance(stat, KeyStatistic), isinstance(stat, DerivedStatistic)) for stat in settings.statistics
        ]

    def encode(self, codes: list[int], tick: Any) -> list[float]:
        timeline = self.as_of.timeline
        cutoff = min(tick // timeline.refresh * timeline.refresh, tick) if timeline.refresh else tick
        n_seen, n_usable = bisect_right(self._seen_due, cutoff), bisect_right(self._labels_due, cutoff)
        time, cutoff = float(tick - timeline.origin), float(cutoff - timeline.origin)
        means = self._means(codes, cutoff, n_usable) if self._layout.sources else []
        values: list[float] = []
        for position, leaves in self._outputs:
            activity = (
                self._activity(position, codes, time, cutoff, n_seen) if self._settings.activity_read else Activity()
            )
            is_blank = self._may_blank and any(self._is_blank(leaf, codes, n_seen) for leaf in leaves)
            for stat, is_of_key, is_derived in self._statistics:
                if is_of_key:
                    value = stat.formula(activity)  # type: ignore[attr-defined]
                    values += value if stat.fades else [value]
                    continue
                own = [
                    mean + shift for (row, _), shift in zip(means[position], self._shifts, strict=True) for mean in row
                ]
                own = stat.formula(np.array(own)).tolist() if is_derived else own  # type: ignore[attr-defined]
                values += [math.nan] * len(own) if is_blank else own
        return values

    def _means(self, codes: list[int], cutoff: float, n_usable: int) -> list[list[tuple[list[float], bool]]]:
        """For each key and track: the means of the shifted target, and whether the category has rows to go by."""
        priors = [fixed or self._prior(track, n_usable) for track, fixed in enumerate(self._priors)]
        phases = [bisect_right(stops, n_usable) for stops in self.as_of.checkpoints]
        means: list[list[tuple[list[float], bool]]] = []
        for code, (view, parents) in zip(codes, self._keys, strict=True):
            cell, by_track = view.cell(view.label_tags, code, n_usable), []
            for track, (sums, n_channels, stamps, rate, strengths) in enumerate(view.tracks):
                toward = priors[track]
                if parents:
                    of_parents = [means[parent][track] for parent in parents]
                    chosen = [row for row, is_known in of_parents if is_known] or [row for row, _ in of_parents]
                    toward = [sum(column) / len(chosen) for column in zip(*chosen, strict=True)]
                kept, start = 2.0 ** min((stamps[cell] - cutoff) * rate, 0.0), cell * n_channels
                n = sums[start] * kept
                if is_known := n > 0:
                    pairs = enumerate(strengths[phases[track]])
                    toward = [(sums[start + 1 + k] * kept + m * toward[k]) / (n + m) for k, m in pairs]
                by_track.append((toward, is_known))
            means.append(by_track)
        return means

    def _prior(self, track: int, n_usable: int) -> list[float]:
        sums, n_channels, *_ = self._overall.tracks[track]
        n, *totals = sums[n_usable * n_channels : (n_usable + 1) * n_channels]
        return [total / n if n else math.nan for total in totals]

    def _activity(self, position: int, codes: list[int], time: float, cutoff: float, n_seen: int) -> Activity:
        view = self._keys[position][0]
        cell = view.cell(view.seen_tags, codes[position], n_seen)
        age = max(cutoff - view.stamps[cell], 0.0)
        recent = [
            counts[cell] * 2.0 ** (-age * rate) for counts, rate in zip(view.recent, self.as_of.rates, strict=False)
        ]
        idle = None if view.latest is None else (time - view.latest[cell]) * self.as_of.rows.times.tick_in_seconds
        return Activity(view.counts[cell], self._overall.counts[n_seen], recent, idle)

    def _is_blank(self, position: int, codes: list[int], n_seen: int) -> bool:
        view, code, settings = self._keys[position][0], codes[position], self._settings
        if code == MISSING and settings.handle_missing != "category":
            return settings.handle_missing == "nan"
        is_unseen = not self._takes_categories[position] and not view.counts[view.cell(view.seen_tags, code, n_seen)]
        return settings.handle_unknown == "nan" and (code == UNKNOWN or is_unseen)


def _listed(strengths: Any) -> Any:
    return None if strengths is None else strengths.tolist()
