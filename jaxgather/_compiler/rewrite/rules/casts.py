"""Moves a table's cast to narrow floats onto the few rows that are read, as in Flax's `Embed`.

Neither the narrow table nor its gradient is then stored.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxgather._backends import places
from jaxgather._compat import ops
from jaxgather._compiler.graph import Graph, Rewrite
from jaxgather._core import primitives
from jaxgather._core.access import Fill
from jaxgather._core.dtypes import really_rounded, sum_dtype
from jaxgather._core.inputs import Inputs, with_roles
from jaxgather._core.job import Job
from jaxgather._core.reducers import SUM
from jaxgather._tracing.sites import site_of, type_of

_CAST = "a cast"


def gather_before_cast(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    site = site_of(eqn)
    if site is None or not site.can_rewrite or site.inputs.table is None or site.job.notes.is_fused:
        return None
    job, table = site.job, site.inputs.table
    cast, narrow = graph.maker(table, ops.convert_element_type), type_of(table).dtype
    if cast is None or not graph.is_read_once(table) or job.access.density > 1:
        return None
    wide = type_of(cast.invars[0]).dtype
    if narrow == wide or sum_dtype(narrow) != wide or job.access.reducer != SUM:
        return None
    fill = Fill(*(value.astype(wide).tobytes() for value in job.access.fill.values(narrow)))
    copies = dataclasses.replace(job.access, summed=False, segments=None, fill=fill)
    lookup = Job("dense", wide, copies, job.notes).with_fused(_CAST)
    inputs = site.inputs.replace(table=cast.invars[0])

    def gathered(*args: jax.Array) -> jax.Array:
        arrays = with_roles(inputs.roles, args)
        selectors = Inputs(arrays.table, indices=arrays.indices, mask=arrays.mask)
        rows = really_rounded(primitives.bind(lookup, selectors).astype(narrow))
        return rows if job.only_copies else _on_gathered_rows(job, arrays, rows)

    return graph.rewrite(eqn, gathered, inputs.flat)


def _on_gathered_rows(job: Job, inputs: Inputs[jax.Array], rows: jax.Array) -> jax.Array:
    """Runs the sums or dot products of `job` on `rows`, which were gathered for each slot."""
    mask = places.both(inputs.mask, places.slots_inside(job, inputs.indices))
    in_order = job.with_access(job.access.on_gathered_rows)
    return primitives.bind(in_order, inputs.replace(table=rows, indices=(), mask=mask))


def scatter_after_cast(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """Folds a cast to float32 into the bfloat16 scatter before it.

    Only bfloat16 qualifies, because its sums overflow where those of float32 do.
    """
    if eqn.primitive is not ops.convert_element_type or not graph.is_read_once(eqn.invars[0]):
        return None
    site, wide = site_of(graph.maker(eqn.invars[0])), type_of(eqn.outvars[0]).dtype
    if site is None or not site.can_rewrite or site.job.output != "table":
        return None
    if site.inputs.base is not None or (site.job.dtype, wide) != (jnp.bfloat16, np.float32):
        return None
    job = site.job.with_dtype(wide).with_fused(_CAST)

    def scattered(*args: jax.Array) -> jax.Array:
        with site.in_own_context():
            return primitives.bind(job, with_roles(site.inputs.roles, args))

    return graph.rewrite(eqn, scattered, site.inputs.flat)
