"""A small job on the primitives, by which a backend that has never run on hardware is checked at its first use."""

import os
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.types import FIRST, Decay, Parent, Response, Smoothing
from gpu_mte.errors import BackendCheckError

UNPROVEN = ("cupy", "cudf")
SWITCH = "GPU_MTE_SELF_CHECK"

_N_ROWS, _N_FOLDS = 4000, 3

_passed: set[str] = set()


def check_once(backend: Backend) -> None:
    """Raise `BackendCheckError` unless the backend agrees with NumPy. One success serves the whole process."""
    if backend.name not in UNPROVEN or backend.name in _passed or os.environ.get(SWITCH) == "0":
        return
    results = _job(backend)
    for step, expected in _job(Backend()):
        try:
            actual = to_host(next(results)[1])
        except MemoryError:
            raise
        except Exception as error:
            raise _failure(backend, f"it raised {error!r} in {step}") from error
        if np.shape(actual) != np.shape(expected) or not np.allclose(actual, expected, rtol=1e-5):
            raise _failure(backend, f"it differs from numpy in {step}")
    _passed.add(backend.name)


def _failure(backend: Backend, cause: str) -> BackendCheckError:
    return BackendCheckError(
        f"The {backend.name} backend failed the check of its first use: {cause}. Its results cannot be trusted on this "
        f"machine. Use backend='numba', and report this with the output of `python -m gpu_mte`. "
        f"{SWITCH}=0 skips the check."
    )


def _job(backend: Backend) -> Iterator[tuple[str, Array]]:
    """Each step's name and result. No result depends on the order of the codes."""
    rng, move, xp = np.random.default_rng(0), backend.asarray, backend.xp
    ids = (200 * rng.random(_N_ROWS) ** 2).astype(np.int64)
    amounts = rng.normal(ids % 5, 2)
    labels = move((amounts > 2).astype(np.int64))

    codes, distinct = backend.factorize(move(np.where(ids % 2, ids, ids << 40)))
    size = FIRST + len(distinct)
    yield "learning keys", distinct[codes - FIRST]
    yield "finding keys", backend.index(distinct).find(move(ids)) == codes
    text = pa.array([f"customer {id}" for id in ids.tolist()], pa.large_string())
    text_codes, names = backend.factorize(text)
    yield "learning text", to_host(names).take(to_host(text_codes) - FIRST).equals(text)
    yield "finding text", backend.index(names).find(text) == text_codes
    pair_codes, pairs = backend.factorize_pairs(codes, text_codes, size, size)
    yield "crosses", pairs[pair_codes - FIRST] == codes * size + text_codes

    strata, _ = backend.class_numbers(labels) or (labels.astype("int32"), 2)
    deal = backend.lazy_folds(strata, 2, _N_ROWS, _N_FOLDS, 7)
    response = Response(strata if backend.on_device else strata.astype("uint8"))
    sums = deal.sums(codes, size, response)
    yield "folds", deal.ids
    yield "counts", sums[codes]
    numbers = Response(move(amounts), move(amounts**2))
    by_fold = backend.group_sums(codes, size, deal.ids, _N_FOLDS, numbers)
    yield "sums", by_fold[codes]
    spread = backend.group_squares(codes, deal.ids, numbers, xp.ones((size, _N_FOLDS)))
    yield "spreads", backend.pool_other_folds(by_fold, spread)[codes]
    yield "sums of other folds", backend.sum_other_folds(by_fold)[codes]

    prior = xp.full((_N_FOLDS, 1), 0.5)
    _, profile = backend.sum_others_and_profile(sums, prior)
    strength = backend.likeliest_strength(profile, xp.full((_N_FOLDS, 1), _N_ROWS / 6))
    yield "the strength", strength
    means, crossed = xp.empty((2, 1, _N_ROWS))
    backend.smoothed_means(sums, codes, deal.ids, prior, False, strength, means)
    yield "means", means
    parents = [Parent(means, move(ids[None] > 5)), Parent(1 - means, move(ids[None] < 99))]
    backend.means_toward_parents(sums, codes, deal.ids, parents, strength, crossed)
    yield "means of crosses", crossed
    request = Smoothing(by_fold, codes, deal.ids, prior, False, strength, spread=spread[..., None], is_std=True)
    backend.smoothed_moments(request, means)
    yield "standard deviations", means
    rows = (move(ids.astype(np.int32)[None]), numbers.values[None], numbers.weights, deal.ids)
    effects = move(rng.normal(size=(_N_FOLDS, 1, 201)))
    yield "a joint model's sweep", backend.effect_sums(*rows, effects, prior)

    ages = move(np.linspace(0, 9, _N_ROWS))
    by_key = backend.running_sums(codes, size, response, None, Decay(ages, ages))
    overall = backend.running_sums(None, 1, numbers, None, Decay(ages, ages))[1:]
    yield "running sums", by_key
    priors = overall[:, 1:] / overall[:, :1]
    yield "priors in time", priors

    true, predicted = move(ids % 7), move(ids % 3)
    yield "the confusion matrix", to_host(backend.count_matrix(true, predicted, None, 128))[:7, :7]
    yield "the totals of each class", backend.count_margins(true, predicted, numbers.weights, 7)
