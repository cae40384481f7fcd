"""What each job would ask of an H100, counted on the emulator. Run it as `make gpu-plan`.

A launch is a kernel or a call of CUB, Thrust or cuBLAS. A pass is a launch whose arrays and memory traffic grow with
the rows, which is found by running the job again on half of them. Scratch is the peak of device memory, less the input
and the output.
"""

import argparse
import json
import os
import sys
from collections import Counter
from dataclasses import dataclass
from itertools import groupby, zip_longest
from pathlib import Path

from benchmarks import gpu_jobs
from gpu_mte import TargetEncoder
from tests import emulator
from tests.emulator import ledger
from tests.emulator.memory import memory

N_PROCESSORS = 132

ROWS = {"crosses": 100_000, "expanding": 8_000_000, "default": 4_000_000, "f1": 4_000_000, "joint": 500_000}
USUAL_ROWS = 2_000_000

BUDGETS = {
    "default": {"launches": 20, "passes": 4, "waits": 3},
    "f1": {"launches": 5, "passes": 2, "waits": 2},
    "crosses": {"launches": 1500, "passes": 1200, "waits": 30},
    "expanding": {"launches": 120, "passes": 25, "waits": 6, "bytes_per_row": 60},
    "transform": {"waits": 0},
    "joint": {"launches": 420, "passes": 45, "waits": 13},
}

_GROWTH, _ROWS_PER_BYTE = 1.1, 2
"""A size grows with the rows if doubling them multiplies it by more than the first, and it gains a byte for every so
many of them. The second leaves out small tables that grow with their logarithm, as the checkpoints in time do.
"""

_SCAN_KERNELS = {"cupy_bsum_shfl", "cupy_scan_naive", "cupy_scan_btree", "cupy_bsum_smem"}
"""The levels of CuPy's own scan. They count as one library call, since all but the first and the last are small."""


def used_encoder(X, y):
    """Its first `transform` of so many rows makes its tables and checks the keys, for which it waits."""
    encoder = TargetEncoder(backend="cupy")
    encoder.fit_transform(X, y)  # After `fit`, transforming the same rows would be checked for a leak.
    encoder.transform(X)
    return encoder, X


def transform(encoder, X, *, backend):
    return encoder.transform(X)


JOBS = gpu_jobs.JOBS | {"transform": gpu_jobs.Job(gpu_jobs.keys_and_flags, transform)}


@dataclass(frozen=True)
class Plan:
    n_rows: int
    launches: list
    growing: list
    """For each launch, whether it is a pass."""
    waits: int
    scratch_bytes: int

    @property
    def passes(self):
        return [launch for launch, grows in zip(self.launches, self.growing, strict=True) if grows]

    def counts(self):
        return {
            "launches": len(self.launches),
            "passes": len(self.passes),
            "waits": self.waits,
            "bytes_per_row": round(self.scratch_bytes / self.n_rows, 1),
        }

    def faults(self, budget):
        counts = self.counts()
        over = [
            f"{counts[what]:,} {what}, over the budget of {most:,}"
            for what, most in budget.items()
            if counts[what] > most
        ]
        narrow = Counter((one.name, one.n_blocks) for one in self.passes if 0 < (one.n_blocks or 0) < N_PROCESSORS)
        return over + [f"{n} pass(es) of {name} in only {blocks} block(s)" for (name, blocks), n in narrow.items()]

    def listing(self):
        for launch, grows in zip(self.launches, self.growing, strict=True):
            blocks, traffic = launch.n_blocks or "library", launch.n_bytes / self.n_rows
            yield f"    {'pass' if grows else '':5}{launch.name[:56]:56}{blocks:>8} blocks{traffic:>9.2f} bytes a row"


def trace(job, n_rows, n_levels):
    """The launches of one run, its waits and its scratch bytes."""
    inputs = [job.place(column, sys.modules["cupy"]) for column in job.make(n_rows, n_levels)]
    inputs = used_encoder(*inputs) if job.run is transform else inputs
    before = memory.peak_bytes = memory.used_bytes
    with ledger.recording() as book:
        result = job.run(*inputs, backend="cupy")
    scratch_bytes = memory.peak_bytes - before - getattr(result, "nbytes", 0)
    return list(_join_scans(book.launches)), book.synchronisations, scratch_bytes


def _join_scans(launches):
    for is_scan, group in groupby(launches, lambda launch: launch.name in _SCAN_KERNELS):
        run = list(group)
        n_bytes = sum(launch.n_bytes for launch in run)
        yield from [ledger.Launch("scan", None, n_bytes, run[0].array_bytes)] if is_scan else run


def make_plan(job, n_rows):
    n_levels, fewer_rows = n_rows // 40, n_rows // 2
    smaller = dict(_numbered(trace(job, fewer_rows, n_levels)[0]))
    launches, waits, scratch_bytes = trace(job, n_rows, n_levels)
    growing = [_has_grown(launch, smaller.get(place), n_rows - fewer_rows) for place, launch in _numbered(launches)]
    return Plan(n_rows, launches, growing, waits, scratch_bytes)


def _has_grown(launch, earlier, n_added_rows):
    """One array that grows is enough, but a look-up of a few values in it is no pass."""

    def grows(now, before):
        return now > _GROWTH * before and (now - before) * _ROWS_PER_BYTE >= n_added_rows

    earlier = earlier or ledger.Launch(launch.name, None, 0, ())
    arrays = zip_longest(launch.array_bytes, earlier.array_bytes, fillvalue=0)
    return grows(launch.n_bytes, earlier.n_bytes) and any(grows(*sizes) for sizes in arrays)


def _numbered(launches):
    """Each launch under its name and how often that came before, by which two runs are matched."""
    seen = Counter()
    for launch in launches:
        seen[launch.name] += 1
        yield (launch.name, seen[launch.name]), launch


def main(argv=None):
    parser = argparse.ArgumentParser(prog="make gpu-plan", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rows", type=int, help="for every job, in place of its own number")
    parser.add_argument("--steps", action="store_true", help="list every launch, with its memory traffic")
    parser.add_argument("--json", type=Path, help="also write the counts to this file")
    options = parser.parse_args(argv)
    if obstacle := emulator.obstacle("colab"):
        sys.exit(f"Nothing was counted: {obstacle}.")
    os.environ["GPU_MTE_SELF_CHECK"] = "0"  # It runs once in a process, and is no part of any job.
    emulator.start("colab", n_processors=N_PROCESSORS)

    print(f"Counted on an emulator, not on a GPU: {emulator.running}.")
    print(f"{'job':12}{'rows':>11}{'launches':>10}{'passes':>8}{'waits':>7}{'bytes a row':>13}")
    counts, failed = {}, []
    for name in options.jobs:
        plan = make_plan(JOBS[name], options.rows or ROWS.get(name, USUAL_ROWS))
        counts[name], faults = plan.counts(), plan.faults(BUDGETS.get(name, {}))
        row = "{launches:>10,}{passes:>8,}{waits:>7,}{bytes_per_row:>13,}".format(**counts[name])
        lines = [f"{name:12}{plan.n_rows:>11,}{row}", *(f"  ! {fault}" for fault in faults)]
        print(*lines, *(plan.listing() if options.steps else ()), sep="\n", flush=True)
        if options.json:
            options.json.write_text(json.dumps(counts, indent=2))
        if faults and name in BUDGETS:
            failed.append(name)
    if failed:
        sys.exit(f"Outside the budget: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
