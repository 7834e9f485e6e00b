"""When XLA wins by merging a job with its neighbours, which it cannot do with a custom call.

These are all the thresholds of the XLA back end. docs/choice.md lists the rules for users.
"""

import math

from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.job import Inputs, Job, Typed
from jaxgather._dispatch.surroundings import Surroundings

# A pass over a smaller table stays in the cache, and costs little more than a call.
LARGE_TABLE_BYTES = 2**20

# The thresholds below are densities: elements gathered for each element of the table.

# XLA computes only the elements of a table that it reads, which is less work up to here.
FUSED_GATHER = 1
# But it stores the rows of a sum, which soon costs it more than we pay for storing the table.
FUSED_SUM = 1 / 4
# A table whose producer cannot be seen may well be stored already, so give way only where storing
# it would dwarf the gather.
UNSEEN_PRODUCER = 1 / 8
# Picks that cannot collide, such as a label's in a loss, are left to XLA if they are this rare.
# Denser ones are a permutation, which our kernels are faster at.
LONE_PICKS = 1 / 32
# In a loop our table of zeros is added to the total at every step, which few rows do not repay.
LOOPED_SCATTER = 1 / 8


def why_xla_is_faster(job: Job, inputs: Inputs[Typed], around: Surroundings) -> str | None:
    if around.needs_resharding:
        return "running per shard would need a collective that XLA's partitioner can avoid"
    access, producer = job.access, around.producer
    table_bytes = math.prod(access.table_shape) * job.dtype_of("table", inputs).itemsize
    is_large = table_bytes >= LARGE_TABLE_BYTES
    if job.output == "table":
        return _why_xla_adds_in_place(job, around) if is_large and inputs.base is None else None

    if producer.is_unseen:
        fuses = is_large and access.density < UNSEEN_PRODUCER
    else:
        fuses = producer.fuses and access.density < (FUSED_SUM if access.summed else FUSED_GATHER)
    if fuses:
        return f"the operand comes from {producer.name}, and XLA can compute just what is read"
    return None


def _why_xla_adds_in_place(job: Job, around: Surroundings) -> str | None:
    """XLA turns `x + scatter(zeros)` into a scatter into `x`, which saves passes over the table."""
    density = job.access.density
    if not job.access.may_collide and density < LONE_PICKS:
        return "XLA adds one pick from each row, such as a label's, into the rest of the gradient"
    if around.in_loop and density < LOOPED_SCATTER and sum_dtype(job.dtype) == job.dtype:
        return "in a loop, XLA adds a few rows into the running gradient without a pass over it"
    return None
