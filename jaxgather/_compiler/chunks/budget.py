"""How much memory a chunk may take on each platform, and when a region is worth chunking."""

import math
import numbers
from typing import NamedTuple

import jax

from jaxgather import _compat
from jaxgather._backends import machine
from jaxgather._backends.caches import Caches
from jaxgather._backends.cpu import CACHES
from jaxgather._backends.cpu_costs import CpuCosts
from jaxgather._backends.cuda_costs import CudaCosts
from jaxgather._core.notes import Reader

# A chunk's size for each thread. Every operation in a loop's body wakes all the threads, and this
# much work repays that.
THREAD_BYTES = 3 << 20
LEAST_CPU_BYTES = 24 << 20  # a loop gains nothing below this, as the allocator reuses the memory
# Chunks must repay their time even with an allocator that keeps freed memory, and so has no page
# faults. These are the times to store a byte in such memory, and in a chunk that fits the cache.
WARM_TIME, CACHED_TIME = 0.7, 0.25
# A backward pass recomputes its residuals if that saves this many times the time that it adds.
LEAST_PAYBACK = 1.35
# Where we cannot estimate times, a region is chunked only if it needs this fraction of the memory.
LARGE_FRACTION = 1 / 2
CHUNK_FRACTION = 1 / 32  # of the memory, for one chunk on such a platform
LEAST_DEVICE_CHUNK = 64 << 20  # with less, a device spends its time starting kernels
# Assumed for a program that will run on another machine.
USUAL_MEMORY, USUAL_THREADS = 32 << 30, 8
LEAST_DEVICE_MEMORY = 4 << 30


class Options(NamedTuple):
    """What the user or `autotune` asked for. None leaves it to each platform."""

    chunk_bytes: float | None = None
    generates: bool = True  # whether a CPU may get generated loops
    bounds_memory: bool = False  # the user gave `chunk_bytes`, so nothing may add memory
    # The program is for a device, where XLA would not merge repeated work with the forward pass.
    avoids_repeats: bool = False


class Budget(NamedTuple):
    chunk_bytes: float
    least_bytes: float  # a region that needs no more stays whole
    most_bytes: float  # one that needs more is chunked, even if that takes time
    stores_for: Reader  # the readers for which the platform's XLA stores a value
    is_given: bool = False  # `chunk_bytes` was set, so a chunk may not grow for speed
    bounds_memory: bool = False  # as in `Options`
    widens_tables: bool = False  # XLA copies a bfloat16 table that a loop reads, as float32


def checked(chunk_bytes: object) -> float | None:
    if chunk_bytes is None:
        return None
    problem = (
        f"chunk_bytes must be a positive number, got {chunk_bytes!r}; pass None to let each "
        "platform decide, or math.inf for no chunks"
    )
    if isinstance(chunk_bytes, bool) or not isinstance(chunk_bytes, numbers.Real):
        raise TypeError(problem)
    if not float(chunk_bytes) > 0:
        raise ValueError(problem)
    return float(chunk_bytes)


def budget_for(options: Options, platform: str, *, runs_here: bool = True) -> Budget:
    """The budget on `platform`, which is fitted to this machine only if the program `runs_here`.

    An export or a program of several processes must not depend on this machine.
    """
    threads = machine.threads() if runs_here else USUAL_THREADS
    widens = platform == "cpu" and _compat.WIDENS_BFLOAT16
    budget = _sized_budget(options.chunk_bytes, platform, threads, runs_here)
    return budget._replace(bounds_memory=options.bounds_memory, widens_tables=widens)


def _sized_budget(
    chunk_bytes: float | None, platform: str, threads: int, runs_here: bool
) -> Budget:
    stores_for = (CpuCosts if platform == "cpu" else CudaCosts).stores_for
    if chunk_bytes is not None:
        return Budget(chunk_bytes, chunk_bytes, chunk_bytes, stores_for, is_given=True)
    memory = memory_of_device(platform) if runs_here else USUAL_MEMORY
    large = memory * LARGE_FRACTION
    if platform != "cpu":
        chunk = max(memory * CHUNK_FRACTION, LEAST_DEVICE_CHUNK)
        return Budget(chunk, max(large, chunk), max(large, chunk), stores_for)
    caches = CACHES if runs_here else Caches()
    chunk = threads * max(THREAD_BYTES, 2 * caches.l2)
    return Budget(chunk, max(2 * chunk, caches.l3 / 2, LEAST_CPU_BYTES), large, stores_for)


def least_bytes_on_any_platform(options: Options) -> float:
    """Tracing asks this, so it must be the same on every machine."""
    return options.chunk_bytes or LEAST_CPU_BYTES


def most_bytes_on_tightest_platform(options: Options) -> float:
    """The size from which some platform may chunk a region for memory, even if that is slower."""
    memory: float = LEAST_DEVICE_MEMORY
    if options.avoids_repeats:
        platform = machine.default_platform()
        is_here = platform != "cpu" and jax.process_count() == 1
        memory = memory_of_device(platform) if is_here else USUAL_MEMORY
    return min(options.chunk_bytes or math.inf, memory * LARGE_FRACTION)


def memory_of_device(platform: str) -> float:
    if platform == "cpu":
        return machine.host_memory()
    return min(map(machine.device_memory, machine.local_devices(platform)), default=USUAL_MEMORY)
