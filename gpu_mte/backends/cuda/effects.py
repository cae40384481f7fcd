"""The sweep of a joint model on the device."""

import cupy

from gpu_mte.arrays import Array
from gpu_mte.backends.cuda.launch import launch, packed
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.types import JointRows


def effect_sums(backend: Backend, rows: JointRows, table: Array, intercepts: Array) -> Array:
    slots, numbers, weights, folds = rows
    if folds is not None and folds.dtype != "uint8":
        return Backend.effect_sums(backend, rows, table, intercepts)
    n_rows, (n_models, n_columns, n_slots), sums = slots.shape[1], table.shape, cupy.zeros(table.shape)
    terms = (packed(slots, "int32"), len(slots), packed(numbers, "float64"), len(numbers))
    arrays = (*terms, packed(weights, "float64"), packed(folds), n_rows)
    model = (packed(table, "float64"), packed(intercepts, "float64"), n_models * n_columns, n_columns, n_slots)
    launch("effects.cu", "effect_sums", n_rows if sums.size else 0, *arrays, *model, sums)
    return sums
