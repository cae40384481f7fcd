"""The public estimator."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import KW_ONLY, dataclass
from datetime import date
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from sklearn.utils.metadata_routing import UNUSED

from gpu_mte.arrays import is_dask, is_source
from gpu_mte.backends import select_backend
from gpu_mte.backends.threads import lock_of
from gpu_mte.base import BaseEncoder
from gpu_mte.batches import in_time
from gpu_mte.batches.jobs import SourceJob, on_source
from gpu_mte.data.frames import Frame, read_frame, table_in
from gpu_mte.encoding import training
from gpu_mte.encoding.as_of import require_servable
from gpu_mte.encoding.batch import Batch, Plan, as_target_names, read_inputs, without_labels
from gpu_mte.encoding.by_fold import FoldRule, sum_by_fold
from gpu_mte.encoding.merging import merge_fitted, require_mergeable
from gpu_mte.encoding.output import output_names, with_kept_columns
from gpu_mte.encoding.pruning import compacted, prune
from gpu_mte.encoding.schema import resolve_columns, resolve_keys, wants_search
from gpu_mte.encoding.settings import check_min_count, check_parameters
from gpu_mte.encoding.state import State
from gpu_mte.encoding.targets import fixed_priors, warn_of_doubtful_targets
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.encoding.training import choose_scheme
from gpu_mte.errors import quote
from gpu_mte.limits import explain_memory_errors
from gpu_mte.runtimes.fitted import Fitted, add_state, warn_of_training_rows
from gpu_mte.storage.parameters import listed_categories

if TYPE_CHECKING:
    from gpu_mte.base import ColumnLike, Columns, Crosses, Names, Seed, Splits, Table, TableLike


@dataclass(repr=False, eq=False)
class TargetEncoder(BaseEncoder):
    """Encode categories by the smoothed mean of a target, without letting a row see its own.

    Use `fit_transform` on training rows: it encodes each from other rows only. Use `transform` on new rows.

    Parameters
    ----------
    columns : list of names, positions or keys, or a callable, optional
        What to encode. None is every column, integer ids included; `[]` is crosses only. A callable, such as
        `make_column_selector(...)`, is given the training X.
    crosses : list of tuples of columns, or "auto", optional
        Combinations to encode as well. "auto" keeps the pairs and triples that add out-of-fold signal.
    stats : str or list of str, default "mean"
        From "mean", "count", "frequency", "std", "var", "min", "max", "logit", "median" and quantiles such as
        "q0.9"; and with time, "recent_count" and "since_last". Counts are of other rows, and ignore weights.
    smooth : float, "auto" or "bayes", default "bayes"
        How many rows' worth of the prior each category gets. "bayes" estimates one strength for each
        key and target column by maximum likelihood; "auto" is scikit-learn's rule.
    prior : float or list of float, optional
        What small categories shrink to. None is the mean of the rows that may be used.
    cv : int, splitter, (train, test) pairs, Expanding or None, default 5
        Which rows each training row is encoded from. None is all rows, itself included: plain mean encoding.
    shuffle : bool, default True
        With False, a fold count gives contiguous blocks and `Expanding` takes row order for time.
    random_state : int, NumPy generator or None, default 0
        Seeds the folds, the order, the noise and the search for crosses, alike on every backend.
    noise : float, default 0
        Gaussian noise on the encodings of training rows, in standard deviations of the target.
    target_type : "auto", "binary", "multiclass" or "continuous", or a list with one per target
        "auto" takes floats as continuous, and text, booleans, categoricals and up to 20 integers as classes.
    categories : "auto" or list of lists
        The values of each column that count as known.
    handle_unknown : "prior", "nan" or "error", default "prior"
        What a value that was not seen in training gets.
    handle_missing : "category", "prior", "nan" or "error", default "category"
        What None, NaN, NaT and NA get.
    remainder : "drop", "passthrough" or "keep", default "drop"
        "passthrough" puts the other training columns after the features. "keep" puts all of X before them, and
        a feature that would have a column's name is called like `city_mean`.
    dtype : "float64" or "float32", default "float64"
        Of the output. Sums are float64 either way.
    backend : "auto", "numpy", "numba", "cupy" or "cudf", default "auto"
        "auto" follows the data, unless `GPU_MTE_BACKEND` is set.
    n_jobs : int, optional
        Threads on a CPU. None or -1 is every core that this process may use.
    verbose : bool, default False
        Show a progress bar.
    min_count : float, optional
        A category with fewer usable rows is unknown, in training as in serving.
    names : "safe" or a callable, optional
        "safe" gives the features distinct names of letters, digits and `_`. A callable makes each from its default.
    copies : "auto" or "keep", default "auto"
        "auto" finds rows that were copied with their target, as by oversampling, keeps them in one fold and counts
        them once. "keep" takes every row for an observation of its own.

    Examples
    --------
    >>> encoder = TargetEncoder(smooth=2).fit(list("aaabbc"), [1, 0, 1, 0, 0, 1])
    >>> encoder.transform(["a", "b", "new"]).tolist()
    [[0.6], [0.25], [0.5]]
    """

    # A pipeline's `fold_ids` are for the fit. If `transform` asked too, scikit-learn would refuse the two requests.
    __metadata_request__transform: ClassVar[dict[str, str]] = {"fold_ids": UNUSED}

    columns: Columns = None
    _: KW_ONLY
    crosses: Crosses = None
    stats: str | Sequence[str] = "mean"
    smooth: float | str = "bayes"
    prior: float | Sequence[float] | None = None
    cv: Splits = 5
    shuffle: bool = True
    random_state: Seed = 0
    noise: float = 0.0
    target_type: str | Sequence[str] = "auto"
    categories: str | Sequence[ArrayLike] = "auto"
    handle_unknown: str = "prior"
    handle_missing: str = "category"
    remainder: str = "drop"
    dtype: DTypeLike = "float64"
    backend: str = "auto"
    n_jobs: int | None = None
    verbose: bool = False
    min_count: float | None = None
    names: Names = None
    copies: str = "auto"

    def fit(
        self,
        X: TableLike,
        y: TableLike | ColumnLike = None,
        *,
        sample_weight: ColumnLike = None,
        time: ColumnLike = None,
        groups: ColumnLike = None,
        fold_ids: ColumnLike = None,
    ) -> Self:
        """Learn from all rows, for `transform` on other rows. The arguments are those of `fit_transform`."""
        arguments = {"y": y, "sample_weight": sample_weight, "groups": groups, "fold_ids": fold_ids, "time": time}
        fitted, frame = self._learn(X, arguments)
        fixed_priors(fitted.settings, fitted.targets)  # Refuses a prior that does not suit the classes.
        self._adopt(fitted, is_new=True)
        self._remember_rows(X, frame)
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
        """Learn from all rows, and encode each from the rows that `cv` allows it.

        Parameters
        ----------
        X : frame, Series, array or list, shape (rows, columns) or (rows,)
            Or one that is read twice in batches: a Dask frame, an Arrow dataset, a DuckDB relation or a `LazyFrame`.
        y : shape (rows,) or (rows, targets)
            A row whose target is missing is left out of the sums, and is encoded from all labelled rows.
            Counts need no y.
        sample_weight : shape (rows,), optional
            A whole weight counts as that many rows. Under "bayes", any others are relative.
        groups : shape (rows,), optional
            Rows with one label stay in one fold.
        fold_ids : shape (rows,), optional
            Each row's fold, in place of `cv`.
        time : shape (rows,), optional
            Numbers or datetimes, for `Expanding`.

        All but X may be the name of a column of X instead, which is then not encoded.

        Returns
        -------
        The kind of container that X is, with the columns of `get_feature_names_out()`. A dataset or a relation
        gives an Arrow stream.
        """
        arguments = {"y": y, "sample_weight": sample_weight, "groups": groups, "fold_ids": fold_ids, "time": time}
        if is_dask(X):
            from gpu_mte.distributed.jobs import cross_fit_partitions

            fitted, encoded = cross_fit_partitions(self._params(), X, arguments)
        elif is_source(X) and (done := on_source(X, self._params(), arguments, SourceJob.fit_transform)):
            fitted, encoded = done
        else:
            with self._batch(X, arguments) as batch:
                assert batch is not None
                # Split: decide which rows each row may use.
                scheme = choose_scheme(batch)
                # Sum the targets by category, and smooth the sums that each row may use.
                state, block = training.fit_transform(batch, self.verbose, scheme)
                # Write the features into the kind of container that X is.
                fitted = Fitted([state], batch.backend.name)
                encoded = state.schema.build(batch.inputs.frame, block, fitted.names)
        self._adopt(fitted, is_new=True)
        return self._as_configured(encoded)

    def transform(self, X: TableLike, *, fold_ids: ColumnLike = None) -> Table:
        """Encode new rows from all training rows. The rows that `fit` was just given raise a `LeakError`.

        With the `fold_ids` that `partial_fit` was given, X holds training rows, and each is encoded from the other
        folds. Lazy input gives lazy output, and nothing is read until that is. Under `Expanding(time=...)`, each row
        gets what was known at its own time.
        """
        options = None if fold_ids is None else check_parameters(self._params())[1]
        return self._transform(self._fitted, X, fold_ids, options)

    def partial_fit(
        self,
        X: TableLike,
        y: TableLike | ColumnLike = None,
        *,
        sample_weight: ColumnLike = None,
        time: ColumnLike = None,
        fold_ids: ColumnLike = None,
        batch_id: str | int | date | None = None,
    ) -> Self:
        """Add a batch of rows. The result equals one `fit` on all batches so far. Calls from threads take turns.

        With `fold_ids` the sums are kept by fold, for `transform(X, fold_ids=...)`. A batch whose `batch_id` is
        known is skipped. A batch may have no labels: the first if `target_type` is set, and under
        `Expanding(time=...)` without any y.
        """
        arguments = {"y": y, "sample_weight": sample_weight, "time": time, "fold_ids": fold_ids}
        with lock_of(self):
            name = _batch_name("rows", batch_id)
            if not (self.__sklearn_is_fitted__() and self._fitted.holds(name)):
                fitted, frame = self._learn(X, arguments, is_batch=True)
                self._adopt(fitted.with_batch_id(name))
                self._remember_rows(X, frame)
        return self

    def partial_fit_transform(
        self,
        X: TableLike,
        y: TableLike | ColumnLike = None,
        *,
        sample_weight: ColumnLike = None,
        batch_id: str | int | date | None = None,
    ) -> Table:
        """Under `Expanding(time=...)`: a new batch's training features, as one `fit_transform` of all would give them.

        The batch is then added, as by `partial_fit`. One whose `batch_id` is known is only encoded again, which is
        possible until the next `refresh` has been passed.
        """
        with lock_of(self), self._timed_batch(X, y, sample_weight, "partial_fit_transform") as batch:
            if batch is None:
                return self.transform(X)
            name = _batch_name("rows", batch_id)
            fitted, block = in_time.encode_and_add(getattr(self, "_learned", None), batch, name)
            encoded = fitted.schema.build(batch.inputs.frame, block, fitted.names)
            self._adopt(fitted)
        return self._as_configured(encoded)

    def add_labels(
        self,
        X: TableLike,
        y: TableLike | ColumnLike,
        *,
        sample_weight: ColumnLike = None,
        batch_id: str | int | date | None = None,
    ) -> Self:
        """Under `Expanding(time=...)`: the labels of rows that were added without one. They are not counted again.

        X has those rows' keys and times, and their `label_time` if `Expanding` names one. A known `batch_id` is
        skipped; those of labels are kept apart from those of rows.
        """
        with lock_of(self):
            fitted, name = self._fitted, _batch_name("labels", batch_id)
            with self._timed_batch(X, y, sample_weight, "add_labels") as batch:
                if batch is not None and not fitted.holds(name):
                    labels = in_time.labels_only(fitted.state, batch)
                    self._adopt(fitted.extended(labels, batch.backend).with_batch_id(name))
        return self

    def merge(self, other: TargetEncoder) -> Self:
        """A new encoder, equal to one fitted on the rows of this one and then those of `other`."""
        if not isinstance(other, TargetEncoder):
            raise TypeError(f"merge takes another fitted gpu_mte.TargetEncoder, got {type(other).__name__}.")
        ours, theirs = self._fitted.whole, other._fitted.whole
        if shared := sorted(ours.batch_ids & theirs.batch_ids):
            raise ValueError(
                f"Both encoders hold the batch {quote(shared[0].partition(':')[2])}, which would count twice. Add each "
                "batch to one of them, under an id of its own."
            )
        backend = select_backend(self.backend, "host", ours.n_codes + theirs.n_codes, self.n_jobs)
        merged = self._with_state(merge_fitted(ours, theirs, backend))
        warn_of_doubtful_targets(merged._learned.targets, ours.targets, ours.settings)
        return merged

    def prune(self, min_count: float | None = None, *, drop: Mapping[Any, Any] | None = None) -> Self:
        """A new encoder without some categories. They behave as if never seen, and are nowhere in its saved file.

        The prior, the strengths and the encodings of all other categories stay as they are. Under
        `Expanding(time=...)`, labels that are still waiting count toward `min_count`, and a "bayes" strength that
        falls due later is estimated from the categories that are left.

        Parameters
        ----------
        min_count : float, optional
            Categories and combinations with fewer usable rows go. The default is the encoder's own `min_count`.
        drop : dict from column to values, optional
            These go too, with every combination that holds one.
        """
        fitted = self._fitted
        if not isinstance(drop, Mapping | None):
            raise TypeError(f"drop must be a dict from column to values, like {{'user': [17]}}, got {quote(drop)}.")
        fewest = fitted.settings.min_count if min_count is None else check_min_count(min_count)
        dropped = {fitted.schema.resolve_single(column): values for column, values in (drop or {}).items()}
        pruned = self._with_state(prune(fitted.state, fewest, dropped))
        if fitted.settings.fixed_categories:
            pruned.categories = listed_categories(pruned._fitted)
        return pruned

    def summary(self, X: TableLike | None = None) -> Table:
        """A frame with a row for each key, of the kind that `table` returns.

        Its columns are `key`; `categories`, their number; `seen_once` and `missing`, the shares of the training rows
        that are in a category of one row or have no value; `strength`, the median of the key's `smooth_`; and
        `bytes`, its part of the saved file. Given X, `unseen` is the share of X's rows that the key does not know.
        """
        fitted = self._fitted
        return self._summary(fitted.schema.output_keys, compacted(fitted.state), None if X is None else read_frame(X))

    def transform_one(self, row: Mapping[Any, object]) -> dict[str, float]:
        """Encode one row, a dict from column name to raw value. The first call builds the lookups."""
        return self._fitted.row_encoder.encode(row)

    def table(self, key: Hashable | Sequence[Hashable]) -> Table:
        """A lookup frame for a column or a cross: its values, their `count`, and their encodings.

        It is Polars or Arrow if the encoder was fitted on those, and otherwise pandas.
        """
        fitted = self._fitted
        return table_in(fitted.schema.library, fitted.listing.table(fitted.schema.resolve(key)))

    @property
    def categories_(self) -> list[NDArray[Any]]:
        """For each key, its sorted values with missing last. A cross has tuples."""
        return self._fitted.listing.categories

    @property
    def encodings_(self) -> list[NDArray[Any]]:
        """For each key, then each target or class: the smoothed mean of each of its `categories_`."""
        return self._fitted.listing.encodings

    @property
    def smooth_(self) -> NDArray[np.float64]:
        """The strength that `transform` uses for each of `encodings_`. NaN for "auto", which has one per category."""
        return np.concatenate([self._fitted.listing.strengths(key) for key in self._fitted.schema.output_keys])

    def _feature_names(self, labels: Mapping[Hashable, str]) -> list[str]:
        fitted = self._fitted
        names = output_names(fitted.schema, fitted.settings, fitted.targets, labels)
        return with_kept_columns(names, fitted.schema, labels)

    def _adopt(self, fitted: Fitted, is_new: bool = False) -> None:
        if is_new or not self.__sklearn_is_fitted__():
            warn_of_training_rows(fitted.state)
        fitted.categories = self.categories
        self._learned, self._training_rows = fitted, None

    def _with_state(self, state: State) -> Self:
        other = copy.copy(self)
        other._sklearn_output_config = dict(self._output_config)
        other._learned = Fitted([state], self.backend_)
        return other

    def _learn(self, X: TableLike, arguments: dict[str, Any], is_batch: bool = False) -> tuple[Fitted, Frame | None]:
        """What is known after these rows, and X as it was read unless it is lazy. A batch adds to earlier ones."""
        params, plan = self._params(), self._plan_for_batch(arguments) if is_batch else None
        earlier, by_fold = self._fitted if plan else None, is_batch and arguments["fold_ids"] is not None
        if is_dask(X):
            from gpu_mte.distributed.jobs import fit_partitions

            return fit_partitions(params, X, arguments, plan, earlier, by_fold), None
        rule = FoldRule() if by_fold else None
        fit = partial(SourceJob.fit, earlier=earlier, rule=rule, needs_labels=self._needs_labels(is_batch))
        if is_source(X) and (fitted := on_source(X, params, arguments, fit, plan)):
            return fitted, None
        with self._batch(X, arguments, plan, is_batch) as batch:
            if batch is None:
                return self._fitted, read_frame(X)
            if batch.settings.as_of:
                require_servable(batch.settings)
            verbose = self.verbose and earlier is None
            state = sum_by_fold(batch) if by_fold else training.fit(batch, verbose)
            return add_state(earlier, state, batch.backend), batch.inputs.frame

    def _plan_for_batch(self, arguments: dict[str, Any]) -> Plan | None:
        """That of the earlier batches, after checking that the parameters still suit it. None for the first."""
        settings, options = check_parameters(self._params())
        if not self.__sklearn_is_fitted__():
            require_mergeable(settings, settings)
            if wants_search(self.crosses):
                raise ValueError(
                    "crosses='auto' chooses on all rows, so it cannot start from a batch. Call fit on a sample, "
                    "then pass its crosses_ as crosses."
                )
            return None
        fitted = self._fitted
        require_mergeable(fitted.settings, settings)
        self._require_same_keys()
        arguments["y"] = as_target_names(arguments["y"], fitted.schema.side_columns)
        return Plan(fitted.schema, settings, options, self.categories, fitted.targets, fitted.declared(self.categories))

    @contextmanager
    def _batch(
        self, X: TableLike, arguments: dict[str, Any], plan: Plan | None = None, is_batch: bool = False
    ) -> Iterator[Batch | None]:
        """The checked training rows, or None for a later batch without any.

        Within this context, running out of memory gives an error with a remedy.
        """
        inputs = read_inputs(X, **arguments)
        backend = self._backend_for(inputs.frame)
        if is_batch and not inputs.targets and isinstance(self.cv, Expanding) and self.cv.time is not None:
            inputs = without_labels(inputs, [spec.name for spec in plan.known_targets] if plan else ["y"])
        with explain_memory_errors(backend.on_device):
            if plan is None:
                yield Batch.first(self._params(), inputs, backend, needs_labels=self._needs_labels(is_batch))
            elif inputs.frame.n_rows:
                batch = Batch.read(plan, inputs, backend)
                batch.warn_of_doubtful_times()
                yield batch
            else:
                yield None

    def _needs_labels(self, is_batch: bool) -> bool:
        """A first batch needs none if the targets' types are given."""
        return not is_batch or "auto" in np.atleast_1d(self.target_type).tolist()

    def _timed_batch(self, X: TableLike, y: Any, weights: Any, method: str) -> AbstractContextManager[Batch | None]:
        if not isinstance(self.cv, Expanding) or self.cv.time is None:
            raise ValueError(f"{method} needs cv=Expanding(time=...). Without time, pass fold_ids to partial_fit.")
        arguments = {"y": y, "sample_weight": weights}
        return self._batch(X, arguments, self._plan_for_batch(arguments), is_batch=True)

    def _require_same_keys(self) -> None:
        """Refuses a batch if `columns` or `crosses` were changed since the first."""
        schema = self._fitted.schema
        is_implicit = self.columns is None or callable(self.columns)
        columns = schema.columns if is_implicit else resolve_columns(self.columns, schema.names)
        crosses = None if wants_search(self.crosses) else self.crosses
        earlier = None if wants_search(self.crosses) else self.crosses_
        if resolve_keys(columns, crosses, schema.names) != resolve_keys(schema.columns, earlier, schema.names):
            raise ValueError("columns or crosses differ from those of the earlier batches. Restore them, or fit again.")


def _batch_name(kind: str, batch_id: str | int | date | None) -> str | None:
    if not isinstance(batch_id, str | int | np.integer | date | np.datetime64 | None):
        raise TypeError(f"batch_id must be text, an integer or a date, got {quote(batch_id)}.")
    return None if batch_id is None else f"{kind}:{batch_id}"
