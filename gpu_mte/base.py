"""What every encoder has as a scikit-learn transformer: fitted attributes, output settings, saving and exports."""

from __future__ import annotations

import copy
import io
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import _check_feature_names_in

from gpu_mte.arrays import is_dask, is_source, to_host
from gpu_mte.backends import HOST, Backend, select_backend
from gpu_mte.batches.sources import Source, is_plan
from gpu_mte.data.frames import Frame, convert_output, read_frame, table_in
from gpu_mte.encoding.batch import is_name
from gpu_mte.encoding.leaks import FEWEST_ROWS_REFUSED, MOST_OWN_SHARE, TrainingRows
from gpu_mte.encoding.listing import describe, unseen_shares
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.errors import BackendUnavailableError, LeakError, quote, warn
from gpu_mte.limits import require_package
from gpu_mte.runtimes import Export
from gpu_mte.runtimes.fitted import Fitted
from gpu_mte.storage import Saved, read_encoder, write_encoder
from gpu_mte.storage.container import Destination
from gpu_mte.storage.state import saved_bytes

if TYPE_CHECKING:
    import cudf
    import dask.dataframe as dd
    import pandas as pd
    import polars as pl
    from numpy.typing import ArrayLike
    from onnx import ModelProto
    from sklearn.model_selection import BaseCrossValidator

    from gpu_mte.encoding.keys.base import Key
    from gpu_mte.encoding.state import State
    from gpu_mte.runtimes.sql import SqlExport

    # The types of public signatures. They exist for editors and type checkers, since most libraries are optional.
    Table: TypeAlias = (
        pd.DataFrame | pl.DataFrame | pl.LazyFrame | pa.Table | cudf.DataFrame | dd.DataFrame | NDArray[Any]
    )
    TableLike: TypeAlias = Table | ArrayLike | Sequence[Mapping[Any, object]]
    ColumnLike: TypeAlias = ArrayLike | Hashable | None
    """A value for each row, or the name of a column of X."""
    Columns: TypeAlias = Sequence[Hashable | Key] | Hashable | Callable[[Any], Iterable[Any]] | None
    Crosses: TypeAlias = Iterable[Sequence[Hashable | Key]] | str | None
    Splits: TypeAlias = int | Expanding | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]] | None
    Seed: TypeAlias = int | np.random.Generator | np.random.RandomState | None
    Names: TypeAlias = str | Callable[[str], str] | None

Item = TypeVar("Item")


class BaseEncoder(TransformerMixin, BaseEstimator):
    """With several targets, the attributes that describe a target are lists."""

    # Like a group splitter, the encoder takes routed groups unasked: ignoring them would leak.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    backend: str
    n_jobs: int | None
    dtype: Any
    _learned: Fitted
    _learned_attributes: ClassVar[tuple[str, ...]] = ("_learned",)
    """Those that `_restore` sets."""
    _training_rows: TrainingRows | None = None
    """Of the last `fit` or `partial_fit`, so that `transform` can refuse them. They are never stored."""

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_learned")

    @property
    def _fitted(self) -> Fitted:
        try:
            return self._learned
        except AttributeError:
            raise NotFittedError(
                f"This {type(self).__name__} is not fitted yet. Call fit or fit_transform first."
            ) from None

    @property
    def target_mean_(self) -> float | NDArray[np.float64] | list[float | NDArray[np.float64]]:
        """The weighted mean of the target; one per class if it is multiclass."""
        state = self._fitted.state
        means = [to_host(summary.mean)[0, 0] for summary in state.overall.summaries[: len(state.targets)]]
        pairs = zip(means, state.targets, strict=True)
        return one_or_all([mean if spec.type == "multiclass" else mean[0] + spec.shift for mean, spec in pairs])

    @property
    def target_type_(self) -> str | list[str]:
        """One of "binary", "multiclass" and "continuous"."""
        return one_or_all([spec.type for spec in self._fitted.targets])

    @property
    def classes_(self) -> NDArray[Any] | list[NDArray[Any] | None] | None:
        """The sorted classes, or None for a continuous target."""
        classes = [spec.classes for spec in self._fitted.targets]
        return one_or_all([None if labels is None else labels.to_numpy().copy() for labels in classes])

    @property
    def crosses_(self) -> list[tuple[Any, ...]]:
        """The crosses that are encoded, as tuples of column names."""
        return [cross.given for cross in self._fitted.schema.crosses]

    @property
    def backend_(self) -> str:
        """The backend that did the last fit."""
        return self._fitted.backend_name

    @property
    def n_features_in_(self) -> int:
        return len(self._fitted.schema.names)

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        """Only where all of X's column names were text."""
        names = self._fitted.schema.names
        if not all(isinstance(name, str) for name in names):
            raise AttributeError("feature_names_in_ is set only when X has text column names.")
        return np.array(names, dtype=object)

    def get_feature_names_out(self, input_features: Sequence[Hashable] | None = None) -> NDArray[np.object_]:
        """The output's column names. `input_features` names the columns of an X that had no text names."""
        labels = self._fitted.schema.labels
        if input_features is not None:
            _check_feature_names_in(self, input_features)
            labels = dict(zip(self._fitted.schema.names, map(str, input_features), strict=True))
        return np.array(self._feature_names(labels), dtype=object)

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. `cv__half_life` and the like give the encoder a changed copy of its `Expanding`."""
        cv: Any = params.get("cv", getattr(self, "cv", None))
        if isinstance(cv, Expanding) and (nested := [name for name in params if name.startswith("cv__")]):
            if unknown := [name for name in nested if name.removeprefix("cv__") not in cv.get_params()]:
                raise ValueError(f"Invalid parameter {unknown[0]!r}. Expanding has {', '.join(cv.get_params())}.")
            params["cv"] = replace(cv, **{name.removeprefix("cv__"): params.pop(name) for name in nested})
        super().set_params(**params)
        return self

    @property
    def as_of_(self) -> float | np.datetime64 | datetime:
        """Under `Expanding(time=...)`, the latest time fitted."""
        history = self._fitted.state.history
        if history is None:
            raise AttributeError("as_of_ is set only under cv=Expanding(time=...).")
        latest: float | np.datetime64 | datetime = history.rows.times.value(history.rows.times.ticks.max().item())
        return latest

    def _feature_names(self, labels: Mapping[Hashable, str]) -> list[str]:
        """The output's names, from those of the input columns."""
        raise NotImplementedError

    def save(self, path: Destination) -> None:
        """Write the encoder to a path or a binary file, which `gpu_mte.load` opens on any machine."""
        write_encoder(path, self._fitted, self._model_to_save(), self._params_to_save(), self._output_config)

    def to_sql(
        self,
        table: str | Sequence[str],
        dialect: str = "duckdb",
        *,
        keep: Sequence[str] | None = None,
        prefix: str = "mte",
    ) -> SqlExport:
        """A query that gives what `transform` gives for a table's rows, with NULL for NaN, and the tables it joins.

        Under `Expanding(time=...)` it encodes each row as of its own time.

        Parameters
        ----------
        table : str or tuple of str
            The name of a table or view, or its parts, as in `("analytics", "events")`. Text is one name, dots and all.
        dialect : "duckdb", "sqlite" or "postgres", default "duckdb"
        keep : list of str, optional
            Columns to put before the features. SQL gives rows in any order, so keep an id. None follows `remainder`.
        prefix : str, default "mte"
            What the names of the encoder's tables begin with.

        Returns
        -------
        An object with `query`, the SQL text; `tables`, a dict from name to Arrow table; `columns`, the names of the
        query's columns; and `load(connection)`, which creates the tables.
        """
        require_package("sqlglot")
        from gpu_mte.runtimes.sql import to_sql

        return to_sql(self._export(), table, dialect, keep, prefix)

    def to_onnx(self, *, missing: Mapping[Any, str | int] | None = None, features_only: bool = False) -> ModelProto:
        """An ONNX `ModelProto` with an input of shape (rows, 1) for each column, named for it, and one output matrix.

        Text is a string input, integers and booleans are int64, and floats are double. For a missing value pass ""
        in text, -2**63 in integers and NaN in floats. The model's metadata lists these, and the output's columns.

        Parameters
        ----------
        missing : dict from column to value, optional
            Another text or integer to stand for missing.
        features_only : bool, default False
            Leave out the columns that `remainder` would put beside the features.
        """
        require_package("onnx")
        from gpu_mte.runtimes.onnx import to_onnx

        return to_onnx(self._export(), missing or {}, features_only)

    # skl2onnx looks for the next three on any step of a pipeline, so there is nothing to register.

    def onnx_parser(self) -> Any:
        from gpu_mte.runtimes.onnx.pipeline import parse

        return partial(parse, self._export())

    def onnx_shape_calculator(self) -> Any:
        return lambda operator: None  # The parser has given the shape.

    def onnx_converter(self) -> Any:
        from gpu_mte.runtimes.onnx.pipeline import convert

        return partial(convert, self._export())

    def _params(self) -> dict[str, Any]:
        """The parameters for a fit. An iterator of crosses becomes a list, since a second fit would find it empty."""
        if isinstance(crosses := getattr(self, "crosses", None), Iterator):
            self.set_params(crosses=list(crosses))
        return dict(self.get_params(deep=False))

    def _export(self) -> Export:
        return Export(self._fitted, self._fitted.names)

    def _params_to_save(self) -> dict[str, Any]:
        return dict(self.get_params(deep=False))

    def _model_to_save(self) -> tuple[dict[str, Any], dict[str, pa.Array]] | None:
        """The header entries and arrays of what is learned besides the keys' sums."""
        return None

    def _restore(self, saved: Saved) -> None:
        self._learned = saved.fitted

    @property
    def _output_config(self) -> dict[str, str]:
        return getattr(self, "_sklearn_output_config", {})

    @property
    def _output_library(self) -> str:
        return str(self._output_config.get("transform") or get_config()["transform_output"])

    def _transform(self, served: Any, X: TableLike, fold_ids: Any = None, options: Any = None) -> Any:
        """`served` transforms frames. With `fold_ids`, and the `TrainingOptions`, X holds training rows."""
        is_lazy = self._output_library == "default" if is_plan(X) else is_source(X)  # `set_output` collects a plan.
        frame = None if is_dask(X) or is_lazy else read_frame(X)
        if fold_ids is None:
            self._refuse_training_rows(X, frame)
        elif frame is None and not is_name(fold_ids):
            raise ValueError("With lazy input, fold_ids must be the name of a column of X.")
        by_fold = () if fold_ids is None else (fold_ids, options)
        if frame is not None:
            return self._as_configured(served.transform(frame, self._backend_for(frame), *by_fold))
        if is_dask(X):
            from gpu_mte.distributed.jobs import transform_partitions

            return self._as_configured(transform_partitions(served, X, self.backend, *by_fold))
        return self._transform_lazily(X, **({"fold_ids": fold_ids} if by_fold else {}))

    def _transform_lazily(self, X: Any, **columns: Any) -> Any:
        """`columns` are further arguments of `transform`, each the name of a column."""
        # X is read later, and neither a new fit nor a new configuration may change the result by then.
        snapshot, schema = copy.copy(self), self._fitted.schema
        snapshot._sklearn_output_config, snapshot._training_rows = {"transform": "default"}, None
        if is_plan(X) and not columns:
            from gpu_mte.runtimes.lazy import transform_lazily

            return transform_lazily(X, schema, snapshot.transform)
        source, transform = Source(X), partial(snapshot.transform, **columns)
        needed = [*schema.read_columns, *schema.kept, *(schema.side_columns if columns else ()), *columns.values()]
        chunks = partial(source.chunks, None if schema.keeps_all or not schema.has_names else needed)
        return self._as_configured(source.lazily(lambda: map(transform, chunks()), transform(source.no_rows).schema))

    def _as_configured(self, output: Any) -> Any:
        """scikit-learn applies `set_output` afterwards, but knows only NumPy arrays and the library asked for."""
        library = self._output_library
        if library == "default":
            return output
        output, schema = convert_output(output, library), self._fitted.schema
        if schema.keeps_all and schema.has_names and hasattr(output, "columns"):
            # scikit-learn is about to name the columns by position.
            wanted = [*schema.names, *self._feature_names(schema.labels)[len(schema.names) :]]
            if list(output.columns) != wanted:
                raise ValueError(
                    "With set_output and remainder='keep', X must have the training columns in their order: "
                    f"{quote(list(schema.names))}. Select those, or leave set_output out."
                )
        return output

    def _summary(self, keys: Sequence[Key], as_saved: State, frame: Frame | None) -> Any:
        fitted, sizes = self._fitted, saved_bytes(as_saved)
        columns = describe(fitted.state, keys)
        columns["strength"] = [np.median(fitted.listing.strengths(key)) for key in keys]
        columns["bytes"] = [sizes[key] for key in keys]
        if frame is not None:
            unseen = unseen_shares(fitted.served, frame, self._backend_for(frame))
            columns["unseen"] = [unseen[key] for key in keys]
        return table_in(fitted.schema.library, pa.table(columns))

    def _remember_rows(self, X: TableLike, frame: Frame | None) -> None:
        """After `fit` or `partial_fit` has learned from X. `frame` is None where X was not read into memory."""
        schema, settings = self._fitted.schema, self._fitted.settings
        n_rows = (self._fitted.state.n_rows or 0) if frame is None else frame.n_rows
        is_meant = getattr(self, "cv", 0) is None or settings.smooth == 0 or not settings.reads_target
        is_guarded = n_rows >= FEWEST_ROWS_REFUSED and not is_meant
        self._training_rows = TrainingRows.of(X, frame, schema) if is_guarded else None

    def _refuse_training_rows(self, X: TableLike, frame: Frame | None) -> None:
        fitted, rows = self._fitted, self._training_rows
        if rows is None or not rows.are(X, frame, fitted.schema):
            return
        backend = HOST if frame is None else self._backend_for(frame)
        for key, share in self._own_target_shares(backend):
            if share >= MOST_OWN_SHARE:
                raise LeakError(
                    f"These are the rows that were just fitted, so transform would leak their targets: in "
                    f"{quote(key.given)}, a row's own makes up {share:.0%} of its value. Encode training rows with "
                    "fit_transform, or in batches with fold_ids. For plain in-sample means, set cv=None."
                )
        self._training_rows = None  # They are harmless, so later calls need not look.

    def _own_target_shares(self, backend: Backend) -> Iterator[tuple[Key, float]]:
        return ((key, self._fitted.own_target_share(key, backend)) for key in self._fitted.schema.keys)

    def _backend_for(self, frame: Frame) -> Backend:
        return select_backend(self.backend, frame.place, frame.n_rows * len(frame.names), self.n_jobs)

    def __copy__(self) -> Self:
        """What is learned never changes, so a copy shares it."""
        other = object.__new__(type(self))
        other.__dict__ = dict(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        """What is learned goes as the bytes of the saved file, so skops needs to trust none of its classes."""
        state = dict(super().__getstate__())
        state.pop("_training_rows", None)
        if not self.__sklearn_is_fitted__():
            return state
        try:
            write_encoder(file := io.BytesIO(), self._fitted, self._model_to_save(), {}, {})
        except TypeError:  # The file cannot hold some column's name, and a pickle can.
            return state
        state = {name: value for name, value in state.items() if name not in self._learned_attributes}
        return state | {"_file": file.getvalue(), "_naming": self._fitted.settings.names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_file" in state:
            with read_encoder(state.pop("_file")) as saved:
                # The file holds only the names that a function gave, and a later class would need the function.
                settings = replace(saved.fitted.settings, names=state.pop("_naming"))
                fitted = Fitted([replace(saved.fitted.whole, settings=settings)], saved.fitted.backend_name)
                self._restore(saved._replace(fitted=fitted))
        super().__setstate__(state)
        if self.backend in ("cupy", "cudf") and self.__sklearn_is_fitted__():
            try:
                select_backend(self.backend, "host", 0)
            except BackendUnavailableError:
                warn(f"The {self.backend} backend cannot run here, so this encoder now has backend='auto'.")
                self.backend = "auto"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        tags.input_tags.categorical = tags.input_tags.string = tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64"] if self.dtype == "float64" else []
        return tags


def one_or_all(values: list[Item]) -> Item | list[Item]:
    return values[0] if len(values) == 1 else values
