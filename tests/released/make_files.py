"""Write `files/` with the first release. They record what it did, so never write them with later code.

mkdir /tmp/release && git archive e08438b gpu_mte | tar -x -C /tmp/release
PYTHONPATH=/tmp/release python tests/released/make_files.py
"""

import gzip
import inspect
import json
from pathlib import Path

import numpy as np
from cases import CASES, CROSSES, FILES, observe, parameters_of, served_rows
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpu_mte
from gpu_mte import Expanding, TargetEncoder, metrics


def record_encoder(name, case):
    encoder = case.fit()
    encoder.save(FILES / f"{name}.mte")
    record = {"before": observe(encoder, case)}
    if case.container != "numpy":
        record["one"] = [encoder.transform_one(row) for row in served_rows(case)]
    if case.takes_batches:
        record["after"] = observe(encoder.partial_fit(**case.arguments("further")), case)
    return record


def record_unfitted():
    record = {}
    for name, cv in {"folds": 3, "expanding": Expanding()}.items():
        encoder = TargetEncoder(crosses=CROSSES, stats=["mean", "count"], smooth=2, cv=cv, random_state=7)
        record[name] = np.asarray(encoder.fit_transform(**CASES["defaults"].arguments("first"))).tolist()
    return record


def record_batches():
    """An encoder whose batches were never read, and so may not have been merged yet."""
    case = CASES["crosses"]
    encoder = case.fit().partial_fit(**case.arguments("further")).partial_fit(**case.arguments("first"))
    return observe(encoder, case)


def record_pipeline():
    case = CASES["defaults"]
    pipeline = make_pipeline(TargetEncoder(), StandardScaler()).fit(**case.arguments("first"))
    return pipeline.transform(case.X("new")).tolist()


def record_interface():
    """Every public name, with its parameters if it can be called."""
    record = {}
    for module in (gpu_mte, metrics, gpu_mte.study):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            record[path] = parameters_of(value) if callable(value) else None
            if inspect.isclass(value):
                for member, attribute in inspect.getmembers(value):
                    if not member.startswith("_") and _is_ours(value, member):
                        record[f"{path}.{member}"] = parameters_of(attribute) if callable(attribute) else None
    return record


def _is_ours(cls, member):
    return any(member in vars(base) for base in cls.__mro__ if base.__module__.startswith("gpu_mte"))


if __name__ == "__main__":
    if Path(gpu_mte.__file__).parents[1] == Path(__file__).resolve().parents[2]:
        raise SystemExit("This is the working tree's gpu_mte. Put the release on PYTHONPATH.")
    outputs = {
        "encoders": {name: record_encoder(name, case) for name, case in CASES.items()},
        "unfitted": record_unfitted(),
        "batches": record_batches(),
        "pipeline": record_pipeline(),
    }
    (FILES / "outputs.json.gz").write_bytes(gzip.compress(json.dumps(outputs).encode(), mtime=0))
    lines = [f"{json.dumps(path)}: {json.dumps(parameters)}" for path, parameters in record_interface().items()]
    (FILES / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
