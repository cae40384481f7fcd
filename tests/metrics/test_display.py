from xml.etree import ElementTree

import numpy as np
import pytest

from gpu_mte.metrics import ConfusionMatrix
from tests.metrics.parity import noisy_labels

AWKWARD = ["$\\nothing$", "<b>bold</b>", "a & b"]


@pytest.fixture
def pyplot():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    yield pyplot
    pyplot.close("all")


def test_a_small_plot_shows_counts_and_plain_labels(pyplot):
    ax = pyplot.subplots()[1]
    matrix = ConfusionMatrix().update(AWKWARD * 2, AWKWARD + AWKWARD[:1] * 3)
    assert matrix.plot(ax) is ax
    ax.figure.canvas.draw()  # Mathtext would fail here on the first label.
    assert [tick.get_text() for tick in ax.get_yticklabels()] == AWKWARD
    assert [text.get_text() for text in ax.texts] == list("200110101")
    np.testing.assert_allclose(ax.images[0].get_array(), [[1, 0, 0], [0.5, 0.5, 0], [0.5, 0, 0.5]])


@pytest.mark.parametrize("n_classes", [200, 50_000])
def test_a_large_plot_keeps_every_row_and_its_ticks_apart(pyplot, n_classes):
    ax = ConfusionMatrix().update(*noisy_labels(100_000, n_classes)).plot(normalize=None)
    ax.figure.canvas.draw()
    assert not ax.texts
    assert ax.images[0].get_array().sum() == 100_000
    for ticks in (ax.get_xticklabels(), ax.get_yticklabels()):
        boxes = [tick.get_window_extent() for tick in ticks]
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_crowded_cells_show_short_counts(pyplot):
    weights = [999_999, 134_400, 1240, *[12] * 17]
    ax = ConfusionMatrix().update(range(20), range(20), weights).plot()
    assert [text.get_text() for text in ax.texts[:4]] == ["1M", "134k", "1.24k", "12"]


def cells(matrix):
    table = ElementTree.fromstring(matrix._repr_html_())
    return table.find("caption").text, [[cell.text for cell in row] for row in table.iter("tr")]


def test_html_keeps_labels_as_text():
    _, rows = cells(ConfusionMatrix().update(AWKWARD, AWKWARD[::-1]))
    assert rows[0][1:-1] == AWKWARD
    assert rows[2] == ["<b>bold</b>", "0", "1", "0", "1.00"]


def test_html_of_many_classes_or_none():
    labels = np.append(np.arange(70_000), [500, 500])
    caption, rows = cells(ConfusionMatrix().update(labels, labels))
    assert caption == "70,000 classes, 70,002 rows; the 30 largest classes are shown"
    assert rows[-1][0] == "500"
    assert cells(ConfusionMatrix())[0] == "0 classes, 0 rows"
