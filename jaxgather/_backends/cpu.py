"""The CPU back end. Its thresholds are in `kernels/cpu/tuning.h`."""

import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Protocol, Self, cast

import jax.numpy as jnp
import numpy as np

from jaxgather._backends import caches, loading
from jaxgather._backends.base import Candidate, Offer
from jaxgather._backends.cpu_costs import CpuCosts
from jaxgather._backends.native import SEGMENT_SUMS, Extension, NativeBackend
from jaxgather._core.inputs import Inputs, Typed
from jaxgather._core.job import LONG_SUM, Job
from jaxgather._core.reducers import SUM

CACHES = caches.of_this_machine()

# A generated loop beats the kernels on short rows of a cached table, by a third in random calls. On
# a larger table it lacks their prefetching, and a call with fewer elements seldom repays compiling.
LOOP_TABLE_BYTES, LOOP_ROW, LOOP_ELEMENTS = 1 << 20, 64, 1 << 16
LOOP_LANES = 8  # the kernels are faster on a longer row that is no multiple of this


def settings_for(sizes: caches.Caches) -> dict[str, int]:
    """The thresholds that both lowering and the kernels need, for `Config` in `tuning.h`."""
    return {
        "tile_bytes": sizes.l2 // 4,
        "cached_bytes": sizes.l2,
        "l3_cache_bytes": sizes.l3,
        "stream_bytes": sizes.l3 // 2,
        "fresh_bytes": caches.FRESH_BYTES,
        "hub_rows": LONG_SUM,
    }


class CpuExtension(Extension, Protocol):
    """What `ffi/cpu_module.cc` adds."""

    short_row_length: int  # rows of up to this many numbers have kernel loops of their own

    # A level is an instruction set that the kernels are compiled for.
    def levels(self) -> list[str]: ...
    def level(self) -> str: ...
    def set_level(self, name: str) -> None: ...
    def set_huge_pages(self, enabled: bool) -> None: ...
    def index_handlers(self) -> dict[str, object]: ...
    def loop_handlers(self, compile: Callable[[str], object]) -> dict[str, object]:
        """A capsule for each stage of the target that runs generated loops."""


@dataclasses.dataclass(frozen=True, eq=False)
class CpuBackend(NativeBackend):
    extension: CpuExtension | None = None
    config: Mapping[str, int] = dataclasses.field(default_factory=lambda: settings_for(CACHES))
    sizes: caches.Caches = CACHES

    runs_on_host = True
    widened_in_collectives = (np.dtype(jnp.bfloat16),)

    @property
    def costs(self) -> CpuCosts:
        return CpuCosts(self.sizes, self.extension.short_row_length if self.extension else 0)

    def for_any_host(self) -> Self:
        return dataclasses.replace(
            self, config=settings_for(caches.Caches()), sizes=caches.Caches()
        )

    def offer(self, job: Job, inputs: Inputs[Typed]) -> Offer:
        offer = super().offer(job, inputs)
        candidates = list(offer.candidates)
        if job.is_said_sorted:  # if the hint is wrong, the sort takes its memory from the heap
            candidates = [
                dataclasses.replace(c, workspace_bytes=0) if _is_by_segment(c) else c
                for c in candidates
            ]
        if job.output == "table" and (job.may_sum_long or job.is_said_sorted):
            # The extension cannot see hints or promises, so it ranks the plain scatters first. Of
            # the kernels by segment, the one that sorts in full is the last resort.
            candidates.sort(key=lambda c: (not _is_by_segment(c), c.kernel == SEGMENT_SUMS))
        if job.output == "table" and job.must_sum_in_blocks:
            candidates = list(filter(_is_by_segment, candidates)) or candidates
        return offer._replace(candidates=tuple(candidates))

    def suits_loop(self, job: Job) -> bool:
        access = job.access
        if not access.is_static or job.output == "weights":
            return False
        if access.segments:  # the kernels would sort the slots for an extreme or a product
            are_scalars = access.gathered_size == math.prod(access.batch_shape) >= LOOP_ELEMENTS
            is_small = math.prod(job.shape) * job.dtype.itemsize <= LOOP_TABLE_BYTES
            return (
                are_scalars
                and is_small
                and not (access.indexed or job.is_said_sorted or access.reducer == SUM)
            )
        is_cached = math.prod(access.table_shape) * job.dtype.itemsize <= LOOP_TABLE_BYTES
        row, repays_copies = access.row_length, job.output != "table" or access.density >= 1
        copies_single_rows = job.only_copies and row == math.prod(access.slice_sizes)
        has_avx512 = self.extension is not None and self.extension.level() == "avx512"
        if copies_single_rows and 2 < row < LOOP_LANES and not has_avx512:
            return False  # with AVX2, a loop takes up to 1.6 times the kernels' time on such rows
        fits_vectors = row < LOOP_LANES or (row % LOOP_LANES == 0 and row <= LOOP_ROW)
        return (
            is_cached and fits_vectors and repays_copies and access.gathered_size >= LOOP_ELEMENTS
        )

    def facts(self) -> list[str]:
        if self.extension is None:
            return []
        offered = ", ".join(self.extension.levels())
        return [
            f"instruction set {self.extension.level()} (of {offered})",
            f"caches of {CACHES.l2 >> 10} and {CACHES.l3 >> 10} KiB",
        ]


def _is_by_segment(candidate: Candidate) -> bool:
    return candidate.kernel.startswith(SEGMENT_SUMS)


def load() -> CpuBackend:
    try:
        extension = cast(CpuExtension, loading.load("_cpu", "cpu", "reinstall jaxgather"))
    except loading.LoadError as error:
        warnings.warn(f"jaxgather has no CPU kernels: {error}", RuntimeWarning, 1)
        return CpuBackend(problem=str(error))
    extension.set_huge_pages(os.environ.get("JAXGATHER_HUGE_PAGES") != "0")
    if level := os.environ.get("JAXGATHER_CPU_LEVEL"):
        if level not in extension.levels():
            raise ValueError(
                f"JAXGATHER_CPU_LEVEL is {level!r}; unset it, or choose from {extension.levels()}"
            )
        extension.set_level(level)
    return CpuBackend(extension)
