"""Classification metrics with scikit-learn's signatures and results: of predicted labels, and of probabilities."""

from gpu_mte.metrics.accumulator import ConfusionMatrix
from gpu_mte.metrics.intervals import Comparison, compare_predictions, score_interval
from gpu_mte.metrics.probabilities.areas import average_precision_score, roc_auc_score
from gpu_mte.metrics.probabilities.curves import (
    calibration_curve,
    plot_calibration_curve,
    plot_precision_recall_curve,
    plot_roc_curve,
    precision_recall_curve,
    roc_curve,
)
from gpu_mte.metrics.probabilities.decisions import Decisions, tune_decisions
from gpu_mte.metrics.probabilities.losses import brier_score_loss, log_loss, top_k_accuracy_score
from gpu_mte.metrics.report import classification_report
from gpu_mte.metrics.scores import (
    accuracy_score,
    balanced_accuracy_score,
    cohen_kappa_score,
    confusion_matrix,
    f1_score,
    fbeta_score,
    jaccard_score,
    matthews_corrcoef,
    multilabel_confusion_matrix,
    precision_recall_fscore_support,
    precision_score,
    recall_score,
)

__all__ = [
    "Comparison",
    "ConfusionMatrix",
    "Decisions",
    "accuracy_score",
    "average_precision_score",
    "balanced_accuracy_score",
    "brier_score_loss",
    "calibration_curve",
    "classification_report",
    "cohen_kappa_score",
    "compare_predictions",
    "confusion_matrix",
    "f1_score",
    "fbeta_score",
    "jaccard_score",
    "log_loss",
    "matthews_corrcoef",
    "multilabel_confusion_matrix",
    "plot_calibration_curve",
    "plot_precision_recall_curve",
    "plot_roc_curve",
    "precision_recall_curve",
    "precision_recall_fscore_support",
    "precision_score",
    "recall_score",
    "roc_auc_score",
    "roc_curve",
    "score_interval",
    "top_k_accuracy_score",
    "tune_decisions",
]
