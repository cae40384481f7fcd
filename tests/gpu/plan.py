"""What each job would ask of an H100, found with no GPU by running the real CuPy dry. Run it as `make gpu-plan`.

A launch is a kernel or a call of CUB or Thrust. A pass is a launch whose work grows with the rows, which is found by
running the job again on half of them. Scratch is the peak of device memory, less the input and the output.
"""

import argparse
import json
import os
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from benchmarks import gpu_jobs
from gpu_mte import TargetEncoder
from tests.doubles import dry_cupy, shadow

ROWS = {"crosses": 100_000, "expanding": 8_000_000, "default": 4_000_000, "f1": 4_000_000}
USUAL_ROWS = 2_000_000

BUDGETS = {
    "default": {"launches": 20, "passes": 4, "waits": 3},
    "f1": {"launches": 5, "passes": 2, "waits": 2},
    "crosses": {"launches": 1500, "passes": 1200, "waits": 30},
    "expanding": {"launches": 120, "passes": 25, "waits": 6, "bytes_per_row": 60},
    "transform": {"waits": 0},
}

_GROWTH, _ROWS_PER_VALUE = 1.1, 100
"""An array grows with the rows if doubling them multiplies it by more than the first, and it gains a value for every so
many of them. The second leaves out small tables that grow with their logarithm, as the checkpoints in time do.
"""


def used_encoder(X, y):
    """It has made its tables, which it does at its first `transform`."""
    encoder = TargetEncoder(backend="cupy").fit(X, y)
    encoder.transform(X[:1000])
    return encoder, X


def transform(encoder, X, *, backend):
    return encoder.transform(X)


JOBS = gpu_jobs.JOBS | {"transform": gpu_jobs.Job(gpu_jobs.keys_and_flags, transform)}


@dataclass(frozen=True)
class Plan:
    n_rows: int
    steps: list
    growing: list
    """For each step, whether its work grows with the rows."""
    scratch_bytes: int

    @property
    def passes(self):
        pairs = zip(self.steps, self.growing, strict=True)
        return [launch for step, grows in pairs if grows for launch in step.launches]

    @property
    def narrow_passes(self):
        return [(name, blocks) for name, blocks in self.passes if blocks and blocks < dry_cupy.MULTIPROCESSORS]

    def counts(self):
        return {
            "launches": sum(len(step.launches) for step in self.steps),
            "passes": len(self.passes),
            "waits": sum(step.waits for step in self.steps),
            "bytes_per_row": round(self.scratch_bytes / self.n_rows, 1),
        }

    def faults(self, budget):
        counts = self.counts()
        over = [
            f"{counts[what]:,} {what}, over the budget of {most:,}"
            for what, most in budget.items()
            if counts[what] > most
        ]
        narrow = Counter(self.narrow_passes)
        return over + [f"{n} pass(es) of {name} in only {blocks} block(s)" for (name, blocks), n in narrow.items()]

    def listing(self):
        for step, grows in zip(self.steps, self.growing, strict=True):
            asked = [f"{name} [{blocks or 'library'}]" for name, blocks in step.launches]
            asked += ["fill or copy"] * step.fills_and_copies + ["wait"] * step.waits
            kind = "pass" if grows and step.launches else ""
            yield f"    {kind:5}{step.name:24}{max(step.sizes, default=0):>12,}  {', '.join(asked)}"


def trace(job, n_rows, n_levels):
    """The steps of one run, and its scratch bytes."""
    inputs = [job.place(column, shadow) for column in job.make(n_rows, n_levels)]
    inputs = used_encoder(*inputs) if job.run is transform else inputs
    pool = shadow.real.get_default_memory_pool()
    before = dry_cupy.device.peak_bytes = pool.used_bytes()
    shadow.steps.clear()
    result = job.run(*inputs, backend="cupy")
    return list(shadow.steps), dry_cupy.device.peak_bytes - before - getattr(result, "nbytes", 0)


def make_plan(job, n_rows):
    n_levels = n_rows // 40
    half, _ = trace(job, n_rows // 2, n_levels)
    steps, scratch_bytes = trace(job, n_rows, n_levels)
    earlier = dict(zip(_places(half), half, strict=True))
    pairs = zip(_places(steps), steps, strict=True)
    growing = [_has_grown(step, earlier.get(place), n_rows // 2) for place, step in pairs]
    return Plan(n_rows, steps, growing, scratch_bytes)


def _has_grown(step, earlier, n_added_rows):
    """One array that grows is enough, and a step that the smaller run lacks is counted too."""
    if earlier is None or len(earlier.sizes) != len(step.sizes):
        return True
    pairs = zip(step.sizes, earlier.sizes, strict=True)
    return any(now > _GROWTH * before and (now - before) * _ROWS_PER_VALUE >= n_added_rows for now, before in pairs)


def _places(steps):
    """Each step's name and how often that came before, by which two runs are matched."""
    seen = Counter()
    for step in steps:
        seen[step.name] += 1
        yield step.name, seen[step.name]


def main(argv=None):
    parser = argparse.ArgumentParser(prog="make gpu-plan", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rows", type=int, help="for every job, in place of its own number")
    parser.add_argument("--steps", action="store_true", help="list every call that asks something of the device")
    parser.add_argument("--json", type=Path, help="also write the counts to this file")
    options = parser.parse_args(argv)
    os.environ["GPU_MTE_SELF_CHECK"] = "0"  # It runs once in a process, and is no part of any job.
    sys.modules["cupy"] = shadow

    print(f"{'job':12}{'rows':>11}{'launches':>10}{'passes':>8}{'waits':>7}{'bytes a row':>13}{'fills, copies':>15}")
    counts, failed = {}, []
    for name in options.jobs:
        plan = make_plan(JOBS[name], options.rows or ROWS.get(name, USUAL_ROWS))
        counts[name], faults = plan.counts(), plan.faults(BUDGETS.get(name, {}))
        fills = sum(step.fills_and_copies for step in plan.steps)
        row = "{launches:>10,}{passes:>8,}{waits:>7,}{bytes_per_row:>13,}".format(**counts[name])
        lines = [f"{name:12}{plan.n_rows:>11,}{row}{fills:>15,}", *(f"  ! {fault}" for fault in faults)]
        print(*lines, *(plan.listing() if options.steps else ()), sep="\n", flush=True)
        if options.json:
            options.json.write_text(json.dumps(counts, indent=2))
        if faults and name in BUDGETS:
            failed.append(name)
    if failed:
        sys.exit(f"Outside the budget: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
