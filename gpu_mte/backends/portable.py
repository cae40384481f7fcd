"""The numeric primitives in plain array operations, for NumPy and CuPy alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, cast

import pyarrow as pa

from gpu_mte.arrays import Array, Values, is_cupy, namespace, to_host
from gpu_mte.backends import pooling, quantiles, smoothing
from gpu_mte.backends.dealing import deal
from gpu_mte.backends.likelihood import maximise_likelihood
from gpu_mte.backends.protocol import (
    SIZE_BIN_SHIFT,
    SIZE_BIN_ZERO,
    SIZE_BINS,
    Backend,
    Deal,
    Decay,
    Item,
    Parent,
    Response,
    Result,
    Smoothing,
    Window,
)


@dataclass(frozen=True)
class DealtFolds:
    """The `Deal` of folds that are known already."""

    ids: Array
    n_folds: int
    backend: Backend

    def sums(self, codes: Array | None, size: int, response: Response) -> Array:
        if codes is None:
            return self.backend.group_sums(None, size, self.ids, self.n_folds, response)
        return self.backend.compact_sums(codes, size, self.ids, self.n_folds, response)


def parents_prior(parents: Sequence[Parent]) -> Array:
    """(width, rows): the average of each row's known parents, or of all if none is known."""
    first, *others = parents
    if not others:
        return first.values
    total = first.values + others[0].values
    n_known = first.is_known.astype("uint8" if len(parents) < 256 else "int32") + others[0].is_known
    for parent in others[1:]:
        total += parent.values
        n_known += parent.is_known
    total /= len(parents)
    xp = namespace(total)
    partly = xp.flatnonzero(((n_known > 0) & (n_known < len(parents))).any(axis=0))
    known_total = sum(xp.where(parent.is_known[:, partly], parent.values[:, partly], 0.0) for parent in parents)
    total[:, partly] = xp.where(
        n_known[:, partly] > 0, known_total / xp.maximum(n_known[:, partly], 1), total[:, partly]
    )
    return total


def arrow_strings(objects: Array) -> Values | None:
    """`Backend.read_strings`, for objects of which some are strings."""
    try:
        text = pa.array(objects, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, UnicodeEncodeError):
        return None
    return text if text.type == pa.string() else None  # Bytes among the text would have made it binary.


def pair_words(left: Array, right: Array, right_size: int) -> Array:
    words = left.astype("int64")
    words *= right_size
    words += right
    return words


class PortableBackend:
    """See `Backend` for each method's contract. A subclass sets `xp`, and adds the handling of keys and sums."""

    xp: Any

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return [function(item) for item in items]

    def read_strings(self, objects: Array) -> Values | None:
        return arrow_strings(objects)

    def factorize_pairs(self, left: Array, right: Array, left_size: int, right_size: int) -> tuple[Array, Array]:
        return cast(Backend, self).factorize(pair_words(left, right, right_size))

    def class_numbers(self, values: Array) -> tuple[Array, int] | None:
        return None

    def delegate(self, work: Callable[[Any], Result]) -> Result:
        return work(self)

    def take(self, table: Array, codes: Array) -> Array:
        return table.take(codes)

    def assign_folds(self, strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int) -> Array:
        xp = self.xp
        positions = xp.arange(n_rows, dtype="int64")
        if strata is None:
            return deal(positions, 0, n_rows, n_folds, seed).astype("uint8")
        order = self._stable_order(strata, n_strata)
        sizes = xp.bincount(strata, minlength=n_strata)
        ordered = strata[order]
        starts = (sizes.cumsum() - sizes)[ordered]
        folds = xp.empty(n_rows, dtype="uint8")
        folds[order] = deal(positions - starts, starts, sizes[ordered], n_folds, seed).astype("uint8")
        return folds

    def deal(self, strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int) -> Deal:
        return DealtFolds(self.assign_folds(strata, n_strata, n_rows, n_folds, seed), n_folds, cast(Backend, self))

    def group_squares(self, codes: Array | None, folds: Array | None, response: Response, centres: Array) -> Array:
        cells = self._cells(codes, folds, centres.shape[1], len(response.values))
        squares = (response.values - centres.reshape(-1).take(cells)) ** 2
        if response.weights is not None:
            squares *= response.weights
        return self.xp.bincount(cells, squares, centres.size).reshape(centres.shape)

    def sum_other_folds(self, sums: Array) -> Array:
        size, n_folds, n_channels = sums.shape
        totals = self.xp.empty((size, n_channels))
        # Small blocks stay in cache, and with the fold axis first each addition is contiguous.
        for start in range(0, size, 4096):
            block = sums[start : start + 4096].transpose(1, 0, 2)
            own = block.copy()
            others = self.xp.zeros_like(own)
            for fold in range(1, n_folds):
                others[fold] = others[fold - 1] + own[fold - 1]
            for fold in range(n_folds - 2, -1, -1):
                others[fold] += own[fold + 1]
                own[fold] += own[fold + 1]
            totals[start : start + 4096] = own[0]
            for channel in range(n_channels):
                block[..., channel] = others[..., channel]
        return totals

    def pool_other_folds(self, sums: Array, spread: Array) -> Array:
        return pooling.pool_other_folds(sums, spread, self.xp)

    def size_profile(self, sums: Array, centre: Array) -> Array:
        xp = self.xp
        n_folds, width = centre.shape
        n = xp.ascontiguousarray(sums[..., 0])
        bins = ((n.view("int64") + (1 << SIZE_BIN_SHIFT - 1)) >> SIZE_BIN_SHIFT) - SIZE_BIN_ZERO
        bins = (bins.clip(0, SIZE_BINS - 1) + xp.arange(n_folds) * SIZE_BINS).reshape(-1)
        divisor = xp.where(n > 0, n, 1.0)
        terms = [n / divisor, n]
        terms += [(sums[..., 1 + k] - n * centre[:, k]) ** 2 / divisor for k in range(width)]
        profile = [xp.bincount(bins, term.reshape(-1), n_folds * SIZE_BINS) for term in terms]
        return xp.stack(profile, axis=-1).reshape(n_folds, SIZE_BINS, 2 + width)

    def sum_others_and_profile(self, sums: Array, centre: Array) -> tuple[Array, Array]:
        return self.sum_other_folds(sums), self.size_profile(sums, centre)

    def likeliest_strength(self, profile: Array, squares: Array) -> Array:
        return self.xp.asarray(maximise_likelihood(to_host(profile), to_host(squares)))

    def smoothed_means(
        self,
        sums: Array,
        cells: Array | None,
        folds: Array | None,
        prior: Array,
        prior_by_row: bool,
        strength: Array,
        out: Array,
    ) -> None:
        self.smoothed_moments(Smoothing(sums, cells, folds, prior, prior_by_row, strength), out)

    def smoothed_moments(self, request: Smoothing, out: Array) -> None:
        out[...] = smoothing.smoothed_moments(request, self.xp)

    def means_toward_parents(
        self,
        sums: Array,
        cells: Array | None,
        folds: Array | None,
        parents: Sequence[Parent],
        strength: Array,
        out: Array,
    ) -> None:
        self.smoothed_means(sums, cells, folds, parents_prior(parents).T, True, strength, out)

    def running_sums(
        self,
        codes: Array | None,
        size: int,
        response: Response,
        usable: Array | None,
        decay: Decay | None,
        readers: Array | None = None,
    ) -> Array:
        xp, n_rows = self.xp, len(response.values)
        order, groups, reading, last, found = self._runs(codes, size, n_rows, usable, readers)
        carried = xp.zeros(n_rows)
        carried[1:] = groups[1:] == groups[:-1]
        if decay is not None:
            added = decay.added[order]
            carried[1:] *= xp.exp2(-xp.abs(added[1:] - added[:-1]))
        inclusive = self._scan(carried[:, None], self._row_sums(response.take(order)))
        scale = found.astype("float64")
        if decay is not None:
            scale *= xp.exp2(-xp.abs(decay.read[reading] - added[last]))
        sums = xp.empty_like(inclusive)
        sums[reading] = inclusive.take(last, axis=0) * scale[:, None]
        return sums

    def running_quantiles(
        self, window: Window, after: Array | None, response: Response, levels: Sequence[float]
    ) -> Array:
        return quantiles.running_quantiles(window, after, response, levels, cast(Backend, self))

    def past(self, ticks: Array, delay: int) -> Any:
        return None

    def sweeps(self, rates: Sequence[float], labels: Sequence[Response], n_keys: int) -> Any:
        return None

    def effect_sums(
        self, slots: Array, numbers: Array, weights: Array | None, folds: Array | None, table: Array, intercepts: Array
    ) -> Array:
        """Adds in the order of the rows, as the compiled loop does: a solver would magnify any other rounding."""
        xp, first_slope = self.xp, table.shape[-1] - len(numbers)
        sums = xp.zeros(table.shape)
        n_block_rows = 2**22 if is_cupy(table) else 2**15

        def sweep(model: int) -> None:
            for start in range(0, slots.shape[1], n_block_rows):
                rows = slice(start, start + n_block_rows)
                own_slots, own_numbers = slots[:, rows].astype("int64"), numbers[:, rows]
                counted = 1.0 if weights is None else weights[rows]
                counted = counted if folds is None else counted * (folds[rows] != model)
                for effects, intercept, out in zip(table[model], intercepts[model], sums[model], strict=True):
                    fitted = xp.zeros(own_slots.shape[1]) + intercept
                    for term in own_slots:
                        fitted += effects.take(term)
                    for slope, values in zip(effects[first_slope:], own_numbers, strict=True):
                        fitted += slope * values
                    fitted *= counted
                    for term in own_slots:
                        xp.add.at(out, term, fitted)
                    if len(numbers):
                        products = own_numbers * fitted
                        products[:, 0] += out[first_slope:]
                        out[first_slope:] = products.cumsum(axis=1)[:, -1]

        self.map(sweep, range(len(table)))
        return sums

    def linked_sums(self, table: Array, sources: Array, targets: Array, factors: Array, size: int) -> Array:
        lanes = table.reshape(-1, table.shape[-1])
        sums = self.xp.zeros((len(lanes), size))
        for lane, out in zip(lanes, sums, strict=True):
            self.xp.add.at(out, targets, lane.take(sources) * factors)
        return sums.reshape(*table.shape[:-1], size)

    def group_minima(self, codes: Array | None, size: int, folds: Array | None, n_folds: int, values: Array) -> Array:
        minima = self.xp.full(size * n_folds, float("inf"))
        self.xp.minimum.at(minima, self._cells(codes, folds, n_folds, len(values)), values)
        return minima.reshape(size, n_folds)

    def running_minima(
        self, codes: Array | None, size: int, values: Array, usable: Array | None, readers: Array | None = None
    ) -> Array:
        if codes is None and usable is None and not is_cupy(values):  # CuPy has no `accumulate` for this.
            return self.xp.concatenate([[float("inf")], self.xp.minimum.accumulate(values)[:-1]])[: len(values)]
        order, groups, reading, last, found = self._runs(codes, size, len(values), usable, readers)
        minima = self.xp.empty(len(values))
        minima[reading] = self.xp.where(found, self._scan_minima(groups, values[order])[last], float("inf"))
        return minima

    def _runs(
        self, codes: Array | None, size: int, n_rows: int, usable: Array | None, readers: Array | None
    ) -> tuple[Array, ...]:
        """The rows in order of code, and those codes. The readers likewise, the place in that first order of the
        last row that each may use, and whether there is one.
        """
        xp, positions = self.xp, self.xp.arange(n_rows, dtype="int64")
        order = reading = positions if codes is None else self._stable_order(codes, size)
        groups = own_groups = xp.zeros(n_rows, dtype="int64") if codes is None else codes[order].astype("int64")
        if readers is not None and readers is not codes:
            reading = self._stable_order(readers, size)
            own_groups = readers[reading].astype("int64")
        last = positions - 1
        if usable is not None or reading is not order:
            n_usable = reading if usable is None else usable[reading]
            last = xp.searchsorted((groups << 32) + order, (own_groups << 32) + n_usable) - 1
        return order, groups, reading, last, (last >= 0) & (groups[last] == own_groups)

    def _scan_minima(self, groups: Array, values: Array) -> Array:
        """The least value so far within each run of one group, by halving."""
        if len(values) < 2:
            return values

        def joined(earlier: slice, later: slice, values: Array) -> Array:
            least = self.xp.minimum(values[earlier], values[later])
            return self.xp.where(groups[earlier] == groups[later], least, values[later])

        odd, result = slice(1, None, 2), values.copy()
        result[odd] = self._scan_minima(groups[odd], joined(slice(0, -1, 2), odd, values))
        result[2::2] = joined(slice(1, -1, 2), slice(2, None, 2), result)
        return result

    def _scan(self, carried: Array, terms: Array) -> Array:
        """Solve `s[i] = carried[i] * s[i - 1] + terms[i]` by halving. Groups never mix, even in rounding."""
        if len(terms) < 2:
            return terms
        odd, before_odd = slice(1, None, 2), slice(0, -1, 2)
        result = terms.copy()
        result[odd] = self._scan(carried[odd] * carried[before_odd], carried[odd] * terms[before_odd] + terms[odd])
        result[2::2] += carried[2::2] * result[1:-1:2]
        return result

    def _row_sums(self, response: Response) -> Array:
        xp = self.xp
        sums = xp.ones((len(response.values), 1 + response.width))
        values = response.values[:, None]
        sums[:, 1:] = values == xp.arange(response.n_classes) if response.n_classes else values
        return sums if response.weights is None else sums * response.weights[:, None]

    def _cells(self, codes: Array | None, folds: Array | None, n_folds: int, n_rows: int) -> Array:
        cells = self.xp.zeros(n_rows, dtype="int64") if codes is None else codes.astype("int64")
        if n_folds > 1:
            cells *= n_folds
        if folds is not None:
            cells += folds
        return cells

    def _stable_order(self, codes: Array, size: int) -> Array:
        if size <= 2**16:  # NumPy sorts narrow integers by radix.
            return self.xp.argsort(codes.astype("uint8" if size <= 2**8 else "uint16"), kind="stable")
        tagged = (codes.astype("int64") << 32) + self.xp.arange(len(codes), dtype="int64")
        tagged.sort()
        return tagged & 0xFFFFFFFF

    def count_matrix(self, *arguments: Any) -> Any:
        return self._counter().matrix(*arguments)

    def add_to_matrix(self, *arguments: Any) -> Any:
        return self._counter().add_pairs(*arguments)

    def count_margins(self, *arguments: Any) -> Any:
        return self._counter().margins(*arguments)

    def count_columns(self, *arguments: Any) -> Any:
        return self._counter().column_totals(*arguments)

    def count_cells(self, *arguments: Any) -> Any:
        return self._counter().cells(*arguments)

    def sort_integers(self, keys: Array) -> Array:
        keys.sort()
        return keys

    def _counter(self) -> Any:
        return import_module("gpu_mte.backends.counters").label_counter(self)
