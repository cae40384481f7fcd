"""Telling Dask that features made of delayed pieces have the rows of X, partition for partition.

Dask pairs two frames by position only if both derive from one source through `Blockwise` steps. Any others it
shuffles and joins by index, which pairs the wrong rows where the index repeats. It has no public way to say that two
frames line up, so the expressions here say it.
"""

from typing import Any, ClassVar

import dask.dataframe as dd
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._expr import Blockwise, Elemwise, Expr
from dask.dataframe.dask_expr._repartition import Repartition, RepartitionToFewer


def keeps_partitions(data: Any) -> bool:
    """Whether this is a Dask frame whose partitions stay apart. Dask joins narrow Parquet reads that are mapped."""
    is_frame = isinstance(data, dd.DataFrame | dd.Series)
    return is_frame and data.map_partitions(len, meta=data._meta).optimize().npartitions == data.npartitions


def in_step_with(X: Any, pieces: list[Any], meta: Any) -> Any:
    """A delayed piece for each of X's partitions, as a frame that `assign` and arithmetic pair with X by position."""
    features = dd.from_delayed(pieces, meta=meta, divisions=X.divisions)
    return new_collection(_InStep(X.expr, _AsScalar(features.expr)))


class _AsScalar(Expr):  # type: ignore[misc]
    """A frame that passes for a scalar, since Dask does not ask where scalars come from."""

    _parameters: ClassVar[list[str]] = ["frame"]
    _meta = 0

    def _divisions(self) -> Any:
        return self.frame.divisions

    def _layer(self) -> dict[Any, Any]:
        """Never run, as lowering removes this step. Dask 2026.1 builds a graph just to recognise a collection."""
        return {}


class _Unchanged(Blockwise):  # type: ignore[misc]
    """Keeps a `tail` from being moved into arithmetic after lowering, where Dask could not run it."""

    _parameters: ClassVar[list[str]] = ["frame"]

    @staticmethod
    def operation(frame: Any) -> Any:
        return frame


class _InStep(Blockwise):  # type: ignore[misc]
    """Where the optimiser slices the partitions of `frame`, it does the same to `features`."""

    _parameters: ClassVar[list[str]] = ["frame", "features"]
    _layer = _AsScalar._layer

    @property
    def _disguised(self) -> Any:
        return next(self.features.find_operations(_AsScalar))

    @property
    def _plain(self) -> Any:
        return self.features.substitute(self._disguised, self._disguised.frame)

    @property
    def _meta(self) -> Any:
        return self._disguised.frame._meta

    def _divisions(self) -> Any:
        return self.frame.divisions

    def _simplify_up(self, parent: Any, dependents: Any) -> Any:
        """Stays above arithmetic on the features alone, so that `_tune_up` sees what they are paired with."""
        are_ours = (isinstance(one, _InStep) and one.frame._name == self.frame._name for one in parent.dependencies())
        if not (isinstance(parent, Elemwise) and all(are_ours)):
            return None
        operands = [one._plain if isinstance(one, _InStep) else one for one in parent.operands]
        return _InStep(self.frame, _AsScalar(type(parent)(*operands)))

    def _tune_up(self, parent: Any) -> Any:
        """Dask joins our partitions as it does those of a narrower read. Joined twice, they would end elsewhere."""
        return parent.substitute(self, self._plain) if type(parent) is Repartition else None

    def _lower(self) -> Any:
        features = self._plain
        if features.npartitions == self.frame.npartitions:
            return _Unchanged(features)
        # Dask has joined the partitions of a narrow Parquet read. It keeps the boundaries of both the same.
        return RepartitionToFewer(features, self.frame.npartitions)
