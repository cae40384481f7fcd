"""The public estimator."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import pyarrow as pa
from tqdm import tqdm

from gpu_mte.arrays import Array
from gpu_mte.backends import FIRST, MISSING, Backend
from gpu_mte.data.frames import table_in
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding import training
from gpu_mte.encoding.batch import Batch, Inputs
from gpu_mte.encoding.cross_search import search_crosses
from gpu_mte.encoding.keys.base import ColumnKey
from gpu_mte.encoding.keys.bins import Bins
from gpu_mte.encoding.merging import settle
from gpu_mte.encoding.schema import build_schema, resolve_columns
from gpu_mte.encoding.schemes import fold_scheme
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.errors import NoTargetError
from gpu_mte.joint.base import ModelEncoder
from gpu_mte.joint.quantities import Quantity
from gpu_mte.joint.solver import Stopping
from gpu_mte.joint.training import fit_joint, joint_folds
from gpu_mte.runtimes.fitted import Fitted
from gpu_mte.table.model import Flag, TableModel
from gpu_mte.table.parsing import ParsedFrame, choose_parsing, warn_if_spoiled
from gpu_mte.table.planning import KINDS, MIN_ROWS, Treatment, choose_treatment, describe

MAX_FLAGS = 16


class TableEncoder(ModelEncoder):
    """Turn a raw frame into finite numbers that any model can learn from, with no settings needed.

    It chooses keys by the type of each column and finds the crosses that add signal. The output has the numbers
    themselves, a mean and a count for each category, and a `JointEncoder`'s column over all keys, bins of numbers,
    parts of dates and words of text. Ids, constants and empty columns are dropped. `plan_` shows what it did.

    Use `fit_transform` on training rows: it encodes each from other rows only. Use `transform` on new rows.

    Parameters
    ----------
    cv : int, splitter, (train, test) pairs or Expanding, default 5
        Which rows each training row is encoded from. `Expanding` leaves the joint column out.
    kinds : dict, optional
        For the columns that it would get wrong: from a name to "category", "number", "text" or "drop".
    prior : float or list of float, optional
        What the means shrink to. Under `Expanding` without it, the means of the first rows are NaN.
    target_type, backend, shuffle, random_state, names, dtype, n_jobs, verbose
        As for `TargetEncoder`.

    Examples
    --------
    >>> import pandas as pd
    >>> X = pd.DataFrame({"id": range(90), "city": ["Oslo", "Lima", "Pune"] * 30, "price": [1.5, 9.5] * 45})
    >>> list(TableEncoder().fit_transform(X, [1, 0, 0] * 30))
    ['price', 'city_mean', 'city_count', 'joint']
    """

    _kind, _model_class = "table", TableModel

    def __init__(
        self,
        *,
        target_type: Any = "auto",
        cv: Any = 5,
        backend: str = "auto",
        kinds: Mapping[Any, str] | None = None,
        prior: Any = None,
        shuffle: bool = True,
        random_state: Any = 0,
        names: Any = None,
        dtype: Any = "float64",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.target_type = target_type
        self.cv = cv
        self.backend = backend
        self.kinds = kinds
        self.prior = prior
        self.shuffle = shuffle
        self.random_state = random_state
        self.names = names
        self.dtype = dtype
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        groups: Any = None,
        fold_ids: Any = None,
        time: Any = None,
    ) -> Self:
        """Learn from all rows, for `transform` on other rows. The arguments are those of `fit_transform`."""
        self._fit(X, y, False, sample_weight=sample_weight, groups=groups, fold_ids=fold_ids, time=time)
        return self

    def fit_transform(
        self,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        groups: Any = None,
        fold_ids: Any = None,
        time: Any = None,
    ) -> Any:
        """Learn from all rows, and encode each from the rows that `cv` allows it. See `TargetEncoder.fit_transform`."""
        return self._fit(X, y, True, sample_weight=sample_weight, groups=groups, fold_ids=fold_ids, time=time)

    @property
    def plan_(self) -> Any:
        """A frame with a row for each input column: what it was taken for, and what was done with it."""
        return table_in(self._fitted.schema.library, pa.table(self._fitted_model.plan))

    def _train(self, inputs: Inputs, backend: Backend, encodes_rows: bool) -> tuple[TableModel, Array | None]:
        params = self._key_params(stats=["mean", "count"])
        names = build_schema(inputs.frame, None, None, "drop", inputs.side_columns).read_columns
        kinds, unparsed = self._resolve_kinds(inputs), ParsedFrame(inputs.frame, {})
        times = (self.cv.time, self.cv.label_time) if isinstance(self.cv, Expanding) else (None, None)
        if times[1] not in (None, times[0]):  # When its label arrives is not known when a row is served.
            kinds[times[1]] = "drop"
        parsings = {
            name: parsing
            for name in names
            if (name in times or kinds.get(name) in (None, "number"))
            and (parsing := choose_parsing(unparsed.column(name), as_number=kinds.get(name) == "number"))
        }
        frame = ParsedFrame(unparsed, parsings)
        treatments = [
            Treatment(name, "drop")
            if kinds.get(name) == "drop"
            else choose_treatment(frame.column(name), kinds.get(name), backend)
            for name in tqdm(names, unit="column", disable=not self.verbose)
        ]
        for treatment in treatments:
            if treatment.kind == "id":
                warn_if_spoiled(frame.column(treatment.column))

        inputs = replace(inputs, frame=frame)
        has_joint, verbose = not isinstance(params["cv"], Expanding), params["verbose"]
        if not has_joint:
            treatments = [treatment._replace(details=(), words=()) for treatment in treatments]
        keys = [key for treatment in treatments for key in (*treatment.means, *treatment.levels, *treatment.details)]
        also_read = [treatment.column for treatment in treatments if treatment.is_number or treatment.words]
        if inputs.frame.n_rows and not keys and not also_read:
            raise NoTargetError(
                f"There is nothing to encode: with n_samples={inputs.frame.n_rows}, every column is empty, constant or "
                "an id. Pass more rows, or say what a column is with kinds={name: 'category'}."
            )
        batch = Batch.first(params | {"columns": keys}, inputs, backend, also_read).with_codes()
        folds = joint_folds(batch) if encodes_rows and has_joint else None
        flags = _choose_flags(batch, treatments)
        batch = _with_crosses(batch, treatments, {flag.column for flag in flags}, has_joint)
        numbers = [
            Quantity.learn(inputs.frame.column(treatment.column), batch.weights, backend, is_lenient=True)
            for treatment in treatments
            if treatment.is_number
        ]
        gaps = [treatment.column for treatment in treatments if treatment.is_number and treatment.missing]

        if encodes_rows:
            state, means = training.fit_transform(batch, verbose, None if folds is None else fold_scheme(batch, folds))
        else:
            state = training.fit(batch, verbose)
        fitted, joint, predictions = Fitted([settle(state, backend)], backend.name), None, None
        words = [key for treatment in treatments for key in treatment.words]
        terms = batch.schema.keys, words, numbers if batch.n_rows >= MIN_ROWS else []
        if has_joint and any(terms):
            joint, predictions = fit_joint(batch, fitted, terms, folds, Stopping(), verbose)

        plan = describe(treatments, parsings, {flag.column for flag in flags}, batch.schema, has_joint)
        used = {name: parsing for name, parsing in parsings.items() if name in batch.schema.read_columns}
        model = TableModel(fitted, used, numbers, gaps, flags, joint, plan)
        return model, model.assemble(batch.coder(), means, predictions) if encodes_rows else None

    def _resolve_kinds(self, inputs: Inputs) -> dict[Hashable, str]:
        kinds = {} if self.kinds is None else self.kinds
        if not isinstance(kinds, Mapping) or not all(
            isinstance(kind, str) and kind in KINDS for kind in kinds.values()
        ):
            raise ValueError(f"kinds must be a dict from column names to one of {KINDS}, got {kinds!r}.")
        keys = resolve_columns(list(kinds), inputs.frame.names, "kinds")
        return {key.given: kind for key, kind in zip(keys, kinds.values(), strict=True)}


def _choose_flags(batch: Batch, treatments: Sequence[Treatment]) -> list[Flag]:
    """Flags say all that means would and carry no noise, so they stand in wherever they take no more columns."""
    most = min(MAX_FLAGS, 1 + sum(spec.width for spec in batch.specs))
    flags = []
    for name in (treatment.column for treatment in treatments if treatment.kind == "category"):
        vocabulary: Vocabulary = batch.coded[ColumnKey(name)][0]
        if len(vocabulary) + vocabulary.has_missing <= most:
            labels = vocabulary.to_numpy()
            own = [Flag(name, FIRST + int(at), str(labels[at])) for at in vocabulary.sorted_positions()]
            own += [Flag(name, MISSING, "missing")] * vocabulary.has_missing
            flags += own[1:] if len(own) == 2 else own
    return flags


def _with_crosses(batch: Batch, treatments: Sequence[Treatment], flagged: set[Hashable], has_joint: bool) -> Batch:
    """With the crosses that add signal, and with output for only those keys whose means are wanted."""
    codes = {key: batch.coded[key][1] for treatment in treatments for key in (*treatment.means, *treatment.levels)}
    crosses = search_crosses(codes, batch.targets, batch.options.seed, batch.backend) if len(codes) > 1 else ()
    means = tuple(key for treatment in treatments if treatment.column not in flagged for key in treatment.means)
    # Trees cross numbers better than bins do, and are misled by such means. So these serve the joint model alone.
    written = tuple(cross for cross in crosses if not (has_joint and any(isinstance(key, Bins) for key in cross.parts)))
    unwritten = tuple(key for key in (*batch.schema.columns, *crosses) if key not in means and key not in written)
    return batch.with_schema(replace(batch.schema, columns=means, crosses=written, unwritten=unwritten)).with_codes()
