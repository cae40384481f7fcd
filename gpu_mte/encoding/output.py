"""The output columns: their layout, the one formula that gives their values, and noise for training rows."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import count
from operator import or_
from typing import Any

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends import Backend, MeanSpace, Parent, parents_prior, scramble
from gpu_mte.encoding.evidence import Activity, Evidence, without_rare
from gpu_mte.encoding.keys.base import ColumnKey, Key, rows_to_blank
from gpu_mte.encoding.keys.bins import Bins
from gpu_mte.encoding.schema import Schema
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.statistics import MEAN, DerivedStatistic, KeyStatistic, Statistic, TargetStatistic
from gpu_mte.encoding.targets import TargetSpec
from gpu_mte.encoding.time_settings import Span
from gpu_mte.limits import IN_BATCHES, MAX_OUTPUT_COLUMNS, require_host_memory


@dataclass
class Layout:
    """Columns go key by key, then by statistic, then by half-life, then by target and class.

    A track is one target under one half-life, and has sums of its own. Without half-lives, it is just a target.
    """

    keys: Sequence[Key]
    statistics: Sequence[Statistic]
    targets: Sequence[TargetSpec]
    half_lives: Sequence[Span] = ()

    def __post_init__(self) -> None:
        statistics, targets = self.statistics, self.targets
        self.spans = [f"_{span}" for span in self.half_lives] if len(self.half_lives) > 1 else [""]
        """What each half-life adds to a name."""
        self.tracks, self.key_width = list(targets) * len(self.spans), 0
        self.parts: dict[tuple[Statistic, int], slice] = {}
        """Where each (statistic, track number) lies among one key's columns."""
        for stat in statistics:
            n_spans = len(self.spans) if stat.by_half_life else 1
            widths = [n_spans] if isinstance(stat, KeyStatistic) else [spec.width for spec in targets] * n_spans
            for number, width in enumerate(widths):
                self.parts[stat, number] = slice(self.key_width, self.key_width + width)
                self.key_width += width
        self.key_statistics = [stat for stat in statistics if isinstance(stat, KeyStatistic)]
        self.target_parts = [(stat, track) for stat, track in self.parts if not isinstance(stat, KeyStatistic)]
        sources = dict.fromkeys(stat.source if isinstance(stat, DerivedStatistic) else stat for stat in statistics)
        self.sources = [stat for stat in sources if isinstance(stat, TargetStatistic)]
        """The statistics that are worked out from evidence, for their own columns or for those of others."""

    @classmethod
    def of(cls, schema: Schema, settings: Settings, targets: Sequence[TargetSpec]) -> "Layout":
        return cls(schema.output_keys, settings.statistics, targets, settings.half_lives)

    def derived_from(self, source: Statistic) -> list[DerivedStatistic]:
        return [stat for stat in self.statistics if isinstance(stat, DerivedStatistic) and stat.source == source]

    def names(self, labels: Mapping[Hashable, str]) -> list[str]:
        suffixes = [suffix for part in self.parts for suffix in self._suffixes(*part)]
        return [key.label(labels) + suffix for key in self.keys for suffix in suffixes]

    def _suffixes(self, stat: Statistic, track: int) -> list[str]:
        name, spans = "" if stat.name == "mean" else f"_{stat.name}", self.spans if stat.by_half_life else [""]
        if isinstance(stat, KeyStatistic):
            return [name + span for span in spans]
        target = self.tracks[track]
        name += spans[track // len(self.targets)] + (f"_{target.name}" if len(self.targets) > 1 else "")
        if target.classes is None or target.type != "multiclass":
            return [name]
        return [f"{name}_{label}" for label in target.classes.to_numpy()]


class Formula:
    """What a feature is, in training and in every runtime: `min_count`, shrinkage, parents and the policies.

    A scheme or a fitted state writes each key, parents first, and then the policies are applied. Values are
    (width, rows). `Features` runs this on arrays, and `runtimes/trace.py` records it for one row, SQL and ONNX.
    """

    def __init__(self, layout: Layout, settings: Settings) -> None:
        self.layout, self._settings = layout, settings
        self._starts = {key: position * layout.key_width for position, key in enumerate(layout.keys)}
        self._parents = {ancestor for key in layout.keys for ancestor in key.ancestors}
        self._written: dict[tuple[Key, Statistic, int], Array] = {}
        self._for_children: dict[tuple[Key, Statistic, int], Parent] = {}
        self._blanks: dict[Key, Array] = {}
        self._is_rare: dict[Key, Array] = {}
        self._is_category: dict[Key, Array] = {}

    def part(self, key: Key, stat: Statistic, track: int) -> Array:
        """The output's columns for these."""
        return self._written[key, stat, track]

    def put(self, key: Key, stat: Statistic, track: int, values: Array) -> None:
        self._written[key, stat, track] = values

    def write_key(self, key: Key, codes: Array, activity: Activity) -> None:
        """What involves no target: the key's own statistics, and which rows the policies make NaN."""
        settings = self._settings
        for stat in self.layout.key_statistics if key in self._starts else ():
            self.put(key, stat, 0, stat.formula(activity))
        if not key.parts and (flags := rows_to_blank(codes, settings)) is not None:
            if settings.blanks_unseen and not (settings.fixed_categories and isinstance(key, ColumnKey)):
                flags = flags | ((activity.count == 0) & (codes >= key.first_used_code(settings)))
            self._blanks[key] = flags
        if settings.min_count:
            self._is_category[key] = codes >= key.first_used_code(settings)

    def write_target(self, key: Key, track: int, evidence: Evidence) -> None:
        if self._settings.min_count:
            evidence, is_rare = without_rare(evidence, self._settings.min_count)
            self._is_rare[key] = is_rare & self._is_rare[key] if key in self._is_rare else is_rare
        for stat in self._sources(key):
            if stat.by_half_life or track < len(self.layout.targets):
                values = self._evaluate(key, stat, track, evidence)
                is_known = evidence.is_known if key in self._parents else None
                self._pass_on(key, stat, track, Parent(values, is_known))

    def apply_policies(self) -> None:
        """A category under `min_count` for every target is unknown. A "nan" policy blanks the keys made of it too."""
        for key, is_rare in self._is_rare.items():
            rows = is_rare & self._is_category[key]
            for stat in self.layout.key_statistics if key in self._starts else ():
                self.put(key, stat, 0, namespace(rows).where(rows, stat.for_unknown, self.part(key, stat, 0)))
            if not key.parts and self._settings.handle_unknown == "nan":
                self._blanks[key] = rows | self._blanks[key]
        for key in self._starts if self._blanks else ():
            rows = reduce(or_, (self._blanks[leaf] for leaf in key.leaves))
            for part in self.layout.target_parts:
                self.put(key, *part, namespace(rows).where(rows, math.nan, self.part(key, *part)))

    def _evaluate(self, key: Key, stat: TargetStatistic, track: int, evidence: Evidence) -> Array:
        """The values for the shifted target."""
        if key.parents:
            toward = parents_prior(self._parent_values(key, stat, track)).T
        else:
            toward = evidence.baseline_rows(stat.without_rows(evidence.baseline))
        return stat.formula(evidence, toward).T

    def _pass_on(self, key: Key, stat: TargetStatistic, track: int, found: Parent) -> None:
        """Values go to the key's children, to the output, and to the statistics that are derived from them."""
        if key in self._parents:
            self._for_children[key, stat, track] = found
        if key in self._starts:
            values = found.values + shift if (shift := self._shift(stat, track)) else found.values
            if (stat, track) in self.layout.parts:
                self.put(key, stat, track, values)
            for derived in self.layout.derived_from(stat):
                self.put(key, derived, track, derived.formula(values))

    def _sources(self, key: Key) -> Sequence[TargetStatistic]:
        return self.layout.sources if key in self._parents or key in self._starts else ()

    def _parent_values(self, key: Key, stat: Statistic, track: int) -> list[Parent]:
        return [self._for_children[parent, stat, track] for parent in key.parents]

    def _shift(self, stat: TargetStatistic, track: int) -> float:
        return self.layout.tracks[track].shift if stat.is_location else 0.0


class Features(Formula):
    """The formula on arrays. It fills one block, with a statistic's kernel where it has one."""

    def __init__(
        self, layout: Layout, settings: Settings, n_rows: int, dtype: str, backend: Backend, out: Array | None = None
    ) -> None:
        """`out` is a contiguous (columns, rows) array to fill, in place of a new block."""
        super().__init__(layout, settings)
        self.n_rows, self.backend = n_rows, backend
        self.block = new_block(len(layout.keys) * layout.key_width, n_rows, dtype, backend) if out is None else out

    def part(self, key: Key, stat: Statistic, track: int) -> Array:
        """The (width, rows) piece of the block, or None if it has none for these."""
        part = self.layout.parts.get((stat, track))
        return None if part is None or key not in self._starts else self.block[self._starts[key] :][part]

    def put(self, key: Key, stat: Statistic, track: int, values: Array) -> None:
        part = self.part(key, stat, track)
        if not self.backend.xp.may_share_memory(part, values):  # Else a kernel has written it in place.
            part[...] = values

    def finish(self) -> Array:
        self.apply_policies()
        return self.block

    def space_for_means(self, key: Key, target: int) -> MeanSpace | None:
        """For a scheme that works out a target's means under all half-lives at once. None if nothing needs them."""
        if not self._sources(key):
            return None
        xp, tracks = self.backend.xp, range(target, len(self.layout.tracks), len(self.layout.targets))
        n_columns = len(tracks) * self.layout.targets[target].width
        if self._direct_part(key, MEAN, target) is not None and 1 in (len(tracks), len(self.layout.targets)):
            values = self.block[self._starts[key] + self.layout.parts[MEAN, target].start :][:n_columns]
        else:
            values = xp.empty((n_columns, self.n_rows))
        parents = [self._parent_values(key, MEAN, track) for track in tracks if key.parents]
        is_known = xp.empty((len(tracks), self.n_rows), dtype=bool) if key in self._parents else None
        return MeanSpace(values, is_known, parents)

    def write_means(self, key: Key, target: int, filled: MeanSpace) -> None:
        for h, values in enumerate(filled.values.reshape(-1, self.layout.targets[target].width, self.n_rows)):
            is_known = None if filled.is_known is None else filled.is_known[h : h + 1]
            self._pass_on(key, MEAN, h * len(self.layout.targets) + target, Parent(values, is_known))

    def space_for_activity(self, key: Key) -> Activity:
        """float64 (columns, rows) to fill in for `write_key`. Where it can be, it is the output itself."""
        widths = {"count": 1, "recent": len(self.layout.spans), "idle": 1}
        statistics = [stat for stat in self.layout.key_statistics if stat.combine is None and key in self._starts]
        parts = {stat.reads[0]: self.part(key, stat, 0) for stat in statistics if self.block.dtype == "float64"}
        others = self._settings.activity_read & widths.keys() - parts.keys()
        return Activity(**parts, **{name: self.backend.xp.empty((widths[name], self.n_rows)) for name in others})

    def _evaluate(self, key: Key, stat: TargetStatistic, track: int, evidence: Evidence) -> Array:
        if stat.kernel is None or not evidence.suits_kernels:
            return super()._evaluate(key, stat, track, evidence)
        if (values := self._direct_part(key, stat, track)) is None:
            values = self.backend.xp.empty((self.layout.tracks[track].width, self.n_rows))
        stat.kernel(evidence, self._parent_values(key, stat, track), self.backend, values)
        return values

    def _direct_part(self, key: Key, stat: TargetStatistic, track: int) -> Array | None:
        """The values go straight to the output, unless others need them unshifted or unrounded."""
        is_read_again = key in self._parents or self.layout.derived_from(stat)
        if self._shift(stat, track) or (self.block.dtype != "float64" and is_read_again):
            return None
        return self.part(key, stat, track)


def new_block(n_columns: int, n_rows: int, dtype: str, backend: Backend) -> Array:
    if not backend.on_device:
        n_bytes = n_columns * n_rows * (4 if dtype == "float32" else 8)
        require_host_memory(n_bytes, f"An output of {n_rows:,} rows by {n_columns:,} columns", IN_BATCHES)
    return backend.xp.empty((n_columns, n_rows), dtype=dtype)


def target_std(evidence: Evidence) -> Array:
    """Of the rows that each row may use, so that not even the size of its noise tells a row's target."""
    return (evidence.baseline_rows(evidence.baseline.variance) ** 0.5).T


def add_noise(features: Features, stds: list[Array], amount: float, seed: int, first_row: int = 0) -> None:
    """`stds` holds the `target_std` of each track."""
    backend = features.backend
    rows = scramble(backend.xp.arange(first_row, first_row + features.n_rows, dtype="int64"))
    for key in features.layout.keys:
        for stat, track in sorted(features.layout.target_parts, key=lambda part: part[1]):
            part = features.part(key, stat, track)
            streams = scramble(seed + backend.xp.arange(len(part), dtype="int64"))[:, None]
            seed += len(part)
            part += (amount * stat.noise_scale(stds[track]) * _normal(rows, streams, backend)).astype(part.dtype)


def _normal(rows: Array, streams: Array, backend: Backend) -> Array:
    """Box-Muller on hashed row numbers, because NumPy's and CuPy's generators differ."""
    radius, angle = ((scramble(rows + scramble(streams + salt)) + 0.5) / 2**32 for salt in (1, 2))
    return backend.xp.sqrt(-2 * backend.xp.log(radius)) * backend.xp.cos(2 * math.pi * angle)


def output_names(
    schema: Schema, settings: Settings, targets: Sequence[TargetSpec], labels: Mapping[Hashable, str] | None = None
) -> list[str]:
    """The names of the encoded columns, or an error if there are too many or two are alike."""
    layout, labels = Layout.of(schema, settings, targets), with_bin_details(schema, settings, labels or schema.labels)
    if (n_columns := len(layout.keys) * layout.key_width) > MAX_OUTPUT_COLUMNS:
        raise ValueError(
            f"The output would have {n_columns:,} columns, over the limit of {MAX_OUTPUT_COLUMNS:,}. "
            "Encode fewer columns or statistics at a time, or group the rare classes."
        )
    return final_names(layout.names(labels), settings.names, schema, labels, {key.label(labels) for key in layout.keys})


def with_bin_details(schema: Schema, settings: Settings, labels: Mapping[Hashable, str]) -> Mapping[Hashable, str]:
    """With the detail of each `Bins` that needs one to be told apart. "safe" numbers those instead."""
    binned = [key for key in schema.output_keys if any(isinstance(leaf, Bins) for leaf in key.leaves)]
    uses = Counter(key.label(labels) for key in binned if settings.names != "safe")
    alike = [leaf for key in binned if uses[key.label(labels)] > 1 for leaf in key.leaves]
    return {**labels, **{leaf: leaf.detail for leaf in alike if isinstance(leaf, Bins)}}


def final_names(
    defaults: Sequence[str], rule: Any, schema: Schema, labels: Mapping[Hashable, str], key_labels: Collection[str] = ()
) -> list[str]:
    """The default names under the `names` parameter, `rule`, and clear of the input columns beside them."""
    names = _safe_names(defaults) if rule == "safe" else list(defaults if rule is None else map(rule, defaults))
    for default, name in zip(defaults, names, strict=True):
        if not isinstance(name, str):
            raise ValueError(f"names must give text for every column, but gave {name!r} for {default!r}.")
    beside = [labels[name] for name in (schema.names if schema.keeps_all else schema.kept)]
    if schema.keeps_all or rule == "safe":
        bare_means = {name for name, default in zip(names, defaults, strict=True) if default in key_labels}
        names, beside = clear_of(names, beside, bare_means), []
    if repeated := [name for name, uses in Counter(names + beside).items() if uses > 1]:
        raise ValueError(
            f"Two output columns would be named {repeated[0]!r}. Rename an input column or a class, or set "
            "names='safe'."
        )
    return names


def with_kept_columns(names: Sequence[str], schema: Schema, labels: Mapping[Hashable, str]) -> list[str]:
    """The names of the whole output."""
    if schema.keeps_all:
        return [*(labels[name] for name in schema.names), *names]
    return [*names, *(labels[name] for name in schema.kept)]


def clear_of(names: Sequence[str], taken: Collection[str], bare_means: Collection[str]) -> list[str]:
    """Names that no column in `taken` has. A mean that bears its column's name, one of `bare_means`, says "_mean"."""
    lowered = {name.lower() for name in taken}
    clashes = {name: f"{name}_mean" if name in bare_means else name for name in names if name.lower() in lowered}
    others = [*taken, *(name for name in names if name not in clashes)]
    changed = dict(zip(clashes, _numbered(list(clashes.values()), others), strict=True))
    return [changed.get(name, name) for name in names]


def _safe_names(defaults: Sequence[str]) -> list[str]:
    """Names that were safe already have the first choice."""
    safe = [_safe(name) for name in defaults]
    order = sorted(range(len(safe)), key=lambda position: safe[position] != defaults[position])
    numbered = dict(zip(order, _numbered([safe[position] for position in order], ()), strict=True))
    return [numbered[position] for position in range(len(safe))]


def _safe(name: str) -> str:
    if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        return name
    unaccented = "".join(letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
    words = "_".join(re.findall("[A-Za-z0-9]+", unaccented))
    return words if words[:1].isalpha() else f"_{words}"


def _numbered(names: Sequence[str], taken: Iterable[str]) -> list[str]:
    """Each name, or if that is in use the first of name_2, name_3, ... that is not. As in SQL, case is ignored."""
    used, wanted, numbers, result = set(map(str.lower, taken)), set(map(str.lower, names)), dict[str, Any](), []
    for name in names:
        if name.lower() in used:
            candidates = (f"{name}_{number}" for number in numbers.setdefault(name.lower(), count(2)))
            name = next(other for other in candidates if other.lower() not in used and other.lower() not in wanted)
        used.add(name.lower())
        result.append(name)
    return result
