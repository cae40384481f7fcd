"""The real CuPy on a machine without a GPU. A run on it is not a run on a GPU.

NVRTC compiles each kernel, CuPy's own too, to PTX as usual. Only what lies below CuPy is replaced:

    driver.py                   the CUDA functions that CuPy calls
    memory.py                   device memory with guard pages, and an allocator like RMM's
    ptx.py, instructions.py     PTX to C
    kernels.py, scheduler.c     building that C, and running it as blocks and warps
    libraries.py                Thrust and cuBLAS, by NumPy
    ledger.py                   counts of launches, copies and waits

Each CuPy of `VERSIONS` is installed in a folder of its own, where nothing finds it until `start` is called.
"""

import ctypes
import os
import platform
import shutil
import sys
from pathlib import Path

VERSIONS = ("colab", "newest")
"""Each has its requirements in the `.txt` file of that name."""
FOLDER = Path(sys.prefix, "emulator")

running = None
"""Once started, words that say on what, for reports."""


def obstacle(version):
    """Why the emulator cannot run here, or None."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the emulator needs x86-64 Linux"
    if shutil.which("gcc") is None:
        return "the emulator needs gcc 12 or later"
    if not (FOLDER / version / "cupy").exists():
        return f"the emulator's CuPy is not installed; run `make emulator-{version}`"
    return None


def start(version="colab", *, uses_pool=False, n_processors=2, compute_capability=75):
    """Import CuPy on the emulator, and return it. With few multiprocessors, even small jobs go round their loops."""
    from tests.emulator import driver, libraries, memory

    global running
    if reason := obstacle(version):
        raise RuntimeError(f"Cannot start: {reason}.")
    if "cupy" in sys.modules:
        raise RuntimeError("The emulator must start before anything imports CuPy.")
    _use_folder(FOLDER / version)
    driver.install(n_processors, compute_capability)
    import cupy

    cupy.cuda.compiler._get_arch_for_options_for_nvrtc = lambda arch=None: (
        f"-arch=compute_{compute_capability}",
        "ptx",
    )
    libraries.install(cupy)
    if not uses_pool:
        cupy.cuda.set_allocator(memory.allocate_like_rmm)
    allocator = "its own pool" if uses_pool else "an allocator like RMM's"
    running = f"CuPy {cupy.__version__} with {allocator}, compiled for sm_{compute_capability}"
    return cupy


def _use_folder(folder):
    """Makes CuPy take its compiler and headers from there, whatever else the machine has."""
    sys.path.insert(0, str(folder))
    os.environ["CUPY_CACHE_DIR"] = str(FOLDER / "kernels")
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB calls the driver itself.
    for library in sorted(folder.glob("nvidia/*/lib/lib*.so.*")):
        if library.name.startswith(("libnvrtc.", "libnvrtc-builtins.so", "libcudart.")) and ".alt." not in library.name:
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
