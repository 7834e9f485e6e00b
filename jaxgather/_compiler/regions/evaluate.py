"""Runs an equation of a region with the region's axis at another length."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from jaxgather._compat import ops
from jaxgather._compiler.regions.axes import Link
from jaxgather._compiler.regions.elementwise import bind_at_shape
from jaxgather._compiler.regions.slots import site_links
from jaxgather._core import primitives
from jaxgather._core.inputs import with_roles
from jaxgather._core.job import Job
from jaxgather._tracing.binding import bind_equation, in_context_of
from jaxgather._tracing.sites import Site, site_of, type_of

# The parameters that hold a size for each axis of the result.
_SIZES = ("shape", "new_sizes", "limit_indices")


def bind_resized(
    eqn: JaxprEqn, operands: Sequence[jax.Array], resizes: Mapping[Link, Callable[[int], int]]
) -> Sequence[jax.Array]:
    """Binds `eqn` with the axes of some links resized. `operands` have their new sizes already.

    A resized axis loses its sharding.
    """
    if eqn.primitive is ops.custom_jvp_call:
        new = jnp.broadcast_shapes(*map(jnp.shape, operands))
        return bind_at_shape(type_of(eqn.outvars[0]).shape, new, eqn, operands)
    if site := site_of(eqn):
        inputs = with_roles(site.inputs.roles, operands)
        with in_context_of(eqn):
            return [primitives.bind(resized_job(site, resizes), inputs)]
    params = eqn.params
    for link, resize in resizes.items():
        if link.results[0] is not None:
            params = {name: _resized(eqn, link, resize, name, x) for name, x in params.items()}
    return bind_equation(eqn.replace(params=params), operands)


def resized_job(site: Site, resizes: Mapping[Link, Callable[[int], int]]) -> Job:
    access = site.job.access
    axes, table = access.axes, list(access.table_shape)
    for d, link in site_links(site).items():
        if link in resizes and axes[d].extent > 1:
            axes[d] = axis = axes[d]._replace(extent=resizes[link](axes[d].extent))
            if axis.table is not None:
                table[axis.table] = axis.extent
    job = site.job.with_notes(bounds_memory=False)  # a part takes little memory either way
    return job.with_access(access.with_axes(axes, access.indexed, tuple(table)))


def _resized(eqn: JaxprEqn, link: Link, resize: Callable[[int], int], name: str, value: Any) -> Any:
    axis = link.results[0]
    if name in _SIZES:
        return tuple(resize(n) if d == axis else n for d, n in enumerate(value))
    if name == "slice_sizes":  # for each axis of the first operand
        is_paired = eqn.primitive is ops.gather and link.operands[1] is not None
        own = None if is_paired else link.operands[0]
        return tuple(resize(n) if a == own else n for a, n in enumerate(value))
    if isinstance(value, NamedSharding):
        entries = [None if d == axis else n for d, n in enumerate(value.spec.partitions)]
        return value.update(spec=value.spec.update(partitions=entries))
    return value
