"""Reshapes the indices and the table in place of the gathered rows.

The bags of `x[i.ravel()].reshape(B, K, -1)` and the heads of `h[i].reshape(E, H, -1)` are then axes
of the site, where the other rules find them.
"""

import math

import jax
from jax.extend.core import JaxprEqn

from jaxgather._core import primitives
from jaxgather._core.access import Axis, Shape
from jaxgather._core.inputs import Role, with_roles
from jaxgather._program.graph import Graph, Rewrite, rewrite_as
from jaxgather._program.sites import Atom, Site, site_of, type_of


def gather_in_shape(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    if not _is_reshape(eqn) or not graph.is_read_once(eqn.invars[0]):
        return None
    site = site_of(graph.maker(eqn.invars[0]))
    if site is None or not site.job.only_copies:
        return None
    return _in_shape(eqn, site, type_of(eqn.outvars[0]).shape, None)


def scatter_in_shape(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    site = site_of(eqn)
    if site is None or site.job.output != "table":
        return None
    reshape = graph.maker(site.inputs["dense"])
    if reshape is None or not _is_reshape(reshape):
        return None
    return _in_shape(eqn, site, type_of(reshape.invars[0]).shape, reshape.invars[0])


def _is_reshape(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "reshape" and eqn.params["dimensions"] is None


def _in_shape(eqn: JaxprEqn, site: Site, shape: Shape, updates: Atom | None) -> Rewrite | None:
    """`site` with a dense array of this shape, if that does not mix slots with rows."""
    access = site.job.access
    if not site.is_open or access.summed or len(access.batch_shape) != 1:
        return None
    (first, *row), table = access.axes, access.table_shape
    splits = [k for k in range(1, len(shape) + 1) if math.prod(shape[:k]) == first.extent]
    if first.batch is None or first.table is not None or not splits:
        return None
    if [n for n in shape if n != 1] == [n for n in access.shape_of("dense") if n != 1]:
        return None  # the other rules see through this
    batch, new_row = shape[: splits[0]], shape[splits[0] :]
    if new_row != tuple(axis.extent for axis in row):
        if not access.has_whole_rows:
            return None
        start = len(table) - len(row)
        table = (*table[:start], *new_row)
        row = [Axis(n, a, None) for a, n in enumerate(table)][start:]
    axes = [*(Axis(n, None, b) for b, n in enumerate(batch)), *row]
    job = site.job.with_access(access.with_axes(axes, access.indexed, table))
    inputs = site.inputs.replace(dense=updates)

    def in_shape(role: Role, array: jax.Array) -> jax.Array:
        if role in ("indices", "mask"):
            slots = batch if len(array) > 1 else [1] * len(batch)
            return array.reshape(*slots, *array.shape[1:])
        return array if role == "dense" else array.reshape(table)

    def reshaped(*args: jax.Array) -> jax.Array:
        arrays = with_roles(inputs.roles, map(in_shape, inputs.roles, args))
        result = primitives.bind(job.with_fused("a reshape"), arrays)
        return result.reshape(type_of(eqn.outvars[0]).shape)

    return rewrite_as(eqn.replace(source_info=site.source), reshaped, inputs.flat)
