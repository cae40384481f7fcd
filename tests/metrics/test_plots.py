import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from gpu_mte.metrics import plot_calibration_curve, plot_precision_recall_curve, plot_roc_curve
from tests.doubles import recording
from tests.metrics.parity import noisy_scores, placed

matplotlib.use("Agg")
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def entries(ax):
    ax.figure.canvas.draw()
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_the_lines_are_the_curves():
    true, proba = noisy_scores(500, 2)
    rows = true, proba[:, 1]
    drawn = [
        plot(*rows).lines[-1].get_data()
        for plot in (plot_roc_curve, plot_precision_recall_curve, plot_calibration_curve)
    ]
    np.testing.assert_allclose(drawn[0], reference.roc_curve(*rows, drop_intermediate=False)[:2])
    np.testing.assert_allclose(np.flip(drawn[1]), reference.precision_recall_curve(*rows)[:2])
    np.testing.assert_allclose(drawn[2][::-1], calibration_curve(*rows, n_bins=10, strategy="quantile"))


def test_each_class_and_model_is_named():
    codes, proba = noisy_scores(500, 3)
    names = np.array(["$a^$", "_b", "c"], dtype=object)
    frame = pd.DataFrame(proba, columns=names).iloc[:, ::-1]
    areas = [f"(AUC {reference.roc_auc_score(codes == k, proba[:, k]):.3f})" for k in range(3)]
    ax = plot_roc_curve(names[codes], frame)
    assert plot_roc_curve(names[codes], proba, ax, name="old", pos_label="c") is ax
    assert entries(ax) == [f"$a^$ {areas[0]}", f" _b {areas[1]}", f"c {areas[2]}", f"old: c {areas[2]}"]
    assert len(ax.lines) == 5
    precision = reference.average_precision_score(codes == 1, proba[:, 1])
    assert entries(plot_precision_recall_curve(codes, proba[:, 1], pos_label=1)) == [f"AP {precision:.3f}"]


def test_many_classes_share_one_entry():
    ax = plot_calibration_curve(np.arange(600) % 30, noisy_scores(600, 31)[1], labels=range(31))
    assert entries(ax) == ["30 classes"]
    assert len({line.get_color() for line in ax.lines[1:]}) == 1


@pytest.mark.parametrize("backend", ["numpy", "cupy"], indirect=True)
def test_long_curves_are_thinned_before_they_travel(backend):
    true, proba = noisy_scores(100_000, 2)
    true[proba[:, 1].argsort()[-40:-10]] = 0  # A narrow dip.
    with recording() as ledger:
        x, y = plot_precision_recall_curve(placed(true, backend), placed(proba[:, 1], backend)).lines[0].get_data()
    assert max([len(x), *ledger.copies]) <= 2004
    precision, recall, _ = reference.precision_recall_curve(true, proba[:, 1])
    assert set(zip(x, y, strict=True)) <= set(zip(recall, precision, strict=True))
    assert y[x < 0.01].min() == precision[recall < 0.01].min() < 0.3
    assert np.diff(x).max() <= 0.002


def test_bad_input_draws_nothing():
    true, proba = noisy_scores(50, 3)
    with pytest.raises(ValueError, match="pos_label=7 is not a label"):
        plot_roc_curve(true, proba, pos_label=7)
    with pytest.raises(ValueError, match="greater than 1"):
        plot_calibration_curve(true, 2 * proba)
    assert not pyplot.get_fignums()
