"""The fused primitives against the plain steps that they stand for, on the grids and sizes that matter to a GPU."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks import gpu_jobs
from gpu_mte import TargetEncoder
from gpu_mte.arrays import to_host
from gpu_mte.backends import FIRST, HOST, Parent, Response, Smoothing, select_backend
from tests.doubles import recording

LABEL_TYPES = ["bool", "int8", "int32", "int64", "uint8", "uint64"]

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
row_counts = st.integers(1, 12) | st.integers(13, 400)


@pytest.fixture
def engine(cupy):
    return select_backend("cupy", "cupy", 1)


@given(row_counts, st.sampled_from([1, 2, 5, 64, 65]), st.sampled_from(LABEL_TYPES), st.integers(-1, 1), generators)
def test_class_numbers(engine, n_rows, n_classes, dtype, first, rng):
    labels = (first + rng.permutation(n_rows) % n_classes).astype(dtype)
    numbered, present = engine.class_numbers(engine.asarray(labels)), sorted(set(labels.tolist()))
    if present != list(range(min(len(present), 64))):
        assert numbered is None
    else:
        assert (numbered[0].dtype, numbered[0].tolist(), numbered[1]) == ("int32", labels.tolist(), len(present))


@given(row_counts, st.sampled_from([1, 2, 7]), st.sampled_from([3, 5000]), st.integers(2, 6), generators)
def test_folds_assigned_with_the_first_sums(engine, n_rows, n_classes, size, n_folds, rng):
    labels, n_classes = engine.class_numbers(engine.asarray(rng.permutation(n_rows) % n_classes))
    codes, seed = rng.integers(size, size=n_rows, dtype="int32"), int(rng.integers(2**32))
    response = Response(labels, None, n_classes if n_classes > 2 else 0)
    on_host = response._replace(values=labels.get() if n_classes > 2 else labels.get().astype("float64"))
    folds = HOST.assign_folds(labels.get(), n_classes + 1, n_rows, n_folds, seed).ids
    fused = engine.assign_folds(labels, n_classes + 1, n_rows, n_folds, seed)
    assert_array_equal(fused.sums(None, 1, response, engine).get(), HOST.group_sums(None, 1, folds, n_folds, on_host))
    for _ in ("assigning", "assigned"):
        sums = fused.sums(engine.asarray(codes), size, response, engine)
        assert sums.dtype == "int32"
        assert_array_equal(sums.get(), HOST.group_sums(codes, size, folds, n_folds, on_host))
    assert_array_equal(fused.ids.get(), folds)


@given(row_counts, st.sampled_from([3, 70_000, 2**31 - 1]), generators)
def test_factorize_pairs(engine, n_rows, size, rng):
    left, right = rng.choice(rng.integers(size, size=5, dtype="int32"), (2, n_rows))
    codes, pairs = map(to_host, engine.factorize_pairs(engine.asarray(left), engine.asarray(right), size, size))
    expected = [a * size + b for a, b in zip(left.tolist(), right.tolist(), strict=True)]
    assert (pairs[codes - FIRST].tolist(), len(pairs)) == (expected, len(set(expected)))


@given(st.integers(1, 300), st.integers(2, 4), st.sampled_from([0, 3]), st.sampled_from([0, 0.05, 3]), generators)
def test_other_folds_profile_and_strength(engine, size, n_folds, n_classes, effect, rng):
    codes, folds = (size * rng.random(2000) ** 3).astype("int32"), rng.integers(n_folds, size=2000, dtype="uint8")
    amounts = rng.normal(effect * rng.normal(size=size)[codes])
    values = np.digitize(amounts, [-1, 1]).astype("int32") if n_classes else amounts
    sums = HOST.group_sums(codes, size, folds, n_folds, Response(values, None, n_classes))
    columns = values[:, None] == np.arange(3) if n_classes else values[:, None]
    centre = np.stack([columns[folds != fold].mean(axis=0) for fold in range(n_folds)])
    squares = np.stack([((columns[folds != fold] - centre[fold]) ** 2).sum(axis=0) for fold in range(n_folds)])
    squares[0, 0] *= rng.random() < 0.8  # A constant target.

    table = engine.asarray(sums.astype("int32" if n_classes else "float64"))
    totals, profile = engine.sum_others_and_profile(table, engine.asarray(centre))
    assert_allclose(totals.get(), HOST.sum_other_folds(sums), atol=1e-10)
    assert_allclose(table.get(), sums, atol=1e-10)
    assert_allclose(profile.get(), HOST.size_profile(sums, centre), atol=1e-10)
    strength = engine.likeliest_strength(profile, engine.asarray(squares))
    assert_allclose(strength.get(), HOST.likeliest_strength(profile.get(), squares), rtol=1e-6)


@given(row_counts, st.integers(1, 3), st.integers(1, 3), generators)
def test_means_toward_parents(engine, n_rows, width, n_parents, rng):
    sums, strength = rng.integers(3, size=(9, 2, 1 + width), dtype="int32"), rng.random((2, width))
    cells, folds = rng.integers(9, size=n_rows, dtype="int32"), rng.integers(2, size=n_rows, dtype="uint8")
    parents = [Parent(rng.random((width, n_rows)), rng.random((1, n_rows)) < 0.5) for _ in range(n_parents)]
    expected = np.empty((width, n_rows))
    for row in range(n_rows):
        known = [parent for parent in parents if parent.is_known[0, row]] or parents
        prior, (n, *totals) = np.mean([parent.values[:, row] for parent in known], axis=0), sums[cells[row], folds[row]]
        expected[:, row] = (totals + strength[folds[row]] * prior) / (n + strength[folds[row]]) if n else prior
    move, out = engine.asarray, engine.xp.empty((width, n_rows))
    moved = [Parent(*map(move, parent)) for parent in parents]
    engine.smooth(Smoothing(move(sums), move(cells), move(folds), None, False, move(strength), moved), out)
    assert_allclose(out.get(), expected, rtol=1e-12)


# Either side of the first matrix, and of what a block stages whole for weights and for counts.
@given(st.sampled_from([1, 32, 33, 56, 58, 80, 82, 1000]), st.booleans(), st.booleans(), generators)
def test_counting_kernels(engine, n_labels, is_weighted, has_outlier, rng):
    true, guess = rng.integers(n_labels, size=(2, 3000), dtype="int32")
    predicted = np.where(rng.random(3000) < 0.6, true, guess)
    predicted[1] = 1023 if has_outlier else predicted[1]
    weights = rng.random(3000) if is_weighted else None
    side = max(true.max(), predicted.max()) + 1
    expected = np.zeros((side, side), dtype="float64" if is_weighted else "int64")
    np.add.at(expected, (true, predicted), 1 if weights is None else weights)

    rows = [None if part is None else engine.asarray(part) for part in (true, predicted, weights)]
    assert_allclose(engine.count_matrix(*rows, 1024).get(), expected, rtol=1e-12, strict=True)
    assert (engine.count_matrix(*rows, 512) is None) == (side > 512)
    margins = np.stack([expected.diagonal(), expected.sum(axis=1), expected.sum(axis=0)])
    assert_allclose(engine.count_margins(*rows, int(side)).get(), margins, rtol=1e-12, strict=True)


def test_strings_that_are_all_empty(engine):
    text = pa.array(["", "", ""], pa.large_string())
    codes, distinct = engine.factorize(text)
    assert (codes.tolist(), distinct.to_pylist()) == ([FIRST] * 3, [""])
    assert engine.index(distinct).find(pa.array(["a", ""], pa.large_string())).tolist() == [0, FIRST]


@pytest.mark.slow
@pytest.mark.parametrize("job", [name for name in gpu_jobs.JOBS if name != "crosses"])
def test_more_rows_than_a_device_has_threads(cupy, job):
    """An H100 runs 270,336 threads at once, so each goes round its loop more than twice."""
    inputs, run = gpu_jobs.JOBS[job].make(600_001, 50_000), gpu_jobs.JOBS[job].run
    actual = run(*(gpu_jobs.Job.place(part, cupy) for part in inputs), backend="cupy")
    assert_allclose(np.asarray(to_host(actual)), np.asarray(run(*inputs, backend="numpy")), rtol=1e-6, atol=1e-12)


@pytest.mark.slow
def test_crosses_of_more_rows_than_a_device_has_threads(cupy):
    X, y = gpu_jobs.columns_and_flags(600_001, 0)
    encoder = TargetEncoder([], crosses=[(3, 9), (19, 20)])
    actual = encoder.fit_transform(cupy.asarray(X), cupy.asarray(y))
    assert_allclose(actual.get(), encoder.set_params(backend="numpy").fit_transform(X, y), rtol=1e-6)


def test_many_pairs_share_one_wait(engine):
    rows = engine.xp.arange(99, dtype="int32")
    pairs = [(rows % n, rows % 2, n, 2) for n in range(1, 11)]
    with recording() as ledger:
        found = engine.factorize_all_pairs(pairs)
    assert not ledger.is_kept or ledger.synchronisations == 1
    for n, (codes, distinct) in enumerate(found, 1):
        assert distinct.get()[codes.get() - FIRST].tolist() == [row % n * 2 + row % 2 for row in range(99)]
        assert len(distinct) == len({(row % n, row % 2) for row in range(99)})
