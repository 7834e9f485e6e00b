"""Carries a reduction over the slots from chunk to chunk, and rounds narrow floats once."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgather._backends import places, segments
from jaxgather._compat import ops
from jaxgather._compiler.primitives import Trait, has, reducer_of
from jaxgather._compiler.regions.axes import Link
from jaxgather._compiler.regions.evaluate import resized_job
from jaxgather._compiler.regions.slots import site_links
from jaxgather._core import primitives
from jaxgather._core.dtypes import sum_dtype, widened
from jaxgather._core.inputs import Inputs, with_roles
from jaxgather._core.job import Job
from jaxgather._core.notes import STORED
from jaxgather._core.reducers import SUM, Extreme
from jaxgather._tracing.binding import bind_equation
from jaxgather._tracing.sites import Site, site_of, type_of

# Given an axis's size in the chunk, a mask of what no earlier chunk covered. None means all.
AreNew = Callable[[int], jax.Array | None]


def adds_in_place(eqn: JaxprEqn) -> bool:
    """Whether each chunk adds straight into the running total.

    Otherwise each chunk makes a partial sum of the result's full size, which is then added. That is
    also how a long sum keeps its promise to add in blocks.
    """
    if (site := site_of(eqn)) is None:
        return has(eqn, Trait.SCATTERS)
    return not site.job.must_sum_in_blocks and (site.job.output == "table" or _can_flip(site.job))


def start(eqn: JaxprEqn, link: Link, base: jax.Array | None) -> jax.Array:
    aval, site = type_of(eqn.outvars[0]), site_of(eqn)
    rounds_early = reducer_of(eqn, Trait.SCATTERS) or (site and site.job.notes.may_round_early)
    dtype = sum_dtype(aval.dtype) if link.reducer == SUM and not rounds_early else aval.dtype
    assert link.reducer is not None
    if base is None:
        return jnp.full(aval.shape, link.reducer.identity(dtype))
    return widened(base, dtype)


def added(
    total: jax.Array,
    eqn: JaxprEqn,
    link: Link,
    operands: Sequence[jax.Array],
    resize: Callable[[int], int],
    are_new: AreNew,
) -> jax.Array:
    """`total` combined with the chunk that has these `operands`. `total` already holds any base."""
    reducer, op = link.reducer, eqn.primitive
    assert reducer is not None
    if site := site_of(eqn):
        return _added_by_site(total, site, link, operands, resize, are_new, adds_in_place(eqn))

    def without_overlap(array: jax.Array, axis: int | None) -> jax.Array:
        is_new = None if axis is None else are_new(array.shape[axis])
        if is_new is None or isinstance(reducer, Extreme):
            return array
        is_new = lax.broadcast_in_dim(is_new, array.shape, [axis or 0])
        return jnp.where(is_new, array, reducer.identity(array.dtype))

    if reducer_of(eqn, Trait.SCATTERS):
        updates = without_overlap(operands[2], link.operands[2])
        return bind_equation(eqn, [total, operands[1], updates])[0]
    # Both factors of a product are cleared, since either may be infinite.
    terms = list(map(without_overlap, operands, link.operands))
    if op is not ops.dot_general:
        terms = [widened(terms[0], total.dtype)]
    elif isinstance(eqn.params["precision"], tuple | None):
        eqn = eqn.replace(params=eqn.params | {"preferred_element_type": total.dtype})
    return reducer.combine(total, bind_equation(eqn, terms)[0].astype(total.dtype))


def _added_by_site(
    total: jax.Array,
    site: Site,
    link: Link,
    operands: Sequence[jax.Array],
    resize: Callable[[int], int],
    are_new: AreNew,
    is_in_place: bool,
) -> jax.Array:
    job = resized_job(site, {link: resize}).with_dtype(total.dtype)
    inputs, access = with_roles(site.inputs.roles, operands).replace(base=None), job.access
    (axis,) = (access.axes[d] for d, own in site_links(site).items() if own == link)
    if (is_new := are_new(axis.extent)) is not None:
        others = [b for b in range(len(access.batch_shape)) if b != axis.batch]
        inputs = inputs.replace(mask=places.both(inputs.mask, lax.expand_dims(is_new, others)))
    if is_in_place and job.output == "dense":
        job, inputs = _flipped(job, inputs)
    inputs = inputs.replace(base=total if is_in_place else None)
    made = primitives.bind(job.with_notes(producers=inputs.map(lambda _: STORED)), inputs)
    # Without the barrier, XLA would turn `total + scatter(zeros)` into a scatter that adds to the
    # total term by term.
    return made if is_in_place else total + lax.optimization_barrier(made)


def _can_flip(job: Job) -> bool:
    """Whether `job` is a sum by segment that `_flipped` can turn into a scatter.

    Its table must be laid out like its dense array: `[*outer, rows, *heads, *row]`.
    """
    access, bag = job.access, job.access.bag_axes
    if access.segments is None or access.match or access.padded:
        return False
    others = [(axis.table, axis.extent) for d, axis in enumerate(access.axes) if d not in bag]
    return (
        access.indexed == (bag.start,)
        and access.slice_sizes[bag.start] == 1
        and not places.needs_int64(access)
        and all(access.axes[d].table is None for d in bag)
        and others == [(a, n) for a, n in enumerate(access.table_shape) if a != bag.start]
    )


def _flipped(job: Job, inputs: Inputs[jax.Array]) -> tuple[Job, Inputs[jax.Array]]:
    """A sum by segment as a scatter, which can add to a base. Table and dense swap roles."""
    access, old = job.access, job.access.segments
    assert old is not None
    rows = access.table_shape[access.bag_axes.start]
    flipped = dataclasses.replace(
        access,
        table_shape=job.shape,
        mode=old.mode,
        wrap_negative_indices=False,
        segments=dataclasses.replace(
            old, count=rows, mode=access.mode, are_sorted=access.indices_are_sorted
        ),
        unique_indices=False,
        indices_are_sorted=old.are_sorted,
    )
    return dataclasses.replace(job, output="table", access=flipped), Inputs(
        indices=(inputs["segment_ids"][..., None],),
        dense=inputs.table,
        mask=inputs.mask,
        weights=inputs.weights,
        segment_ids=segments.ids_from_indices(access, inputs.indices[0][..., 0]),
        table_gate=inputs.dense_gate,
        dense_gate=inputs.table_gate,
        table_nans=inputs.dense_nans,
        dense_nans=inputs.table_nans,
    )
