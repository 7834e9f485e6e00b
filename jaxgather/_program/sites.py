"""A *site* is an equation of one of our primitives. JAX's gathers and scatter-adds become sites."""

import dataclasses
from collections.abc import Container
from contextlib import AbstractContextManager
from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxgather import _compat
from jaxgather._api.arguments import as_fill, as_mode
from jaxgather._api.lax import gather_geometry, scatter_geometry
from jaxgather._compat import ShapedArray
from jaxgather._core import primitives, specs
from jaxgather._core.access import Access, Fill
from jaxgather._core.dtypes import bit_width, sum_dtype
from jaxgather._core.inputs import Inputs
from jaxgather._core.job import Job
from jaxgather._core.reducers import MAX, MIN

Atom = Var | Literal

SPARSE_UPDATES = 1 / 8  # of the table

_OUTPUTS = {primitive: output for output, primitive in primitives.PRIMITIVES.items()}
_EXTREMES = {lax.scatter_max_p: MAX, lax.scatter_min_p: MIN}


def type_of(atom: Atom) -> ShapedArray:
    return cast(ShapedArray, atom.aval)


class Site(NamedTuple):
    job: Job
    inputs: Inputs[Atom]
    source: source_info_util.SourceInfo

    def at_its_line(self) -> AbstractContextManager[None]:
        """What is traced inside gets this site's line of source."""
        return source_info_util.user_context(self.source.traceback)

    @property
    def types(self) -> Inputs[ShapedArray]:
        return self.inputs.map(type_of)

    @property
    def is_open(self) -> bool:
        """Whether the rules may rewrite it: the user left the choice to us, and sizes are known."""
        access = self.job.access
        return access.implementation is None and access.is_static and not access.is_empty

    def in_place_of(self, eqn: JaxprEqn) -> JaxprEqn:
        sharding = specs.sharding_to_match(type_of(eqn.outvars[0]))
        return eqn.replace(
            primitive=primitives.PRIMITIVES[self.job.output],
            invars=self.inputs.flat,
            params=primitives.parameters(self.job, self.inputs.roles, sharding),
        )


def site_of(eqn: JaxprEqn | None) -> Site | None:
    if eqn is None or eqn.primitive not in _OUTPUTS:
        return None
    return Site(
        *primitives.unpack(_OUTPUTS[eqn.primitive], eqn.invars, eqn.params), eqn.source_info
    )


def is_jax_indexing(eqn: JaxprEqn) -> bool:
    """Whether it is a gather or a scatter of any kind, and not ours."""
    return eqn.primitive is lax.gather_p or eqn.primitive.name.partition("-")[0] == "scatter"


def why_unsupported(eqn: JaxprEqn) -> str | None:
    """Why one of JAX's gathers or scatters cannot become a site."""
    if eqn.primitive not in (lax.gather_p, lax.scatter_add_p):
        if may_fuse(eqn):
            return "it has a kernel only together with a lookup of its updates"
        return f"it has no kernel for {type_of(eqn.invars[0]).dtype}"
    return _why_unsupported_types(eqn)


def may_fuse(eqn: JaxprEqn) -> bool:
    if eqn.primitive not in (*_EXTREMES, lax.scatter_sub_p) or _why_unsupported_types(eqn):
        return False
    return jnp.issubdtype(type_of(eqn.invars[0]).dtype, jnp.floating)


def _why_unsupported_types(eqn: JaxprEqn) -> str | None:
    table, indices = (type_of(atom).dtype for atom in eqn.invars[:2])
    copies_booleans = eqn.primitive is lax.gather_p and table == jnp.bool_
    if not (jnp.issubdtype(table, jnp.number) or copies_booleans):
        return f"the operand holds {table}"
    if bit_width(indices) < 8:
        return "the indices are narrower than a byte"
    if eqn.params["mode"] == lax.GatherScatterMode.ONE_HOT:
        return "its mode is one_hot"
    if any(specs.has_pending_sum(type_of(atom)) for atom in (*eqn.invars, *eqn.outvars)):
        return "an array has reduced or unreduced mesh axes"
    return None


def can_be_site(eqn: JaxprEqn) -> bool:
    is_supported = is_jax_indexing(eqn) and not why_unsupported(eqn)
    is_hidden = eqn.primitive.name in _compat.EXPANSIONS
    return is_supported or is_hidden or eqn.primitive in _OUTPUTS or may_fuse(eqn)


def as_site(eqn: JaxprEqn, arguments: Container[Var] = ()) -> JaxprEqn:
    """The same operation on the same inputs, as our primitive if it can be.

    A few updates to one of the program's `arguments` are no gradient, and XLA makes them in place
    several times faster than we can round them once.
    """
    if not is_jax_indexing(eqn) or why_unsupported(eqn):
        return eqn
    site = like_site(eqn)
    job, access, base = site.job, site.job.access, site.inputs.base
    is_update = isinstance(base, Var) and base in arguments and job.dtype.itemsize == 2
    if is_update and access.is_static and access.density < SPARSE_UPDATES:
        job = job.with_notes(may_round_early=True)
    return site._replace(job=job).in_place_of(eqn)


def extreme_scatter(eqn: JaxprEqn) -> Site | None:
    """`.at[].max` or `.at[].min` in the terms of a site. No primitive of ours runs it alone."""
    if eqn.primitive not in _EXTREMES or not may_fuse(eqn):
        return None
    site = like_site(eqn)
    access = dataclasses.replace(site.job.access, reducer=_EXTREMES[eqn.primitive])
    return site._replace(job=site.job.with_access(access))


def like_site(eqn: JaxprEqn) -> Site:
    table, indices, *updates = eqn.invars
    params, dtype = eqn.params, type_of(table).dtype
    shapes = [type_of(atom).shape for atom in eqn.invars]
    mode, numbers = as_mode(params["mode"], "fill"), params["dimension_numbers"]
    if updates:
        geometry = scatter_geometry(shapes[0], shapes[1], shapes[2], numbers)
        inputs = Inputs(base=table, indices=(indices,), dense=updates[0])
    else:
        geometry = gather_geometry(shapes[0], shapes[1], numbers, params["slice_sizes"])
        inputs = Inputs(table, indices=(indices,))
    access = Access(
        *geometry,
        mode=mode,
        fill=Fill() if updates else as_fill(params["fill_value"], dtype, mode),
        unique_indices=bool(params["unique_indices"]),
        indices_are_sorted=bool(params["indices_are_sorted"]),
    )
    return Site(Job("table" if updates else "dense", dtype, access), inputs, eqn.source_info)


def has_promise_on_rounding(jaxpr: Jaxpr) -> bool:
    """Whether a sum in it, or in its gradient, is one of narrow floats or a very long one."""
    for eqn in jaxpr.eqns:
        if site := site_of(as_site(eqn)):
            scatter = dataclasses.replace(site.job, output="table").with_notes(is_planned=True)
            if sum_dtype(scatter.dtype) != scatter.dtype or scatter.must_sum_in_blocks:
                return True
        if any(map(has_promise_on_rounding, jaxprs_in_params(eqn.params))):
            return True
    return False
