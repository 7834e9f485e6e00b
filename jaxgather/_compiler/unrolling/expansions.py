"""Expands lookups and small matrix products into simpler operations that can be unrolled."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgather._backends import gates
from jaxgather._backends.base import Candidate
from jaxgather._backends.places import (
    INT32_ROOM,
    both,
    over_windows,
    places_of,
    select,
    steps_along,
    with_fills,
)
from jaxgather._backends.xla import XLA
from jaxgather._compat import ops
from jaxgather._compiler.graph import Graph, arranged
from jaxgather._compiler.unrolling.shapes import (
    LONGEST_ROW,
    MOST_PLANES,
    SHORT,
    has_points,
    short_axes,
)
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.inputs import Inputs, with_roles
from jaxgather._core.job import Job
from jaxgather._tracing.sites import Site, as_site, site_of, type_of


def has_short_rows(site: Site) -> bool:
    job, access = site.job, site.job.access
    if not site.can_rewrite or access.segments or job.must_sum_in_blocks or job.notes.tuned:
        return False
    row = [x.extent for x in access.axes if x.batch is None and x.table not in access.indexed]
    return (
        math.prod(row) <= LONGEST_ROW
        and math.prod(access.table_shape) < INT32_ROOM
        and has_points(tuple(axis.extent for axis in access.axes))
    )


def may_unroll(site: Site) -> bool:
    """Whether `site` has short rows, and some axis that is short enough to be unrolled."""
    return has_short_rows(site) and any(1 < x.extent <= MOST_PLANES for x in site.job.access.axes)


def reads_short_rows(site: Site) -> bool:
    """Whether `site` gathers short rows, and its result's last axis is the table's last axis."""
    job = site.job
    return (
        has_short_rows(site) and job.output == "dense" and _row_rank(job) > 0 and job.shape[-1] > 1
    )


def expansion(graph: Graph, eqn: JaxprEqn, *, reads_rows: bool) -> list[JaxprEqn] | None:
    """Equations that compute the same as `eqn`, or None. Their lookups have flat indices.

    A gather takes whole rows if `reads_rows` is set, and otherwise single elements.
    """
    if eqn.primitive is ops.dot_general and _is_small_product(eqn):
        rewrite = graph.rewrite(eqn, functools.partial(_dot_as_sum, eqn), eqn.invars)
        return rewrite and rewrite.eqns
    if (site := site_of(eqn)) is None or not has_short_rows(site):
        return None
    job, roles = site.job, site.inputs.roles
    is_plain = job.only_copies or (
        job.output == "table"
        and {*roles} <= {"base", "indices", "dense", "mask"}
        and not (job.access.summed or job.rounds_sums)
        and site.types["dense"].dtype == job.dtype
    )
    read = functools.partial(_flat_gather, reads_rows)
    run = _unfused if not is_plain else read if job.only_copies else _flat_scatter_add
    rewrite = graph.rewrite(eqn, lambda *arrays: run(job, with_roles(roles, arrays)), eqn.invars)
    if rewrite is None or is_plain:
        return rewrite and rewrite.eqns
    return [
        part
        for step in rewrite.eqns
        for part in expansion(graph, as_site(step), reads_rows=reads_rows) or [step]
    ]


def _unfused(job: Job, inputs: Inputs[jax.Array]) -> jax.Array:
    """Runs `job` as a plain gather or scatter, with separate arithmetic around it."""
    job, inputs, factor = gates.with_nan_fills(job.with_notes(contraction=None), inputs)
    result = XLA.run(job, inputs, Candidate(XLA.kernel))
    return result if factor is None else result * factor


def _flat_indices(
    job: Job, indices: Sequence[jax.Array], rank: int
) -> tuple[jax.Array, jax.Array | None]:
    """Flat indices into the table's first `rank` axes, and a mask of those that are in bounds."""
    access, axes = job.access, job.access.axes
    places = places_of(job, indices)
    steps = [
        (axis.table, steps_along(np.int32, axes, d))
        for d, axis in enumerate(axes)
        if axis.table is not None and axis.table < rank and axis.extent > 1
        if not (access.padded and axis.table in access.indexed)
    ]
    terms = (
        place * np.int32(math.prod(access.table_shape[a + 1 : rank]))
        for a, place in (*places.coordinates.items(), *steps)
    )
    return functools.reduce(jnp.add, terms, jnp.zeros([1] * len(axes), np.int32)), places.inside


def _flat_gather(reads_rows: bool, job: Job, inputs: Inputs[jax.Array]) -> jax.Array:
    row = job.shape[-1:] if reads_rows and _row_rank(job) and job.shape[-1] > 1 else ()
    slots = job.shape[: len(job.shape) - len(row)]
    positions, inside = _flat_indices(job, inputs.indices, len(job.access.table_shape) - len(row))
    indices = jnp.broadcast_to(positions if row else positions[..., None], (*slots, 1))
    numbers = lax.GatherDimensionNumbers((len(slots),) * len(row), (0,), (0,))
    table = jnp.reshape(inputs["table"], (-1, *row))
    values = lax.gather(table, indices, numbers, (1, *row), mode="clip")
    return with_fills(job, values, inside, inputs.mask)


def _flat_scatter_add(job: Job, inputs: Inputs[jax.Array]) -> jax.Array:
    access, updates = job.access, inputs["dense"]
    row = access.table_shape[len(access.table_shape) - _row_rank(job) :]
    rank, slots = len(access.table_shape) - len(row), updates.shape[: updates.ndim - len(row)]
    count = math.prod(access.table_shape[:rank])
    positions, inside = _flat_indices(job, inputs.indices, rank)
    keep = both(inside, None if inputs.mask is None else over_windows(access, inputs.mask))
    positions = select(
        keep, jnp.broadcast_to(positions, (*slots, *[1] * len(row))), np.int32(count)
    )
    base = jnp.zeros(job.shape, job.dtype) if inputs.base is None else inputs.base
    numbers = lax.ScatterDimensionNumbers(tuple(range(len(slots), updates.ndim)), (0,), (0,))
    return lax.scatter_add(
        base.reshape(count, *row), positions.reshape(*slots, 1), updates, numbers, mode="drop"
    ).reshape(job.shape)


def _row_rank(job: Job) -> int:
    """How many trailing axes of the access are the table's trailing axes, taken whole."""
    access, rank = job.access, 0
    for axis, a in zip(access.axes[::-1], reversed(range(len(access.table_shape))), strict=False):
        if axis != (access.table_shape[a], a, None) or a in access.indexed:
            break
        rank += 1
    return rank


def _is_small_product(dot: JaxprEqn) -> bool:
    """Whether `dot` takes only a few multiplications for each point."""
    (contracted, _), _ = dot.params["dimension_numbers"]
    result, *operands = (type_of(atom).shape for atom in (*dot.outvars, *dot.invars))
    if not has_points(result) or not isinstance(dot.params["precision"], tuple | None):
        return False
    summed = [operands[0][d] for d in contracted]
    planes = math.prod([*summed, *(result[d] for d in short_axes(result))])
    is_outer = math.prod(result) > SHORT * max(map(math.prod, operands))
    return not is_outer and all(n <= SHORT for n in summed) and planes <= MOST_PLANES


def _dot_as_sum(dot: JaxprEqn, *operands: jax.Array) -> jax.Array:
    contracted, batch = dot.params["dimension_numbers"]
    result = type_of(dot.outvars[0])
    rank, wide = result.ndim, sum_dtype(result.dtype)
    free, factors = iter(range(len(batch[0]), rank)), []
    for array, summed, paired in zip(operands, contracted, batch, strict=True):
        known = {a: n for n, a in enumerate(paired)} | {a: rank + n for n, a in enumerate(summed)}
        labels = tuple(known[a] if a in known else next(free) for a in range(jnp.ndim(array)))
        factors.append(arranged(jnp.asarray(array, wide), labels, range(rank + len(summed))))
    is_boolean = wide == np.bool_
    product = (lax.bitwise_and if is_boolean else lax.mul)(*factors)
    total = lax.reduce_or if is_boolean else lax.reduce_sum
    return total(product, range(rank, product.ndim)).astype(result.dtype)
