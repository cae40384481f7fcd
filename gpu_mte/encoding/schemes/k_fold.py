"""Each row is encoded from the other folds. One pass fills a table of sums per (code, fold), which serves them all."""

from gpu_mte.arrays import Array, to_host
from gpu_mte.encoding.accumulators import Cells, Summary, Unmergeable, leave_folds_out, summarise
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.evidence import Centre, Evidence
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.schemes.base import Scheme, TargetRows, require_other_rows
from gpu_mte.encoding.schemes.folds import Folds


class KFoldScheme(Scheme):
    def __init__(self, batch: Batch, folds: Folds) -> None:
        super().__init__(batch)
        self.folds, self.n_folds = folds, folds.count
        self.others, self.overall, self.baselines = {}, {}, {}
        self.centres: dict[TargetRows, Centre] = {}
        for target in self.targets:
            self.others[target], self.overall[target] = self.other_folds(target, None, 1)
            on_host = self.others[target].map(to_host)  # A few numbers, for which a device is slower.
            require_other_rows(target.spec, self.settings, on_host)
            self.centres[target] = Centre.of(on_host, target.spec.type, self.backend)
            self.baselines[target] = self.baseline(target, self.others[target].map(lambda part: part[0]), by_row=False)

    def cross_fit(self, target: TargetRows, key: Key, codes: Array, size: int) -> tuple[Evidence, Summary]:
        if self.settings.smooth == "bayes" and not target.accumulators(codes):
            table, total, strength = self.sums_and_strength(target, codes, size)
        else:
            table, total = self.other_folds(target, codes, size)
            strength = target.strength([(table, self.others[target])], self.n_folds)
        table.clear(slice(key.first_used_code(self.settings)))
        return Evidence(table, codes, self.folds.ids, self.baselines[target], strength), total

    def sums_and_strength(self, target: TargetRows, codes: Array, size: int) -> tuple[Summary, Summary, Array]:
        """`other_folds` and the "bayes" strength, from one pass over the table."""
        backend, centre = self.backend, self.centres[target]
        sums = self.folds.sums(codes, size, target.response, backend)
        totals, profile = backend.sum_others_and_profile(sums, centre.mean)
        return Summary(sums), Summary(totals[:, None]), backend.likeliest_strength(profile, centre.squares)

    def other_folds(self, target: TargetRows, codes: Array | None, size: int) -> tuple[Summary, Summary]:
        """For each (code, fold) the summary of the other folds, and for each code the total."""
        accumulators, response, backend = target.accumulators(codes), target.response, self.backend
        if not accumulators:
            return leave_folds_out(Summary(self.folds.sums(codes, size, response, backend)), backend)
        cells = Cells(codes, size, self.folds.ids, self.n_folds)
        mergeable = [accumulator for accumulator in accumulators if not isinstance(accumulator, Unmergeable)]
        others, total = leave_folds_out(summarise(cells, response, mergeable, backend), backend)
        for accumulator in accumulators:
            if isinstance(accumulator, Unmergeable):
                of_others, of_all = accumulator.of_other_folds(cells, response, backend)
                others, total = others.with_part(accumulator, of_others), total.with_part(accumulator, of_all)
        return others, total
