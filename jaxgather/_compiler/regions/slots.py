"""The links that run along the slots of gathers and scatters, or that depend on a position.

They are not in the table in `axes.py`, since evaluating them takes more than a new length.
"""

from collections.abc import Iterator

import jax
from jax.extend.core import JaxprEqn

from jaxgather._compat import ops
from jaxgather._compiler.primitives import Trait, reducer_of
from jaxgather._compiler.regions.axes import Link, links_of
from jaxgather._core.access import Access
from jaxgather._core.inputs import LIKE_DENSE, LIKE_TABLE, Role
from jaxgather._core.reducers import SUM
from jaxgather._tracing.memo import per_kind
from jaxgather._tracing.sites import Site, site_of, type_of


@per_kind
def links_with_slots(eqn: JaxprEqn) -> list[Link]:
    op = eqn.primitive
    if site := site_of(eqn):
        return list(site_links(site).values())
    if op is ops.gather or reducer_of(eqn, Trait.SCATTERS):
        return [*links_of(eqn), *_jax_indexing_links(eqn)]
    if op is ops.iota or _is_counter_based_random(eqn):
        keys = type_of(eqn.invars[0]).ndim if eqn.invars else 0
        axes = range(type_of(eqn.outvars[0]).ndim)
        return [Link((d if d < keys else None,) * len(eqn.invars), (d,)) for d in axes]
    if op is ops.optimization_barrier and len(eqn.invars) == 1:
        return [Link((d,), (d,)) for d in range(type_of(eqn.invars[0]).ndim)]
    return links_of(eqn)


def site_links(site: Site) -> dict[int, Link]:
    """The links of a site, keyed by the axis of the gathered array."""
    job, access, links = site.job, site.job.access, {}
    for d, axis in enumerate(access.axes if access.is_static and not access.is_empty else ()):
        is_whole = axis.table is None or access.table_shape[axis.table] == axis.extent
        # Offsets count the slots, and an extreme of some slots is zero for a segment with none.
        needs_all = access.reducer != SUM or site.inputs.offsets is not None
        if not is_whole or axis.table in access.indexed or (d in access.bag_axes and needs_all):
            continue
        if axis.batch is None and job.output == "weights":
            continue
        operands = [
            a if (a := _axis_of(access, role, d)) is not None and aval.shape[a] > 1 else None
            for role, aval in site.types.items()
        ]
        made = _axis_of(access, job.output, d)
        links[d] = Link(tuple(operands), (made,), SUM if made is None else None)
    return links


def _axis_of(access: Access, role: Role, d: int) -> int | None:
    """Where an array with this role has axis `d` of the gathered array."""
    axis = access.axes[d]
    if role in LIKE_TABLE:
        return axis.table
    if role in LIKE_DENSE:
        return access.dense_axes.index(axis) if axis in access.dense_axes else None
    return axis.batch


def _jax_indexing_links(eqn: JaxprEqn) -> Iterator[Link]:
    windows, _, _, _, paired = eqn.params["dimension_numbers"]
    reducer = reducer_of(eqn, Trait.SCATTERS)
    dense = type_of(eqn.outvars[0] if reducer is None else eqn.invars[2])
    for b, d in enumerate(d for d in range(dense.ndim) if d not in windows):
        if b not in paired:
            yield Link((None, b), (d,)) if reducer is None else Link((None, b, d), (None,), reducer)


def _is_counter_based_random(eqn: JaxprEqn) -> bool:
    """Whether `eqn` draws random bits by hashing each position, so any part can be drawn alone.

    JAX's default generator does that.
    """
    if eqn.primitive is not ops.random_bits or eqn.params.get("num_streams", 1) != 1:
        return False
    is_default = type_of(eqn.invars[0]).dtype == jax.random.key_dtype("threefry2x32")
    with eqn.ctx.manager:
        return (
            is_default and jax.threefry_partitionable.value and type_of(eqn.outvars[0]).size < 2**32
        )
