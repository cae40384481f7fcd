"""Classification metrics with scikit-learn's signatures and results, from one count of the labels."""

from gpu_mte.metrics.accumulator import ConfusionMatrix
from gpu_mte.metrics.agreement import (
    accuracy_score,
    balanced_accuracy_score,
    cohen_kappa_score,
    matthews_corrcoef,
)
from gpu_mte.metrics.comparison import Comparison, compare_predictions
from gpu_mte.metrics.matrices import confusion_matrix, multilabel_confusion_matrix
from gpu_mte.metrics.per_class import (
    f1_score,
    fbeta_score,
    jaccard_score,
    precision_recall_fscore_support,
    precision_score,
    recall_score,
)
from gpu_mte.metrics.report import classification_report

__all__ = [
    "Comparison",
    "ConfusionMatrix",
    "accuracy_score",
    "balanced_accuracy_score",
    "classification_report",
    "cohen_kappa_score",
    "compare_predictions",
    "confusion_matrix",
    "f1_score",
    "fbeta_score",
    "jaccard_score",
    "matthews_corrcoef",
    "multilabel_confusion_matrix",
    "precision_recall_fscore_support",
    "precision_score",
    "recall_score",
]
