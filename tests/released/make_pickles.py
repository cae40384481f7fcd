"""Write `files/pickles.gz` with commit 4b27523, the first whose pickles must open in every later release.

mkdir /tmp/release && git archive 4b27523 gpu_mte | tar -x -C /tmp/release
PYTHONPATH=/tmp/release:. python tests/released/make_pickles.py
"""

import gzip
import pickle
from pathlib import Path

from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpu_mte
from gpu_mte import Expanding, TargetEncoder
from tests.released.cases import CASES, CROSSES, FILES
from tests.released.version_2 import ENCODERS

if __name__ == "__main__":
    if Path(gpu_mte.__file__).parents[1] == Path(__file__).resolve().parents[2]:
        raise SystemExit("This is the working tree's gpu_mte. Put the release on PYTHONPATH.")
    objects = {name: case.fit() for name, case in CASES.items()} | {name: make() for name, make in ENCODERS.items()}
    for name, cv in {"folds": 3, "expanding": Expanding()}.items():
        params = {"crosses": CROSSES, "stats": ["mean", "count"], "smooth": 2, "random_state": 7}
        objects[f"unfitted-{name}"] = TargetEncoder(cv=cv, **params)
    case = CASES["crosses"]
    objects["batches"] = case.fit().partial_fit(**case.arguments("further")).partial_fit(**case.arguments("first"))
    objects["pipeline"] = make_pipeline(TargetEncoder(), StandardScaler()).fit(**CASES["defaults"].arguments("first"))
    pickles = {name: pickle.dumps(value, protocol=5) for name, value in objects.items()}
    (FILES / "pickles.gz").write_bytes(gzip.compress(pickle.dumps(pickles), mtime=0))
