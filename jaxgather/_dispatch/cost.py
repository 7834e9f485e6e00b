"""The cost rule: a kernel runs only if it gains more than it forces into memory.

XLA fuses its own gather with what makes its inputs and what reads its result. Around a custom call
all of these must be stored. Each back end has its figures in `_backends/`, and docs/choice.md has
the rule for users.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxgather._backends.costs import Costs
from jaxgather._backends.plan import make_plan
from jaxgather._core.inputs import Inputs, Role, Typed
from jaxgather._core.job import Job
from jaxgather._core.notes import STORED, UNSEEN, Reader

# An input whose producer cannot be seen may well be stored already, so only a part of it counts.
UNSEEN_WEIGHT = 0.3
# Indices count for more than their bytes. XLA computes them almost for free inside its gather, and
# where they follow a pattern it loads whole vectors.
INDEX_WEIGHT = 4
# Where the program adds a scatter to a whole array, a kernel must save this fraction of that pass.
# A smaller gain is lost because XLA then fuses differently.
LEAST_FRACTION_OF_BASE = 1 / 64
# Inputs this small are ignored. Even a constant scalar index takes a buffer, which is no reason to
# choose XLA.
NEGLIGIBLE_BYTES = 64

_GATHERED = "dense", "table_keys", "dense_keys"  # a ragged job looks these up by segment
_INPUT_NAMES: dict[Role, str] = {
    "table": "operand",
    "dense": "updates",
    "segment_ids": "segment ids",
}


class Forced(NamedTuple):
    bytes: float
    why: str


def why_xla_is_faster(
    costs: Costs, job: Job, inputs: Inputs[Typed], *, at_any_size: bool = False
) -> str | None:
    """Why XLA should run the job, or None if the kernel gains.

    The job's notes must hold its producers and readers.
    """
    access = job.access
    is_slice = all(math.prod(array.shape[:-1]) == 1 for array in inputs.indices)
    if is_slice and not (access.padded or access.may_collide or access.segments or at_any_size):
        return "it is a slice, which XLA reads or writes in place"
    if job.notes.is_constant and not job.rounds_sums:
        return "its inputs are constants, so XLA can work it out while compiling"
    gain = costs.gain(job, inputs, make_plan(job, inputs))
    if gain.why_none:
        return gain.why_none
    call = 0 if at_any_size else costs.call_bytes(job, inputs)
    if gain.bytes <= call:
        return "it is too small to repay a custom call"
    forced = [f for f in _forced(costs, job, inputs) if f.bytes > NEGLIGIBLE_BYTES]
    # XLA's path for a sum that must be rounded once takes more memory than ours.
    may_store = costs.trades_memory or not job.notes.is_planned or job.rounds_sums
    spare = gain.bytes - call if may_store else 0
    return max(forced).why if sum(f.bytes for f in forced) > spare else None


def adds_memory(costs: Costs, job: Job, inputs: Inputs[Typed], workspace_bytes: int) -> bool:
    """Whether a kernel with this workspace would store more than XLA's own operations."""
    added = workspace_bytes + sum(_bytes(array) for _, array, _ in _unstored(costs, job, inputs))
    if not _is_result_stored(costs, job):
        added += _bytes(job)
    stores_rows = job.access.summed and not costs.fuses_around_sums
    rows = job.access.gathered_size * job.dtype_of("table", inputs).itemsize
    return added > max(rows * stores_rows, NEGLIGIBLE_BYTES)


def _bytes(array: Typed) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _unstored(costs: Costs, job: Job, inputs: Inputs[Typed]) -> Iterator[tuple[Role, Typed, str]]:
    """The inputs that XLA's own operation would compute as it goes, each with its producer."""
    assert job.notes.producers is not None
    arrays = inputs.without_gates.replace(base=None)
    made_by = job.notes.producers.without_gates.replace(base=None)
    for (role, array), producer in zip(arrays.items(), made_by.flat, strict=True):
        is_stored_anyway = job.output == "table" and not costs.fuses_around_sums
        if job.access.segments and role in (*_GATHERED, "segment_ids"):
            is_stored_anyway = False
        if producer != STORED and not is_stored_anyway:
            yield role, array, producer


def _is_result_stored(costs: Costs, job: Job) -> bool:
    assert job.notes.readers is not None
    may_fuse = job.output != "table" and (job.only_copies or costs.fuses_around_sums)
    return not may_fuse or bool(job.notes.readers & costs.stores_for)


def _forced(costs: Costs, job: Job, inputs: Inputs[Typed]) -> Iterator[Forced]:
    """What a custom call would store or pass over, and XLA's own operation would not."""
    readers = job.notes.readers
    assert readers is not None
    for role, array, producer in _unstored(costs, job, inputs):
        if role == "segment_ids" and job.output == "table" and not costs.fuses_around_sums:
            continue  # their copy takes no longer than XLA's own pass over them
        scale = UNSEEN_WEIGHT if producer == UNSEEN else INDEX_WEIGHT if role == "indices" else 1
        name = _INPUT_NAMES.get(
            "table" if job.access.segments and role in _GATHERED else role, role
        )
        yield Forced(scale * _bytes(array), f"XLA need not store the {name}, from {producer}")

    if job.output == "table":
        if inputs.base is None and Reader.ADDITION in readers and not job.rounds_sums:
            # We would clear a table and the addition would pass over it.
            yield Forced(2 * _bytes(job), "XLA can add the updates straight into the gradient")
        if job.notes.was_addition and not job.rounds_sums:
            yield Forced(LEAST_FRACTION_OF_BASE * _bytes(job), "it is a small part of a large sum")
    elif not _is_result_stored(costs, job):
        if readers == Reader.PART:
            yield Forced(math.inf, "only a part of the result is read, and XLA computes just that")
        yield Forced(_bytes(job), "XLA can fuse it with what reads the result")
