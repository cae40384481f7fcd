"""Thrust and cuBLAS come as machine code, which the emulator cannot run, so NumPy does their work."""

import sys
from types import ModuleType

import numpy as np

from tests.emulator import ledger
from tests.emulator.memory import as_numpy, memory

_CUDA_DTYPES = {0: "float32", 1: "float64", 2: "float16"}


def install(cupy):
    cupy.cuda.thrust.sort, cupy.cuda.thrust.argsort, cupy.cuda.thrust.lexsort = _sort, _argsort, _lexsort
    cublas = sys.modules["cupy_backends.cuda.libs.cublas"] = ModuleType("cupy_backends.cuda.libs.cublas")
    vars(cublas).update(create=lambda: 1, destroy=lambda handle: None, gemmEx=_multiply)
    vars(cublas).update(CUBLAS_OP_N=0, CUBLAS_OP_T=1, CUBLAS_GEMM_DEFAULT=-1, CUBLAS_GEMM_DEFAULT_TENSOR_OP=99)
    precisions = ["16F", "16F_PEDANTIC", "32F", "32F_PEDANTIC", "32F_FAST_TF32", "32F_FAST_16BF", "64F", "64F_PEDANTIC"]
    vars(cublas).update({f"CUBLAS_COMPUTE_{name}": number for number, name in enumerate(precisions)})
    sys.modules["cupy_backends.cuda.libs"].cublas = cublas


def _note_sort(*arrays):
    """A radix sort is one library call, with a second buffer for all that it moves."""
    n_bytes = sum(array.nbytes for array in arrays)
    memory.peak_bytes = max(memory.peak_bytes, memory.used_bytes + n_bytes)
    ledger.note_launch("thrust_sort", None, 2 * n_bytes, (n_bytes,))


def _sort(dtype, address, _segments, shape, descending=False):
    assert not descending
    values = as_numpy(address, dtype, shape)
    values.sort()
    _note_sort(values)


def _argsort(dtype, order_address, address, _segments, shape, descending=False):
    assert not descending
    values, order = as_numpy(address, dtype, shape), as_numpy(order_address, "int64", shape)
    order[...] = values.argsort(kind="stable")
    _note_sort(values, order)


def _lexsort(dtype, order_address, address, n_keys, n_rows):
    keys, order = as_numpy(address, dtype, (n_keys, n_rows)), as_numpy(order_address, "int64", n_rows)
    order[...] = np.lexsort(keys)
    _note_sort(keys, order)


def _multiply(
    _handle, a_turned, b_turned, m, n, k, _one, a, a_type, a_step, b, b_type, b_step, _zero, c, c_type, c_step, *_
):
    a, b = _matrix(a, a_type, a_step, m, k, a_turned), _matrix(b, b_type, b_step, k, n, b_turned)
    product = _matrix(c, c_type, c_step, m, n, False)
    product[...] = a @ b
    sizes = a.nbytes, b.nbytes, product.nbytes
    ledger.note_launch("cublas_gemm", None, sum(sizes), sizes)


def _matrix(address, cuda_type, step, n_rows, n_columns, is_transposed):
    """cuBLAS keeps a matrix column by column, and starts a column every `step` values."""
    if is_transposed:
        return as_numpy(address, _CUDA_DTYPES[cuda_type], (n_rows, step))[:, :n_columns]
    return as_numpy(address, _CUDA_DTYPES[cuda_type], (n_columns, step))[:, :n_rows].T
