"""Handing a mean or a standard deviation to the backend, which needs no row-sized steps in between."""

from collections.abc import Sequence

from gpu_mte.arrays import Array
from gpu_mte.backends.portable import parents_prior
from gpu_mte.backends.protocol import MAX_FOLDS, Parent, Smoothing
from gpu_mte.encoding.accumulators.spread import SPREAD
from gpu_mte.encoding.statistics.evidence import Evidence


def can_fuse(evidence: Evidence) -> bool:
    """Backends take folds as bytes, and know "auto" only as it is without a half-life."""
    if evidence.strength is None and evidence.baseline.fades:
        return False
    by_fold = (
        evidence.strength if evidence.strength is not None or evidence.baseline.by_row else evidence.baseline.prior
    )
    return evidence.folds is None or by_fold is None or len(by_fold) <= MAX_FOLDS


def smoothing(evidence: Evidence, parents: Sequence[Parent], without_rows: Array, strength: Array | None) -> Smoothing:
    baseline, table = evidence.baseline, evidence.table
    prior, by_row = (parents_prior(parents).T, True) if parents else (without_rows, baseline.by_row)
    request = Smoothing(
        table.sums, evidence.cells, evidence.folds, prior, by_row, strength, spread=table.parts.get(SPREAD)
    )
    return (
        request._replace(variance=baseline.variance, variance_by_row=baseline.by_row) if strength is None else request
    )
