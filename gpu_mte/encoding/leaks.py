"""Two roads by which a row's own target could reach its features: copied rows, and `transform` of the training rows.

Rows that are equal in every column but row ids are *twins*. Twins are *copies*, as after oversampling, if

1. the table has two or more columns and many distinct rows,
2. there are far more twins than independent columns would give, and
3. twins differ in their target far less often than distinct rows that share one column, or all but one.

This is judged on a random sample. A pair of twins is in a sample of m of n rows with probability (m / n)**2. So if a
share r of the rows are copies, a sample of c * sqrt(n) rows holds about c**2 * r pairs, whatever n is.
"""

import math
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtr

from gpu_mte.arrays import Array, is_array, is_dask, is_instance, take, to_host
from gpu_mte.backends import Backend, Response
from gpu_mte.data.column import FLOAT, INTEGER, Column
from gpu_mte.data.frames import Frame, read_column
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.schema import Schema
from gpu_mte.errors import DataWarning, warn

SCREENING, DECIDING = 12, 128
"""c for the sample that every fit reads, and for the one that is read if the first leaves copies possible."""
FEWEST_ROWS, _FEWEST_TWINS = 50, 3
MOST_ROWS_PER_DISTINCT, MOST_ALONE = 20, 0.05
"""With more repeats, or a smaller share of lone rows, new rows will be repeats too, and are worth learning."""
MOST_DISAGREEMENT = 0.25
"""Of twins, as a share of that of distinct rows. It leaves room for honest twins among the copies."""
SIGNIFICANCE = 1e-3

FEWEST_ROWS_REFUSED, MOST_OWN_SHARE = 1000, 0.1
"""`transform` refuses its training rows from this many on, if own targets make up this share of some key's values."""
_SEED = 0x5EED_C0B1
"""Not one that users pick: rows that they drew with the same seed would avoid or fill the sample."""
_ROWS_REMEMBERED, _OTHER_COLUMNS_REMEMBERED = 64, 8


class Copies(NamedTuple):
    first: Array
    """For each row, the number of the first of its twins."""
    is_first: Array
    is_copy: Array
    """Whether an earlier twin has the same targets too."""


def find_copies(
    frame: Frame,
    names: Sequence[Hashable],
    extra: Column | None,
    responses: Sequence[Response],
    backend: Backend,
    unused: Collection[Hashable] = (),
) -> Copies | None:
    """None unless the rows hold copies. Twins are equal in the columns `names` and in `extra`, their time or group."""
    if frame.n_rows < FEWEST_ROWS:
        return None
    root = math.isqrt(frame.n_rows)
    judge = partial(judge_sample, frame, names, extra, responses, n_all=frame.n_rows, unused=unused)
    if judge(SCREENING * root) is False or not judge(max(DECIDING * root, 2**14)):
        return None
    xp, numbers = backend.xp, backend.xp.arange(frame.n_rows)
    columns = _columns(lambda name: frame.column(name, backend), names)
    first = _first_equal_rows(columns if extra is None else chain([extra], columns), backend)
    sizes = xp.bincount(first)
    n_of_size = to_host(xp.bincount(sizes[sizes > 0]))
    if len(n_of_size) < 3 or _would_recur(n_of_size):
        return None
    labels = [own.values if own.weights is None else xp.where(own.weights > 0, own.values, xp.inf) for own in responses]
    with_targets = [Column("", INTEGER, first), *(Column("", FLOAT, values.astype("float64")) for values in labels)]
    return Copies(first, first == numbers, _first_equal_rows(with_targets, backend) != numbers)


def judge_sample(
    frame: Frame,
    names: Sequence[Hashable],
    extra: Column | None,
    responses: Sequence[Response],
    size: int,
    n_all: int,
    unused: Collection[Hashable] = (),
) -> bool | None:
    """Whether `size` of the frame's rows show copies, or None if they cannot tell. It stands for `n_all` rows."""
    rows, shuffle = _random_rows(frame.n_rows, size)
    labels, is_labelled = _labels(responses, rows)
    if _n_repeats(labels) < _FEWEST_TWINS:  # Copies share their target.
        return False
    columns = _columns(frame.sample(rows), _widest_first(frame, names) if frame.place == "host" else names)
    columns = (column for column in columns if not _is_row_id(column, n_all, column.name in unused))
    hashes, so_far = [], labels.copy()
    for number, column in enumerate(columns if extra is None else chain([extra.take(rows)], columns), 1):
        hashes.append(_hash(column, number))
        so_far += hashes[-1]
        if number in (2, 3, 4, 6, 8, 16, 64) and _n_repeats(so_far) < _FEWEST_TWINS:  # Most fits end here.
            return False
    if len(hashes) < 2 or _n_repeats(so_far) < _FEWEST_TWINS:
        return False
    if not _has_more_twins_than_chance(shuffled := np.array(hashes).take(shuffle, axis=1)):
        return False
    return _twins_agree(shuffled[:, is_labelled[shuffle]], labels[shuffle][is_labelled[shuffle]], len(rows) / n_all)


def _widest_first(frame: Frame, names: Sequence[Hashable]) -> list[Hashable]:
    """Longer texts and wider integers tend to have more values, and so tell the rows apart sooner."""
    widths = {name: getattr(frame.native_column(at), "nbytes", 0) for at, name in enumerate(frame.names)}
    return sorted(names, key=lambda name: -widths[name])


def _is_row_id(sample: Column, n_rows: int, is_unused: bool) -> bool:
    """A row number, or an id that the encoder does not use. Given out after the copying, it would hide every copy."""
    is_integer = sample.type == INTEGER and sample.indices is None
    is_dense = is_integer and n_rows / 2 < int(sample.values.max()) - int(sample.values.min()) < 2 * n_rows
    may_be = is_dense or (is_unused and (is_integer or sample.type.name in ("text", "uuid")))
    return may_be and not _n_repeats(_hash(sample, 0))


def _would_recur(n_of_size: Array) -> bool:
    """Whether the twins look like independent draws of few distinct rows, given how many sets of each size there are.

    Hardly any row is then alone, so new rows will be repeats too (Good and Turing), and the sizes vary as a Poisson
    count does. A table that was repeated whole has no lone rows either, but has even sizes.
    """
    sizes = np.arange(len(n_of_size))
    mean = np.average(sizes, weights=n_of_size)
    is_uneven = np.average((sizes - mean) ** 2, weights=n_of_size) > 0.6 * (mean - 1)
    are_few_alone = n_of_size[1] < MOST_ALONE * (sizes @ n_of_size)
    has_no_common_factor = np.gcd.reduce(sizes[n_of_size > 0]) == 1
    return bool(mean > MOST_ROWS_PER_DISTINCT or (are_few_alone and is_uneven and has_no_common_factor))


def warn_of_copies(n_copies: int) -> None:
    if n_copies:
        warn(
            f"{n_copies:,} rows are copies of others, target and all, as after oversampling or a join. Each is counted "
            "once and kept in its original's fold. Copies in different batches or partitions cannot be matched, so "
            "there oversample after encoding. If these are separate observations, set copies='keep'.",
            DataWarning,
        )


@lru_cache(maxsize=8)
def _random_rows(n_rows: int, size: int) -> tuple[Array, Array]:
    """About `size` row numbers in rising order, and a shuffle of them. The generator's stream never changes."""
    random = np.random.RandomState(_SEED)
    rows = np.arange(n_rows) if n_rows <= 2 * size else np.unique(random.randint(n_rows, size=size))
    return rows, random.permutation(len(rows))


def _columns(read: Callable[[Hashable], Any], names: Sequence[Hashable]) -> Iterator[Column]:
    for name in names:
        with suppress(ValueError):  # A column that is not encoded may hold anything, such as lists.
            yield read_column(read(name), name)


def _hash(column: Column, number: int) -> Array:
    """An int64 for each row. The sum over all columns tells distinct rows apart."""
    values = to_host(column.values if column.indices is None else column.indices)
    if not is_array(values):
        values = values.dictionary_encode().indices.to_numpy()
    words = (values.astype("float64") + 0.0).view("int64") if values.dtype.kind == "f" else values.astype("int64")
    words ^= words >> 32 & 0xFFFFFFFF  # The low bits of a round float are all zero.
    if column.missing is not None:
        words[to_host(column.missing)] = -(3**39)
    words *= pow(0x9E3779B97F4A7C15, number + 1, 2**63)
    return words


def _n_repeats(hashes: Array) -> int:
    """The rows that equal an earlier one."""
    ordered = np.sort(hashes)
    return int(np.count_nonzero(ordered[1:] == ordered[:-1]))


def _has_more_twins_than_chance(hashes: Array) -> bool:
    """Shifting each column by another number of rows makes them independent."""
    shifted = sum(np.roll(column, number) for number, column in enumerate(hashes))
    sizes, by_chance = (np.unique(rows, return_counts=True)[1] for rows in (hashes.sum(axis=0), shifted))
    # Of the rows that repeat an earlier one, and of the pairs of equal rows.
    found, chance = (np.array([(own - 1).sum(), own @ (own - 1) / 2]) for own in (sizes, by_chance))
    return bool(sizes.mean() <= MOST_ROWS_PER_DISTINCT and (found > 1.5 * chance + 2 * np.sqrt(chance)).any())


def _labels(responses: Sequence[Response], rows: Array) -> tuple[Array, Array]:
    """A hash of the targets of these rows, and whether any counts."""
    labels, is_labelled = np.zeros(len(rows), dtype="int64"), np.zeros(len(rows), dtype=bool)
    for number, (values, weights, _) in enumerate(responses):
        counts = np.ones(len(rows), dtype=bool) if weights is None else to_host(take(weights, rows)) > 0
        labels += _hash(Column("", FLOAT, to_host(take(values, rows)), ~counts), number)
        is_labelled |= counts
    return labels, is_labelled


def _twins_agree(hashes: Array, labels: Array, sampled_share: float) -> bool | None:
    """Whether twins share their target far more often than their keys explain. None if there are too few to tell."""
    rows = hashes.sum(axis=0)
    _, distinct, group, sizes = np.unique(rows, return_index=True, return_inverse=True, return_counts=True)
    last_label, has_twin = labels[distinct], sizes > 1
    last_label[group] = labels
    n_pairs, n_differing = int(has_twin.sum()), int((last_label != labels[distinct]).sum())

    def compare(key: Array) -> tuple[int, int]:
        """Pairs each row that has a twin with a distinct row of the same key: how many differ, of how many."""
        by_key = key[distinct].argsort(kind="stable")
        own, other = distinct[by_key[:-1]], distinct[by_key[1:]]
        is_pair = has_twin[by_key[:-1]] & (key[own] == key[other])
        return int((is_pair & (labels[own] != labels[other])).sum()), int(is_pair.sum())

    differing, compared = compare(np.zeros_like(rows))
    unrelated = expected = differing / max(compared, 1)
    if n_differing >= 5 and n_differing > 2 * MOST_DISAGREEMENT * unrelated * n_pairs:
        return False
    for differing, compared in map(compare, chain(hashes, (rows - column for column in hashes))):
        if compared > 0.1 * sampled_share * n_pairs and bdtr(differing, compared, unrelated) < SIGNIFICANCE:
            expected = min(expected, differing / compared)
    is_far_less = n_differing < MOST_DISAGREEMENT * expected * n_pairs
    return True if is_far_less and bdtr(n_differing, n_pairs, expected) < SIGNIFICANCE else None


def _first_equal_rows(columns: Iterable[Column], backend: Backend) -> Array:
    """For each row, the number of the first that equals it in all columns but row ids. Exact, unlike the hashes."""
    learned = (Vocabulary.learn(column, backend) for column in columns)
    repeating = ((own, codes) for own, codes in learned if len(own) < len(codes))
    vocabulary, codes = next(repeating)
    for own, own_codes in repeating:
        codes, pairs = backend.factorize_pairs(codes, own_codes, vocabulary.size, own.size)
        vocabulary = Vocabulary(INTEGER, pairs)
    _, first, inverse = backend.xp.unique(codes, return_index=True, return_inverse=True)
    return first[inverse]


@dataclass(frozen=True)
class TrainingRows:
    """Enough of X to know it again: the values in a few of its rows or, where it is lazy, which query it is."""

    n_rows: int | None
    samples: dict[Hashable, Any]
    """Of each column, left unread until a frame of the same length comes."""
    query: str | weakref.ref[Any] | None = None
    """Dask names a collection by its contents. Any other query is known only as the same object."""

    @classmethod
    def of(cls, X: Any, frame: Frame | None, schema: Schema) -> "TrainingRows":
        """Columns that are not encoded, such as a date, can tell new rows from old ones with the same keys."""
        if frame is None:
            return cls(None, {}, X._name if is_dask(X) else weakref.ref(X))
        used = {*schema.read_columns, *schema.side_columns}
        others = [name for name in schema.names if name not in used]
        samples = dict(_samples(frame, schema, [*schema.read_columns, *others[:_OTHER_COLUMNS_REMEMBERED]]))
        return cls(frame.n_rows, samples, weakref.ref(X) if is_instance(X, "polars", "LazyFrame") else None)

    def are(self, X: Any, frame: Frame | None, schema: Schema) -> bool:
        if frame is None:
            return self.query() is X if callable(self.query) else is_dask(X) and self.query == X._name
        if frame.n_rows != self.n_rows:
            return False
        pairs = ((own, self.samples[name]) for name, own in _samples(frame, schema, list(self.samples)))
        are_equal = (_values(own) == _values(known) for own, known in pairs)
        return next(are_equal, False) and all(are_equal)


def _samples(frame: Frame, schema: Schema, names: Sequence[Hashable]) -> Iterator[tuple[Hashable, Any]]:
    """Of those of these training columns that the frame has."""
    by_name = schema.has_names and frame.has_names
    renamed = {name: name for name in names if name in frame} if by_name else schema.by_position(frame)
    take_rows = frame.sample(_random_rows(frame.n_rows, _ROWS_REMEMBERED)[0])
    for name in names:
        with suppress(KeyError, ValueError):  # The frame lacks it, or has several of that name.
            yield name, take_rows(renamed[name])


def _values(sample: Any) -> list[Any] | None:
    with suppress(ValueError):  # A column that is not encoded may hold anything, such as lists.
        return read_column(sample, "").to_list()
    return None
