"""Run the host build of the CUDA kernels under a sanitizer, over a long run of generated input.

    python -m tests.gpu.sanitize address    # out-of-bounds access and undefined behaviour
    python -m tests.gpu.sanitize thread     # data races

Further arguments replace the default selection of tests, and go to pytest.
"""

import os
import re
import subprocess
import sys

SANITIZERS = {"address": ("address,undefined", "libasan.so"), "thread": ("thread", "libtsan.so")}
DEFAULT_TESTS = ["tests/backends/test_primitives.py", "-k", "cupy"]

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


def main(kind="address", *tests):
    flags, library = SANITIZERS[kind]
    environment = os.environ | {
        "GPU_MTE_TEST_SANITIZERS": flags,
        "CUDA_VISIBLE_DEVICES": "",
        "LD_PRELOAD": f"{runtime(library)} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",
    }

    def run(*arguments):
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)

    control = run("-c", FAULTY_KERNEL.replace("{in_bounds}", str(kind == "thread")))
    if not re.search("heap-buffer-overflow|data race", control.stderr):
        sys.exit(f"The sanitizer missed a planted fault:\n{control.stderr}")
    options = ["-q", "--capture=sys", "--hypothesis-profile=long", "--hypothesis-show-statistics"]
    result = run("-m", "pytest", *options, *(tests or DEFAULT_TESTS))
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    n_inputs = sum(map(int, re.findall(r"(\d+) passing", result.stdout)))
    print(f"{n_inputs:,} generated inputs under -fsanitize={flags}: no finding.")
    print(result.stdout.splitlines()[-1])


if __name__ == "__main__":
    main(*sys.argv[1:])
