"""The CUDA kernels, compiled for the host and offered to jaxgather in place of the CPU ones."""

import contextlib
import ctypes
import functools
import json

import jax
import numpy as np

from tests import toolchain

PREFIX = "jaxgather_emulated_"


class Emulator:
    """Offers kernels as `jaxgather._cuda` does."""

    def __init__(self, path):
        self.library = library = ctypes.CDLL(str(path))
        for name in ("target_name", "candidates", "run_planted"):
            getattr(library, name).restype = ctypes.c_char_p
        library.target_handler.restype = ctypes.c_void_p
        for i in map(ctypes.c_size_t, range(100)):
            if not (name := library.target_name(i)):
                break
            handler = ctypes.CFUNCTYPE(None)(library.target_handler(i))
            jax.ffi.register_ffi_target(PREFIX + name.decode(), jax.ffi.pycapsule(handler))

    def candidates(self, target, attributes):
        text = toolchain.attribute_text(attributes)
        return json.loads(self.library.candidates(target.encode(), text.encode()))

    def sector_use(self, run):
        """The useful share of the sectors that `run()` loads, and of those that it stores."""
        shares = (ctypes.c_double * 2)()
        self.library.start_watching()
        try:
            jax.block_until_ready(run())
        finally:
            self.library.stop_watching(shares)
        return tuple(shares)

    @contextlib.contextmanager
    def shared_memory(self, kib):
        """Makes the emulated GPU one that gives a block this much."""
        self.library.set_shared_bytes(kib << 10)
        try:
            yield
        finally:
            self.library.set_shared_bytes(227 << 10)

    def run_planted(self, words, fault):
        result = np.zeros_like(words)
        pointers = (array.ctypes.data_as(ctypes.c_void_p) for array in (words, result))
        return result, self.library.run_planted(*pointers, fault).decode()


@functools.cache
def load():
    common = ["-O1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-Itests/emulator"]
    kernels = toolchain.sources("kernels/cuda/**/*.cu")
    if "clang" not in toolchain.version():
        common.append("-fno-tree-sra")  # which would split a 16-byte store into four
    checked = [
        (path, [*common, "-fsanitize=thread"]) for path in [*kernels, "tests/emulator/planted.cu"]
    ]
    # First, so that the linker keeps the unchecked copy of any inline function that both have.
    plain = [
        ("tests/emulator/emulator.cc", [*common, "-O2"]),
        ("tests/emulator/module.cc", [*common, "-isystem", jax.ffi.include_dir()]),
        ("ffi/decode.cc", common),
        ("ffi/v1.cc", common),
    ]
    return Emulator(toolchain.build("emulator", plain + checked, ["-shared", "-Wl,-z,defs"]))
