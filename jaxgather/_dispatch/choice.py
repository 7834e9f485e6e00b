"""The one place that chooses a back end and a kernel for a job, and says why."""

import dataclasses

import jax

from jaxgather._backends import determinism
from jaxgather._backends.base import Backend, Candidate, Offer
from jaxgather._backends.native import NativeBackend
from jaxgather._backends.platforms import NATIVE, native_backend
from jaxgather._backends.xla import XLA
from jaxgather._core.inputs import Inputs, Typed
from jaxgather._core.job import Job
from jaxgather._core.notes import Reader
from jaxgather._dispatch import cost

# While this is true, nothing is planned and XLA runs every call. `explain` compares with that.
AS_PLAIN_JAX = jax.make_user_context(False)
BY_ESTIMATE = "by estimate, "


@dataclasses.dataclass(frozen=True)
class Target:
    """Where and how the program will run."""

    platform: str
    is_exported: bool = False
    is_auto_sharded: bool = False  # XLA's partitioner will split the job
    why_unsplit: str = ""  # why that partitioner cannot be given a native job
    device_groups: tuple[tuple[int, ...], ...] = ((0,),)  # as `Equation.device_groups`
    # Whether XLA tolerates false hints on every platform that the program is lowered for.
    false_hints_are_harmless: bool = True
    is_offloaded: bool = False  # the job or an input has been moved from the device to the host
    needs_resharding: bool = False  # running per shard would take a collective that XLA can avoid
    spans_processes: bool = False  # several processes each lower the program for themselves

    @property
    def backend(self) -> NativeBackend:
        backend = native_backend(self.platform).for_these_devices()
        return backend.for_any_host() if self.spans_processes else backend


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: Backend
    candidate: Candidate
    why_xla: str = ""  # empty for a native kernel
    is_provisional: bool = False  # the choice is made again for a shard, at compile time

    @classmethod
    def of_xla(cls, reason: str) -> "Choice":
        return cls(XLA, Candidate(XLA.kernel), reason)


def choose(job: Job, inputs: Inputs[Typed], target: Target) -> Choice:
    xla, wanted = Choice.of_xla, job.access.implementation
    if job.access.is_empty:
        return xla("there is nothing to move")
    if wanted == "xla" or AS_PLAIN_JAX.value:
        return xla('implementation="xla"')
    if wanted is None and target.is_exported:
        return xla("an exported program runs anywhere only without custom calls")

    backend = target.backend
    candidates, obstacle = _offer(backend, job, inputs, target)
    if not candidates and wanted == "ffi":
        raise NotImplementedError(
            f'implementation="ffi" cannot run this {job.name} on {target.platform}: {obstacle}. '
            "Pass implementation=None to let XLA run it."
        )
    if not candidates:
        return xla(obstacle)
    if wanted is None and target.needs_resharding:
        return xla("running per shard would need a collective that XLA's partitioner can avoid")
    must_repeat = backend.must_repeat(job)
    # XLA's path sums in blocks only where a segment's slots are adjacent.
    xla_keeps_promises = not (must_repeat or job.must_sum_in_blocks)
    if job.notes.tuned == (target.platform, XLA.kernel) and xla_keeps_promises:
        return xla("autotune measured it to be faster")
    for candidate in candidates:
        if job.notes.tuned == (target.platform, candidate.kernel):
            return Choice(backend, candidate)
    fastest = candidates[0]
    if wanted is None and not must_repeat:
        loss = fastest.slower_than_xla or cost.why_xla_is_faster(backend.costs, job, inputs)
        if loss:
            return xla(BY_ESTIMATE + loss)
        bounds_memory = job.notes.bounds_memory and xla_keeps_promises and not job.rounds_sums
        if bounds_memory and cost.adds_memory(backend.costs, job, inputs, fastest.workspace_bytes):
            return xla("the kernel would take more memory, and chunk_bytes was given")
    return Choice(backend, fastest)


def prefers_loop(job: Job, inputs: Inputs[Typed], target: Target) -> bool:
    """Whether a direct call should get a loop that is made for its shape."""
    notes, is_here = job.notes, not (target.is_exported or target.spans_processes)
    is_free = job.access.implementation is None and not (notes.is_planned or target.is_auto_sharded)
    if AS_PLAIN_JAX.value or not (is_free and is_here and target.backend.suits_loop(job)):
        return False
    assert notes.readers is not None
    # XLA:CPU stores a scatter's inputs anyway, and takes one thread for it.
    is_whole_scatter = job.output == "table" and Reader.ADDITION not in notes.readers
    return is_whole_scatter or not choose(job, inputs, target).why_xla


def may_gain(job: Job, inputs: Inputs[Typed], *, at_any_size: bool) -> bool:
    """Whether any back end would run the job on a kernel of its own.

    Tracing knows neither the platform nor whether other hosts trace the same program.
    """
    if determinism.applies_to(job):
        # The flag means that the program is for a GPU, where our sums gain at any size. But only
        # the CPU has kernels that compare rows, so such a job must stay unfused.
        return job.access.match is None
    return any(
        not cost.why_xla_is_faster(backend.costs, job, inputs, at_any_size=at_any_size)
        for backend in (each.for_any_host() for each in NATIVE.values())
    )


def _offer(backend: NativeBackend, job: Job, inputs: Inputs[Typed], target: Target) -> Offer:
    offer = backend.offer(job, inputs)
    if offer.candidates and target.is_offloaded and not backend.runs_on_host:
        return Offer(obstacle="it is offloaded to the host, where XLA cannot run a GPU's kernels")
    if offer.candidates and target.is_auto_sharded and target.why_unsplit:
        return Offer(
            obstacle=f"the program is sharded automatically, and {target.why_unsplit}; use "
            "shard_map or Explicit mesh axes"
        )
    return offer
