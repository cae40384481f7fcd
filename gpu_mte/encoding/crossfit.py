"""Fitting one target so that no row's encoding comes from its own target: the schemes that use folds."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from gpu_mte.arrays import Array
from gpu_mte.backends.protocol import Response
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.folds import Folds
from gpu_mte.encoding.quantiles import group_quantiles
from gpu_mte.encoding.schema import Key
from gpu_mte.encoding.statistics import Baseline, Evidence
from gpu_mte.encoding.strength import choose_strength
from gpu_mte.encoding.summary import Summary, leave_folds_out, summarise
from gpu_mte.encoding.targets import TargetSpec, fixed_priors


class TargetFit:
    """One target over all rows. Wherever `codes` is None, all rows form one category."""

    n_folds = 1

    def __init__(self, batch: Batch, number: int) -> None:
        target, self.settings, self.backend = batch.targets[number], batch.settings, batch.backend
        self.spec, self.response, self._kept = target.spec, target.response, target.kept
        self.levels = batch.settings.quantiles

    @cached_property
    def overall(self) -> Summary:
        return self.total(None, 1)

    def total(self, codes: Array | None, size: int) -> Summary:
        """(size, 1): what `transform` uses."""
        response = self.response if self._kept is None else self.response.scaled(self._kept)
        return self.summarise_rows(codes, size, response)

    def summarise_rows(self, codes: Array | None, size: int, response: Response) -> Summary:
        summary = summarise(codes, size, None, 1, response, self.with_spread(codes), self.backend)
        return self.add_quantiles(summary, codes, response.values, [response.weights])

    def with_spread(self, codes: Array | None) -> bool:
        return self.spec.type == "continuous" and (codes is None or self.settings.needs_spread)

    def add_quantiles(
        self, summary: Summary, codes: Array | None, values: Array, weightings: Iterable[Array | None]
    ) -> Summary:
        if not self.levels:
            return summary
        return replace(summary, quantiles=group_quantiles(codes, len(summary.sums), values, weightings, self.levels))

    def strength(self, summaries: Iterable[tuple[Summary, Summary]], n_folds: int) -> Array | None:
        return choose_strength(self.settings.smooth, summaries, (n_folds, self.spec.width), self.backend)


class CrossFit(TargetFit):
    def __init__(self, batch: Batch, number: int) -> None:
        super().__init__(batch, number)
        prior = fixed_priors(batch.settings, batch.specs)[number]
        self.fixed_prior = None if prior is None else batch.backend.asarray(prior)

    def cross_fit(self, key: Key, codes: Array, size: int) -> tuple[Evidence, Summary]:
        """What each training row may know through this key, and the key's `total`."""
        raise NotImplementedError


class FoldFit(CrossFit):
    """One pass over the rows fills a table of sums per (code, fold), which then serves every fold."""

    def __init__(self, batch: Batch, number: int, folds: Folds) -> None:
        super().__init__(batch, number)
        self.folds, self.n_folds = folds, folds.count
        self.others, self.overall = self.other_folds(None, 1)
        self.baseline = checked_baseline(
            self.spec, self.fixed_prior, self.others.map(lambda part: part[0]), by_row=False
        )

    def cross_fit(self, key: Key, codes: Array, size: int) -> tuple[Evidence, Summary]:
        table, total = self.other_folds(codes, size)
        strength = self.strength([(table, self.others)], self.folds.count)
        table.clear(slice(self.settings.first_used_code(len(key))))
        return Evidence(table, codes, self.folds.ids, self.baseline, strength), total

    def other_folds(self, codes: Array | None, size: int) -> tuple[Summary, Summary]:
        ids, count, (values, weights, _) = self.folds.ids, self.folds.count, self.response
        if codes is None or self.settings.needs_spread or self.levels:
            own = summarise(codes, size, ids, count, self.response, self.with_spread(codes), self.backend)
        else:
            own = Summary(self.backend.compact_sums(codes, size, ids, count, self.response))
        others, total = leave_folds_out(own, self.backend)
        if not self.levels:
            return others, total
        weightings = ((ids != fold) * (1.0 if weights is None else weights) for fold in range(count + 1))
        quantiles = self.add_quantiles(others, codes, values, weightings).quantiles
        assert quantiles is not None
        return replace(others, quantiles=quantiles[:, :-1].copy()), replace(total, quantiles=quantiles[:, -1:].copy())


class SplitFit(CrossFit):
    """A separate fit for each split, whose training rows need not be all the others."""

    def __init__(self, batch: Batch, number: int, folds: Folds) -> None:
        super().__init__(batch, number)
        self.folds = folds
        self._overalls = list(self._each_split(None, 1))
        self.baseline = checked_baseline(
            self.spec,
            self.fixed_prior,
            Summary.join(self._overalls).map(lambda part: part[:, 0]),
            by_row=False,
        )

    def cross_fit(self, key: Key, codes: Array, size: int) -> tuple[Evidence, Summary]:
        xp, ids = self.backend.xp, self.folds.ids
        strengths, pieces, tested = [], [], []
        for fold, table in enumerate(self._each_split(codes, size)):
            strengths.append(self.strength([(table, self._overalls[fold])], 1))
            table.clear(slice(self.settings.first_used_code(len(key))))
            tested.append(xp.flatnonzero(ids == fold))
            pieces.append(table.take(codes[tested[-1]]))
        cells = xp.empty(len(codes), dtype="int32")
        cells[xp.concatenate(tested)] = xp.arange(len(codes), dtype="int32")
        strength = None if strengths[0] is None else xp.concatenate(strengths)
        return Evidence(Summary.join(pieces), cells, ids, self.baseline, strength), self.total(codes, size)

    def _each_split(self, codes: Array | None, size: int) -> Iterator[Summary]:
        for rows in self.folds.train_rows or ():
            yield self.summarise_rows(None if codes is None else codes[rows], size, self.response.take(rows))


def checked_baseline(spec: TargetSpec, fixed_prior: Array | None, summary: Summary, by_row: bool) -> Baseline:
    if fixed_prior is None and not bool((summary.n > 0).all()):
        raise ValueError(
            f"Some rows cannot be encoded: outside their fold, target {spec.name!r} is always missing or has "
            "zero weight. Pass more rows with a target, choose other folds, or set prior."
        )
    return Baseline(summary, by_row, fixed_prior)
