"""The CUDA kernels, compiled for the host and offered to jaxgather in place of the CPU ones."""

import contextlib
import ctypes
import functools

import jax
import numpy as np

from tests import toolchain

PREFIX = "jaxgather_emulated_"


class Emulator:
    """Has the interface of `jaxgather._cuda`."""

    def __init__(self, path):
        self.library = library = ctypes.CDLL(str(path))
        for name in ("target_name", "describe", "run_planted"):
            getattr(library, name).restype = ctypes.c_char_p
        library.target_handler.restype = ctypes.c_void_p
        for i in map(ctypes.c_size_t, range(100)):
            if not (name := library.target_name(i)):
                break
            handler = ctypes.CFUNCTYPE(None)(library.target_handler(i))
            jax.ffi.register_ffi_target(PREFIX + name.decode(), jax.ffi.pycapsule(handler))

    def describe(self, target, words):
        return self.library.describe(target.encode(), *_span(words)).decode()

    def sorted_sizes(self, words):
        sizes = (ctypes.c_int64 * 3)()
        count = self.library.sorted_sizes(*_span(words), sizes)
        return None if count < 0 else sizes[:count]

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


def _span(words):
    return (ctypes.c_int64 * len(words))(*words), ctypes.c_size_t(len(words))


@functools.cache
def load():
    common = ["-O1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-Itests/emulator"]
    kernels = sorted(
        f"kernels/cuda/{p.name}" for p in (toolchain.ROOT / "kernels/cuda").glob("*.cu")
    )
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
    ]
    return Emulator(toolchain.build("emulator", plain + checked, ["-shared", "-Wl,-z,defs"]))
