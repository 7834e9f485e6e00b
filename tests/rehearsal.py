"""Runs a module as `python -m` would, with the CUDA kernels on the emulator and a device's plans.

python -m tests.rehearsal MODULE [ARGUMENT ...]
"""

import runpy
import sys

from tests import engines

if __name__ == "__main__":
    del sys.argv[0]
    with engines.using("emulator"), engines.planning_for_devices():
        runpy.run_module(sys.argv[0], run_name="__main__")
