from collections import Counter

import numpy as np
import pytest

from gpu_mte.arrays import to_host
from gpu_mte.backends import select_backend
from tests.metrics.parity import noisy_labels

N_ROWS = 3 * 2**18 + 5


@pytest.fixture
def engine(backend):
    return select_backend(backend, "host", N_ROWS, n_jobs=3)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_threads_and_blocks_add_up(engine, is_weighted):
    true, predicted = (labels.astype(np.int32) for labels in noisy_labels(N_ROWS, 20))
    true[N_ROWS // 2], predicted[-1] = 40, 200  # Each thread's matrix ends at another size.
    weights = np.arange(N_ROWS) % 7 / 4 if is_weighted else None
    expected = np.zeros((201, 201))
    np.add.at(expected, (true, predicted), 1 if weights is None else weights)
    rows = [None if array is None else engine.asarray(array) for array in (true, predicted, weights)]

    matrix = to_host(engine.count_matrix(*rows, 256))
    np.testing.assert_array_equal(matrix[:201, :201], expected)
    assert matrix.sum() == expected.sum()
    margins = to_host(engine.count_margins(*rows, 201))
    np.testing.assert_array_equal(margins, [expected.diagonal(), expected.sum(axis=1), expected.sum(axis=0)])


@pytest.mark.parametrize(
    ("dtype", "label"),
    [("int8", -1), ("int8", -128), ("int16", 256), ("int32", -(2**31)), ("int64", 2**32), ("uint64", 2**63)],
)
def test_a_label_out_of_range_gives_no_matrix(engine, dtype, label):
    fitting, outside = (engine.asarray(np.array([0, 1, last], dtype=dtype)) for last in (2, label))
    assert engine.count_matrix(fitting, outside, None, 256) is None
    assert engine.count_matrix(outside, fitting, None, 256) is None


@pytest.mark.parametrize("size", [4, 2_000_000])
def test_cells_are_the_distinct_rows(engine, size):
    columns = size - 1 - np.random.default_rng(0).integers(0, 4, (3, 200), dtype=np.int32)
    expected = Counter((a * size + b) * size + c for a, b, c in columns.T.tolist())
    keys, counts = engine.count_cells([engine.asarray(column) for column in columns], None, size)
    assert list(zip(keys.tolist(), counts.tolist(), strict=True)) == sorted(expected.items())
