"""The threads and the memory that a program on this machine may use."""

import contextlib
import math
import os
from pathlib import Path

import jax

MOST_THREADS = 256  # XLA's own limit


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads() -> int:
    """The size of XLA:CPU's thread pool, by XLA's own rule."""
    wanted = cores()
    for name in ("NPROC", "PJRT_NPROC"):  # the second overrides the first
        with contextlib.suppress(KeyError, ValueError):
            wanted = int(os.environ[name])
    return min(max(wanted, len(local_devices("cpu")), 1), MOST_THREADS)


def default_platform() -> str:
    """Where new arrays go. Unlike `jax.default_backend`, it follows `jax.default_device`."""
    device = jax.default_device.value or jax.local_devices()[0]
    return device if isinstance(device, str) else device.platform


def local_devices(platform: str) -> list[jax.Device]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:  # a program is being lowered for a platform that is not here
        return []


def device_memory(device: jax.Device) -> float:
    """What XLA may allocate on a device. Some allocators set no limit, and report 0 or nothing."""
    limit = (device.memory_stats() or {}).get("bytes_limit", 0)
    sizes = limit, getattr(device, "device_memory_bytes_limit", 0)  # the second is the card's own
    return next((size for size in sizes if size > 0), math.inf)


def host_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or the limit of a control group around this process if that is less."""
    limits = [math.prod(map(os.sysconf, ("SC_PAGE_SIZE", "SC_PHYS_PAGES")))]
    for line in _text_of(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1, or 2
        # A container often has its own group at the top of the tree, whatever `path` says.
        for group in (Path(path), *Path(path).parents):
            limit = _text_of(root / f"sys/fs/cgroup/{controllers}{group}" / name).strip()
            limits += [int(limit)] if limit.isdigit() else []
    return min(limits)


def _text_of(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
