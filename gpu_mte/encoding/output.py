"""The layout and names of the output columns, and the block of numbers that is filled in for them."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpu_mte.arrays import Array
from gpu_mte.backends.protocol import Backend, Parent
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.keys.column import ColumnKey, rows_to_blank
from gpu_mte.encoding.rare import without_rare
from gpu_mte.encoding.reading.schema import Schema
from gpu_mte.encoding.reading.targets import TargetSpec
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.statistics.base import DerivedStatistic, KeyStatistic, Statistic, TargetStatistic
from gpu_mte.encoding.statistics.evidence import Activity, Evidence
from gpu_mte.encoding.time_settings import Span
from gpu_mte.limits import IN_BATCHES, require_host_memory
from gpu_mte.sharing import cached_property


@dataclass(frozen=True)
class Layout:
    """Columns go key by key, then by statistic, then by half-life, then by target and class."""

    keys: Sequence[Key]
    statistics: Sequence[Statistic]
    targets: Sequence[TargetSpec]
    half_lives: Sequence[Span] = ()

    @classmethod
    def of(cls, schema: Schema, settings: Settings, targets: Sequence[TargetSpec]) -> "Layout":
        return cls(schema.output_keys, settings.statistics, targets, settings.half_lives)

    @cached_property
    def tracks(self) -> list[TargetSpec]:
        return list(self.targets) * max(1, len(self.half_lives))

    @cached_property
    def parts(self) -> dict[tuple[Statistic, int], slice]:
        """Where each (statistic, track number) lies among one key's columns."""
        parts, start = {}, 0
        for stat in self.statistics:
            n_half_lives = len(self._half_life_suffixes(stat))
            widths = (
                [n_half_lives]
                if isinstance(stat, KeyStatistic)
                else [spec.width for spec in self.targets] * n_half_lives
            )
            for number, width in enumerate(widths):
                parts[stat, number] = slice(start, start := start + width)
        return parts

    @cached_property
    def key_width(self) -> int:
        return max(int(part.stop) for part in self.parts.values())

    @cached_property
    def target_columns(self) -> list[int]:
        """Those of one key's columns that involve a target."""
        parts = [part for (stat, _), part in self.parts.items() if not isinstance(stat, KeyStatistic)]
        return [column for part in parts for column in range(part.start, part.stop)]

    @cached_property
    def sources(self) -> list[TargetStatistic]:
        """The statistics that are worked out from evidence, for their own columns or for those of others."""
        sources = [stat.source if isinstance(stat, DerivedStatistic) else stat for stat in self.statistics]
        return [stat for stat in dict.fromkeys(sources) if isinstance(stat, TargetStatistic)]

    def names(self, labels: Mapping[Hashable, str]) -> list[str]:
        suffixes = list(self._suffixes())
        return [key.label(labels) + suffix for key in self.keys for suffix in suffixes]

    def _half_life_suffixes(self, stat: Statistic) -> list[str]:
        return [f"_{span}" for span in self.half_lives] if stat.fades and len(self.half_lives) > 1 else [""]

    def _suffixes(self) -> Iterator[str]:
        for stat, number in self.parts:
            suffix = "" if stat.name == "mean" else f"_{stat.name}"
            if isinstance(stat, KeyStatistic):
                yield from (suffix + half_life for half_life in self._half_life_suffixes(stat))
                continue
            target = self.tracks[number]
            suffix += self._half_life_suffixes(stat)[number // len(self.targets)]
            suffix += f"_{target.name}" if len(self.targets) > 1 else ""
            if target.classes is not None and target.type == "multiclass":
                yield from (f"{suffix}_{label}" for label in target.classes.to_numpy())
            else:
                yield suffix


class Features:
    """The output under construction. A key's parents must be written before it."""

    def __init__(self, layout: Layout, settings: Settings, n_rows: int, dtype: str, backend: Backend) -> None:
        self.layout, self._settings, self.n_rows, self.backend = layout, settings, n_rows, backend
        n_columns = len(layout.keys) * layout.key_width
        if not backend.on_device:
            n_bytes = n_columns * n_rows * (4 if dtype == "float32" else 8)
            require_host_memory(n_bytes, f"An output of {n_rows:,} rows by {n_columns:,} columns", IN_BATCHES)
        self.block = backend.xp.empty((n_columns, n_rows), dtype=dtype)
        self._starts = {key: position * layout.key_width for position, key in enumerate(layout.keys)}
        self._parents = {ancestor for key in layout.keys for ancestor in key.ancestors}
        self._for_children: dict[tuple[Key, Statistic, int], Parent] = {}
        self._blanks: dict[Key, Array] = {}
        self._is_rare: dict[Key, Array] = {}
        self._is_category: dict[Key, Array] = {}

    def part(self, key: Key, stat: Statistic, track: int) -> Array | None:
        """The (width, rows) piece of the output, if it has one for these."""
        part = self.layout.parts.get((stat, track))
        if part is None or key not in self._starts:
            return None
        return self.block[self._starts[key] :][part]

    def target_parts(self, key: Key, track: int) -> Iterator[tuple[Statistic, Array]]:
        for stat in self.layout.statistics:
            if not isinstance(stat, KeyStatistic) and (part := self.part(key, stat, track)) is not None:
                yield stat, part

    def write_key(self, key: Key, codes: Array, activity: Activity) -> None:
        """What involves no target: the key's own statistics, and which rows the policies make NaN."""
        for stat, number in self.layout.parts:
            if isinstance(stat, KeyStatistic) and (part := self.part(key, stat, number)) is not None:
                part[...] = stat.formula(activity)
        if not key.parts and (flags := rows_to_blank(codes, self._settings)) is not None:
            is_declared = self._settings.fixed_categories and isinstance(key, ColumnKey)
            if self._settings.blanks_unseen and not is_declared:
                flags = flags | ((activity.count == 0) & (codes >= key.first_used_code(self._settings)))
            self._blanks[key] = flags
        if self._settings.min_count:
            self._is_category[key] = codes >= key.first_used_code(self._settings)

    def write_target(self, key: Key, track: int, evidence: Evidence) -> None:
        spec, is_parent = self.layout.tracks[track], key in self._parents
        if self._settings.min_count:
            evidence, is_rare = without_rare(evidence, self._settings.min_count)
            self._is_rare[key] = is_rare & self._is_rare.get(key, True)
        for stat in self.layout.sources if is_parent or key in self._starts else ():
            if not stat.fades and track >= len(self.layout.targets):
                continue
            derived = [
                (other, part)
                for other, part in self.target_parts(key, track)
                if isinstance(other, DerivedStatistic) and other.source == stat
            ]
            shift = spec.shift if stat.is_location else 0.0
            # The values go straight to the output, unless others need them unshifted or unrounded.
            values = own = self.part(key, stat, track)
            if values is None or shift or (values.dtype != "float64" and (derived or is_parent)):
                values = self.backend.xp.empty((spec.width, self.n_rows))
            parents = [self._for_children[parent, stat, track] for parent in key.parents]
            stat.write(evidence, parents, self.backend, values)
            if is_parent:
                self._for_children[key, stat, track] = Parent(values, evidence.is_known)
            if own is not None and own is not values:
                own[...] = values + shift
            for other, part in derived:
                part[...] = other.formula(values + shift)

    def finish(self) -> Array:
        """The block, with NaN where a policy asks for it, in the keys made of that key too."""
        for key, is_rare in self._is_rare.items():
            self._make_unknown(key, is_rare & self._is_category[key])
        for key in self._starts if self._blanks else ():
            for rows in (self._blanks[leaf] for leaf in key.leaves if leaf in self._blanks):
                for track in range(len(self.layout.tracks)):
                    for _, part in self.target_parts(key, track):
                        part[...] = self.backend.xp.where(rows, float("nan"), part)
        return self.block

    def _make_unknown(self, key: Key, rows: Array) -> None:
        """For rows whose category is under `min_count` for every target."""
        for stat, number in self.layout.parts:
            if isinstance(stat, KeyStatistic) and (part := self.part(key, stat, number)) is not None:
                part[...] = self.backend.xp.where(rows, stat.for_unknown, part)
        if not key.parts and self._settings.handle_unknown == "nan":
            self._blanks[key] = rows | self._blanks[key]
