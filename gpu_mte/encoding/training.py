"""Fitting: from a batch to a state and, for `fit_transform`, the encodings of its own rows."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from tqdm import tqdm

from gpu_mte.arrays import Array, allow_underflow
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.keys.combined import with_pairs_learned
from gpu_mte.encoding.naming import output_names
from gpu_mte.encoding.output import Features, Layout
from gpu_mte.encoding.schemes import choose_scheme, choose_totals
from gpu_mte.encoding.schemes.base import Scheme, Totals
from gpu_mte.encoding.state import KeySums, State


@allow_underflow
def fit(batch: Batch, verbose: bool = False, totals: Totals | None = None) -> State:
    totals = totals or choose_totals(batch)

    def sum_key(key: Key, codes: Array, size: int) -> KeySums:
        return totals.key_sums(codes, [totals.total(target, codes, size) for target in totals.targets])

    return _fit_each_key(totals, sum_key, verbose)


@allow_underflow
def fit_transform(batch: Batch, verbose: bool = False, scheme: Scheme | None = None) -> tuple[State, Array]:
    """The state, and the encodings as (output columns, rows)."""
    schema, settings = batch.schema, batch.settings
    output_names(schema, settings, batch.specs)  # Refuses bad names before the work is done.
    features = Features(Layout.of(schema, settings, batch.specs), settings, batch.n_rows, settings.dtype, batch.backend)
    scheme = scheme or choose_scheme(batch)
    state = _fit_each_key(scheme, partial(scheme.encode_key, features=features), verbose)
    return state, scheme.finish(features)


def _fit_each_key(totals: Totals, use_codes: Callable[[Key, Array, int], KeySums], verbose: bool) -> State:
    batch = totals.batch
    schema, backend, coder = batch.schema, batch.backend, batch.coder()
    overall, sums = totals.overall_sums(), dict[Key, KeySums]()

    with tqdm(total=len(schema.keys), unit="key") if verbose else nullcontext() as progress:

        def fit_key(key: Key) -> KeySums:
            codes = coder.code(key)
            size = coder.codebooks[key].size
            totals.require_memory(key, size)
            key_sums = use_codes(key, codes, size)
            if progress is not None:
                progress.update()
            return key_sums

        for stage in schema.stages:
            for keys in with_pairs_learned(stage, coder, batch.n_rows):
                sums.update(zip(keys, backend.map(fit_key, keys), strict=True))
    codebooks = {key: coder.codebooks[key] for key in schema.keys}
    state = State(batch.settings, schema, batch.specs, codebooks, sums, overall, None, batch.n_counted)
    return totals.completed(replace(state, weight_scale=batch.weight_scale, n_copies=batch.n_copies))
