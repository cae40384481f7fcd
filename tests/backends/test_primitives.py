"""Every primitive of the backend protocol, on every backend, against a naive loop."""

import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from gpu_mte.arrays import to_host
from gpu_mte.backends import FIRST, MAX_FOLDS, UNKNOWN, Decay, Response, Smoothing, Window, select_backend
from gpu_mte.backends.numpy.folds import scramble
from gpu_mte.backends.types import SIZE_BINS

INTEGER_TYPES = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"]

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
row_counts = st.integers(0, 12) | st.integers(13, 400)
fold_counts = st.integers(1, 6) | st.just(MAX_FOLDS)
# Tables on both sides of what a GPU block holds in shared memory, and rows wider than all of it.
table_shapes = st.one_of(
    st.tuples(st.integers(1, 9), fold_counts, st.integers(0, 4)),
    st.tuples(st.sampled_from([409, 410, 2048, 2049, 5000]), st.integers(1, 5), st.integers(0, 3)),
    st.tuples(st.integers(1, 2), st.integers(1, 2), st.sampled_from([2047, 4094, 4095, 4096])),
)
texts = st.text(max_size=20) | st.text("ab\0", max_size=3).map(lambda end: "a long shared prefix " + end)


@pytest.fixture
def engine(backend):
    return select_backend(backend, "host", 10**9, n_jobs=2)


@st.composite
def integer_keys(draw, min_size=1):
    """Dense, sparse, extreme and patterned ids, with repeats."""
    limits = np.iinfo(draw(st.sampled_from(INTEGER_TYPES)))
    anywhere = st.integers(limits.min, limits.max) | st.sampled_from([limits.min, limits.max, 0])
    start = draw(anywhere)
    near = st.integers(max(limits.min, start - 70), min(limits.max, start + 70))
    patterned = st.integers(0, 100).map(lambda step: step << (limits.bits - 8))
    pool = draw(st.lists(draw(st.sampled_from([anywhere, near, patterned])), min_size=1, max_size=60))
    return draw(generators).choice(np.array(pool, limits.dtype), draw(st.integers(min_size, 200)))


def strided(engine, array):
    """The array where the backend computes, with a gap after each entry."""
    return None if array is None else engine.asarray(np.stack([array, array], axis=-1))[..., 0]


def placer(engine, rng):
    if rng.random() < 0.3:
        return lambda array: strided(engine, array)
    return lambda array: None if array is None else engine.asarray(array)


def skewed(rng, size, n_rows, dtype):
    return (size * rng.random(n_rows) ** 3).astype(dtype)


def maybe(rng, value):
    return value if rng.random() < 0.7 else None


def make_response(rng, n_rows, n_classes):
    values = skewed(rng, n_classes, n_rows, "int32") if n_classes else rng.normal(size=n_rows)
    return Response(values, maybe(rng, rng.choice([0, 0.3, 1, 7.5], n_rows)), n_classes)


def moved(response, place):
    return Response(place(response.values), place(response.weights), response.n_classes)


def entry(array, row, default=0):
    return default if array is None else array[row]


def row_sums(response, row):
    sums = np.zeros(1 + response.width)
    sums[0] = 1
    if response.n_classes:
        sums[1 + response.values[row]] = 1
    else:
        sums[1] = response.values[row]
    return sums * entry(response.weights, row, 1)


def make_sums(rng, size, n_folds, width):
    n = rng.choice([0, 0, 1, 2, 3, 64, 0.37, 1e-9, 1234.5, 1e17], (size, n_folds, 1))
    return np.concatenate([n, n * rng.random((size, n_folds, width))], axis=-1)


def check_factorize(engine, values, rows):
    codes, distinct = map(to_host, engine.factorize(values))
    assert codes.dtype == "int32"
    assert sorted(distinct.tolist()) == sorted(set(rows))
    assert codes.min() == FIRST
    assert distinct.take(codes - FIRST).tolist() == rows
    return distinct


def check_find(engine, index, known, values, rows):
    code_of = {value: code for code, value in enumerate(known, FIRST)}
    codes = index.find(values)
    assert isinstance(codes, engine.xp.ndarray)
    assert codes.dtype == "int32"
    assert codes.tolist() == [code_of.get(value, UNKNOWN) for value in rows]


@given(integer_keys(), generators)
def test_factorize_integers(engine, keys, rng):
    values = placer(engine, rng)(keys) if rng.random() < 0.7 else keys
    assert check_factorize(engine, values, keys.tolist()).dtype == "int64"


@given(st.lists(texts, min_size=1, max_size=30), st.booleans(), generators)
def test_factorize_and_find_strings(engine, pool, as_bytes, rng):
    pool = [text.encode() for text in pool] if as_bytes else pool
    type = pa.large_binary() if as_bytes else pa.large_string()
    rows = [pool[position] for position in rng.integers(len(pool), size=60)]
    assert check_factorize(engine, pa.array(rows, type)[7:], rows[7:]).type == type
    known = list(dict.fromkeys(pool[::2]))
    check_find(engine, engine.index(pa.array(known, type)), known, pa.array(rows, type)[3:], rows[3:])


@given(integer_keys(), integer_keys(min_size=0), generators)
def test_find_integers(engine, keys, others, rng):
    known = rng.permutation(np.unique(keys)).astype("int64")
    index, place = engine.index(engine.asarray(known)), placer(engine, rng)
    for values in (keys, others, known + 1, known - 1, known ^ (1 << 32)):
        check_find(engine, index, known.tolist(), place(values), values.tolist())


@pytest.mark.parametrize("step", [1, 3, 2**16, 2**32, -(2**44)])
def test_many_patterned_ids(engine, step):
    keys = skewed(np.random.default_rng(0), 20_000, 50_000, "int64") * step
    check_factorize(engine, engine.asarray(keys), keys.tolist())


def test_distinct_values_outlive_changes_to_the_input(engine):
    keys = engine.asarray(np.array([7, 10**12, -3]))
    _, distinct = engine.factorize(keys)
    keys[...] = 0
    assert sorted(distinct.tolist()) == [-3, 7, 10**12]


def test_find_from_many_threads(engine):
    known = np.arange(2000) * 10**9
    index = engine.index(known)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda start: to_host(index.find(known[start:])), range(12)))
    for start, codes in enumerate(found):
        assert_array_equal(codes, FIRST + np.arange(start, 2000))


def test_map_keeps_the_order(engine):
    assert engine.map(str, range(9)) == list("012345678")


@given(row_counts, st.sampled_from(["int32", "float64", "bool"]), generators)
def test_take(engine, n_rows, dtype, rng):
    table, codes = rng.integers(3, size=17).astype(dtype), skewed(rng, 17, n_rows, "int32")
    taken = engine.take(*map(placer(engine, rng), (table, codes)))
    assert taken.dtype == dtype
    assert taken.tolist() == [table[code] for code in codes]


def fold_of(rank, start, size, n_folds, seed):
    """The fold of the row that is number `rank` in a stratum that follows `start` rows."""
    width, salt = size // n_folds, scramble(seed + start)
    if rank >= width * n_folds:
        return (start + rank + seed) % n_folds
    line = rank // width
    column = (rank + (scramble(salt + line) * width >> 32)) % width
    return (line + (scramble(scramble(salt) + column) * n_folds >> 32)) % n_folds


@given(
    row_counts,
    st.sampled_from([None, 1, 2, 3, 7, 300]),
    fold_counts,
    st.integers(0, 2**32 - 1) | st.just(2**32 - 1),
    generators,
)
@example(0, 1, 5, 0, np.random.default_rng(0))
def test_assign_folds(engine, n_rows, n_strata, n_folds, seed, rng):
    strata = skewed(rng, n_strata or 1, n_rows, "int32")
    rows, seen, expected = strata.tolist(), Counter(), []
    for stratum in rows:
        start = int((strata < stratum).sum())
        expected.append(fold_of(seen[stratum], start, rows.count(stratum), n_folds, seed))
        seen[stratum] += 1
    given_strata = placer(engine, rng)(strata) if n_strata else None
    folds = engine.assign_folds(given_strata, n_strata or 1, n_rows, n_folds, seed).ids
    assert folds.dtype == "uint8"
    assert folds.tolist() == expected


@given(row_counts, table_shapes, generators)
def test_group_sums(engine, n_rows, shape, rng):
    size, n_folds, n_classes = shape
    codes = maybe(rng, size - 1 - skewed(rng, size, n_rows, "int32"))
    folds = maybe(rng, rng.integers(n_folds, size=n_rows, dtype="uint8"))
    response, place = make_response(rng, n_rows, n_classes), placer(engine, rng)
    expected = np.zeros((size, n_folds, 1 + response.width))
    for row in range(n_rows):
        expected[entry(codes, row), entry(folds, row)] += row_sums(response, row)
    sums = engine.group_sums(place(codes), size, place(folds), n_folds, moved(response, place))
    assert_allclose(to_host(sums), expected, atol=1e-11, rtol=1e-12, strict=True)


@pytest.mark.parametrize(("dtype", "n_classes"), [("uint8", 0), ("float64", 0), ("int32", 2)])
def test_compact_sums_hold_the_same_numbers(engine, dtype, n_classes):
    rng = np.random.default_rng(0)
    codes, folds, values = skewed(rng, 3, 200_000, "int32"), skewed(rng, 2, 200_000, "uint8"), rng.random(200_000)
    response = Response(engine.asarray((2 * values).astype(dtype)), None, n_classes)
    arguments = (engine.asarray(codes), 3, engine.asarray(folds), 2, response)
    assert_allclose(to_host(engine.group_sums(*arguments, True)), to_host(engine.group_sums(*arguments)), rtol=1e-12)


@pytest.mark.parametrize("size", [1, 50, 100_000])
def test_group_sums_lose_nothing_to_a_hot_key(engine, size):
    rng = np.random.default_rng(0)
    codes = np.where(rng.random(300_000) < 0.5, size // 2, rng.integers(size, size=300_000)).astype("int32")
    values = rng.integers(100, size=len(codes)).astype("float64")
    sums = to_host(engine.group_sums(engine.asarray(codes), size, None, 1, Response(engine.asarray(values))))
    assert_array_equal(sums[:, 0, 0], np.bincount(codes, minlength=size))
    assert_array_equal(sums[:, 0, 1], np.bincount(codes, values, minlength=size))


@given(row_counts, table_shapes, generators)
def test_group_squares(engine, n_rows, shape, rng):
    size, n_folds, _ = shape
    codes = maybe(rng, size - 1 - skewed(rng, size, n_rows, "int32"))
    folds = maybe(rng, rng.integers(n_folds, size=n_rows, dtype="uint8"))
    response, place = make_response(rng, n_rows, 0), placer(engine, rng)
    centres, expected = rng.normal(size=(size, n_folds)), np.zeros((size, n_folds))
    for row in range(n_rows):
        cell = entry(codes, row), entry(folds, row)
        expected[cell] += entry(response.weights, row, 1) * (response.values[row] - centres[cell]) ** 2
    squares = engine.group_squares(place(codes), place(folds), moved(response, place), place(centres))
    assert_allclose(to_host(squares), expected, rtol=1e-12)


@given(st.integers(1, 30), fold_counts, st.integers(1, 3), generators)
def test_sum_other_folds(engine, size, n_folds, width, rng):
    own = make_sums(rng, size, n_folds, width)  # A subtraction would lose the others beside 1e17.
    sums = engine.asarray(own.copy())
    totals = engine.sum_other_folds(sums)
    others = np.stack([np.delete(own, fold, axis=1).sum(axis=1) for fold in range(n_folds)], axis=1)
    assert_allclose(to_host(sums), others, rtol=1e-13, strict=True)
    assert_allclose(to_host(totals), own.sum(axis=1), rtol=1e-13, strict=True)


def size_bin(n):
    """32 bins for each doubling, from 2**-16."""
    fraction, exponent = math.frexp(n)
    steps = math.floor((2 * Fraction(fraction) - 1) * 32 + Fraction(1, 2))
    return min(max(32 * (exponent - 1 + 16) + steps, 0), SIZE_BINS - 1)


@given(st.integers(1, 60), st.integers(1, 6), st.integers(1, 3), generators)
def test_size_profile(engine, size, n_folds, width, rng):
    sums, centre = make_sums(rng, size, n_folds, width), 2 + rng.random((n_folds, width))
    expected = np.zeros((n_folds, SIZE_BINS, 2 + width))
    for key, fold in np.ndindex(size, n_folds):
        if (n := sums[key, fold, 0]) > 0:
            expected[fold, size_bin(n)] += [1, n, *(sums[key, fold, 1:] - n * centre[fold]) ** 2 / n]
    profile = engine.size_profile(*map(placer(engine, rng), (sums, centre)))
    assert_allclose(to_host(profile), expected, rtol=1e-12, strict=True)


@given(row_counts, fold_counts, st.integers(1, 3), st.sampled_from(["float32", "float64"]), generators)
def test_smoothed_means(engine, n_rows, n_folds, width, dtype, rng):
    size = int(rng.integers(1, 30))
    cells, prior_by_row = maybe(rng, skewed(rng, size, n_rows, "int32")), bool(rng.random() < 0.3)
    folds = rng.integers(n_folds, size=n_rows, dtype="uint8") if n_folds > 1 else None
    sums = make_sums(rng, n_rows if cells is None else size, rng.choice([1, n_folds]), width)
    prior = rng.random((n_rows if prior_by_row else n_folds, width))
    strength = rng.choice([0, 0.5, 10], (n_folds, width))
    expected = np.empty((width, n_rows))
    for row in range(n_rows):
        fold = entry(folds, row)
        n, *totals = sums[entry(cells, row, row), fold if sums.shape[1] > 1 else 0]
        own_prior = prior[row if prior_by_row else fold]
        expected[:, row] = (totals + strength[fold] * own_prior) / (n + strength[fold]) if n else own_prior
    place, out = placer(engine, rng), engine.xp.full((width, n_rows), -1, dtype=dtype)
    engine.smooth(Smoothing(*map(place, (sums, cells, folds, prior)), prior_by_row, place(strength)), out)
    assert_allclose(to_host(out), expected, rtol=4 * np.finfo(dtype).eps)


@given(st.integers(1, 70), st.sampled_from([1, 4, 300, 70_000]), st.integers(0, 3), generators)
def test_running_sums(engine, n_rows, size, n_classes, rng):
    codes = maybe(rng, rng.choice(rng.integers(size, size=4, dtype="int32"), n_rows))
    response, place = make_response(rng, n_rows, n_classes), placer(engine, rng)
    times = np.sort(rng.integers(20, size=n_rows)) / 4
    usable = maybe(rng, times.searchsorted(times - rng.choice([0, 0.5])).astype("int64"))
    decays = rng.random() < 0.5
    expected = np.zeros((n_rows, 1 + response.width))
    for row in range(n_rows):
        for earlier in range(entry(usable, row, row)):
            if entry(codes, earlier) == entry(codes, row):
                age = times[row] - times[earlier] if decays else 0
                expected[row] += row_sums(response, earlier) * 0.5**age
    decay = Decay(place(times), place(times)) if decays else None
    sums = engine.running_sums(Window(place(codes), size, place(usable), decay), moved(response, place))
    assert_allclose(to_host(sums), expected, atol=1e-11, rtol=1e-12, strict=True)
