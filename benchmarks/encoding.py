"""The encoder beside its peers, and against itself. Each function yields one dict per measurement."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.measure import measure
from benchmarks.peers import PEERS, SMOOTH, Peer, scikit_learn_encoder
from benchmarks.workloads import KINDS, LEVELS, hashed, make_table, make_vocabularies
from gpu_mte import Expanding, TargetEncoder

Results = Iterator[dict[str, Any]]

MAIN_KINDS = ("dense integers", "hashed integers", "short strings")


def result(job: str, library: str, call: Callable[[], Any], **options: Any) -> dict[str, Any]:
    measured = measure(call, **options)
    row = {"job": job, "library": library, "seconds": measured.seconds, "output": measured.result}
    if measured.peak_bytes is not None and isinstance(measured.result, pd.DataFrame):
        row["output_mb"] = 8 * measured.result.size / 1e6
    return row | {"peak_mb": None if measured.peak_bytes is None else measured.peak_bytes / 1e6}


def encode(X: pd.DataFrame, y: pd.Series, time: Any = None, **params: Any) -> Callable[[], pd.DataFrame]:
    return lambda: TargetEncoder(**{"smooth": SMOOTH, "backend": "numba", **params}).fit_transform(X, y, time=time)


def in_turns(job: str, calls: dict[str, Callable[[], Any]], n_turns: int = 9) -> Results:
    """For ratios near 1, which a drift in the machine's speed would otherwise swamp."""
    turns = [[measure(call, warm_up=not turn, most=1).seconds for call in calls.values()] for turn in range(n_turns)]
    for library, times in zip(calls, zip(*turns, strict=True), strict=True):
        yield {"job": job, "library": library, "seconds": median(times)}


def checked(job: str, name: str, peer: Peer) -> dict[str, Any]:
    row = result(job, name, peer.run, warm_up=False, budget=5)
    np.testing.assert_allclose(
        row["output"].to_numpy(), peer.expected().to_numpy(), atol=1e-9, err_msg=f"{name}, {job}"
    )
    return row


def race(job: str, X: pd.DataFrame, y: pd.Series, peers: Sequence[str]) -> Results:
    ours = [result(job, backend, encode(X, y, backend=backend)) for backend in ("numba", "numpy")]
    np.testing.assert_allclose(ours[0]["output"], ours[1]["output"], atol=1e-9)
    yield from ours
    for name in peers:
        if name == "scikit-learn" or find_spec(name):
            yield checked(job, name, PEERS[name](X, y))


def main_workload(n_rows: int, peers: Sequence[str]) -> Results:
    for kind in MAIN_KINDS:
        X, y = make_table(kind, n_rows)
        yield from race(kind, X, y, peers)
        calls = {"smooth=10": encode(X, y), 'smooth="bayes"': encode(X, y, smooth="bayes")}
        yield from in_turns(f"smoothing, {kind}", calls)


def other_workloads(n_rows: int, peers: Sequence[str]) -> Results:
    peers = [name for name in peers if name != "category_encoders"]  # It would add many minutes.
    for kind in KINDS:
        if kind not in MAIN_KINDS:
            yield from race(kind, *make_table(kind, n_rows), peers)
    X, y = make_table("hashed integers", n_rows, LEVELS[-1:])
    yield from race("one hashed column", X, y, peers)
    only_scikit_learn = [name for name in peers if name == "scikit-learn"]
    yield from race("10 classes", *make_table("dense integers", n_rows, n_classes=10), only_scikit_learn)

    X, y = make_table("hashed integers", n_rows)
    for backend in ("numba", "numpy"):
        ours = TargetEncoder(smooth=SMOOTH, cv=None, backend=backend).fit(X, y)
        yield result("transform, hashed integers", backend, partial(ours.transform, X))
    for name in only_scikit_learn:
        theirs = scikit_learn_encoder().fit(X, y)
        yield checked(
            "transform, hashed integers", name, Peer(partial(theirs.transform, X), partial(ours.transform, X))
        )


def features(n_rows: int, peers: Sequence[str]) -> Results:
    X, y = make_table("dense integers", n_rows)
    for smooth in (SMOOTH, "bayes"):
        job = f"expanding, smooth={smooth}"
        yield result(job, "K-fold", encode(X, y, smooth=smooth))
        for name, time in {
            "sorted time": np.arange(n_rows),
            "sorted time with ties": np.arange(n_rows) // 50,
        }.items():
            yield result(job, name, encode(X, y, time, cv=Expanding(), smooth=smooth, prior=0.5))
        yield result(job, "shuffled", encode(X, y, cv=Expanding(), smooth=smooth, prior=0.5))

    X, y = make_table("hashed integers", n_rows, LEVELS[-1:])
    yield from in_turns("threads, one hashed column", {"all": encode(X, y), "one": encode(X, y, n_jobs=1)})

    X, y = make_table("dense integers", n_rows, (100, 100_000))
    same_levels = X.assign(pair=hashed(X["levels_100"].to_numpy() * 100_000 + X["levels_100000"].to_numpy()))
    calls = {"": encode(X, y), "hashed column": encode(same_levels, y), "cross": encode(X, y, crosses=[tuple(X)])}
    alone, *others = in_turns("a pair cross, beyond its two columns", calls)
    yield from (row | {"seconds": row["seconds"] - alone["seconds"]} for row in others)


def serving(n_rows: int, peers: Sequence[str]) -> Results:
    """One row, a small batch and a further training batch, against a small and a large vocabulary."""
    for levels in (100, max(n_rows // 4, 200)):
        X, y = make_vocabularies(levels)
        encoder, label = TargetEncoder().fit(X, y), f"{levels:,} strings a column"
        rows = X.sample(1000, replace=True, random_state=0)
        records = rows.to_dict("records")
        one = result("transform_one, 10 columns", label, lambda e=encoder, r=records: list(map(e.transform_one, r)))
        np.testing.assert_allclose(pd.DataFrame(one["output"]), encoder.transform(rows))
        yield one | {"seconds": one["seconds"] / len(records)}
        yield result("transform, 100 rows", label, partial(encoder.transform, rows[:100]))
        yield result("partial_fit, 1,000 rows", label, partial(encoder.partial_fit, rows, np.ones(1000)))
