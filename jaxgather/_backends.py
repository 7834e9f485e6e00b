"""Loads the compiled extensions and registers their handlers, without starting a JAX backend."""

import dataclasses
import functools
import importlib
import os
import pkgutil
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Backend:
    """An extension module, or the reason that there is none."""

    family: str  # whose kernels: "cpu" or "cuda"
    module: Any = None
    problem: str | None = None


def jaxlib_ffi_version() -> tuple[int, int] | None:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text() if header.exists() else ""
    found = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", text))
    return (int(found["MAJOR"]), int(found["MINOR"])) if len(found) == 2 else None


def load(family: str, xla_platform: str) -> Backend:
    name = f"jaxgather._{family}"
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError:
        switch = " with JAXGATHER_CUDA=ON" if family == "cuda" else ""
        return Backend(family, problem=f"{name} was not built; reinstall jaxgather{switch}")
    except ImportError as error:
        return Backend(family, problem=f"{name} failed to load ({error}); reinstall jaxgather")
    # A handler that is newer than XLA would stop JAX's own backend from starting.
    offered = jaxlib_ffi_version()
    if offered is not None and module.ffi_version > offered:
        problem = (
            f"{name} was built for XLA FFI {module.ffi_version}, and this jaxlib has {offered}; "
            "upgrade jaxlib or rebuild jaxgather"
        )
        return Backend(family, problem=problem)
    for target, capsule in module.handlers().items():
        jax.ffi.register_ffi_target(target, capsule, platform=xla_platform)
    return Backend(family, module)


def _has_gpu() -> bool:
    try:
        return bool(jax.devices("cuda"))
    except RuntimeError:
        return False


@functools.cache
def _with_gpu_checked(backend: Backend) -> Backend:
    if not _has_gpu():
        return backend  # lowering for another machine's GPU
    problem = backend.problem or backend.module.device_problem()
    if not problem:
        return backend
    warnings.warn(f"jaxgather uses XLA's kernels on this GPU: {problem}", RuntimeWarning, 2)
    return Backend(backend.family, problem=problem)


def for_platform(platform: str) -> Backend:
    if platform not in BACKENDS:
        return Backend(platform, problem="there are kernels for CPU and CUDA only")
    return _with_gpu_checked(BACKENDS[platform]) if platform == "cuda" else BACKENDS[platform]


# In a source checkout this package hides the installed one, which is where the extensions are.
_package = sys.modules["jaxgather"]
_package.__path__ = pkgutil.extend_path(_package.__path__, "jaxgather")

BACKENDS = {"cpu": load("cpu", "cpu"), "cuda": load("cuda", "CUDA")}

if _cpu := BACKENDS["cpu"].module:
    _cpu.set_huge_pages(os.environ.get("JAXGATHER_HUGE_PAGES") != "0")
    if _level := os.environ.get("JAXGATHER_CPU_LEVEL"):
        if _level not in _cpu.levels():
            raise ValueError(
                f"JAXGATHER_CPU_LEVEL is {_level!r}; unset it, or choose from {_cpu.levels()}"
            )
        _cpu.set_level(_level)
else:
    warnings.warn(f"jaxgather has no CPU kernels: {BACKENDS['cpu'].problem}", RuntimeWarning, 1)
