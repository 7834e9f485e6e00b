"""Whether a GPU can load the CUDA kernels, by NVIDIA's rules of compatibility."""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from jaxgather._backends import remedies

OLDEST_DRIVER, OLDEST_CAPABILITY = 12000, (7, 5)


class Build(NamedTuple):
    """What the CUDA extension was compiled for."""

    # As CMake writes them: "80-real 90" is machine code for 8.0 and 9.0, and PTX for 9.0.
    architectures: str
    compiler_version: int  # as CUDA writes it: 13020 is 13.2


def driver_version() -> int:
    """As CUDA writes it, or 0 with no driver. The query starts no GPU, and needs no extension."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def load_problem(build: Build, driver_version: int, capabilities: Iterable[str]) -> str | None:
    """Why some GPU with one of these compute capabilities, such as "8.6", cannot run `build`."""
    driver, compiler = release(driver_version), release(build.compiler_version)
    capabilities = sorted(set(capabilities))
    if driver_version < OLDEST_DRIVER:
        return f"they need a driver for CUDA 12 or later, and this one is for {driver}; upgrade it"

    def rebuild() -> str:
        return f"run: {remedies.rebuild(driver_version, capabilities)}"

    if driver_version // 1000 < build.compiler_version // 1000:
        return f"they were built with CUDA {compiler}, and the driver is for {driver}; {rebuild()}"
    for capability in capabilities:
        major, minor = map(int, capability.split("."))
        code = _usable_code(build.architectures, major, minor)
        hide = "hide it with CUDA_VISIBLE_DEVICES"
        if (major, minor) < OLDEST_CAPABILITY:
            return f"they need compute capability 7.5, and a GPU here has {capability}; {hide}"
        if not code:
            return (
                f"they were compiled for {build.architectures}, and a GPU here has compute "
                f"capability {capability}; {hide}, or {rebuild()}"
            )
        if "machine code" in code:
            continue
        only_ptx = f"for compute capability {capability} there is only PTX"
        if driver_version // 10 < build.compiler_version // 10:
            return (
                f"{only_ptx}, from CUDA {compiler}, which a driver for CUDA {driver} cannot "
                f"compile; upgrade the driver, or {rebuild()}"
            )
        if os.environ.get("CUDA_DISABLE_PTX_JIT") == "1":
            return f"{only_ptx}, and CUDA_DISABLE_PTX_JIT is set; unset it, or {rebuild()}"
    return None


def release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _usable_code(architectures: str, major: int, minor: int) -> set[str]:
    """Which of "machine code" and "PTX" the build has for a GPU."""
    usable = set()
    for number, suffix, only in re.findall(r"(\d+)([af]?)(?:-(real|virtual))?", architectures):
        built = divmod(int(number), 10)
        # Machine code runs on later minor versions, and PTX on all later GPUs. A suffix narrows
        # both: "a" to that very GPU, and "f" to its major version.
        in_family = built[0] == major and (
            built[1] == minor if suffix == "a" else built[1] <= minor
        )
        if in_family and only != "virtual":
            usable.add("machine code")
        if (in_family if suffix else built <= (major, minor)) and only != "real":
            usable.add("PTX")
    return usable
