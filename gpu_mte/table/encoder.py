"""The public estimator."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, Self

import pyarrow as pa
from tqdm import tqdm

from gpu_mte.arrays import Array
from gpu_mte.backends import Backend
from gpu_mte.data.frames import table_in
from gpu_mte.encoding.batch import Inputs
from gpu_mte.encoding.schema import build_schema, resolve_columns
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.joint.base import ModelEncoder
from gpu_mte.table.outputs import TableOutputs
from gpu_mte.table.parsing import ParsedFrame, choose_parsing, warn_if_spoiled
from gpu_mte.table.planning import KINDS, Treatment, choose_treatment
from gpu_mte.table.training import fit_table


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

    _outputs_class = TableOutputs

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
        return table_in(self._fitted.schema.library, pa.table(self._fitted_outputs.plan))

    def _train(self, inputs: Inputs, backend: Backend, encodes_rows: bool) -> tuple[TableOutputs, Array | None]:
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
        return fit_table(params, replace(inputs, frame=frame), treatments, parsings, backend, encodes_rows)

    def _resolve_kinds(self, inputs: Inputs) -> dict[Hashable, str]:
        kinds = {} if self.kinds is None else self.kinds
        if not isinstance(kinds, Mapping) or not all(
            isinstance(kind, str) and kind in KINDS for kind in kinds.values()
        ):
            raise ValueError(f"kinds must be a dict from column names to one of {KINDS}, got {kinds!r}.")
        keys = resolve_columns(list(kinds), inputs.frame.names, "kinds")
        return {key.given: kind for key, kind in zip(keys, kinds.values(), strict=True)}
