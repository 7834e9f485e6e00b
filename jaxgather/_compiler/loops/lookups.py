"""The gathers and scatters that a loop can do, and the equations that expand into them."""

import math

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxgather._backends import gates
from jaxgather._backends.base import Candidate
from jaxgather._backends.cpu_costs import is_widened
from jaxgather._backends.xla import XLA
from jaxgather._compat import ops
from jaxgather._compiler.cost import steps_of
from jaxgather._compiler.graph import Graph, Labelled, is_plain_array, on_arguments, traced_at
from jaxgather._compiler.primitives import Trait, has, reducer_of
from jaxgather._compiler.regions.flatten import flattened
from jaxgather._core import primitives
from jaxgather._core.inputs import with_roles
from jaxgather._core.reducers import SUM, Reducer
from jaxgather._tracing.binding import types_in
from jaxgather._tracing.constructs import carry_count, open_jaxpr
from jaxgather._tracing.inlining import append_body
from jaxgather._tracing.memo import per_equation, per_kind
from jaxgather._tracing.sites import (
    Atom,
    Site,
    described_as_site,
    is_jax_indexing,
    site_of,
    type_of,
)

# With fewer slots or elements, a program must run thousands of times to repay the compilation.
FEWEST_SLOTS, FEWEST_ELEMENTS = 256, 8192
FEWEST_CONVERTED = 1 << 17  # elements of a table; XLA converts fewer in the time of a call
SHORT = 9  # the longest row or axis that is unrolled; XLA and the kernels vectorise longer ones
MOST_UNROLLED = 32  # elements of one store, or terms of one sum
CROWDED = 8  # updates for each element, beside which a pass over the table is cheap
MOST_UNROLLED_STEPS, MOST_STEP_EQUATIONS = 32, 64  # of a `scan`; enough for any binary search


def any_site(eqn: JaxprEqn) -> Site | None:
    """The site, or one of JAX's gathers and scatters as a site, if we may choose how it runs."""
    return _as_site(eqn) if is_jax_indexing(eqn) or site_of(eqn) else None


@per_equation
def _as_site(eqn: JaxprEqn) -> Site | None:
    if not all(map(is_plain_array, types_in([eqn]))):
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
    is_many = has_slots and access.gathered_size * copies >= FEWEST_ELEMENTS
    return is_many or converts_whole_table(site.eqn, copies)


def converts_whole_table(eqn: JaxprEqn, copies: int = 1) -> bool:
    """Whether XLA would convert all of a large table, to change however little of it."""
    if not (has(eqn, Trait.SCATTERS) or eqn.primitive is ops.dynamic_update_slice):
        return False
    if not all(map(is_plain_array, types_in([eqn]))):
        return False
    table = type_of(eqn.outvars[0])
    return is_widened(table.dtype) and table.size * copies >= FEWEST_CONVERTED


def has_short_rows(site: Site) -> bool:
    return site.job.access.row_length <= SHORT


def parts_of(graph: Graph, eqn: JaxprEqn, copies: int = 1) -> list[JaxprEqn] | None:
    """Simpler equations with the same results, for a fused site or a search."""
    if is_search(eqn, copies):
        return unrolled(eqn)
    if eqn.primitive is ops.dynamic_update_slice and converts_whole_table(eqn, copies):
        return parts_from(eqn, traced_at(eqn, _window_scattered, eqn.invars))
    site = any_site(eqn)
    if site is None or not is_large(site, copies):
        return None
    if _is_plain(site) and _would_wait(graph, site):
        return parts_from(eqn, _with_base_added_later(eqn))
    return parts_of_site(eqn)


def parts_of_site(eqn: JaxprEqn) -> list[JaxprEqn] | None:
    if (site := any_site(eqn)) is None or _is_plain(site):
        return None
    access, weights = site.job.access, site.types.weights
    compares_lookups = access.match or (access.reducer != SUM and site.inputs.indices)
    if compares_lookups or site.inputs.offsets is not None:
        return None
    # The ragged kernels sort their slots, and so need no table for each thread.
    is_elementwise = weights is not None and weights.size == access.gathered_size
    if access.segments and not (has_short_rows(site) or is_elementwise):
        return None
    return parts_from(eqn, _unfused(eqn))


def parts_from(eqn: JaxprEqn, template: Jaxpr) -> list[JaxprEqn]:
    """The equations of a template that computes what `eqn` does."""
    return _in_place_of(eqn, *on_arguments(template, eqn.invars, eqn.source_info))


def _in_place_of(eqn: JaxprEqn, parts: list[JaxprEqn], results: list[Atom]) -> list[JaxprEqn]:
    if len(results) == 1 and parts and parts[-1].outvars == results:
        return [*parts[:-1], parts[-1].replace(outvars=eqn.outvars)]
    copies = zip(results, eqn.outvars, strict=True)
    return [*parts, *(eqn.replace([made], [var], ops.copy, {}) for made, var in copies)]


def _window_scattered(table: jax.Array, window: jax.Array, *starts: jax.Array) -> jax.Array:
    axes = tuple(range(table.ndim))
    numbers = jax.lax.ScatterDimensionNumbers(axes, (), axes)
    return jax.lax.scatter(table, jax.numpy.stack(starts), window, numbers, mode="clip")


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


def is_short_scan(eqn: JaxprEqn) -> bool:
    """Whether it is a `scan` of a few small steps that only pass on their carry."""
    steps = steps_of(eqn) if eqn.primitive is ops.scan else None
    if steps is None or steps.length > MOST_UNROLLED_STEPS or len(steps.eqns) > MOST_STEP_EQUATIONS:
        return False
    types = zip(eqn.invars, open_jaxpr(eqn.params["jaxpr"]).invars, strict=True)
    return carry_count(eqn) == len(eqn.outvars) and all(x.aval == y.aval for x, y in types)


def is_search(eqn: JaxprEqn, copies: int = 1) -> bool:
    """Whether it is a short `scan` with a large gather."""
    steps = steps_of(eqn) if is_short_scan(eqn) else None
    sites = list(filter(None, map(any_site, steps.eqns))) if steps else []
    return any(is_large(x, copies) for x in sites) and all(x.job.only_copies for x in sites)


def unrolled(scan: JaxprEqn) -> list[JaxprEqn]:
    body, count = open_jaxpr(scan.params["jaxpr"]), len(scan.outvars)
    steps, carry = list[JaxprEqn](), scan.invars[-count:]
    for _ in range(scan.params["length"]):
        carry = append_body(steps, body, [*scan.invars[:-count], *carry], scan, is_copy=True)
    return Graph(flattened(_in_place_of(scan, steps, carry))[0], scan.outvars).eqns
