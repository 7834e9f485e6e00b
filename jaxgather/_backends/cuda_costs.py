"""How the CUDA kernels compare with XLA's, rounded down from the figures of an H200."""

import jax.numpy as jnp
import numpy as np

from jaxgather._backends.costs import Costs, Gain, Rows
from jaxgather._backends.plan import Plan
from jaxgather._core.inputs import Inputs, Typed
from jaxgather._core.job import Job
from jaxgather._core.notes import Reader

LEAST_DENSITY = 1 / 8  # a pass over the table beats atomics if the updates touch this much of it
# Atomic additions to one place take 1.8 ns each, in turn. More than this outlast a kernel's launch.
CROWDED = 1024


def has_atomic_add(dtype: np.dtype) -> bool:
    """Whether the GPU has an atomic addition for this type.

    XLA adds other types in a compare-and-swap loop, which collapses under contention.
    """
    return dtype.itemsize >= 4 and dtype != np.complex64


def why_xla_scatters(job: Job, inputs: Inputs[Typed], needs_sort: bool) -> str:
    """Why a scatter is left to XLA, or "" if ours should be faster."""
    if job.access.bag_size > 1 or inputs.weights is not None:
        return ""  # XLA would store a row for each slot
    if has_atomic_add(job.dtype) and (needs_sort or job.access.density < LEAST_DENSITY):
        caveat = ", though not repeatably" * jnp.issubdtype(job.dtype, jnp.inexact)
        return f"XLA adds {job.dtype} faster with atomics{caveat}"
    # `accelerate` spends memory on a sort only for narrow floats, which it can then round once.
    if needs_sort and job.notes.is_planned and not jnp.issubdtype(job.dtype, jnp.floating):
        return f"XLA adds {job.dtype} by compare-and-swap, which needs no memory for a sort"
    return ""


class CudaCosts(Costs):
    stores_for = Reader.MEMORY | Reader.MATRIX_PRODUCT
    fuses_around_sums = True
    trades_memory = False  # a model is often sized to fill the GPU

    def call_bytes(self, job: Job, inputs: Inputs[Typed]) -> int:
        return 8 << 10

    def gain(self, job: Job, inputs: Inputs[Typed], plan: Plan) -> Gain:
        rows = Rows.of(job, inputs, plan)
        if job.rounds_sums:
            return Gain(2 * (rows.bytes + rows.table_bytes))  # XLA's path widens the whole table
        if job.access.segments and job.notes.is_fused and not job.access.is_repeatable:
            if job.adds_floats and not has_atomic_add(job.dtype):
                return Gain(2 * rows.bytes)
            return Gain(why_none="XLA can fuse the lookup into its sum")
        if job.access.segments:
            return Gain(3 * rows.count + rows.bytes)
        is_spread = job.output == "table" and job.access.summed
        if is_spread and job.notes.is_planned and has_atomic_add(job.dtype):
            # In measurements, our sorted sum won and lost against XLA here by similar margins.
            return Gain(why_none="XLA spreads a bag's row with atomic additions, and needs no sort")
        if job.output == "table":
            clearing = rows.table_bytes / 16 if inputs.base is None else 0
            return Gain(2 * rows.bytes + clearing)
        return Gain(3 * rows.count + rows.bytes / 8)
