"""The one place that chooses a back end and a kernel for a job, and says why."""

import dataclasses

from jaxgather._backends.base import Backend, Candidate, Offer
from jaxgather._backends.native import NativeBackend
from jaxgather._backends.platforms import native_backend
from jaxgather._backends.xla import XLA
from jaxgather._core.job import Inputs, Job, Typed
from jaxgather._dispatch import cost
from jaxgather._dispatch.surroundings import Surroundings


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: Backend
    candidate: Candidate
    why_xla: str = ""  # empty for a native kernel


def choose(job: Job, inputs: Inputs[Typed], around: Surroundings) -> Choice:
    def xla(reason: str) -> Choice:
        return Choice(XLA, XLA.offer(job, inputs).candidates[0], reason)

    wanted = job.access.implementation
    if job.access.is_empty:
        return xla("there is nothing to move")
    if wanted == "xla":
        return xla('implementation="xla"')
    if wanted is None and around.is_exported:
        return xla("an exported program runs anywhere only without custom calls")

    backend = native_backend(around.platform).for_these_devices()
    candidates, obstacle = _offer(backend, job, inputs, around)
    if not candidates and wanted == "ffi":
        raise NotImplementedError(
            f'implementation="ffi" cannot run this {job.name} on {around.platform}: {obstacle}. '
            "Pass implementation=None to let XLA run it."
        )
    if not candidates:
        return xla(obstacle)
    fastest = candidates[0]
    if wanted is None:
        loss = fastest.slower_than_xla or cost.why_xla_is_faster(job, inputs, around)
        if loss:
            return xla(loss)
    return Choice(backend, fastest)


def _offer(backend: NativeBackend, job: Job, inputs: Inputs[Typed], around: Surroundings) -> Offer:
    offer = backend.offer(job, inputs)
    if offer.candidates and around.is_offloaded and not backend.runs_on_host:
        return Offer(obstacle="it is offloaded to the host, where XLA cannot run a GPU's kernels")
    if offer.candidates and around.is_auto_sharded:
        return Offer(
            obstacle="the program is sharded automatically, and XLA would all-gather a custom "
            "call's inputs; use shard_map or Explicit mesh axes"
        )
    return offer
