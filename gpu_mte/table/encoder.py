"""The public estimator, and its fit: from the treatment of each column to keys, crosses, means and the joint model."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from tqdm import tqdm

from gpu_mte.arrays import Array
from gpu_mte.backends import FIRST, MISSING, Backend
from gpu_mte.data.frames import read_frame, table_in
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding import training
from gpu_mte.encoding.batch import Batch, Inputs
from gpu_mte.encoding.cross_search import search_crosses
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.keys.bins import Bins
from gpu_mte.encoding.keys.combined import Cross
from gpu_mte.encoding.leaks import warn_of_copies
from gpu_mte.encoding.output import new_block, output_names
from gpu_mte.encoding.schema import Schema, build_schema, resolve_columns, resolve_crosses, wants_search
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.encoding.training import choose_scheme, fold_scheme
from gpu_mte.errors import DataWarning, NoTargetError, quote, warn
from gpu_mte.joint.base import ModelEncoder
from gpu_mte.joint.quantities import Quantity
from gpu_mte.joint.solver import Stopping
from gpu_mte.joint.training import columns_of, fit_joint, hash_codes, joint_folds
from gpu_mte.limits import require, require_option
from gpu_mte.runtimes.fitted import add_state
from gpu_mte.storage import Saved
from gpu_mte.table.model import Flag, TableModel
from gpu_mte.table.parsing import choose_parsing, parse, parse_target, read_raw, spell
from gpu_mte.table.planning import KINDS, Profile, Treatment, choose_treatment, confirm, describe, read_plan

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from gpu_mte.base import Crosses, Names, Seed, Splits, Table, TableLike

MAX_FLAGS = 16


@dataclass(repr=False, eq=False, kw_only=True)
class TableEncoder(ModelEncoder):
    """Turn a raw frame into finite numbers that any model can learn from, with no settings needed.

    It chooses keys by the type of each column and finds the crosses that add signal. The output has the numbers
    themselves, a mean and a count for each category, and a `JointEncoder`'s column over all keys, bins of numbers,
    parts of dates and words of text. Ids, constants and empty columns are dropped. `plan_` shows what it did.

    Use `fit_transform` on training rows: it encodes each from other rows only. Use `transform` on new rows.

    Parameters
    ----------
    cv : int, splitter, (train, test) pairs, Expanding or None, default 5
        Which rows each training row is encoded from. `Expanding` leaves the joint column out.
    kinds : dict, optional
        For the columns that it would get wrong: from a name to "drop", or to any kind that `plan_` shows, such as
        "category", "number", "number or code", "date" or "text".
    decimal : "." or ",", optional
        For amounts written as text that fit both, such as "1,659". Otherwise the whole column shows it.
    dayfirst : bool, optional
        Likewise for dates such as "01/02/2024".
    crosses : "auto", list of tuples of columns, or None, default "auto"
        "auto" keeps the pairs and triples that add out-of-fold signal. A number is crossed by its bins.
    plan : frame, optional
        An earlier encoder's `plan_`, to get the same output columns in the same order.
    prior : float or list of float, optional
        What the means shrink to.
    target_type, backend, shuffle, random_state, names, dtype, n_jobs, verbose, copies
        As for `TargetEncoder`.

    Examples
    --------
    >>> import pandas as pd
    >>> X = pd.DataFrame({"id": range(90), "city": ["Oslo", "Lima", "Pune"] * 30, "price": [1.5, 9.5] * 45})
    >>> list(TableEncoder().fit_transform(X, [1, 0, 0] * 30))
    ['price', 'city_mean', 'city_count', 'joint']
    """

    _kind, _model_class = "table", TableModel

    target_type: str | Sequence[str] = "auto"
    cv: Splits = 5
    backend: str = "auto"
    kinds: Mapping[Any, str] | None = None
    decimal: str | None = None
    dayfirst: bool | None = None
    crosses: Crosses = "auto"
    plan: Table | None = None
    prior: float | Sequence[float] | None = None
    shuffle: bool = True
    random_state: Seed = 0
    names: Names = None
    dtype: DTypeLike = "float64"
    n_jobs: int | None = None
    verbose: bool = False
    copies: str = "auto"

    @property
    def plan_(self) -> Table:
        """A frame with a row for each input column: what it was taken for, and what was done with it."""
        return table_in(self._fitted.schema.library, pa.table(self._model.plan))

    def summary(self, X: TableLike | None = None) -> Table:
        """A frame with a row for each key, with bins and crosses. See `TargetEncoder.summary`."""
        state, frame = self._fitted.state, None if X is None else read_frame(X)
        return self._summary(state.schema.keys, state, frame and self._model.parsed(frame, self._backend_for(frame)))

    def _train(self, inputs: Inputs, backend: Backend, encodes_rows: bool) -> tuple[TableModel, Array | None]:
        params, has_joint = self._key_params(stats=["mean", "count"]), not isinstance(self.cv, Expanding)
        require_option("decimal", self.decimal, (None, ".", ","))
        require(self.dayfirst in (None, True, False), "dayfirst", "None, True or False", self.dayfirst)
        schema = build_schema(inputs.frame, None, None, "drop", inputs.side_columns)
        planned, edited, crosses = ([], {}, None) if self.plan is None else read_plan(self.plan, schema.labels)
        treatments, profiles = self._treat_columns(inputs, schema, planned, edited, backend)
        if not wants_search(self.crosses):
            crosses = _given_crosses(self.crosses, treatments, schema)
        elif crosses:
            used = {one.column for one in treatments if one.keys}
            crosses = [cross for cross in crosses if used.issuperset(columns_of(cross))]

        frame = inputs.frame.with_columns({name: profile.column for name, profile in profiles.items()})
        is_inferred = isinstance(self.target_type, str) and self.target_type in ("auto", "continuous")
        targets = [parse_target(one, self.decimal, backend) if is_inferred else one for one in inputs.targets]
        params |= {"columns": _keys_of(treatments, frame.n_rows), "crosses": crosses and [key.given for key in crosses]}
        also_read = [one.column for one in treatments if one.is_read_directly]
        batch = Batch.first(params, replace(inputs, frame=frame, targets=targets), backend, also_read).with_codes()
        folds = joint_folds(batch) if encodes_rows and has_joint else None
        treatments = [one if one in planned else _with_one_hot(confirm(one, batch), batch) for one in treatments]
        crosses = _search_crosses(batch, treatments) if crosses is None else crosses
        batch = _with_output_keys(batch, treatments, crosses, has_joint)

        learn = partial(Quantity.learn, weights=batch.weights, backend=backend, is_lenient=True)
        learned = backend.map(learn, [frame.column(one.column) for one in treatments if one.is_number])
        numbers = {quantity.column: quantity.for_dtype(self.dtype) for quantity in learned}
        words = [key for one in treatments for key in one.words]
        terms = batch.schema.keys, words, [numbers[one.column] for one in treatments if one.has_slope]
        make_joint = predictions = None
        if has_joint and any(terms):  # Before the means, so that their memory and the solver's do not add up.
            make_joint, predictions = fit_joint(batch, terms, folds, Stopping(), self.verbose)
        gaps = [one.column for one in treatments if one.flags_gaps]
        flags = [flag for one in treatments if one.one_hot for flag in _flags(one, batch)]
        has_amounts = any(spec.type == "continuous" for spec in batch.specs)
        fills_means = not has_joint and self.prior is None and has_amounts and bool(batch.schema.output_keys)
        if encodes_rows:
            start = len(numbers) + len(gaps) + len(flags)
            stop = start + len(output_names(batch.schema, batch.settings, batch.specs))
            width = stop + (fills_means if predictions is None else len(predictions))
            block = new_block(width, batch.n_rows, batch.settings.dtype, backend)
            scheme = choose_scheme(batch, warns_of_nan=False) if folds is None else fold_scheme(batch, folds)
            state, _ = training.fit_transform(batch, self.verbose, scheme, out=block[start:stop])
        else:
            state = training.fit(batch, self.verbose)
        warn_of_copies(state.n_copies)
        fitted = add_state(None, state, backend)
        model = TableModel(
            fitted,
            {one.column: one.parsing for one in treatments if one.parsing and one.column in batch.schema.read_columns},
            list(numbers.values()),
            gaps,
            flags,
            make_joint(fitted) if make_joint else None,
            describe(treatments, profiles, crosses, schema.labels, has_joint),
            fills_means,
        )
        return model, model.complete(block, batch.coder(), predictions) if encodes_rows else None

    def _treat_columns(
        self, inputs: Inputs, schema: Schema, planned: list[Treatment], edited: dict[Hashable, str], backend: Backend
    ) -> tuple[list[Treatment], dict[Hashable, Profile]]:
        """The treatment of each column, and the parsed values of those that are read."""
        kinds, earlier = self._resolve_kinds(inputs, edited), {one.column: one for one in planned}
        time, label_time = (self.cv.time, self.cv.label_time) if isinstance(self.cv, Expanding) else (None, None)
        if label_time not in (None, time):  # When its label arrives is not known when a row is served.
            kinds[label_time] = "drop"
        treatments, profiles = [], {}
        for name in tqdm(dict.fromkeys([*earlier, *schema.read_columns]), unit="column", disable=not self.verbose):
            asked, treatment = kinds.get(name), earlier.get(name)
            if asked in ("drop", "constant", "empty") or (self.plan is not None and not asked and not treatment):
                treatment = Treatment(name, asked or "drop")
            elif treatment and asked not in (None, treatment.kind):
                treatment = None
            is_time = name in (time, label_time)
            if treatment is None or treatment.keys or treatment.is_read_directly or is_time:
                column, parsing = read_raw(inputs.frame, name, backend), treatment and treatment.parsing
                parsing = parsing or choose_parsing(
                    column, None if is_time else asked, self.decimal, self.dayfirst, backend
                )
                profiles[name], distinct = Profile.of(*parse(column, parsing, None, backend), backend)
                treatment = treatment or choose_treatment(profiles[name], distinct, parsing, asked, backend)
                treatment = treatment._replace(parsing=parsing)
            if isinstance(self.cv, Expanding) and (treatment.details or treatment.words):
                if treatment.words and not treatment.means:
                    warn(
                        f"Column {name!r} is free text, and under Expanding there is no joint model to use its words. "
                        f"Use folds, or confirm it with kinds={{{name!r}: 'drop'}}.",
                        DataWarning,
                    )
                treatment = treatment._replace(details=[], words=[])
            treatments.append(treatment)
        return treatments, profiles

    def _resolve_kinds(self, inputs: Inputs, edited: Mapping[Hashable, str]) -> dict[Hashable, str]:
        kinds = {} if self.kinds is None else self.kinds
        listed = [*kinds.values(), *edited.values()] if isinstance(kinds, Mapping) else [None]
        if not all(isinstance(kind, str) and kind in KINDS for kind in listed):
            raise ValueError(f"kinds must be a dict from column names to one of {KINDS}, got {quote(kinds or edited)}.")
        keys = resolve_columns(list(kinds), inputs.frame.names, "kinds")
        return {**edited, **{key.given: kind for key, kind in zip(keys, kinds.values(), strict=True)}}

    def _params_to_save(self) -> dict[str, Any]:
        """`_restore` takes the plan, and the kind of each column that `kinds` names, from the fitted plan."""
        crosses = self.crosses if self.crosses is None or wants_search(self.crosses) else self.crosses_
        return super()._params_to_save() | {"plan": self.plan is not None or None, "crosses": crosses}

    def _restore(self, saved: Saved) -> None:
        super()._restore(saved)
        schema, plan = saved.fitted.schema, self._model.plan
        if saved.params.get("plan"):
            self.plan = self.plan_
        if (named := saved.params.get("kinds")) is not None:
            kinds = dict(zip(plan["column"], plan["kind"], strict=True))
            keys = resolve_columns(named, schema.names)
            self.kinds = {
                name: kinds.get(schema.labels[key.given], "drop") for name, key in zip(named, keys, strict=True)
            }


def _keys_of(treatments: Sequence[Treatment], n_rows: int) -> list[Key]:
    keys = [key for treatment in treatments for key in treatment.keys]
    if n_rows and not keys and not any(treatment.is_read_directly for treatment in treatments):
        raise NoTargetError(
            f"There is nothing to encode: with n_samples={n_rows}, every column is empty, constant or an id. Pass "
            "more rows, or say what a column is with kinds={name: 'category'}."
        )
    return keys


def _with_one_hot(treatment: Treatment, batch: Batch) -> Treatment:
    """One-hot columns say all that means would and carry no noise, so they stand in where they take no more room."""
    if treatment.kind != "category":
        return treatment
    vocabulary: Vocabulary = batch.coded[treatment.means[0]][0]
    if len(vocabulary) + vocabulary.has_missing > min(MAX_FLAGS, 1 + sum(spec.width for spec in batch.specs)):
        return treatment
    labels = [*map(spell, vocabulary.to_numpy()[vocabulary.sorted_positions()]), *[None] * vocabulary.has_missing]
    return treatment._replace(one_hot=labels[1:] if len(labels) == 2 else labels)


def _flags(treatment: Treatment, batch: Batch) -> list[Flag]:
    """A category of an earlier plan that these rows lack gets a code that no row has."""
    vocabulary: Vocabulary = batch.coded[treatment.means[0]][0]
    codes = {None: MISSING} | {spell(label): code for code, label in enumerate(vocabulary.to_numpy(), FIRST)}
    return [Flag(treatment.column, codes.get(label, -1), label or "missing") for label in treatment.one_hot]


def _given_crosses(crosses: Any, treatments: Sequence[Treatment], schema: Schema) -> list[Key]:
    """A number with many values stands for its bins."""
    bins = {one.column: one.levels[0].given for one in treatments if one.kind == "number" and one.levels}
    return [
        Cross(*(bins.get(part, part) for part in key.given))
        for key in resolve_crosses(crosses, schema.names)
        if key.parts
    ]


def _search_crosses(batch: Batch, treatments: Sequence[Treatment]) -> list[Key]:
    keys, backend = [key for one in treatments for key in (*one.means, *one.levels)], batch.backend
    if len(keys) < 2:
        return []
    # The search samples the rows in an order of their contents, so that shuffling the table changes nothing.
    codes, hashes = {key: batch.coded[key][1] for key in keys}, backend.xp.zeros(batch.n_rows, dtype="int64")
    for key, by_code in zip(keys, hash_codes(keys, {key: batch.coded[key][0] for key in keys}), strict=True):
        hashes = hashes * 1_000_003 + backend.asarray(by_code).take(codes[key])
    order = backend.xp.argsort(batch.targets[0].response.values, kind="stable")
    order = order[backend.xp.argsort(hashes[order], kind="stable")]
    return list(search_crosses(codes, batch.targets, batch.options.seed, backend, order))


def _with_output_keys(batch: Batch, treatments: Sequence[Treatment], crosses: Sequence[Key], has_joint: bool) -> Batch:
    """With codes for the crosses, and with output for only those keys whose means are wanted."""
    means = tuple(key for treatment in treatments if not treatment.one_hot for key in treatment.means)
    # Trees cross numbers better than bins do, and are misled by such means. So these serve the joint model alone.
    written = tuple(cross for cross in crosses if not (has_joint and any(isinstance(key, Bins) for key in cross.parts)))
    unwritten = tuple(key for key in (*_keys_of(treatments, batch.n_rows), *crosses) if key not in (*means, *written))
    return batch.with_schema(replace(batch.schema, columns=means, crosses=written, unwritten=unwritten)).with_codes()
