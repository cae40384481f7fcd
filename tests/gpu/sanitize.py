"""Run the host build of the CUDA kernels under a sanitizer, over a long run of generated input.

    python -m tests.gpu.sanitize address    # out-of-bounds access and undefined behaviour
    python -m tests.gpu.sanitize thread     # data races

It fails if some kernel was never launched. Further arguments go to pytest, such as `--hypothesis-profile=quick`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

SANITIZERS = {"address": ("address,undefined", "libasan.so"), "thread": ("thread", "libtsan.so")}
TESTS = [
    "tests/backends",
    "tests/gpu/test_fused.py",
    "tests/gpu/test_fused_expanding.py",
    "-k",
    "(cupy or test_fused) and not more_rows",
]

# Each thread writes one word past the end, and all write the same one.
FAULTY_KERNEL = """
import numpy as np
from tests.doubles import cupy
code = '#define KERNEL extern "C" void\\nKERNEL fault(int* words, long long n) { words[n] += 1; }'
words = cupy.zeros(1001, dtype="int32")[:1000] if {in_bounds} else cupy.zeros(1000, dtype="int32")
cupy.RawModule(code=code).get_function("fault")((1,), (2,), (words, np.int64(1000)))
"""


def runtime(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def main(kind="address", *arguments):
    flags, library = SANITIZERS[kind]
    environment = os.environ | {
        "GPU_MTE_TEST_SANITIZERS": flags,
        "CUDA_VISIBLE_DEVICES": "",
        "LD_PRELOAD": f"{runtime(library)} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",
    }

    def run(*command):
        return subprocess.run([sys.executable, *command], env=environment, capture_output=True, text=True)

    control = run("-c", FAULTY_KERNEL.replace("{in_bounds}", str(kind == "thread")))
    if not re.search("heap-buffer-overflow|data race", control.stderr):
        sys.exit(f"The sanitizer missed a planted fault:\n{control.stderr}")
    options = ["-q", "--capture=sys", "--hypothesis-profile=long", "--hypothesis-show-statistics"]
    result = run("-m", "pytest", *options, *TESTS, *arguments)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    *_, summary, launched = result.stdout.splitlines()
    sources = "".join(path.read_text() for path in Path("gpu_mte").rglob("*.cu"))
    kernels = set(re.findall(r"^KERNEL (\w+)", sources, re.MULTILINE))
    if missed := kernels - set(launched.split()):
        sys.exit(f"No test launched these kernels: {', '.join(sorted(missed))}.")
    n_inputs = sum(map(int, re.findall(r"(\d+) passing", result.stdout)))
    print(f"{len(kernels)} kernels and {n_inputs:,} generated inputs under -fsanitize={flags}: no finding.")
    print(summary)


if __name__ == "__main__":
    main(*sys.argv[1:])
