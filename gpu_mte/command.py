"""`gpu-mte encode` and `gpu-mte apply`: from Parquet files to Parquet files, a chunk of rows at a time."""

import argparse
import re
from itertools import chain
from pathlib import Path

import pyarrow as pa

from gpu_mte import TargetEncoder, load
from gpu_mte.backends import BACKENDS
from gpu_mte.batches.files import draft_of, open_parquet, require_apart, write_parquet
from gpu_mte.batches.sources import Source
from gpu_mte.data.column import as_number

_ENCODE = """Write training features: the input's columns, then one feature for each key, statistic and class, such as
user_mean. Each row is encoded from the other folds, so it never meets its own target. IN is read twice."""
_APPLY = """Write the input's columns and the features of a saved encoder. This is for new rows: on the rows that the
encoder was fitted on it leaks the target, so take their features from `encode`."""
_OPTIONS = {"X": "IN", "cv": "--folds", "fold_ids": "--fold-ids", "sample_weight": "--weight"}
_EXAMPLE = "example: gpu-mte encode visits/ features/ --target clicked --columns user,site --save encoder.mte"


def add_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    encoding = commands.add_parser("encode", help="write training features", description=_ENCODE, epilog=_EXAMPLE)
    applying = commands.add_parser("apply", help="encode new rows with a saved encoder", description=_APPLY)
    applying.add_argument("encoder", type=Path, metavar="ENCODER", help="a file written by --save, or by save()")
    for command, run in ((encoding, encode), (applying, apply)):
        command.set_defaults(run=run)
        add = command.add_argument
        add("input", type=Path, metavar="IN", help="a Parquet file, or a folder of them")
        add("output", type=Path, metavar="OUT", help="a new file if it ends in .parquet, otherwise a new folder")
        add("--backend", choices=["auto", *BACKENDS], default="auto", help="cupy and cudf use a GPU (default: auto)")
        add("--quiet", action="store_true", help="show no progress")
    add = encoding.add_argument
    add("--target", required=True, metavar="COLUMN", help="the column to predict")
    add("--columns", type=_names, metavar="A,B", help="the columns to encode (default: all others)")
    add("--save", type=Path, metavar="FILE", help="save the encoder, for `gpu-mte apply` or gpu_mte.load")
    add("--cross", type=_names, action="append", metavar="A,B", help="also encode this combination; may be repeated")
    add(
        "--stats", type=_names, default="mean", metavar="A,B", help="of mean (default), count, frequency, std, var, ..."
    )
    add("--smooth", type=_smooth, default="bayes", help="rows' worth of the prior, auto, or bayes (default)")
    add("--target-type", choices=["auto", "binary", "multiclass", "continuous"], default="auto", help="(default: auto)")
    add("--folds", type=int, default=5, metavar="K", help="the number of random folds (default: 5)")
    add("--seed", type=int, default=0, help="seeds the folds (default: 0)")
    add("--fold-ids", metavar="COLUMN", help="each row's fold, in place of random ones")
    add("--groups", metavar="COLUMN", help="rows with the same value stay in one fold")
    add("--weight", metavar="COLUMN", help="each row's weight")
    add("--copies", choices=["auto", "keep"], default="auto", help="auto refuses rows copied with their target")
    add("--dtype", choices=["float64", "float32"], default="float64", help="of the features (default: float64)")


def encode(args: argparse.Namespace) -> None:
    keys = args.columns or open_parquet(args.input).schema.names
    rows = open_parquet(
        args.input, [*keys, *chain(*args.cross or ()), args.target, args.weight, args.groups, args.fold_ids]
    )
    require_apart(args.output, args.input)
    if args.save:
        require_apart(args.save, args.input, args.output)
    options = {name: getattr(args, name) for name in ("stats", "smooth", "target_type", "copies", "dtype", "backend")}
    encoder = TargetEncoder(args.columns, crosses=args.cross, cv=args.folds, random_state=args.seed, **options)
    encoder.set_params(remainder="keep", verbose=not args.quiet)
    with draft_of(args.output) as draft:
        side_columns = {"sample_weight": args.weight, "groups": args.groups, "fold_ids": args.fold_ids}
        features: pa.RecordBatchReader = encoder.fit_transform(rows, args.target, **side_columns)
        write_parquet(features, features.schema, draft)
        if args.save:
            encoder.set_params(verbose=False, backend="auto").save(args.save)


def apply(args: argparse.Namespace) -> None:
    require_apart(args.output, args.input, args.encoder)
    encoder = load(args.encoder).set_params(backend=args.backend).set_output(transform="default")
    schema = encoder._fitted.schema
    source = Source(open_parquet(args.input, schema.read_columns), verbose=not args.quiet)
    passed_through = source.names if schema.keeps_all else schema.kept

    def beside_input(rows: pa.Table) -> pa.Table:
        features = encoder.transform(rows)
        for name in features.column_names:
            if name not in passed_through:
                rows = rows.append_column(f"{name}_encoded" if name in source.names else name, features[name])
        return rows

    with draft_of(args.output) as draft:
        write_parquet(map(beside_input, source.chunks(task="Encoding")), beside_input(source.no_rows).schema, draft)


def in_command_terms(message: object) -> str:
    """A message of the library on one line, with the options that stand for its parameters."""
    line = re.sub(r"\b(copies|target_type)='(\w+)'", r"--\1 \2", str(message).partition("\n")[0])
    line = re.sub(r"(?<![\w'/])(X|cv|fold_ids|sample_weight)(?![\w'/=])", lambda name: _OPTIONS[name[0]], line)
    return line.replace("--target_type", "--target-type")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _smooth(text: str) -> float | str:
    return text if (number := as_number(text)) is None else number
