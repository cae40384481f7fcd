"""`python -m tests.emulator SCRIPT` runs a script with Colab's CuPy on the emulator."""

import runpy
import sys

from tests import emulator

emulator.start()
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
print(f"That ran on an emulator, not on a GPU, so its times mean nothing: {emulator.running}.")
