"""What `JointEncoder` and `TableEncoder` share: both need all rows at once, and learn a model besides sums."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, is_dask
from gpu_mte.backends import Backend, select_backend
from gpu_mte.base import BaseEncoder
from gpu_mte.data.frames import Frame
from gpu_mte.encoder import TargetEncoder
from gpu_mte.encoding.batch import Inputs, read_inputs
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.keys.combined import Cross
from gpu_mte.encoding.output import final_names, with_kept_columns
from gpu_mte.encoding.settings import check_parameters
from gpu_mte.limits import explain_memory_errors
from gpu_mte.runtimes import Export
from gpu_mte.storage import Saved
from gpu_mte.storage.parameters import SavedNames

if TYPE_CHECKING:
    from gpu_mte.base import ColumnLike, Table, TableLike

USUAL_SWEEPS = 10
SAVED_PER_VALUE = 3e-8
"""The seconds that compiled loops save on one sweep over one input value."""

_ON_A_SAMPLE = "Fit it on a sample that fits in memory, or use TargetEncoder, which takes batches and Dask."


class _UnsupportedError(NotImplementedError, AttributeError):
    """An AttributeError too, so that tools which look for the method take it for absent."""


def _refused(method: str, reason: str) -> property:
    def refuse(encoder: Any) -> None:
        raise _UnsupportedError(f"{type(encoder).__name__} has no {method}: {reason}")

    return property(refuse)


class _Served:
    """A model with its output names. It has as much of `Fitted` as the tasks of a Dask `transform` use."""

    def __init__(self, model: Any, rule: Any) -> None:
        self.model, self.rule, self.names = model, rule, _output_names(model, rule)
        self.schema, self.settings = model.fitted.schema, model.fitted.settings

    def build(self, frame: Frame, block: Array) -> Any:
        return self.schema.build(frame, block.astype(self.settings.dtype, copy=False), self.names)

    def transform(self, frame: Frame, backend: Backend) -> Any:
        with explain_memory_errors(backend.on_device, "Transform the rows in batches."):
            return self.build(frame, self.model.encode(frame, backend))


class ModelEncoder(BaseEncoder, ABC):
    _kind: ClassVar[str]
    """The encoder's name in the saved file."""
    _model_class: ClassVar[Any]
    _learned_attributes = ("_learned", "_served")
    _served: _Served
    names: Any

    partial_fit = _refused("partial_fit", f"its model needs all rows at once, not batches. {_ON_A_SAMPLE}")
    merge = _refused("merge", f"its model needs all rows at once. {_ON_A_SAMPLE}")
    prune = _refused("prune", "each of its effects depends on all rows. Drop the rows, and fit again.")

    @property
    def _model(self) -> Any:
        """A `JointModel` or a `TableModel`. It names, computes and saves the output columns, and never changes."""
        self._fitted  # noqa: B018  Raises NotFittedError.
        return self._served.model

    @property
    def crosses_(self) -> list[tuple[Any, ...]]:
        """The crosses that are used, as tuples of columns or keys."""
        return [key.given for key in self._fitted.schema.keys if isinstance(key, Cross)]

    def fit(
        self,
        X: TableLike,
        y: TableLike | ColumnLike = None,
        *,
        sample_weight: ColumnLike = None,
        groups: ColumnLike = None,
        fold_ids: ColumnLike = None,
        time: ColumnLike = None,
    ) -> Self:
        """Learn from all rows, for `transform` on other rows. The arguments are those of `fit_transform`."""
        self._fit(X, y, False, sample_weight=sample_weight, groups=groups, fold_ids=fold_ids, time=time)
        return self

    def fit_transform(
        self,
        X: TableLike,
        y: TableLike | ColumnLike = None,
        *,
        sample_weight: ColumnLike = None,
        groups: ColumnLike = None,
        fold_ids: ColumnLike = None,
        time: ColumnLike = None,
    ) -> Table:
        """Learn from all rows, and encode each from the rows that `cv` allows it. See `TargetEncoder.fit_transform`."""
        return self._fit(X, y, True, sample_weight=sample_weight, groups=groups, fold_ids=fold_ids, time=time)

    def transform(self, X: TableLike) -> Table:
        """Encode new rows from all training rows. The rows that `fit` was just given raise a `LeakError`."""
        self._fitted  # noqa: B018  Raises NotFittedError.
        return self._transform(self._served, X)

    def transform_one(self, row: Mapping[Any, object]) -> dict[str, float]:
        """Encode one row, a dict from column name to raw value. The first call builds the lookups."""
        values = self._model.encode_one(row)
        if self._fitted.settings.dtype == "float32":
            values = np.array(values, dtype="float32").tolist()
        return dict(zip(self._served.names, values, strict=True))

    @abstractmethod
    def _train(self, inputs: Inputs, backend: Backend, encodes_rows: bool) -> tuple[Any, Array | None]:
        """The model and, if asked for, the training rows' own (columns, rows) features."""

    def _fit(self, X: Any, y: Any, encodes_rows: bool, **extras: Any) -> Any:
        if is_dask(X):
            raise TypeError(f"{type(self).__name__} cannot be fitted on a Dask collection. {_ON_A_SAMPLE}")
        self._params()  # Turns an iterator of crosses into a list.
        inputs = read_inputs(X, y, **extras)
        frame = inputs.frame
        n_values = USUAL_SWEEPS * frame.n_rows * len(frame.names)
        backend = select_backend(self.backend, frame.place, n_values, self.n_jobs, saved_per_value=SAVED_PER_VALUE)
        with explain_memory_errors(backend.on_device, _ON_A_SAMPLE):
            model, block = self._train(inputs, backend, encodes_rows)
            served = _Served(model, self.names)
            encoded = None if block is None else served.build(frame, block)
        self._learned, self._served = model.fitted, served
        if not encodes_rows:
            return self._remember_rows(X, frame)
        self._training_rows = None
        return self._as_configured(encoded)

    def _own_target_shares(self, backend: Backend) -> Iterator[tuple[Key, float]]:
        yield from super()._own_target_shares(backend)
        yield from getattr(getattr(self._model, "joint", self._model), "own_shares", ())

    def _export(self) -> Export:
        return Export(self._fitted, self._served.names, self._model.traced)

    def _model_to_save(self) -> tuple[dict[str, Any], dict[str, pa.Array]]:
        (description, arrays), rule = self._model.to_parts(), self._served.rule
        if callable(rule):  # A function cannot be saved, but the names that it gave can.
            rule = {default: rule(default) for default in self._model.default_names(self._fitted.schema.labels)}
        return {"encoder": self._kind, "model": description, "output_names": rule}, arrays

    def _restore(self, saved: Saved) -> None:
        model = self._model_class.from_parts(saved.fitted, saved.header["model"], saved.arrays)
        rule = saved.header["output_names"]
        self.names = SavedNames(rule) if isinstance(rule, dict) else rule
        self._learned, self._served = saved.fitted, _Served(model, self.names)

    def _key_params(self, **chosen: Any) -> dict[str, Any]:
        """The parameters of the `TargetEncoder` whose keys, targets and folds these are."""
        params = TargetEncoder().get_params(deep=False) | self.get_params(deep=False) | chosen
        check_parameters(params)
        return dict(params | {"names": "safe"})  # Those names are never shown, so they must not be refused.

    def _feature_names(self, labels: Mapping[Hashable, str]) -> list[str]:
        return with_kept_columns(_output_names(self._model, self._served.rule, labels), self._fitted.schema, labels)


def _output_names(model: Any, rule: Any, labels: Mapping[Hashable, str] | None = None) -> list[str]:
    labels = labels or model.fitted.schema.labels
    return final_names(model.default_names(labels), rule, model.fitted.schema, labels)
