"""A scheme decides which rows a training row may use, and gives it the evidence of those alone."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpu_mte.arrays import Array
from gpu_mte.backends import UNKNOWN, Backend, Order, Response, scramble
from gpu_mte.backends.threads import cached_property
from gpu_mte.encoding.accumulators import Accumulator, Cells, Summary, summarise
from gpu_mte.encoding.batch import Batch, require_memory
from gpu_mte.encoding.evidence import Activity, Baseline, Evidence, choose_strength
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.output import Features, add_noise, target_std
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.state import KeySums, State
from gpu_mte.encoding.targets import Target, TargetSpec, fixed_priors


@dataclass(frozen=True, eq=False)
class TargetRows:
    """One target of a batch, under one half-life if any. Wherever `codes` is None, all rows form one category."""

    spec: TargetSpec
    response: Response
    settings: Settings
    backend: Backend
    track: int
    """Its place among all targets under all half-lives."""

    @classmethod
    def of(cls, targets: Sequence[Target], settings: Settings, backend: Backend) -> list["TargetRows"]:
        tracks = enumerate(settings.by_track(targets))
        return [cls(target.spec, target.response, settings, backend, track) for track, target in tracks]

    def accumulators(self, codes: Array | None) -> tuple[Accumulator, ...]:
        return self.settings.accumulators(self.spec.type, overall=codes is None)

    def summarise(self, cells: Cells, response: Response | None = None) -> Summary:
        return summarise(cells, response or self.response, self.accumulators(cells.codes), self.backend)

    def strength(self, summaries: Iterable[tuple[Summary, Summary]], n_folds: int) -> Array | None:
        shape = (n_folds, self.spec.width)
        return choose_strength(self.settings.smooth, summaries, shape, self.spec.type, self.backend)


class Totals:
    """Sums each key over all rows of a batch, which is what `transform` will go by."""

    n_folds = 1
    """The longest fold axis that a key's table will have."""
    row_copies = 0.0
    """How many summaries it holds for each row at its peak."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.settings, self.backend = batch, batch.settings, batch.backend
        self.targets = TargetRows.of(batch.targets, self.settings, self.backend)
        self._stds: list[Array] = []  # Of each track, for a scheme's noise.
        if self.row_copies:
            self.require_memory(None, 0)  # The rows' own sums begin before any key is coded.

    def require_memory(self, key: Key | None, size: int) -> None:
        require_memory(self.batch, key, size, self.n_folds, self.row_copies, encodes=isinstance(self, Scheme))

    def total(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        return target.summarise(Cells(codes, size))

    @cached_property
    def overall(self) -> dict[TargetRows, Summary]:
        return {target: self.total(target, None, 1) for target in self.targets}

    def overall_sums(self) -> KeySums:
        return KeySums(self.backend.xp.full(1, self.batch.n_counted, dtype="float64"), tuple(self.overall.values()))

    def key_sums(self, codes: Array, totals: Sequence[Summary]) -> KeySums:
        """Adds the counts to the `total` of each target."""
        sums = totals[0].sums
        if self.targets[0].response.weights is not self.batch.counted:  # Weights, copies or gaps: sums are no counts.
            response = Response(self.backend.xp.zeros(self.batch.n_rows), self.batch.counted)
            sums = self.backend.group_sums(codes, len(sums), None, 1, response)
        if self.backend.on_device and sums.shape[1] == 1 and not self.settings.may_skip_rows:
            return KeySums(sums[:, 0, 0], tuple(totals))  # A view spares each key a launch.
        counts = sums[:, 0, 0].copy() if sums.shape[1] == 1 else sums[:, :, 0].sum(axis=1)
        counts[UNKNOWN] = 0
        return KeySums(counts, tuple(totals))

    def completed(self, state: State) -> State:
        """With whatever it keeps besides the sums."""
        return state


class Scheme(Totals, ABC):
    """Also encodes the batch's own rows."""

    baselines: dict[TargetRows, Baseline]

    def encode_key(self, key: Key, codes: Array, size: int, features: Features) -> KeySums:
        """Write the key's columns, and return its sums."""
        totals = []
        for number, target in enumerate(self.targets):
            evidence, total = self.cross_fit(target, key, codes, size)
            features.write_target(key, number, evidence)
            totals.append(total)
            if self.batch.options.noise and key == self.batch.schema.output_keys[0]:
                self._stds.append(target_std(evidence))
            del evidence  # Its table may be large, and the next target's is about to be made.
        sums = self.key_sums(codes, totals)
        features.write_key(key, codes, self.activity(key, codes, sums))
        return sums

    def finish(self, features: Features) -> Array:
        batch = self.batch
        if batch.options.noise:
            unlabelled = slice(0) if batch.unlabelled is None else batch.unlabelled
            exact = features.block[:, unlabelled]  # No model trains on these rows, so noise could only harm them.
            add_noise(features, self._stds, batch.options.noise, batch.options.seed)
            features.block[:, unlabelled] = exact
        return batch.shared_by_twins(features.finish())

    @abstractmethod
    def cross_fit(self, target: TargetRows, key: Key, codes: Array, size: int) -> tuple[Evidence, Summary]:
        """What each training row may know of a target through this key, and the key's `total`."""

    def activity(self, key: Key, codes: Array, sums: KeySums) -> Activity:
        if not self.settings.activity_read:
            return Activity()
        by_code = Activity(sums.counts, self.batch.n_counted).of_other_rows()
        return by_code._replace(count=self.backend.take(by_code.count, codes))

    def row_accumulators(self, target: TargetRows) -> tuple[Accumulator, ...]:
        """For a baseline by row. Noise is scaled by its spread, which is otherwise not worth its cost."""
        return self.settings.accumulators(target.spec.type, overall=self.batch.options.noise > 0)

    def baselines_of_all_rows(self) -> dict[TargetRows, Baseline]:
        return {
            target: self.baseline(target, overall.map(lambda part: part[0]), by_row=False)
            for target, overall in self.overall.items()
        }

    def baseline(self, target: TargetRows, summary: Summary, by_row: bool) -> Baseline:
        prior = self.settings.by_track(fixed_priors(self.settings, self.batch.specs, self.backend))[target.track]
        return Baseline(summary, by_row, prior, target.spec.type, self.settings.smooth, bool(self.settings.half_lives))


class InSampleScheme(Scheme):
    """`cv=None`: every row uses all rows, itself included."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.baselines = self.baselines_of_all_rows()

    def cross_fit(self, target: TargetRows, key: Key, codes: Array, size: int) -> tuple[Evidence, Summary]:
        total = self.total(target, codes, size)
        table = total.map(lambda part: part.copy())
        table.clear(slice(key.first_used_code(self.settings)))
        strength = target.strength([(total, self.overall[target])], 1)
        return Evidence(table, codes, None, self.baselines[target], strength), total


class OrderedScheme(Scheme):
    """Puts the rows in an order, and gives each sums of its own. The abstract methods take and give rows in order."""

    row_copies = 4.0

    def __init__(self, batch: Batch, order: Order) -> None:
        super().__init__(batch)
        self.order = order
        self.ordered = {target: order.arrange_response(target.response) for target in self.targets}

    @abstractmethod
    def usable(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        """For each row, the summary of the rows that it may use."""

    @abstractmethod
    def strength(self, target: TargetRows, codes: Array, total: Summary) -> tuple[Array | None, Array | None]:
        """A table of strengths, and for each input row which of them it uses."""

    def cross_fit(self, target: TargetRows, key: Key, codes: Array, size: int) -> tuple[Evidence, Summary]:
        total, ordered_codes = self.total(target, codes, size), self.order.arrange(codes)
        table, first_used = self.usable(target, ordered_codes, size), key.first_used_code(self.settings)
        if int(codes.min()) < first_used:
            table.clear(ordered_codes < first_used)
        strengths, chosen = self.strength(target, ordered_codes, total)
        table = table.map(lambda part: part[:, None])
        return Evidence(table, self.order.positions, chosen, self.baselines[target], strengths), total


def random_order(n_rows: int, seed: int, backend: Backend, first_twins: Array | None = None) -> Array:
    """A seeded permutation that is the same on every backend. In it, a row's later twins directly follow it."""
    rows = backend.xp.arange(n_rows, dtype="int64")
    tagged = (scramble(scramble(rows if first_twins is None else first_twins) + seed) << 31) + rows
    tagged.sort()
    return tagged & (2**31 - 1)


def require_other_rows(spec: TargetSpec, settings: Settings, other_folds: Summary) -> None:
    if settings.prior is None and not bool((other_folds.n > 0).all()):
        raise ValueError(
            f"Some rows cannot be encoded: outside their fold, target {spec.name!r} is always missing or has "
            "zero weight. Pass more rows with a target, choose other folds, or set prior."
        )
