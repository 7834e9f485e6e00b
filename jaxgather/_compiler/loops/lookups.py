"""The gathers and scatters that a loop can do, and the equations that expand into them."""

import math

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxgather._backends import gates
from jaxgather._backends.base import Candidate
from jaxgather._backends.xla import XLA
from jaxgather._compat import ops
from jaxgather._compiler.graph import Graph, Labelled, is_plain_array, on_arguments, traced_at
from jaxgather._compiler.primitives import Trait, has, reducer_of
from jaxgather._compiler.regions.flatten import flattened
from jaxgather._core import primitives
from jaxgather._core.inputs import with_roles
from jaxgather._core.reducers import SUM, Reducer
from jaxgather._tracing.binding import types_in
from jaxgather._tracing.constructs import carry_count, is_plain_scan, open_jaxpr
from jaxgather._tracing.inlining import append_body
from jaxgather._tracing.memo import per_equation, per_kind
from jaxgather._tracing.sites import Site, described_as_site, is_jax_indexing, site_of, type_of

# With fewer slots or elements, a program must run thousands of times to repay the compilation.
FEWEST_SLOTS, FEWEST_ELEMENTS = 256, 8192
SHORT = 9  # the longest row or axis that is unrolled; XLA and the kernels vectorise longer ones
CROWDED = 8  # updates for each element, beside which a pass over the table is cheap
MOST_UNROLLED_STEPS = 32  # of a `scan`: enough for a binary search of any array


@per_equation
def any_site(eqn: JaxprEqn) -> Site | None:
    """The site, or one of JAX's gathers and scatters as a site, if we may choose how it runs."""
    if not (site_of(eqn) or is_jax_indexing(eqn)) or not all(map(is_plain_array, types_in([eqn]))):
        return None
    if site := site_of(eqn):
        notes = site.job.notes
        return site if site.can_rewrite and not (notes.tuned or notes.is_constant) else None
    applies_function = eqn.primitive is ops.scatter and eqn.params["update_jaxpr"] is not None
    is_odd = jax.dtypes.issubdtype(type_of(eqn.invars[0]).dtype, jax.dtypes.extended)
    if applies_function or is_odd or eqn.params["mode"] == jax.lax.GatherScatterMode.ONE_HOT:
        return None
    return described_as_site(eqn)


def _is_plain(site: Site) -> bool:
    is_simple = {*site.inputs.roles} <= {"table", "base", "indices", "dense", "mask"}
    return is_simple and not site.job.access.summed and site.job.output != "weights"


def gather_of(eqn: JaxprEqn) -> Site | None:
    site = any_site(eqn)
    return site if site and site.job.output == "dense" and _is_plain(site) else None


def scatter_of(eqn: JaxprEqn | None) -> Site | None:
    site = None if eqn is None else any_site(eqn)
    return site if site and site.job.output == "table" and _is_plain(site) else None


def combiner(scatter: JaxprEqn) -> Reducer | None:
    """How a scatter combines an update with its table, or None if it replaces."""
    return reducer_of(scatter, Trait.SCATTERS) if has(scatter, Trait.SCATTERS) else SUM


def is_large(site: Site, copies: int) -> bool:
    """`copies` is the batch size of any `vmap` that is still to come."""
    access = site.job.access
    has_slots = math.prod(access.batch_shape) * copies >= FEWEST_SLOTS
    return has_slots and access.gathered_size * copies >= FEWEST_ELEMENTS


def has_short_rows(site: Site) -> bool:
    return site.job.access.row_length <= SHORT


def parts_of(graph: Graph, eqn: JaxprEqn, copies: int = 1) -> list[JaxprEqn] | None:
    """Simpler equations with the same results, for a fused site or a search."""
    if is_search(eqn, copies):
        return _steps_of(eqn)
    site = any_site(eqn)
    if site is None or not is_large(site, copies):
        return None
    if _is_plain(site):
        return _parts(eqn, _with_base_added_later(eqn)) if _would_wait(graph, site) else None
    access, weights = site.job.access, site.types.weights
    if access.reducer != SUM or access.match or site.inputs.offsets is not None:
        return None
    # The ragged kernels sort their slots, and so need no table for each thread.
    is_elementwise = weights is not None and weights.size == access.gathered_size
    if access.segments and not (has_short_rows(site) or is_elementwise):
        return None
    return _parts(eqn, _unfused(eqn))


def _parts(eqn: JaxprEqn, template: Jaxpr) -> list[JaxprEqn]:
    parts, (made,) = on_arguments(template, eqn.invars, eqn.source_info)
    return [
        part.replace(outvars=[eqn.outvars[0] if var is made else var for var in part.outvars])
        for part in parts
    ]


def _would_wait(graph: Graph, site: Site) -> bool:
    """Whether it adds many terms to a computed base, which may need a loop of its own first."""
    maker = site.inputs.base and graph.maker(graph.origin(Labelled.of(site.inputs.base)).atom)
    is_sum = site_of(site.eqn) is not None and site.job.adds_floats and not site.job.rounds_sums
    return bool(is_sum and maker and not any_site(maker) and site.job.access.density > CROWDED)


@per_kind
def _with_base_added_later(eqn: JaxprEqn) -> Jaxpr:
    site = site_of(eqn)
    assert site is not None

    def run(*arrays: jax.Array) -> jax.Array:
        inputs = with_roles(site.inputs.roles, arrays)
        return inputs["base"] + primitives.bind(site.job, inputs.replace(base=None))

    return traced_at(eqn, run, eqn.invars)


@per_kind
def _unfused(eqn: JaxprEqn) -> Jaxpr:
    """A fused site as XLA would run it, but with its long sums left for a loop to make accurate."""
    site = site_of(eqn)
    assert site is not None

    def run(*arrays: jax.Array) -> jax.Array:
        job = site.job.with_notes(contraction=None, is_in_loop=True)
        job, inputs, factor = gates.with_nan_fills(job, with_roles(site.inputs.roles, arrays))
        result = XLA.run(job, inputs, Candidate(XLA.kernel))
        return result if factor is None else result * factor

    return traced_at(eqn, run, eqn.invars)


def is_search(eqn: JaxprEqn, copies: int = 1) -> bool:
    """Whether it is a short `scan` that only passes on its carry, and has a large gather."""
    if not is_plain_scan(eqn) or eqn.params["length"] > MOST_UNROLLED_STEPS:
        return False
    body = open_jaxpr(eqn.params["jaxpr"])
    types = zip(eqn.invars, body.invars, strict=True)
    if carry_count(eqn) < len(eqn.outvars) or any(x.aval != y.aval for x, y in types):
        return False
    sites = list(filter(None, map(any_site, flattened(body.eqns)[0])))
    return any(is_large(x, copies) for x in sites) and all(x.job.only_copies for x in sites)


def _steps_of(scan: JaxprEqn) -> list[JaxprEqn]:
    body, count = open_jaxpr(scan.params["jaxpr"]), len(scan.outvars)
    steps, carry = list[JaxprEqn](), scan.invars[-count:]
    for _ in range(scan.params["length"]):
        carry = append_body(steps, body, [*scan.invars[:-count], *carry], scan, is_copy=True)
    copies = [
        scan.replace([last], [var], ops.copy, {})
        for last, var in zip(carry, scan.outvars, strict=True)
    ]
    return Graph(flattened([*steps, *copies])[0], scan.outvars).eqns
