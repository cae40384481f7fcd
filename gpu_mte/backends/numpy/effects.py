"""The sweeps of a joint model. They add in the order of the rows, as Numba does: a solver magnifies other rounding."""

from typing import TYPE_CHECKING

from gpu_mte.arrays import Array
from gpu_mte.backends.threads import blocks
from gpu_mte.backends.types import JointRows

if TYPE_CHECKING:
    from gpu_mte.backends.kernels import Backend


def effect_sums(backend: "Backend", rows: JointRows, table: Array, intercepts: Array) -> Array:
    """A new array like `table`, (models, columns, slots): the weighted sums, by slot, of what each model predicts.

    A row's prediction is `intercepts[model, column]`, plus the table at each of `slots[:, row]`, plus
    `numbers[:, row]` times the table's last slots. It is added to those same slots, times the same numbers.
    Model f skips the rows of fold f. No model's result depends on another's table, even in rounding.
    """
    slots, numbers, weights, folds = rows
    xp, first_slope = backend.xp, table.shape[-1] - len(numbers)
    sums = xp.zeros(table.shape)

    def sweep(model: int) -> None:
        for block in blocks(slots.shape[1], 2**22 if backend.on_device else 2**15):
            own_slots, own_numbers = slots[:, block].astype("int64"), numbers[:, block]
            counted = 1.0 if weights is None else weights[block]
            counted = counted if folds is None else counted * (folds[block] != model)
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

    backend.map(sweep, range(len(table)))
    return sums


def linked_sums(backend: "Backend", table: Array, sources: Array, targets: Array, factors: Array, size: int) -> Array:
    """(..., size): for each link i, `factors[i] * table[..., sources[i]]` is added at the int32 `targets[i]`."""
    lanes = table.reshape(-1, table.shape[-1])
    sums = backend.xp.zeros((len(lanes), size))
    for lane, out in zip(lanes, sums, strict=True):
        backend.xp.add.at(out, targets, lane.take(sources) * factors)
    return sums.reshape(*table.shape[:-1], size)
