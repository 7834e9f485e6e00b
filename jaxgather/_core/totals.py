"""Several scatter-adds into one table of narrow floats, with each sum rounded once."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgather._core.access import Axis
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.inputs import Inputs, Role, with_roles
from jaxgather._core.job import Job

Bind = Callable[[Job, Inputs[jax.Array]], jax.Array]


class Term(NamedTuple):
    """A scatter-add without its base."""

    job: Job
    inputs: Inputs[jax.Array]

    @property
    def outer_rank(self) -> int:
        """Of the batch, without the bag."""
        return len(self.job.access.batch_shape) - self.job.access.summed


def rounded_once(base: jax.Array | None, terms: Sequence[Term], bind: Bind) -> jax.Array:
    """Either joins the updates or widens the table, whichever takes less memory."""
    first = terms[0].job
    wide = sum_dtype(first.dtype)
    update_bytes = sum(term.inputs["dense"].nbytes for term in terms)
    is_sparse = first.access.is_static and update_bytes <= math.prod(first.shape) * wide.itemsize
    layouts = set(map(_layout, terms))
    if len(layouts) == 1 and None not in layouts and is_sparse:
        job, inputs = _joined(terms)
        return bind(job.with_fused(f"{len(terms)} scatters"), inputs.replace(base=base))
    total = None if base is None else base.astype(wide)
    for job, inputs in terms:
        total = bind(job.with_dtype(wide), inputs.replace(base=total))
    assert total is not None
    return total.astype(first.dtype)


def _layout(term: Term) -> Hashable:
    """Equal for terms that differ only in their slots, or None if it cannot be joined to any."""
    access, arrays = term.job.access, term.inputs.flat
    rank = len(access.batch_shape)
    is_sharded = any(jax.typeof(array).sharding.mesh.explicit_axes for array in arrays)
    is_plain = all(axis.batch is not None and axis.table is None for axis in access.axes[:rank])
    if is_sharded or not is_plain or not access.is_static or access.is_empty:
        return None
    return (
        tuple(a._replace(batch=None) for a in access.axes[term.outer_rank :]),
        (access.indexed, access.bounds("table"), access.padded, access.wrap_negative_indices),
        (access.summed, access.implementation),
        tuple((role, array.dtype) for role, array in term.inputs.items()),
        tuple(array.shape[-1] for array in term.inputs.indices),
    )


def _joined(terms: Sequence[Term]) -> Term:
    def by_slot(term: Term, role: Role, array: jax.Array) -> jax.Array:
        batch = term.job.access.batch_shape
        if role != "dense":
            array = jnp.broadcast_to(array, (*batch, *array.shape[len(batch) :]))
        return array.reshape(math.prod(batch[: term.outer_rank]), *array.shape[term.outer_rank :])

    flattened = ([by_slot(term, *pair) for pair in term.inputs.items()] for term in terms)
    joined = [lax.concatenate(parts, 0) for parts in zip(*flattened, strict=True)]
    job, inputs = terms[0].job, with_roles(terms[0].inputs.roles, joined)
    inner = job.access.axes[terms[0].outer_rank :]
    axes = [Axis(len(inputs["dense"]), None, 0)]
    axes += [axis if axis.batch is None else axis._replace(batch=1) for axis in inner]
    access = job.access.with_axes(axes, job.access.indexed, job.shape).without_hints()
    return Term(job.with_access(access), inputs)
