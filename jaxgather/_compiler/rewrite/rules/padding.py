"""Reads a few windows of a padded table from the table itself. XLA would store the padded copy."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxgather._backends import places
from jaxgather._compat import ops
from jaxgather._compiler.graph import Graph, Rewrite
from jaxgather._core import primitives
from jaxgather._core.access import Fill
from jaxgather._core.inputs import Inputs
from jaxgather._tracing.sites import site_of, type_of

LARGEST_DENSITY = 1 / 8  # with more, the copy costs less than testing each element's place
PADDING = "the padding of its table"


def gather_before_pad(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    site = site_of(eqn)
    if site is None or site.inputs.roles != ("table", "indices") or not site.can_rewrite:
        return None
    access, pad = site.job.access, graph.maker(site.inputs["table"], ops.pad)
    if pad is None or not graph.is_read_once(pad.outvars[0]) or not site.job.only_copies:
        return None
    sides, fill = pad.params["padding_config"], graph.constant(pad.invars[1])
    is_plain = access.mode == "clip" and not (
        access.wrap_negative_indices or places.needs_int64(access)
    )
    if fill is None or not is_plain or access.density > LARGEST_DENSITY:
        return None
    # A window that spans its axis starts at zero, whatever its index.
    moving = [a for a in access.indexed if access.last_start(a)]
    for a, (low, high, between) in enumerate(sides):
        if between or min(low, high) < 0 or ((low or high) and a not in moving):
            return None
    shape = type_of(pad.invars[0]).shape
    inside = access.with_axes(access.axes, moving, shape).without_hints()
    inside = dataclasses.replace(inside, mode="pad", fill=Fill(outside=fill.tobytes()))
    job = site.job.with_access(inside).with_fused(PADDING)

    def gathered(table: jax.Array, indices: jax.Array) -> jax.Array:
        starts = []
        for a in moving:
            size = jnp.asarray(access.table_shape[a], jnp.int32)
            start = places.start_of(access, indices[..., access.indexed.index(a), None], size)
            starts.append(jnp.clip(start, 0, access.last_start(a)) - sides[a][0])
        return primitives.bind(job, Inputs(table, indices=tuple(starts)))

    is_useful = moving and 0 not in shape
    return (
        graph.rewrite(eqn, gathered, [pad.invars[0], *site.inputs.indices]) if is_useful else None
    )
