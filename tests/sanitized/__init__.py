"""Records the native CPU calls of any JAX program, and replays them under sanitizers."""

import contextlib
import functools
import os
import struct
import subprocess
import threading

import jax
import jax.numpy as jnp
import numpy as np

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
    lock = threading.Lock()

    def write(header, *arrays):
        with lock:
            file.write(header + b"".join(_sized(np.asarray(a).tobytes()) for a in arrays))

    def recorded(emit, call):
        results = emit(call)
        # The replay makes its own choice of kernel, configuration and workspace.
        attributes = {k: v for k, v in call.all_attributes.items() if not k.startswith("config_")}
        kept = dict(zip(call.results, results, strict=True))
        kept.pop("workspace", None)
        attributes["results"] = " ".join(kept)
        roles, arguments = zip(*call.arguments, strict=True)
        header = _sized(call.target.encode()) + _sized(
            toolchain.attribute_text(attributes).encode()
        )
        header += _numbers(roles.index("base") if "base" in roles else -1, len(roles), len(kept))
        jax.debug.callback(
            functools.partial(write, header), *map(_as_bytes, (*arguments, *kept.values()))
        )
        return results

    with open(path, "wb") as file, engines.intercepting(recorded):
        yield
        jax.effects_barrier()


def _flags(sanitizer):
    flags = ["-O1", "-g1", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-pthread"]
    if sanitizer != "thread":
        # The build would take four times as long with these checks, and with ASan's inline.
        flags += ["-fno-sanitize=null,object-size,pointer-overflow,vptr"]
        flags += ["-fno-sanitize-address-use-after-scope"]
        flags += ["--param=asan-instrumentation-with-call-threshold=0"]
    return flags


def _kernels(flags):
    # The baseline's slot gets the widest vectors that most machines have, to build just one level.
    level = [
        *flags,
        "-DJG_LEVEL=baseline",
        *["-mavx2", "-mfma", "-mf16c"] * ("avx2" in engines.CPU.levels()),
    ]
    by_level = [
        *toolchain.sources("kernels/cpu/*/*.cc"),
        "kernels/cpu/rare_types.cc",
        "kernels/cpu/rows.cc",
        "kernels/cpu/level.cc",
    ]
    others = [path for path in toolchain.sources("kernels/cpu/*.cc") if path not in by_level]
    return [
        *((path, level) for path in by_level),
        *((path, flags) for path in (*others, "ffi/decode.cc")),
    ]


def _run(program, sanitizer, *args):
    """Builds and runs a program of this folder, and returns the numbers that it prints."""
    flags = _flags(sanitizer)
    sources = [*_kernels(flags), (f"tests/sanitized/{program}.cc", flags)]
    command = [toolchain.build(f"{program}-{sanitizer[:6]}", sources, flags), *args]
    if sanitizer == "thread":  # older runtimes cannot map their shadow under wide randomisation
        command = ["setarch", os.uname().machine, "-R", *command]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:6000]
    return [int(word) for word in done.stdout.split() if word.isdigit()]


def replay(path, sanitizer, corruptions):
    """Returns how many calls were replayed, and how many corrupt plans refused."""
    miniature = {f"config_{name}": value for name, value in engines.MINIATURE_CPU.items()}
    return _run("replay", sanitizer, path, str(corruptions), toolchain.attribute_text(miniature))


def check_indices(sanitizer):
    """Returns how many sorts and prefix sums ran, and how many were wrong."""
    return _run("indices", sanitizer)


def work_of_busiest_thread(path, thread_counts):
    """For each call, a number of memory accesses for each count. No call may have a base."""
    sources = [unit for unit in _kernels(_flags("thread")) if "parallel" not in unit[0]]
    sources.append(("tests/sanitized/busiest.cc", ["-O1"]))
    flags = ["-pthread", "-Wl,--wrap=memset,--wrap=memcpy,--wrap=memmove"]
    command = [toolchain.build("busiest", sources, flags), path, *map(str, thread_counts)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:6000]
    return [list(map(int, line.split())) for line in done.stdout.splitlines()]
