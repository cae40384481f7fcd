"""Fitting a whole table: from the treatment of each column to keys, crosses, means and the joint model."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpu_mte.arrays import Array
from gpu_mte.backends import FIRST, MISSING, Backend
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding import training
from gpu_mte.encoding.batch import Batch, Inputs
from gpu_mte.encoding.cross_search import search_crosses
from gpu_mte.encoding.keys.base import ColumnKey
from gpu_mte.encoding.keys.bins import Bins
from gpu_mte.encoding.merging import settle
from gpu_mte.encoding.schemes import fold_scheme
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.errors import NoTargetError
from gpu_mte.joint.model import Formula
from gpu_mte.joint.quantities import Quantity
from gpu_mte.joint.solver import Stopping
from gpu_mte.joint.training import fit_joint, joint_folds
from gpu_mte.runtimes.fitted import Fitted
from gpu_mte.table.describing import describe
from gpu_mte.table.outputs import Flag, TableOutputs
from gpu_mte.table.planning import MIN_ROWS, Treatment

MAX_FLAGS = 16


def fit_table(
    params: dict[str, Any],
    inputs: Inputs,
    treatments: Sequence[Treatment],
    parsings: Mapping[Hashable, str],
    backend: Backend,
    encodes_rows: bool,
) -> tuple[TableOutputs, Array | None]:
    """`params` are those of a `TargetEncoder`, and `inputs` has its columns parsed."""
    has_joint, verbose = not isinstance(params["cv"], Expanding), params["verbose"]
    if not has_joint:
        treatments = [treatment._replace(details=(), words=()) for treatment in treatments]
    keys = [key for treatment in treatments for key in (*treatment.means, *treatment.levels, *treatment.details)]
    also_read = [treatment.column for treatment in treatments if treatment.is_number or treatment.words]
    if inputs.frame.n_rows and not keys and not also_read:
        raise NoTargetError(
            f"There is nothing to encode: with n_samples={inputs.frame.n_rows}, every column is empty, constant or an "
            "id. Pass more rows, or say what a column is with kinds={name: 'category'}."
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
    model = joint = None
    words = [key for treatment in treatments for key in treatment.words]
    formula = Formula(batch.schema.keys, words, numbers if batch.n_rows >= MIN_ROWS else [])
    if has_joint and any(formula):
        model, joint = fit_joint(batch, formula, folds, Stopping(), verbose)

    plan = describe(treatments, parsings, flags, batch.schema, has_joint)
    used = {name: parsing for name, parsing in parsings.items() if name in batch.schema.read_columns}
    outputs = TableOutputs(Fitted([settle(state, backend)], backend.name), used, numbers, gaps, flags, model, plan)
    return outputs, outputs.assemble(batch.coder(), means, joint) if encodes_rows else None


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
