"""The public estimator."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

from gpu_mte.arrays import Array
from gpu_mte.backends import Backend
from gpu_mte.base import one_or_all
from gpu_mte.encoding import training
from gpu_mte.encoding.batch import Batch, Inputs
from gpu_mte.encoding.keys.base import ColumnKey, Key
from gpu_mte.encoding.keys.combined import Cross
from gpu_mte.encoding.keys.words import Words
from gpu_mte.encoding.schema import build_schema, resolve_columns, wants_search
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.errors import quote
from gpu_mte.joint.base import ModelEncoder
from gpu_mte.joint.model import JointModel
from gpu_mte.joint.quantities import Quantity
from gpu_mte.joint.solver import Stopping
from gpu_mte.joint.training import fit_joint, joint_folds
from gpu_mte.limits import is_amount, is_whole, require
from gpu_mte.runtimes.fitted import Fitted, warn_of_training_rows

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from gpu_mte.base import Columns, Crosses, Names, Seed, Splits


@dataclass(repr=False, eq=False)
class JointEncoder(ModelEncoder):
    """Encode each row by one model of the target: an intercept, an effect for each key, and slopes for numbers.

    Means taken one column at a time credit a user with the effect of the items that they happened to meet. Here all
    effects are fitted together. The output is one column, `joint`, or `joint_{class}` for each class. A value that
    was not seen adds nothing, and a missing one is a category.

    Use `fit_transform` on training rows: it encodes each from other folds only. Use `transform` on new rows.

    Parameters
    ----------
    columns : list of names, positions or keys, optional
        The keys, which may be `Bins`, `DatePart`, `Within` and `Words` too. None is every column not in `numeric`.
    crosses : list of tuples of columns, or "auto", optional
        Combinations that get an effect as well.
    numeric : list of names or positions, optional
        Columns that get a slope. A missing number counts as the column's mean.
    smooth : float or "bayes", default "bayes"
        A number is the penalty of ridge regression on the one-hot keys; the intercept and the slopes are free.
        "bayes" estimates one for each key, and one for the standardised slopes.
    cv : int, splitter, (train, test) pairs or None, default 5
        Which rows each training row is encoded from.
    max_iter : int, default 500
        The most sweeps over the rows. Reaching it gives a `ConvergenceWarning`.
    tol : float, default 0.001
        How far an effect may be from the solution, in standard deviations of the target.
    target_type, shuffle, random_state, remainder, names, dtype, backend, n_jobs, verbose, copies
        As for `TargetEncoder`.

    Examples
    --------
    >>> X = [["ann", "tea"], ["ann", "pie"], ["bob", "tea"]]
    >>> encoder = JointEncoder(smooth=0).fit(X, [1.0, 3.0, 2.0])
    >>> encoder.transform([["bob", "pie"]]).round(2).tolist()
    [[4.0]]
    """

    _kind, _model_class = "joint", JointModel

    columns: Columns = None
    _: KW_ONLY
    crosses: Crosses = None
    numeric: Sequence[Hashable] | None = None
    smooth: float | str = "bayes"
    cv: Splits = 5
    target_type: str | Sequence[str] = "auto"
    backend: str = "auto"
    max_iter: int = Stopping().max_iter
    tol: float = Stopping().tol
    shuffle: bool = True
    random_state: Seed = 0
    remainder: str = "drop"
    names: Names = None
    dtype: DTypeLike = "float64"
    n_jobs: int | None = None
    verbose: bool = False
    copies: str = "auto"

    @property
    def smooth_(self) -> dict[Hashable, float] | list[dict[Hashable, float]]:
        """A dict from each key to the strength that `transform` uses. The classes of a target share theirs."""
        model = self._model
        keys = [key.given for key in (*model.keys, *model.words)]
        return one_or_all([dict(zip(keys, strengths, strict=True)) for strengths in model.strengths.tolist()])

    @property
    def n_iter_(self) -> int:
        """How many sweeps over the rows the fit took."""
        return int(self._model.n_sweeps)

    def _train(self, inputs: Inputs, backend: Backend, encodes_rows: bool) -> tuple[JointModel, Array | None]:
        self._check_own_parameters()
        keys, words, numeric = self._resolve_columns(inputs)
        also_read = list(dict.fromkeys([*(key.column for key in words), *numeric]))
        crosses = None if wants_search(self.crosses) and also_read and not keys else self.crosses
        batch = Batch.first(self._key_params(columns=keys, crosses=crosses), inputs, backend, also_read)
        folds = joint_folds(batch) if encodes_rows else None

        schema = batch.schema
        # Each level of a hierarchy has an effect, so that an unseen child still gets its parent's.
        levels = [
            level for key in schema.columns for level in ((key,) if isinstance(key, Cross) else (key, *key.ancestors))
        ]
        keys = list(dict.fromkeys([*levels, *schema.crosses]))
        batch = batch.with_schema(replace(schema, columns=(), crosses=(), unwritten=tuple(keys))).with_codes()
        quantities = [Quantity.learn(inputs.frame.column(name), batch.weights, backend, False) for name in numeric]
        fitted, stopping = Fitted([training.fit(batch)], backend.name), Stopping(int(self.max_iter), float(self.tol))
        warn_of_training_rows(fitted.state)
        make_model, predictions = fit_joint(batch, (keys, words, quantities), folds, stopping, self.verbose)
        return make_model(fitted), predictions

    def _params_to_save(self) -> dict[str, Any]:
        chosen = [key.given for key in (*self._model.keys, *self._model.words) if not isinstance(key, Cross)]
        return super()._params_to_save() | ({"columns": chosen} if callable(self.columns) else {})

    def _resolve_columns(self, inputs: Inputs) -> tuple[list[Key], list[Words], list[Hashable]]:
        listed = () if self.numeric is None else resolve_columns(self.numeric, inputs.frame.names, "numeric")
        numeric = [key.column for key in listed if isinstance(key, ColumnKey)]
        if len(numeric) < len(listed):
            raise ValueError(
                f"numeric takes names or positions of columns, got {quote(self.numeric)}. Put keys in columns."
            )
        chosen = build_schema(inputs.frame, self.columns, self.crosses, "drop", inputs.side_columns, numeric).columns
        keys = [key for key in chosen if not isinstance(key, Words) and (self.columns is not None or key not in listed)]
        return keys, [key for key in chosen if isinstance(key, Words)], numeric

    def _check_own_parameters(self) -> None:
        if isinstance(self.cv, Expanding):
            raise ValueError(
                "JointEncoder cannot use Expanding(), which would take a model for each row. For rows in time order "
                "use TargetEncoder or TableEncoder; otherwise pass a fold count."
            )
        is_bayes = isinstance(self.smooth, str) and self.smooth == "bayes"
        require(is_bayes or is_amount(self.smooth), "smooth", "a finite number >= 0 or 'bayes'", self.smooth)
        require(is_whole(self.max_iter) and self.max_iter >= 1, "max_iter", "an integer >= 1", self.max_iter)
        require(isinstance(self.tol, Real) and self.tol > 0, "tol", "a number above 0", self.tol)
