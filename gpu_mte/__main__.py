"""Target encoding of Parquet files. Without a command: print the versions, and check each backend against `numpy`."""

import argparse
import platform
import signal
import sys
import warnings
from importlib.metadata import distributions
from typing import Any, NoReturn, cast

import numpy as np
import pyarrow as pa

from gpu_mte import Expanding, TargetEncoder, __version__, metrics
from gpu_mte.arrays import to_host
from gpu_mte.backends import BACKENDS, select_backend
from gpu_mte.command import add_commands, in_command_terms
from gpu_mte.errors import BackendUnavailableError
from gpu_mte.precompile import compile_common_jobs

_PACKAGES = "numpy numba pyarrow scikit-learn narwhals pandas polars dask cupy cudf cuml"


def run_job(backend: str) -> dict[str, Any]:
    """The results of a small job that reaches each kind of key and scheme, with its input on the backend's device."""
    rng = np.random.default_rng(0)
    ids = (300 * rng.random((5000, 2)) ** 2).astype(np.int64) << [0, 40]
    served = np.vstack([ids[:100], ids[:1] + 1])  # One unseen row: many would draw a warning.
    amounts = rng.normal(ids[:, 0] % 7, 2)
    labels, predicted = (np.digitize(values, [2, 4]) for values in (amounts, ids[:, 0] % 7))
    text = pa.array([None if id == 3 else f"customer {id}" for id in ids[:, 0].tolist()])
    move = select_backend(backend, "host", 0).asarray
    if backend == "cudf":
        text = sys.modules["cudf"].Series.from_arrow(text)

    by_class = TargetEncoder(crosses=[(0, 1)], stats=["mean", "count"], backend=backend)
    by_time = TargetEncoder(stats=["mean", "std"], cv=Expanding(), shuffle=False, prior=0, backend=backend)
    by_text = TargetEncoder(backend=backend)
    results = {
        "K-fold": by_class.fit_transform(move(ids), move(labels)),
        "transform": by_class.transform(move(served)),
        "expanding": by_time.fit_transform(move(ids), move(amounts)),
        "text keys": cast(Any, by_text.fit_transform(text, amounts))["x0"].to_numpy(),
        "confusion matrix": metrics.confusion_matrix(move(labels), move(predicted), backend=backend),
        "macro F1": metrics.f1_score(move(labels), move(predicted), average="macro", backend=backend),
    }
    return {name: to_host(result) for name, result in results.items()}


def check(backend: str, expected: dict[str, Any]) -> tuple[bool, str]:
    """Whether all is well, and a line to say so. A backend that is not installed is no failure."""
    try:
        actual = run_job(backend)
    except BackendUnavailableError as error:
        return True, f"not available. {error}"
    except Exception as error:
        return False, f"FAILED with {error!r}"
    wrong = [name for name in expected if not np.allclose(actual[name], expected[name], rtol=1e-6, equal_nan=True)]
    return not wrong, f"FAILED, differs from numpy in: {', '.join(wrong)}" if wrong else "ok, agrees with numpy"


def self_check() -> int:
    print(f"gpu_mte {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    wanted = _PACKAGES.split()
    installed = {(package.name, package.version) for package in distributions()}
    print(", ".join(f"{name} {version}" for name, version in sorted(installed) if name.split("-cu")[0] in wanted))
    expected = run_job("numpy")
    print("numpy: ok, the reference")
    all_well = True
    for backend in BACKENDS[1:]:
        print(f"{backend}: ", end="", flush=True)
        is_well, line = check(backend, expected)
        print(line)
        all_well &= is_well
    return 0 if all_well else 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def main(argv: list[str] | None = None) -> int:
    parser = _Parser(prog="gpu-mte", description=__doc__)
    parser.add_argument("--compile", action="store_true", help="compile the CPU loops and keep them on disk")
    add_commands(parser)
    args = parser.parse_args(argv)
    if not args.compile and "run" not in args:
        return self_check()
    # As an exception, a request to stop lets the command remove its unfinished output.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"gpu-mte: warning: {in_command_terms(message)}", file=sys.stderr
            )
            if args.compile:
                print(f"The compiled loops are in {compile_common_jobs()}")
            if "run" in args:
                args.run(args)
    except (ValueError, TypeError, OSError, MemoryError, pa.ArrowException, BackendUnavailableError) as error:
        parser.exit(1, f"gpu-mte: {in_command_terms(error) or repr(error)}\n")
    except KeyboardInterrupt:
        parser.exit(130, "gpu-mte: interrupted.\n")
    finally:
        signal.signal(signal.SIGTERM, handler)
    return 0


if __name__ == "__main__":
    sys.exit(main())
