"""Moves a table's cast to narrow floats onto the few rows that are read, as in Flax's `Embed`.

Neither the narrow table nor its gradient is then stored.
"""

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxgather._core import primitives
from jaxgather._core.access import Fill
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.inputs import with_roles
from jaxgather._program.graph import Graph, Rewrite, rewrite_as
from jaxgather._program.sites import site_of, type_of

_CAST = "a cast"


def _widens_to(narrow: np.dtype, wide: np.dtype) -> bool:
    return narrow != wide and sum_dtype(narrow) == wide


def gather_before_cast(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    site = site_of(eqn)
    if site is None or not site.is_open or site.inputs.table is None:
        return None
    job, table = site.job, site.inputs.table
    cast, narrow = graph.maker(table, "convert_element_type"), type_of(table).dtype
    if cast is None or not _widens_to(narrow, wide := type_of(cast.invars[0]).dtype):
        return None
    if job.access.density > 1 or job.access.reduction != "sum":  # rounding would decide a tie
        return None
    earlier = job.with_fused(_CAST)
    if job.only_copies:
        fill = Fill(*(value.astype(wide).tobytes() for value in job.access.fill.values(narrow)))
        earlier = earlier.with_dtype(wide).with_access(job.access.with_fill(fill))
    inputs = site.inputs.replace(table=cast.invars[0])

    def gathered(*args: jax.Array) -> jax.Array:
        return primitives.bind(earlier, with_roles(inputs.roles, args)).astype(job.dtype)

    return rewrite_as(eqn, gathered, inputs.flat) if graph.is_read_once(table) else None


def is_moved_cast(graph: Graph, cast: JaxprEqn) -> bool:
    """Whether that rule made it. A sum of these rows can then be rounded in their place."""
    site = site_of(graph.maker(cast.invars[0]))
    return site is not None and site.job.only_copies and _CAST in site.job.notes.fused


def scatter_after_cast(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    if eqn.primitive.name != "convert_element_type" or not graph.is_read_once(eqn.invars[0]):
        return None
    site, wide = site_of(graph.maker(eqn.invars[0])), type_of(eqn.outvars[0]).dtype
    if site is None or not site.is_open or site.job.output != "table":
        return None
    if site.inputs.base is not None or not _widens_to(site.job.dtype, wide):
        return None
    job, inputs = site.job.with_dtype(wide).with_fused(_CAST), site.inputs
    narrowing = graph.maker(inputs["dense"], "convert_element_type")
    if narrowing is not None and type_of(narrowing.invars[0]).dtype == wide:
        inputs = inputs.replace(dense=narrowing.invars[0])

    def scattered(*args: jax.Array) -> jax.Array:
        arrays = with_roles(inputs.roles, args)
        with site.at_its_line():
            return primitives.bind(job, arrays.replace(dense=arrays["dense"].astype(wide)))

    return rewrite_as(eqn, scattered, inputs.flat)
