"""Loads the compiled extensions and registers their handlers, without starting a JAX backend."""

import dataclasses
import functools
import importlib
import os
import pkgutil
import sys
import warnings
from typing import Any

import jax

from jaxgather import _compat, _gpus


@dataclasses.dataclass(frozen=True)
class Backend:
    """An extension module, or the reason that there is none."""

    family: str  # whose kernels: "cpu" or "cuda"
    module: Any = None
    problem: str | None = None


def load(family: str, xla_platform: str) -> Backend:
    name = f"jaxgather._{family}"
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError:
        switch = " with JAXGATHER_CUDA=ON" if family == "cuda" else ""
        return Backend(family, problem=f"{name} was not built; reinstall jaxgather{switch}")
    except ImportError as error:
        return Backend(family, problem=f"{name} failed to load ({error}); reinstall jaxgather")
    handlers = module.handlers()
    if refusal := _compat.ffi_refusal(name, next(iter(handlers.values()))):
        problem = (
            f"{name} does not suit this jaxlib ({refusal}); reinstall jaxgather from source with "
            "pip's --no-build-isolation, or change to another jaxlib"
        )
        return Backend(family, problem=problem)
    for target, capsule in handlers.items():
        jax.ffi.register_ffi_target(target, capsule, platform=xla_platform)
    return Backend(family, module)


def _gpu_capabilities() -> list[str]:
    """Of every GPU that JAX uses, since it may run one lowered program on any of them."""
    try:
        return [device.compute_capability for device in jax.devices("cuda")]
    except RuntimeError:
        return []


@functools.cache
def _with_gpu_checked(backend: Backend) -> Backend:
    capabilities, module = _gpu_capabilities(), backend.module
    if not capabilities:
        return backend  # lowering for another machine's GPU
    problem = backend.problem
    if problem is None:
        build = _gpus.Build(module.architectures, module.compiler_version)
        reason = _gpus.load_problem(build, module.driver_version(), capabilities)
        if reason is None:
            return backend
        problem = f"the CUDA kernels cannot load: {reason}"
    warnings.warn(f"jaxgather uses XLA's kernels on GPUs here: {problem}", RuntimeWarning, 2)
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
