"""A *site* is an equation of one of our primitives. JAX's gathers and scatter-adds become sites."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxgather import _compat
from jaxgather._api.arguments import as_fill, as_mode
from jaxgather._api.lax import gather_geometry, scatter_geometry
from jaxgather._compat import ShapedArray, ops
from jaxgather._core import primitives, specs
from jaxgather._core.access import Access, Fill
from jaxgather._core.dtypes import bit_width, sum_dtype
from jaxgather._core.inputs import Inputs
from jaxgather._core.job import Job
from jaxgather._core.reducers import MAX, MIN
from jaxgather._tracing.memo import per_equation

Atom = Var | Literal

SPARSE_UPDATES = 1 / 8  # updates are sparse if they touch less than this share of the table

_OUTPUTS = {primitive: output for output, primitive in primitives.PRIMITIVES.items()}
_JAX_INDEXING = ops.named(
    "gather scatter scatter_add scatter_sub scatter_mul scatter_max scatter_min"
)
_EXTREMES = {lax.scatter_max_p: MAX, lax.scatter_min_p: MIN}


type_of: Callable[[Atom], ShapedArray] = operator.attrgetter("aval")


class Site(NamedTuple):
    job: Job
    inputs: Inputs[Atom]
    eqn: JaxprEqn  # the equation that it describes, or stands in for

    @property
    def source(self) -> source_info_util.SourceInfo:
        return self.eqn.source_info

    @contextlib.contextmanager
    def in_own_context(self) -> Iterator[None]:
        """A context that gives traced equations this site's source line and settings."""
        with source_info_util.user_context(self.source.traceback), self.eqn.ctx.manager:
            yield

    @property
    def types(self) -> Inputs[ShapedArray]:
        return self.inputs.map(type_of)

    @property
    def can_rewrite(self) -> bool:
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
    return None if eqn is None or eqn.primitive not in _OUTPUTS else _unpacked(eqn)


@per_equation
def _unpacked(eqn: JaxprEqn) -> Site:
    return Site(*primitives.unpack(_OUTPUTS[eqn.primitive], eqn.invars, eqn.params), eqn)


def is_jax_indexing(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is one of JAX's own gathers or scatters, of any kind."""
    return eqn.primitive in _JAX_INDEXING


def why_unsupported(eqn: JaxprEqn) -> str | None:
    """Why one of JAX's gathers or scatters cannot become a site."""
    if eqn.primitive not in (lax.gather_p, lax.scatter_add_p):
        if is_fusable_scatter(eqn):
            return "a kernel takes it only together with a lookup of its updates"
        return "no kernel takes this kind of scatter, and it got no generated loop"
    return _why_unsupported_types(eqn)


def is_fusable_scatter(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a float scatter-max, -min or -sub, for which only fused kernels exist."""
    if eqn.primitive not in (*_EXTREMES, lax.scatter_sub_p) or _why_unsupported_types(eqn):
        return False
    return jnp.issubdtype(type_of(eqn.invars[0]).dtype, jnp.floating)


def _why_unsupported_types(eqn: JaxprEqn) -> str | None:
    table, indices = (type_of(atom).dtype for atom in eqn.invars[:2])
    copies_booleans = eqn.primitive is lax.gather_p and table == jnp.bool_
    if not (jnp.issubdtype(table, jnp.number) or copies_booleans):
        return f"the kernels move only numbers and booleans, and its operand holds {table}"
    if bit_width(indices) < 8:
        return "the indices are narrower than a byte"
    if eqn.params["mode"] == lax.GatherScatterMode.ONE_HOT:
        return "its mode is one_hot"
    if any(specs.has_pending_sum(type_of(atom)) for atom in (*eqn.invars, *eqn.outvars)):
        return "an array has reduced or unreduced mesh axes"
    return None


def can_be_site(eqn: JaxprEqn) -> bool:
    is_supported = is_jax_indexing(eqn) and not why_unsupported(eqn)
    is_hidden = _compat.can_expand(eqn.primitive) or _compat.index_function_of(eqn) is not None
    return is_supported or is_hidden or eqn.primitive in _OUTPUTS or is_fusable_scatter(eqn)


def as_site(eqn: JaxprEqn, arguments: Container[Var] = ()) -> JaxprEqn:
    """`eqn` as an equation of our primitive, or unchanged if it cannot be one.

    Sparse updates of 16-bit numbers to one of the program's `arguments` keep XLA's rounding. They
    are not a gradient, and XLA applies them in place several times faster than we can sum them and
    round once.
    """
    if not is_jax_indexing(eqn) or why_unsupported(eqn):
        return eqn
    site = described_as_site(eqn)
    job, access, base = site.job, site.job.access, site.inputs.base
    is_update = isinstance(base, Var) and base in arguments and job.dtype.itemsize == 2
    if is_update and access.is_static and access.density < SPARSE_UPDATES:
        job = job.with_notes(may_round_early=True)
    return site._replace(job=job).in_place_of(eqn)


def extreme_scatter(eqn: JaxprEqn) -> Site | None:
    """Describes `.at[].max` or `.at[].min` as a site. No primitive of ours runs it unfused."""
    if eqn.primitive not in _EXTREMES or not is_fusable_scatter(eqn):
        return None
    site = described_as_site(eqn)
    access = dataclasses.replace(site.job.access, reducer=_EXTREMES[eqn.primitive])
    return site._replace(job=site.job.with_access(access))


def described_as_site(eqn: JaxprEqn) -> Site:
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
    return Site(Job("table" if updates else "dense", dtype, access), inputs, eqn)


def needs_accurate_sums(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` or its gradient has a sum that we promise to round better than JAX does.

    These are the sums of narrow floats, and very long sums.
    """
    for eqn in jaxpr.eqns:
        if site := site_of(as_site(eqn)):
            scatter = dataclasses.replace(site.job, output="table").with_notes(is_planned=True)
            if sum_dtype(scatter.dtype) != scatter.dtype or scatter.must_sum_in_blocks:
                return True
        if any(map(needs_accurate_sums, jaxprs_in_params(eqn.params))):
            return True
    return False
