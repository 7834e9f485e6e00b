"""The CUDA back end. Its thresholds are in `kernels/cuda/tuning.h`."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Protocol, Self, cast

import jax
import numpy as np
from jax import lax

from jaxgather._backends import (
    cuda_segments,
    cuda_sorting,
    determinism,
    encoding,
    gpus,
    loading,
    ranking,
    remedies,
)
from jaxgather._backends.base import Candidate, Offer
from jaxgather._backends.cuda_costs import CudaCosts, why_xla_scatters
from jaxgather._backends.native import (
    SEGMENT_SUMS,
    CustomCall,
    Extension,
    NativeBackend,
    custom_call_for,
)
from jaxgather._backends.plan import make_plan
from jaxgather._core.compact import into_compact_table
from jaxgather._core.inputs import Inputs, Typed
from jaxgather._core.job import Job
from jaxgather._core.reducers import PRODUCT

LONG_BAG = 1024  # one thread adds a whole bag in turn, so a longer one is split like a segment
ATOMIC_SUMS = "atomic sums, merged in each warp"
LINE_SUMS = "sums by line in shared memory"
UNTIMED = "XLA is the safer choice, as no card has timed the kernel by segment"

_SORT_LIMITS = (
    "the CUDA scatter sorts under 2**31 rows (2**30 if they can overlap in part), of under 2**30 "
    "elements each, into under 2**32 rows of the table"
)


class CudaExtension(Extension, Protocol):
    """What `ffi/cuda_module.cc` adds."""

    architectures: str
    compiler_version: int


@dataclasses.dataclass(frozen=True, eq=False)
class CudaBackend(NativeBackend):
    extension: CudaExtension | None = None

    # XLA's scatter trusts `unique_indices` by dropping its atomics.
    false_hints_are_harmless = False

    @property
    def costs(self) -> CudaCosts:
        return CudaCosts()

    def for_these_devices(self) -> Self:
        problem = self._device_problem
        return dataclasses.replace(self, extension=None, problem=problem) if problem else self

    @functools.cached_property
    def _device_problem(self) -> str | None:
        """Why the kernels cannot run on some GPU that JAX uses, or None.

        Every GPU counts, since JAX may run one lowered program on any of them.
        """
        try:
            capabilities = [device.compute_capability for device in jax.devices("cuda")]
        except RuntimeError:
            return None  # we are lowering for another machine's GPU
        if problem := self.problem_on(capabilities):
            warnings.warn(f"jaxgather uses XLA's kernels on GPUs: {problem}", RuntimeWarning, 2)
        return problem

    def problem_on(self, capabilities: Sequence[str]) -> str | None:
        """Why the kernels cannot run on this machine's driver and such GPUs, and the remedy."""
        driver = gpus.driver_version()
        if self.extension is None:
            return f"{self.problem}; to reinstall, run: {remedies.rebuild(driver, capabilities)}"
        build = gpus.Build(self.extension.architectures, self.extension.compiler_version)
        reason = gpus.load_problem(build, driver, capabilities)
        return reason and f"the CUDA kernels cannot load: {reason}"

    def must_repeat(self, job: Job) -> bool:
        """Whether the job sums floats and must give the same bits on every run.

        XLA's atomics add in any order, and its deterministic scatter sorts every element.
        """
        return (job.adds_floats and job.access.is_repeatable) or determinism.applies_to(job)

    def facts(self) -> list[str]:
        built = []
        if self.extension is not None:
            compiler = gpus.release(self.extension.compiler_version)
            built = [f"compiled for {self.extension.architectures} with CUDA {compiler}"]
        return built + ["deterministic"] * determinism.is_asked_for()

    def offer(self, job: Job, inputs: Inputs[Typed]) -> Offer:
        if job.access.match:
            return Offer(obstacle="only the CPU kernels compare rows while they sum")
        if job.access.reducer == PRODUCT:
            return Offer(obstacle="only the CPU has a kernel for products")
        sums_distinct_rows = bool(job.capacity)
        job = into_compact_table(job) if sums_distinct_rows else job
        access, by_segment = job.access, Offer()
        if cuda_segments.can_flatten(job):
            flat = cuda_segments.flat_job(job), cuda_segments.flat_types(job, inputs)
            kernels, why_none = super().offer(*flat)
            untimed = (dataclasses.replace(x, slower_than_xla=UNTIMED) for x in kernels)
            by_segment = Offer(tuple(untimed), why_none)
        usual = Offer() if access.segments else super().offer(job, inputs)
        offers = [usual, by_segment]
        if by_segment.candidates and (access.bag_size >= LONG_BAG or job.is_said_sorted):
            offers.reverse()
        found = [candidate for offer in offers for candidate in offer.candidates]
        if not self._may_add_atomically(job):
            found = [candidate for candidate in found if candidate.kernel != ATOMIC_SUMS]
        if not sums_distinct_rows:
            found = [variant for c in found for variant in _variants_of(job, inputs, c)]
        # Direct loads serve every gather, so only a sum can be left without a kernel.
        obstacle = usual.obstacle or by_segment.obstacle or _SORT_LIMITS
        return Offer(tuple(found), "" if found else obstacle)

    def _may_add_atomically(self, job: Job) -> bool:
        """Atomic sums are neither repeatable nor made in blocks, so a job may rule them out."""
        is_forced = job.adds_floats and job.access.implementation == "ffi"
        return not (is_forced or job.may_sum_long or self.must_repeat(job))

    def call(self, job: Job, inputs: Inputs[jax.Array], candidate: Candidate) -> jax.Array:
        candidate, sorting = cuda_sorting.parse_variant(candidate)
        if job.access.segments or candidate.kernel == SEGMENT_SUMS:
            arrays, ordering = cuda_segments.flattened(job, inputs, sorting)
            call = custom_call_for(cuda_segments.flat_job(job), arrays, candidate)
            result = self.emit(call._replace(arguments=[*call.arguments, *ordering]))[0]
            return cuda_segments.unflattened(job, in_own_buffer(result))
        call = custom_call_for(job, inputs, candidate)
        if candidate.sort_keys:
            call = self._with_rows_sorted(call, candidate, sorting)
        return in_own_buffer(self.emit(call)[0])

    def emit(self, call: CustomCall) -> Sequence[jax.Array]:
        return super().emit(apart_from_base(call))

    def run_compact(
        self, job: Job, inputs: Inputs[jax.Array], candidate: Candidate
    ) -> tuple[jax.Array, jax.Array]:
        distinct, in_order = ranking.ranked(job, inputs)
        call = custom_call_for(into_compact_table(job), in_order, candidate)
        keys = ("keys", in_order.indices[0].ravel().astype(np.uint32))
        sums = self.emit(call._replace(arguments=[*call.arguments, keys]))[0]
        return distinct, in_own_buffer(sums)

    def _with_rows_sorted(
        self, call: CustomCall, candidate: Candidate, sorting: cuda_sorting.Sorting
    ) -> CustomCall:
        """`call` with its rows' sorted keys. Another call makes the keys, and XLA sorts them."""
        indices_and_mask = [pair for pair in call.arguments if pair[0] in ("indices", "mask")]
        wanted = {
            "keys": jax.ShapeDtypeStruct((candidate.sort_keys,), np.uint32),
            "phases": jax.ShapeDtypeStruct((candidate.sort_phases,), np.uint32),
        }
        keys, phases = self.emit(
            CustomCall(encoding.SORT_KEYS, call.attributes, indices_and_mask, wanted)
        )
        keys, order = cuda_sorting.in_order(keys, sorting, is_hinted=False)
        added = [("keys", keys), ("phases", phases), ("order", order)]
        return call._replace(arguments=[*call.arguments, *added])


def _variants_of(job: Job, inputs: Inputs[Typed], candidate: Candidate) -> Iterable[Candidate]:
    """The candidates to offer for one that the extension proposed: one for each way to sort."""
    if candidate.sort_keys or candidate.kernel == LINE_SUMS:
        loss = candidate.slower_than_xla or why_xla_scatters(job, inputs, bool(candidate.sort_keys))
        candidate = dataclasses.replace(candidate, slower_than_xla=loss)
    if candidate.sort_keys:
        plan = make_plan(job, inputs)
        return cuda_sorting.variants(candidate, -(-plan.table_size // plan.run))
    if candidate.kernel == SEGMENT_SUMS and cuda_segments.needs_sorting(job, inputs):
        return cuda_sorting.variants(candidate, cuda_segments.flat_job(job).shape[0])
    return [candidate]


def apart_from_base(call: CustomCall) -> CustomCall:
    """Keeps XLA:GPU from passing an input as a slice of the base, which the call overwrites.

    XLA would do that in `h.at[i].add(h[:n])`.
    """
    if not any(role == "base" for role, _ in call.arguments):
        return call
    stored = [(r, x if r == "base" else lax.optimization_barrier(x)) for r, x in call.arguments]
    return call._replace(arguments=stored)


def in_own_buffer(result: jax.Array) -> jax.Array:
    """Keeps XLA:GPU from writing a custom call's result straight into a slice of a larger array.

    XLA would do that even if the call also reads that array, as in `x.at[1].set(take(x[1], i))`.
    """
    return lax.optimization_barrier(result)


def load() -> CudaBackend:
    remedy = "reinstall jaxgather with JAXGATHER_CUDA=ON"
    try:
        return CudaBackend(cast(CudaExtension, loading.load("_cuda", "CUDA", remedy)))
    except loading.LoadError as error:
        return CudaBackend(problem=str(error))
