"""`transform_one` for an encoder that goes by each row's time."""

import datetime as dt
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_mte.backends.numpy_backend import NumpyBackend
from gpu_mte.backends.protocol import MISSING, UNKNOWN
from gpu_mte.data.column import FLOAT, INTEGER, ValueType
from gpu_mte.data.doubts.watches import Watches
from gpu_mte.data.read import read_column
from gpu_mte.encoding.fitted.as_of import AsOf, KeySteps, warn_of_old_rows
from gpu_mte.encoding.fitted.row_codes import RowCoder
from gpu_mte.encoding.fitted.settling import history_of
from gpu_mte.encoding.fitted.steps import POSITION_BITS, POSITION_MASK
from gpu_mte.encoding.naming import output_names
from gpu_mte.encoding.output import Layout
from gpu_mte.encoding.reading.times import Times, common_type
from gpu_mte.encoding.state import State
from gpu_mte.encoding.statistics.base import DerivedStatistic, KeyStatistic
from gpu_mte.encoding.statistics.evidence import Activity
from gpu_mte.encoding.statistics.mean import Mean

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
