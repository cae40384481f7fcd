"""What `JointEncoder` and `TableEncoder` share: both need all rows at once, and learn a model besides sums."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, is_dask
from gpu_mte.backends import Backend, select_backend
from gpu_mte.base import BaseEncoder
from gpu_mte.data.frames import Frame, read_frame
from gpu_mte.encoder import TargetEncoder
from gpu_mte.encoding.batch import Inputs, read_inputs
from gpu_mte.encoding.keys.combined import Cross
from gpu_mte.encoding.naming import final_names, with_kept_columns
from gpu_mte.encoding.settings import check_parameters
from gpu_mte.limits import explain_memory_errors
from gpu_mte.runtimes.fitted import Fitted
from gpu_mte.sharing import cached_property
from gpu_mte.storage import Saved
from gpu_mte.storage.parameters import SavedNames

USUAL_SWEEPS = 10
SAVED_PER_VALUE = 3e-8
"""The seconds that compiled loops save on one sweep over one input value."""

_ON_A_SAMPLE = "Fit it on a sample that fits in memory, or use TargetEncoder, which takes batches and Dask."


class Outputs(ABC):
    """A fitted encoder's output columns. It is never changed once made."""

    kind: ClassVar[str]
    """The encoder's name in the saved file."""

    fitted: Fitted
    naming: Any = None
    """The `names` parameter. That of `fitted` names only the means."""

    @abstractmethod
    def default_names(self, labels: Mapping[Hashable, str]) -> list[str]:
        """Given what the input columns are called."""

    @abstractmethod
    def encode(self, frame: Frame, backend: Backend) -> Array:
        """(columns, rows)."""

    @abstractmethod
    def encode_one(self, row: Mapping[Any, Any]) -> list[float]: ...

    @abstractmethod
    def to_parts(self) -> tuple[dict[str, Any], dict[str, pa.Array]]:
        """JSON and arrays for the saved file."""

    @classmethod
    @abstractmethod
    def from_parts(cls, fitted: Fitted, saved: Mapping[str, Any], arrays: Mapping[str, pa.Array]) -> Self: ...

    def names_for(self, labels: Mapping[Hashable, str]) -> list[str]:
        return final_names(self.default_names(labels), self.naming, self.fitted.schema, labels)

    @cached_property
    def names(self) -> list[str]:
        return self.names_for(self.fitted.schema.labels)

    def build(self, frame: Frame, block: Array) -> Any:
        return self.fitted.schema.build(frame, block.astype(self.fitted.settings.dtype, copy=False), self.names)

    def __getstate__(self) -> dict[str, Any]:
        """Without the lookups that were built on first use."""
        return {name: value for name, value in vars(self).items() if name != "_serving"}


class _UnsupportedError(NotImplementedError, AttributeError):
    """An AttributeError too, so that tools which look for the method take it for absent."""


def _refused(method: str, reason: str) -> property:
    def refuse(encoder: Any) -> None:
        raise _UnsupportedError(f"{type(encoder).__name__} has no {method}: {reason}")

    return property(refuse)


class ModelEncoder(BaseEncoder, ABC):
    _outputs_class: ClassVar[type[Outputs]]
    _outputs: Any
    _learned_attributes = ("_learned", "_outputs")
    names: Any

    partial_fit = _refused("partial_fit", f"its model needs all rows at once, not batches. {_ON_A_SAMPLE}")
    merge = _refused("merge", f"its model needs all rows at once. {_ON_A_SAMPLE}")
    to_sql = _refused("to_sql", "only TargetEncoder has exports. Serve this one with transform_one.")
    to_onnx = _refused("to_onnx", "only TargetEncoder has exports. Serve this one with transform_one.")
    prune = _refused("prune", "each of its effects depends on all rows. Drop the rows, and fit again.")

    @property
    def crosses_(self) -> list[tuple[Any, ...]]:
        """The crosses that are used, as tuples of columns or keys."""
        return [key.given for key in self._fitted.schema.keys if isinstance(key, Cross)]

    def transform(self, X: Any) -> Any:
        """Encode new rows from all training rows. On the training rows themselves this leaks the target."""
        outputs = self._fitted_outputs
        if self._stays_lazy(X):
            return self._transform_lazily(X)
        self._refuse_dask(X, "Give transform one partition at a time, as with X.map_partitions(encoder.transform).")
        frame = read_frame(X)
        backend = self._backend_for(frame)
        with explain_memory_errors(backend.on_device, "Transform the rows in batches."):
            return self._as_configured(outputs.build(frame, outputs.encode(frame, backend)))

    def transform_one(self, row: Mapping[Any, Any]) -> dict[str, float]:
        """Encode one row, a dict from column name to raw value. The first call builds the lookups."""
        outputs = self._fitted_outputs
        values = outputs.encode_one(row)
        if outputs.fitted.settings.dtype == "float32":
            values = np.array(values, dtype="float32").tolist()
        return dict(zip(outputs.names, values, strict=True))

    def _model_to_save(self) -> tuple[dict[str, Any], dict[str, pa.Array]]:
        outputs = self._fitted_outputs
        description, arrays = outputs.to_parts()
        naming = outputs.naming
        if callable(naming):  # A function cannot be saved, but the names that it gave can.
            naming = {default: naming(default) for default in outputs.default_names(self._fitted.schema.labels)}
        return {"encoder": outputs.kind, "model": description, "output_names": naming}, arrays

    @abstractmethod
    def _train(self, inputs: Inputs, backend: Backend, encodes_rows: bool) -> tuple[Outputs, Array | None]:
        """What is learned and, if asked for, the training rows' own (columns, rows) features."""

    def _fit(self, X: Any, y: Any, encodes_rows: bool, **extras: Any) -> Any:
        self._refuse_dask(X, _ON_A_SAMPLE)
        inputs = read_inputs(X, y, **extras)
        frame = inputs.frame
        n_values = USUAL_SWEEPS * frame.n_rows * len(frame.names)
        backend = select_backend(self.backend, frame.place, n_values, self.n_jobs, saved_per_value=SAVED_PER_VALUE)
        with explain_memory_errors(backend.on_device, _ON_A_SAMPLE):
            outputs, block = self._train(inputs, backend, encodes_rows)
            outputs.naming = self.names
            outputs.names  # noqa: B018  Refuses bad names before anything changes.
            encoded = outputs.build(frame, block) if encodes_rows else None
        self._learned, self._outputs = outputs.fitted, outputs
        return self._as_configured(encoded) if encodes_rows else None

    def _restore(self, saved: Saved) -> None:
        outputs = self._outputs_class.from_parts(saved.fitted, saved.header["model"], saved.arrays)
        naming = saved.header["output_names"]
        self.names = outputs.naming = SavedNames(naming) if isinstance(naming, dict) else naming
        self._learned, self._outputs = saved.fitted, outputs

    def _key_params(self, **chosen: Any) -> dict[str, Any]:
        """The parameters of the `TargetEncoder` whose keys, targets and folds these are."""
        params = TargetEncoder().get_params(deep=False) | self.get_params(deep=False) | chosen
        check_parameters(params)
        return dict(params | {"names": "safe"})  # Those names are never shown, so they must not be refused.

    @property
    def _fitted_outputs(self) -> Any:
        self._fitted  # noqa: B018  Raises NotFittedError.
        return self._outputs

    def _feature_names(self, labels: Mapping[Hashable, str]) -> list[str]:
        return with_kept_columns(self._fitted_outputs.names_for(labels), self._fitted.schema, labels)

    def _refuse_dask(self, X: Any, remedy: str) -> None:
        if is_dask(X):
            raise TypeError(f"{type(self).__name__} does not take a Dask collection. {remedy}")
