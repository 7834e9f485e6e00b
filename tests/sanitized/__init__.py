"""Records the native CPU calls of any JAX program, and replays them under sanitizers."""

import contextlib
import functools
import os
import struct
import subprocess
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxgather import _native
from tests import engines, toolchain

SANITIZERS = ("address,undefined", "thread")


def _numbers(*values):
    return struct.pack(f"{len(values)}q", *values)


def _sized(data):
    return _numbers(len(data)) + data


def _as_bytes(array):
    """A callback would narrow 64-bit types, on a thread without x64."""
    if array.dtype.kind == "c":
        array = jnp.stack([array.real, array.imag], -1)
    return array.astype(np.uint8) if array.dtype == bool else array.ravel().view(np.uint8)


@contextlib.contextmanager
def recording(path):
    call, lock = _native.custom_call, threading.Lock()

    def write(target, words, in_place, *arrays):
        header = _sized(target.encode()) + _numbers(in_place, len(words), *words, len(arrays))
        with lock:
            file.write(header + b"".join(_sized(np.asarray(a).tobytes()) for a in arrays))

    def recorded(target, words, results, args, in_place):
        outputs = call(target, words, results, args, in_place)
        arrays = map(_as_bytes, (*args, *outputs))
        jax.debug.callback(functools.partial(write, target, words, in_place), *arrays)
        return outputs

    jax.clear_caches()
    with open(path, "wb") as file, mock.patch.object(_native, "custom_call", recorded):
        yield
        jax.effects_barrier()
    jax.clear_caches()


def _build(sanitizer):
    flags = ["-O1", "-g1", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-pthread"]
    # The baseline's slot gets the widest vectors that most machines have, to build just one level.
    level = [
        *flags,
        "-DJG_LEVEL=baseline",
        *["-mavx2", "-mfma", "-mf16c"] * ("avx2" in engines.CPU.levels()),
    ]
    sources = [(f"kernels/cpu/{name}.cc", level) for name in ("scatter", "gather", "sum", "rows")]
    sources += [(f"kernels/cpu/{name}.cc", flags) for name in ("backend", "memory", "parallel")]
    sources += [("ffi/decode.cc", flags), ("tests/sanitized/replay.cc", flags)]
    return toolchain.build(f"replay-{sanitizer[:6]}", sources, flags)


def replay(path, sanitizer, corruptions):
    """Returns how many calls were replayed, and how many corrupt plans refused."""
    command = [_build(sanitizer), path, str(corruptions)]
    if sanitizer == "thread":  # older runtimes cannot map their shadow under wide randomisation
        command = ["setarch", os.uname().machine, "-R", *command]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:6000]
    return [int(word) for word in done.stdout.split() if word.isdigit()]
