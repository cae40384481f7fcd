"""The sweeps of a joint model. A lane is one column of one model; eight fill a cache line and move as a vector."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from gpu_mte.arrays import Array
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numba.jit import AHEAD, frozen, kernel, prefetch
from gpu_mte.backends.threads import split
from gpu_mte.backends.types import JointRows

LANES = 8
TILE_ROWS = 256


def effect_sums(backend: Backend, rows: JointRows, table: Array, intercepts: Array) -> Array:
    slots, numbers, weights, folds = rows
    n_models, n_columns, n_slots = table.shape
    lanes, starts = frozen(table).reshape(-1, n_slots), intercepts.reshape(-1, 1)
    # 0 where a lane skips a fold. Without folds, all rows are put in one that no lane skips.
    is_used = (np.arange(n_models).repeat(n_columns)[:, None] != np.arange(n_models + 1)).astype("float64")
    folds = np.full(slots.shape[1], n_models, "uint8") if folds is None else folds
    arrays, out = [frozen(array) for array in (slots, numbers, weights, folds)], np.empty(lanes.shape)

    def sweep(group: slice) -> None:
        sums = _aligned_zeros(n_slots)
        interleaved = [_interleave(part[group]) for part in (lanes, starts, is_used)]
        _sweep(*arrays, *interleaved, sums, _aligned_zeros(TILE_ROWS))
        _part_lanes(sums, out[group])

    backend.threads.map(sweep, _lane_groups(len(lanes)))
    return out.reshape(table.shape)


def linked_sums(backend: Backend, table: Array, sources: Array, targets: Array, factors: Array, size: int) -> Array:
    lanes = frozen(table).reshape(-1, table.shape[-1])
    out = np.empty((len(lanes), size))

    def add_up(group: slice) -> None:
        sums = _aligned_zeros(size)
        _follow_links(_interleave(lanes[group]), frozen(sources), frozen(targets), frozen(factors), sums)
        _part_lanes(sums, out[group])

    backend.threads.map(add_up, _lane_groups(len(lanes)))
    return out.reshape(*table.shape[:-1], size)


def _lane_groups(n_lanes: int) -> list[slice]:
    return [slice(*ends) for ends in split(n_lanes, -(-n_lanes // LANES))]


def _aligned_zeros(n_slots: int) -> Array:
    """Flat, with each slot's lanes on one cache line."""
    memory = np.zeros((n_slots + 1) * LANES)
    skipped = -memory.ctypes.data // 8 % LANES
    return memory[skipped : skipped + n_slots * LANES]


def _interleave(lanes: Array) -> Array:
    table = _aligned_zeros(lanes.shape[1])
    _join_lanes(frozen(lanes), table)
    return table


def _lane_operation(instruction: str) -> Any:
    """`target[slot to] op= factor * source[slot at]` on all lanes. Numba does not make vectors of so short a loop."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.DoubleType(), LANES)

        def address(argument: int) -> Any:
            data = context.make_array(signature.args[argument])(context, builder, arguments[argument]).data
            slot = context.cast(builder, arguments[argument + 1], signature.args[argument + 1], numba.intp)
            return builder.gep(builder.bitcast(data, vector.as_pointer()), [slot])

        factors = ir.Constant(vector, ir.Undefined)
        for lane in range(LANES):
            factors = builder.insert_element(factors, arguments[4], ir.IntType(32)(lane))
        scaled = builder.fmul(builder.load(address(2), align=8), factors)
        builder.store(getattr(builder, instruction)(builder.load(address(0), align=8), scaled), address(0), align=8)
        return context.get_dummy_value()

    def declare(typing_context: Any, target: Any, to: Any, source: Any, at: Any, factor: Any) -> Any:
        return numba.void(target, to, source, at, numba.float64), generate

    return intrinsic(declare)


add_lanes, multiply_lanes = _lane_operation("fadd"), _lane_operation("fmul")


@kernel
def _sweep(
    slots: Array, numbers: Array, weights: Array, folds: Array, table: Array, intercepts: Array, is_used: Array,
    sums: Array, fitted: Array,
) -> None:  # fmt: skip
    # Term by term over a tile of rows, so that no addition waits for the one before.
    first_slope, last = len(table) // LANES - len(numbers), np.uint64(len(folds) - 1)
    for start in range(0, len(folds), TILE_ROWS):
        first, n_rows = np.uint64(start), np.uint64(min(TILE_ROWS, len(folds) - start))
        for entry in range(len(fitted)):
            fitted[entry] = 0
        for i in range(n_rows):
            add_lanes(fitted, i, intercepts, 0, 1.0)
        for term in range(len(slots)):
            for i in range(n_rows):
                prefetch(table, np.int64(slots[term, min(first + i + np.uint64(AHEAD), last)]) * LANES)
                prefetch(sums, np.int64(slots[term, first + i]) * LANES)
                add_lanes(fitted, i, table, slots[term, first + i], 1.0)
        for column in range(len(numbers)):
            for i in range(n_rows):
                add_lanes(fitted, i, table, first_slope + column, numbers[column, first + i])
        for i in range(n_rows):
            multiply_lanes(fitted, i, is_used, folds[first + i], 1.0 if weights is None else weights[first + i])
        for term in range(len(slots)):
            for i in range(n_rows):
                add_lanes(sums, slots[term, first + i], fitted, i, 1.0)
        for column in range(len(numbers)):
            for i in range(n_rows):
                add_lanes(sums, first_slope + column, fitted, i, numbers[column, first + i])


@kernel
def _follow_links(table: Array, sources: Array, targets: Array, factors: Array, sums: Array) -> None:
    for link in range(len(sources)):
        add_lanes(sums, targets[link], table, sources[link], factors[link])


@kernel
def _join_lanes(lanes: Array, table: Array) -> None:
    for slot in range(lanes.shape[1]):
        for lane in range(len(lanes)):
            table[np.uint64(slot * LANES + lane)] = lanes[lane, slot]


@kernel
def _part_lanes(table: Array, lanes: Array) -> None:
    for slot in range(lanes.shape[1]):
        for lane in range(len(lanes)):
            lanes[lane, slot] = table[np.uint64(slot * LANES + lane)]
