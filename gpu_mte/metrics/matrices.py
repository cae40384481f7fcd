"""The functions that return counts."""

from functools import partial
from typing import Any

from gpu_mte.arrays import Array, namespace
from gpu_mte.data.column import Column
from gpu_mte.metrics.checks import require_option, warn_of_single_label
from gpu_mte.metrics.counts import ClassCounts, count_classes
from gpu_mte.metrics.labels import read_labels, require_distinct
from gpu_mte.metrics.partitions import summarise
from gpu_mte.metrics.tally import count_pairs, require_dense, to_dense

NORMALIZATIONS = (None, "true", "pred", "all")


def confusion_matrix(
    y_true: Any,
    y_pred: Any,
    *,
    labels: Any = None,
    sample_weight: Any = None,
    normalize: str | None = None,
    backend: str = "auto",
) -> Array:
    """Shape (n_classes, n_classes), on the labels' device: true classes down, predicted ones across.

    `y_true`, `y_pred` and `sample_weight` have shape (n_rows,). `labels` chooses and orders the classes,
    and rows with any other label are left out. `normalize` makes each row ("true"), each column ("pred")
    or the whole ("all") sum to 1. Past 32,768 classes, use `ConfusionMatrix.to_sparse`.

    >>> confusion_matrix(["cat", "dog", "dog"], ["cat", "dog", "cat"])
    array([[1, 0],
           [1, 1]])
    """
    require_option("normalize", normalize, NORMALIZATIONS)
    listed = read_labels(labels)
    if listed is not None:
        require_dense(len(listed), on_device=True)  # The fixed limit needs no rows.
    matrix, on_device = count_matrix({"y_true": y_true, "y_pred": y_pred}, listed, sample_weight, backend)
    return to_dense(matrix, normalize, on_device)


def count_matrix(targets: dict[str, Any], listed: Column | None, sample_weight: Any, backend: str) -> tuple[Any, bool]:
    """The dense or sparse matrix of the listed labels, and whether the rows were on a device."""
    require_distinct(listed)
    tally = summarise(count_pairs, targets, sample_weight, backend)
    if listed is not None and not ClassCounts.of(tally).select(listed).true.any():
        # A label may be among the true ones and still have no weight.
        unweighted = tally if sample_weight is None else summarise(count_pairs, targets, None, backend)
        if not ClassCounts.of(unweighted).select(listed).true.any():
            raise ValueError(f"At least one label specified must be in {next(iter(targets))}.")
    matrix = tally.select(listed)
    warn_of_single_label(matrix.shape[0])
    return matrix, tally.on_device


def multilabel_confusion_matrix(
    y_true: Any,
    y_pred: Any,
    *,
    sample_weight: Any = None,
    labels: Any = None,
    samplewise: bool = False,
    backend: str = "auto",
) -> Array:
    """Shape (n_classes, 2, 2), on the labels' device: `[[tn, fp], [fn, tp]]` of each class against the rest.

    Takes labels of shape (n_rows,) or 0/1 matrices of shape (n_rows, n_labels). For matrices,
    `samplewise` gives one table per row instead.

    >>> multilabel_confusion_matrix([0, 1, 2], [0, 2, 2], labels=[2]).tolist()
    [[[1, 1], [0, 1]]]
    """
    listed = read_labels(labels)
    count = partial(count_classes, by_row=samplewise, listed=listed)
    counts = summarise(count, {"y_true": y_true, "y_pred": y_pred}, sample_weight, backend)
    rows = counts.require_rows() if samplewise else None
    (hits, true, predicted), total = (rows.margins, rows.n_labels) if rows else (counts.select(listed), counts.total)
    tables = namespace(hits).stack([total - true - predicted + hits, predicted - hits, true - hits, hits], axis=1)
    if rows and rows.weights is not None:
        tables = tables * rows.weights[:, None]
    return counts.deliver(tables.reshape(-1, 2, 2))
