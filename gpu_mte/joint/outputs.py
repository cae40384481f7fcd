"""The output of a fitted `JointEncoder`."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from gpu_mte.arrays import Array
from gpu_mte.backends import Backend
from gpu_mte.data.frames import Frame
from gpu_mte.encoding.keys.base import ColumnKey
from gpu_mte.encoding.output import Layout
from gpu_mte.encoding.state import State
from gpu_mte.encoding.statistics import Mean
from gpu_mte.joint.base import Outputs
from gpu_mte.joint.model import JointModel, RowPredictor
from gpu_mte.joint.saving import model_from_parts, model_to_parts
from gpu_mte.runtimes.fitted import Fitted
from gpu_mte.runtimes.python import RowCoder
from gpu_mte.sharing import cached_property


@dataclass(eq=False)
class JointOutputs(Outputs):
    fitted: Fitted
    model: JointModel

    kind = "joint"

    def default_names(self, labels: Mapping[Hashable, str]) -> list[str]:
        return joint_names(self.fitted.state)

    def encode(self, frame: Frame, backend: Backend) -> Array:
        schema = self.fitted.schema
        with self.fitted.watched_coder(frame, backend) as coder:
            coder.kept = set(schema.keys)
            for stage in schema.stages:
                backend.map(coder.code, stage)
        return self.model.predict(coder, frame.n_rows)

    def encode_one(self, row: Mapping[Any, Any]) -> list[float]:
        coder, predictor = self._serving
        return predictor.predict(row, coder.codes(row)).tolist()  # type: ignore[no-any-return]

    def to_parts(self) -> tuple[dict[str, Any], dict[str, pa.Array]]:
        return model_to_parts(self.model)

    @classmethod
    def from_parts(cls, fitted: Fitted, saved: Mapping[str, Any], arrays: Mapping[str, pa.Array]) -> Self:
        return cls(fitted, model_from_parts(fitted.state, saved, arrays))

    @cached_property
    def _serving(self) -> tuple[RowCoder, RowPredictor]:
        coder = RowCoder(self.fitted.state, self.fitted.watches)
        return coder, RowPredictor(self.model, self.fitted.state, coder)


def joint_names(state: State) -> list[str]:
    """Those that the means of a column called "joint" would have."""
    return Layout([ColumnKey("joint")], [Mean()], state.targets).names({"joint": "joint"})
