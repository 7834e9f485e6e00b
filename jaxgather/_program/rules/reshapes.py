"""Reshapes the indices in place of the rows, as for `table[i.ravel()].reshape(*i.shape, -1)`.

The bags that the reshape spells out are then axes of the site, where the other rules find them.
"""

import jax
from jax.extend.core import JaxprEqn

from jaxgather._core import primitives
from jaxgather._core.access import Axis, Shape
from jaxgather._core.inputs import with_roles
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
    """`site` with a dense array of this shape, if that only splits its one batch axis."""
    access = site.job.access
    if not site.is_open or access.summed or len(access.batch_shape) != 1:
        return None
    first, *row = access.axes
    batch = shape[: max(len(shape) - len(row), 0)]
    if first.batch is None or first.table is not None or len(batch) < 2:
        return None
    if shape[len(batch) :] != tuple(axis.extent for axis in row):
        return None
    axes = [*(Axis(n, None, b) for b, n in enumerate(batch)), *row]
    job = site.job.with_access(access.with_axes(axes, access.indexed, access.table_shape))
    inputs = site.inputs.replace(dense=updates)

    def split(array: jax.Array) -> jax.Array:
        return array.reshape(*(batch if len(array) > 1 else [1] * len(batch)), *array.shape[1:])

    def reshaped(*args: jax.Array) -> jax.Array:
        arrays = with_roles(inputs.roles, args)
        mask = None if arrays.mask is None else split(arrays.mask)
        arrays = arrays.replace(indices=tuple(map(split, arrays.indices)), mask=mask)
        return primitives.bind(job.with_fused("a reshape"), arrays)

    return rewrite_as(eqn.replace(source_info=site.source), reshaped, inputs.flat)
