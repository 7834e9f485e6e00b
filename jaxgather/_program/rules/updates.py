"""Scatters one column in place of several equal ones."""

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxgather._core import primitives
from jaxgather._core.inputs import with_roles
from jaxgather._program.graph import Graph, Labelled, Rewrite, arranged, rewrite_as
from jaxgather._program.rules.layouts import can_sum
from jaxgather._program.sites import site_of


def count_once_for_each_row(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """A mean's divisor is often `segment_sum(ones_like(rows), ids)`, whose columns are equal."""
    site = site_of(eqn)
    if site is None or not can_sum(site, "scatter_add") or site.inputs.base is not None:
        return None
    if not graph.is_read_by(eqn.outvars[0], "div", "max", "gt", "ge", "lt", "le", "eq", "ne"):
        return None
    access, source = site.job.access, graph.origin(Labelled.of(site.inputs["dense"]))
    axes, shape = access.axes, list(access.table_shape)
    for d, axis in enumerate(access.axes):
        is_row = axis.batch is None and axis.table not in access.indexed
        if (
            is_row
            and axis.table is not None
            and d not in source.labels
            and axis.extent == shape[axis.table]
        ):
            axes[d], shape[axis.table] = axis._replace(extent=1), 1
    if axes == access.axes:
        return None
    job = site.job.with_access(access.with_axes(axes, access.indexed, tuple(shape)))
    inputs = site.inputs.replace(dense=source.atom)

    def counted(*args: jax.Array) -> jax.Array:
        arrays = with_roles(inputs.roles, args)
        dense = arranged(arrays["dense"], source.labels, range(len(axes)))
        dense = jnp.broadcast_to(dense, job.access.shape_of("dense")).astype(
            site.types["dense"].dtype
        )
        column = primitives.bind(job.with_fused("equal columns"), arrays.replace(dense=dense))
        return jnp.broadcast_to(column, access.table_shape)

    return rewrite_as(eqn, counted, inputs.flat)
