"""The layout and names of the output columns, and the block of numbers that is filled in for them."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from gpu_mte.arrays import Array
from gpu_mte.backends.protocol import Backend
from gpu_mte.encoding.schema import Key, Schema
from gpu_mte.encoding.settings import COUNTING_STATS, Settings
from gpu_mte.encoding.statistics import Evidence, Parent, logit, parents_prior, write_statistic
from gpu_mte.encoding.targets import TargetSpec
from gpu_mte.limits import IN_BATCHES, MAX_OUTPUT_COLUMNS, require_host_memory


@dataclass(frozen=True)
class Layout:
    """Columns go key by key, then by statistic, then by target and class."""

    keys: Sequence[Key]
    stats: Sequence[str]
    targets: Sequence[TargetSpec]

    @cached_property
    def parts(self) -> dict[tuple[str, int], slice]:
        """Where each (statistic, target number) lies among one key's columns."""
        parts, start = {}, 0
        for stat in self.stats:
            for number, width in enumerate([1] if stat in COUNTING_STATS else [t.width for t in self.targets]):
                parts[stat, number] = slice(start, start := start + width)
        return parts

    @cached_property
    def key_width(self) -> int:
        return max(int(part.stop) for part in self.parts.values())

    @property
    def target_columns(self) -> list[int]:
        """Those of one key's columns that involve a target."""
        parts = [part for (stat, _), part in self.parts.items() if stat not in COUNTING_STATS]
        return [column for part in parts for column in range(part.start, part.stop)]

    def names(self, labels: Mapping[Hashable, str]) -> list[str]:
        suffixes = list(self._suffixes())
        return ["_x_".join(labels[name] for name in key) + suffix for key in self.keys for suffix in suffixes]

    def _suffixes(self) -> Iterator[str]:
        for stat, number in self.parts:
            suffix, target = "" if stat == "mean" else f"_{stat}", self.targets[number]
            if stat not in COUNTING_STATS and len(self.targets) > 1:
                suffix += f"_{target.name}"
            if stat not in COUNTING_STATS and target.classes is not None and target.type == "multiclass":
                yield from (f"{suffix}_{label}" for label in target.classes.to_numpy())
            else:
                yield suffix


def output_names(schema: Schema, settings: Settings, targets: Sequence[TargetSpec]) -> list[str]:
    """The names of the encoded columns, or an error if there are too many or two are alike."""
    layout, labels = Layout(schema.output_keys, settings.stats, targets), schema.labels
    if (count := len(layout.keys) * layout.key_width) > MAX_OUTPUT_COLUMNS:
        raise ValueError(
            f"The output would have {count:,} columns, over the limit of {MAX_OUTPUT_COLUMNS:,}. "
            "Encode fewer columns or statistics at a time, or group the rare classes."
        )
    names = layout.names(labels)
    uses = Counter(names + [labels[name] for name in schema.kept])
    if repeated := [name for name, count in uses.items() if count > 1]:
        raise ValueError(f"Two output columns would be named {repeated[0]!r}. Rename an input column or a class.")
    return names


class Sheet:
    """The output under construction. Columns are written first, then their crosses, and blanks last."""

    def __init__(
        self,
        layout: Layout,
        parents: Sequence[Hashable],
        settings: Settings,
        n_rows: int,
        dtype: str,
        backend: Backend,
    ) -> None:
        self.layout, self._settings, self._n_rows, self.backend = layout, settings, n_rows, backend
        self._parents = {(name,) for name in parents}
        n_columns = len(layout.keys) * layout.key_width
        if not backend.on_device:
            n_bytes = n_columns * n_rows * (4 if dtype == "float32" else 8)
            require_host_memory(n_bytes, f"An output of {n_rows:,} rows by {n_columns:,} columns", IN_BATCHES)
        self.block = backend.xp.empty((n_columns, n_rows), dtype=dtype)
        self._starts = {key: position * layout.key_width for position, key in enumerate(layout.keys)}
        self._inherited: dict[tuple[Key, str, int], Parent] = {}

    def part(self, key: Key, stat: str, target: int) -> Array | None:
        """The (width, rows) piece of the output, if it has one for these."""
        part = self.layout.parts.get((stat, target))
        if part is None or key not in self._starts:
            return None
        return self.block[self._starts[key] :][part]

    def target_parts(self, key: Key, target: int) -> Iterator[tuple[str, Array]]:
        for stat in self.layout.stats:
            if stat not in COUNTING_STATS and (part := self.part(key, stat, target)) is not None:
                yield stat, part

    def write_counts(self, key: Key, counts: Array, total: Array, codes: Array) -> None:
        """`counts[0]`, which belongs to unknown keys, is 0."""
        for stat in COUNTING_STATS:
            if (part := self.part(key, stat, 0)) is not None:
                rows = self.backend.take(counts, codes)
                part[0] = rows if stat == "count" else rows / total

    def write(self, key: Key, target: int, evidence: Evidence) -> None:
        spec, stats = self.layout.targets[target], self.layout.stats
        for stat in dict.fromkeys("mean" if stat == "logit" else stat for stat in stats if stat not in COUNTING_STATS):
            part = out = self.part(key, stat, target)
            shift = 0.0 if stat == "std" else spec.shift
            needs_logit = stat == "mean" and "logit" in stats and key in self._starts
            if out is None or shift or (out.dtype != "float64" and (needs_logit or key in self._parents)):
                out = self.backend.xp.empty((spec.width, self._n_rows))
            write_statistic(stat, evidence, self._toward(key, stat, target), self._settings, self.backend, out)
            if key in self._parents:
                self._inherited[key, stat, target] = Parent(out, evidence.is_known)
            if part is not None and part is not out:
                part[...] = out + shift
            if needs_logit and (logits := self.part(key, "logit", target)) is not None:
                logits[...] = logit(out + shift)

    def blank(self, flags: Mapping[Hashable, Array]) -> None:
        """Write NaN for the flagged rows of these columns, in their crosses too."""
        for key in self._starts:
            for rows in (flags[name] for name in key if name in flags):
                for target in range(len(self.layout.targets)):
                    for _, part in self.target_parts(key, target):
                        part[...] = self.backend.xp.where(rows, float("nan"), part)

    def _toward(self, key: Key, stat: str, target: int) -> Array | None:
        if len(key) == 1:
            return None
        return parents_prior([self._inherited[(name,), stat, target] for name in key]).T
