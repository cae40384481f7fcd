"""An encoder that goes by each row's time, as joins: `AsOf.encode` in SQL.

A finished table cannot serve here, since sums fade and labels arrive. So a row is joined to its category's sums as of
its cut-off, and each statistic's own formula writes out the rest.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sqlglot import exp

from gpu_mte.encoding.accumulators import Summary
from gpu_mte.encoding.as_of import AsOf
from gpu_mte.encoding.evidence import Activity, Baseline, Evidence, fewest_rows
from gpu_mte.encoding.keys.base import ColumnKey, Key
from gpu_mte.encoding.output import Layout
from gpu_mte.encoding.statistics import DerivedStatistic, KeyStatistic, TargetStatistic
from gpu_mte.runtimes.sql.dialect import Sql
from gpu_mte.runtimes.sql.features import Encoded, average_of_known, blank_by_code, match_key
from gpu_mte.runtimes.sql.outlook import join_outlook
from gpu_mte.runtimes.sql.query import Query
from gpu_mte.runtimes.sql.times import row_time, tick_literal
from gpu_mte.runtimes.symbolic import Symbolic


def encode_keys_as_of(as_of: AsOf, query: Query) -> dict[Key, Encoded]:
    schema, writer = as_of.state.schema, _Writer(as_of, query)
    ancestors = {ancestor for key in schema.output_keys for ancestor in key.ancestors}
    encoded: dict[Key, Encoded] = {}
    for key in schema.keys:
        code = match_key(key, as_of.state, {part: encoded[part].code for part in key.parts}, [], query).code
        is_needed = key in schema.output_keys or key in ancestors or as_of.state.settings.blanks_unseen
        encoded[key] = (
            writer.write(key, code) if is_needed else Encoded(code, [], blank_by_code(code, as_of.state, query.sql))
        )
    return encoded


class _Writer:
    """`Features`, for one row of expressions. A key's parents must be written before it."""

    def __init__(self, as_of: AsOf, query: Query) -> None:
        state = as_of.state
        self._as_of, self._query, self._sql, self._settings = as_of, query, query.sql, state.settings
        self._layout, self._time = Layout.of(state.schema, state.settings, state.targets), row_time(as_of, query)
        overall = join_outlook(as_of, None, None, self._time, query)
        self._total = overall.activity.count
        self._baselines = [
            Baseline(summary, True, prior, spec.type, state.settings.smooth, bool(state.settings.half_lives))
            for summary, prior, spec in zip(overall.summaries, as_of.fixed_priors, state.tracks, strict=True)
        ]
        self._sources = [
            (stat, track)
            for stat in self._layout.sources
            for track in range(len(state.tracks) if stat.fades else len(state.targets))
        ]
        self._without_rows = {
            (stat, track): query.define_all(stat.without_rows(self._baselines[track])) for stat, track in self._sources
        }
        self._values: dict[tuple[Key, TargetStatistic, int], Symbolic] = {}
        self._is_known: dict[Key, list[Sql]] = {}

    def write(self, key: Key, code: Sql) -> Encoded:
        sql, settings = self._sql, self._settings
        line, is_rare = join_outlook(self._as_of, key, code, self._time, self._query), None
        summaries, is_category = line.summaries, sql("code >= first", code=code, first=key.first_used_code(settings))
        if settings.min_count:
            flags = [summary.n < fewest_rows(settings.min_count) for summary in summaries]
            is_rare = self._query.define(exp.and_(is_category, *(flag.terms.item() for flag in flags)))
            summaries = list(map(self._emptied, summaries, flags))
        self._is_known[key] = [
            self._query.define(sql.apply("where", (own.n > 0).terms.item(), 1.0, 0.0)) for own in summaries
        ]
        evidence = [
            Evidence(summary.map(lambda part: part[:, None]), None, None, baseline, self._strength(key, track))
            for track, (summary, baseline) in enumerate(zip(summaries, self._baselines, strict=True))
        ]
        for stat, track in self._sources:
            values = stat.formula(evidence[track], self._toward(key, stat, track))
            self._values[key, stat, track] = self._query.define_all(values, once=True)

        blanks = [blank_by_code(code, self._as_of.state, sql)]
        if settings.blanks_unseen:
            is_declared = settings.fixed_categories and isinstance(key, ColumnKey)
            is_unseen = exp.and_(is_category, (line.activity.count == 0).terms.item())
            blanks += [None if is_declared else is_unseen, is_rare]
        blanks = [flag for flag in blanks if flag is not None]
        columns = list(self._columns(key, line.activity._replace(total=self._total), is_rare))
        return Encoded(code, columns, exp.or_(*blanks) if blanks else None)

    def _columns(self, key: Key, activity: Activity, is_rare: Sql | None) -> Iterator[Sql]:
        for stat, track in self._layout.parts:
            if isinstance(stat, KeyStatistic):
                for value in stat.formula(activity).terms.flat:
                    yield value if is_rare is None else self._sql.apply("where", is_rare, stat.for_unknown, value)
                continue
            source: Any = stat.source if isinstance(stat, DerivedStatistic) else stat
            values, shift = self._values[key, source, track], self._layout.tracks[track].shift
            values = values + shift if shift and source.is_location else values
            yield from (stat.formula(values) if isinstance(stat, DerivedStatistic) else values).terms.flat

    def _toward(self, key: Key, stat: TargetStatistic, track: int) -> Symbolic:
        if not key.parents:
            return self._without_rows[stat, track]
        are_known = [self._is_known[parent][track] for parent in key.parents]
        columns = zip(*(self._values[parent, stat, track].terms[0] for parent in key.parents), strict=True)
        averages = [average_of_known(values, are_known, self._sql) for values in columns]
        return self._query.define_all(Symbolic.row(averages, self._sql))

    def _strength(self, key: Key, track: int) -> Any:
        """A "bayes" strength changes as the waiting labels pass a checkpoint."""
        by_phase, sql = self._as_of.keys[key].strengths[track], self._sql
        if by_phase is None or len(by_phase) == 1:
            return by_phase
        due = [
            tick_literal(self._as_of.timeline.labels_due[stop - 1].item(), sql)
            for stop in self._as_of.checkpoints[track]
        ]
        columns = [sql.step_function(self._time.cutoff_ticks, due, column) for column in by_phase.T.tolist()]
        return self._query.define_all(Symbolic.row(columns, sql))

    def _emptied(self, summary: Summary, flag: Any) -> Summary:
        parts = {kind: np.where(flag, kind.empty, part) for kind, part in summary.parts.items()}
        return Summary(np.where(flag, 0.0, summary.sums), parts).map(self._query.define_all)
