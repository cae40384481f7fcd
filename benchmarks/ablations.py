"""What each part of `TableEncoder` is worth: `python -m benchmarks.ablations`.

Prints the held-out loss without the part over the loss with it, on the tables where the part is used.
"""

import argparse
import json
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd

from benchmarks import quality, tables
from gpu_mte import Bins, TableEncoder
from gpu_mte.table import encoder, planning

WHOLE = "whole"


class Part(NamedTuple):
    shows_as: str
    """A pattern that is in the plan or the output names of a table that uses the part."""
    switched_off: Callable[[], AbstractContextManager] | None = None
    """None if it is enough to drop the output columns of that pattern."""


def without_keys(is_dropped: Callable[[object], bool]) -> Callable[[], AbstractContextManager]:
    def choose(*arguments):
        treatment = planning.choose_treatment(*arguments)
        fields = ("means", "levels", "details", "words")
        return treatment._replace(
            **{field: [key for key in getattr(treatment, field) if not is_dropped(key)] for field in fields}
        )

    return lambda: patch.object(encoder, "choose_treatment", choose)


PARTS = {
    "the joint column": Part("^joint(?:$|_)"),
    "means": Part("_mean(?:$|_)"),
    "counts": Part("_count$"),
    "crosses": Part("^crossed$", lambda: patch.object(encoder, "search_crosses", return_value=())),
    "one-hot columns": Part("one-hot", lambda: patch.object(encoder, "MAX_FLAGS", 0)),
    "numbers as codes": Part("number or code", lambda: patch.object(planning, "MIN_JAGGED", np.inf)),
    "bins": Part(" bins", without_keys(lambda key: isinstance(key, Bins))),
    "fine bins": Part("32 bins", without_keys(lambda key: getattr(key, "bins", 0) == planning.FINE_BINS)),
    "all of the text": Part("words, pairs", without_keys(lambda key: hasattr(key, "unit"))),
    "word pairs": Part("words, pairs", without_keys(lambda key: getattr(key, "unit", "") == "pairs")),
    "letters": Part("pairs, letters", without_keys(lambda key: getattr(key, "unit", "") == "letters")),
}


def ablate(split: quality.Split, parts: Sequence[str]) -> dict[str, dict[str, float]]:
    """Each learner's loss with the whole encoder, and without each of the parts that it uses here."""

    def encode(context):
        fitted, X = TableEncoder(random_state=split.seed), split.X
        with context:
            train = fitted.fit_transform(X.iloc[split.train], split.y.iloc[split.train])
        return fitted, (train, fitted.transform(X.iloc[split.test]))

    def score(features):
        return {learner: quality.held_out_loss(learner, *features, split) for learner in quality.BOTH}

    whole, features = encode(nullcontext())
    plan = pd.Series([*whole.plan_["kind"], *whole.plan_["treatment"], "crossed" * bool(whole.crosses_)])
    results = {WHOLE: score(features)}
    for name in parts:
        pattern, switched_off = PARTS[name]
        if switched_off is None and (is_part := features[0].columns.str.contains(pattern)).any():
            results[name] = score([frame.loc[:, ~is_part] for frame in features])
        elif switched_off is not None and plan.str.contains(pattern).any():
            results[name] = score(encode(switched_off())[1])
    return results


def report(results: dict[str, list[dict]]) -> str:
    lines = [["Without", "Tables", *(f"{learner}{end}" for learner in quality.BOTH for end in ("", " range"))]]
    lines.append(["---"] * len(lines[0]))
    for part in PARTS:
        used = [splits for splits in results.values() if any(part in split for split in splits)]
        line = [part, str(len(used))]
        for learner in quality.BOTH if used else ():
            ratios = [
                sum(split.get(part, split[WHOLE])[learner] for split in splits)
                / sum(split[WHOLE][learner] for split in splits)
                for splits in used
            ]
            line += [f"{np.exp(np.log(ratios).mean()):.3f}", f"{min(ratios):.2f} to {max(ratios):.2f}"]
        lines += [line] * bool(used)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablations", description=__doc__)
    everything = tables.available() + tables.R_TABLES
    parser.add_argument("--tables", nargs="+", choices=everything, default=everything)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--rows", type=int, default=quality.MOST_ROWS, help="the most rows to take from a table")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    parser.add_argument("--resume", action="store_true", help="keep the results that are in --out already")
    args = parser.parse_args(argv)

    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / f"ablations-{args.rows}-rows.json"
    results = json.loads(path.read_text()) if args.resume and path.exists() else {}
    with warnings.catch_warnings(action="ignore"):
        for name in args.tables:
            done, splits = results.setdefault(name, []), quality.make_splits(tables.load(name), args.rows, args.splits)
            for split in islice(splits, len(done), args.splits):
                done.append(ablate(split, args.parts))
                path.write_text(json.dumps(results))
    print(report({name: results[name] for name in args.tables}))


if __name__ == "__main__":
    main()
