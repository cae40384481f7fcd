"""Leave-one-out, and more folds than a table should have.

With rows in order of fold, the other folds are the rows before a row's own fold and the rows after it.
"""

from gpu_mte.arrays import Array
from gpu_mte.encoding.accumulators import (
    SPREAD,
    Cells,
    Summary,
    Unmergeable,
    Window,
    leave_folds_out,
    summarise,
    summarise_windows,
)
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.schemes.base import TargetRows, require_other_rows
from gpu_mte.encoding.schemes.folds import Folds
from gpu_mte.encoding.schemes.ordered import Order, OrderedScheme, first_of_run

_FOLD_GROUPS = 5
"""A "bayes" strength for each fold would cost a fit each. So a group of folds shares one, from the other groups."""
_BACKWARDS = slice(None, None, -1)


class ManyFoldScheme(OrderedScheme):
    def __init__(self, batch: Batch, folds: Folds) -> None:
        super().__init__(batch, Order(batch.backend.xp.argsort(folds.ids, kind="stable")))
        ordered_ids = self.order.arrange(folds.ids)
        self._before, self._from_end = first_of_run(ordered_ids), first_of_run(ordered_ids[_BACKWARDS])
        self.baselines = {}
        for target in self.targets:
            others = self.usable(target, None, 1).map(self.order.restore)
            require_other_rows(target.spec, self.settings, others)
            self.baselines[target] = self.baseline(target, others, by_row=True)
        if self.settings.smooth == "bayes":
            self._groups = (folds.ids % _FOLD_GROUPS).astype("uint8")
            self._ordered_groups = self.order.arrange(self._groups)
            self._overall_by_group = {target: self._other_groups(target, None, 1) for target in self.targets}

    def usable(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        response, backend = self.ordered[target], self.backend
        accumulators = self.row_accumulators(target) if codes is None else target.accumulators(codes)
        mergeable = [accumulator for accumulator in accumulators if not isinstance(accumulator, Unmergeable)]
        forwards = Window(codes, size, self._before)
        backwards = Window(None if codes is None else codes[_BACKWARDS], size, self._from_end)
        later = summarise_windows(backwards, response.take(_BACKWARDS), mergeable, backend)
        summary = summarise_windows(forwards, response, mergeable, backend) + later.map(lambda part: part[_BACKWARDS])
        for accumulator in accumulators:
            if isinstance(accumulator, Unmergeable):
                n_rows = self.batch.n_rows
                from_end = backend.xp.arange(n_rows, dtype="int64") if self._from_end is None else self._from_end
                both_sides = accumulator.of_both_sides(forwards, n_rows - from_end[_BACKWARDS], response, backend)
                summary = summary.with_part(accumulator, both_sides)
        return summary

    def strength(self, target: TargetRows, codes: Array, total: Summary) -> tuple[Array | None, Array | None]:
        if self.settings.smooth != "bayes":
            return target.strength([], 1), None
        by_group = self._other_groups(target, codes, len(total.sums))
        return target.strength([(by_group, self._overall_by_group[target])], _FOLD_GROUPS), self._groups

    def _other_groups(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        cells = Cells(codes, size, self._ordered_groups, _FOLD_GROUPS)
        accumulators = [SPREAD] if codes is None and SPREAD in target.accumulators(None) else []
        return leave_folds_out(summarise(cells, self.ordered[target], accumulators, self.backend), self.backend)[0]
