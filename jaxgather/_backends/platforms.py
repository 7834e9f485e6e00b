"""The back end for each of JAX's platforms."""

from jaxgather._backends import cpu, cuda
from jaxgather._backends.native import NativeBackend

NATIVE: dict[str, NativeBackend] = {"cpu": cpu.load(), "cuda": cuda.load()}

_NO_KERNELS = NativeBackend(problem="there are kernels for CPU and CUDA only")
_NAMES = ("cpu", "cuda", "rocm", "tpu")


def native_backend(platform: str) -> NativeBackend:
    return NATIVE.get(platform, _NO_KERNELS)


def as_platform(name: str) -> str:
    """The name that JAX lowers for, from one that a user wrote."""
    if name not in (*_NAMES, "gpu"):
        raise ValueError(f"platform must be one of {_NAMES} or None, got {name!r}")
    return "cuda" if name == "gpu" else name


def cpu_extension() -> cpu.CpuExtension | None:
    backend = NATIVE["cpu"]
    return backend.extension if isinstance(backend, cpu.CpuBackend) else None
