"""Which values XLA:GPU stores. It fuses far more than XLA:CPU, and repeats most shared work.

These are its habits when it compiles for an H100. Where they vary, it is assumed to store nothing,
so that no rewrite is credited with a saving that may not exist.
"""

from collections.abc import Iterator

from jax.extend.core import JaxprEqn, Var

from jaxgather._backends.cuda_costs import CudaCosts
from jaxgather._compat import ops
from jaxgather._compiler.cost import Habits, Lifetimes, arithmetic, bytes_of, usual_habits
from jaxgather._compiler.flow import stores_result
from jaxgather._compiler.graph import Graph, Labelled
from jaxgather._compiler.primitives import Trait, has
from jaxgather._tracing.memo import per_kind
from jaxgather._tracing.sites import site_of

LONGEST_FUSED_SUM = 8  # a sum of so few terms is computed inside what reads it


def residuals(graph: Graph, perturbed: set[Var]) -> set[Var]:
    """The values that are stored for the gradient, in which the `perturbed` ones take part."""
    made = {eqn.outvars[0] for eqn in graph.eqns if has(eqn, Trait.SHARED_ON_GPU)}
    scored = {
        rows
        for rows, factor, _ in _products(graph)
        if isinstance(factor.atom, Var) and factor.atom in perturbed
        if 0 not in factor.labels
    }
    return (made & perturbed) | scored


def lifetimes(graph: Graph, results: set[Var]) -> Lifetimes:
    # The gradient of a vector that scores each slot's row is such a sum over the slots.
    summed = (rows for rows, _, eqn in _products(graph) if 0 in eqn.params["axes"])
    stored = {rows for rows in summed if not graph.is_read_once(rows)} | _costly_tables(graph)
    stored.update(_narrow_inputs(graph), _sorted_updates(graph))

    def habits(eqn: JaxprEqn) -> Habits:
        own = _habits(eqn)
        return own if stored.isdisjoint(eqn.outvars) else own._replace(stores_result=True)

    return Lifetimes(graph.eqns, CudaCosts.stores_for, results, habits)


@per_kind
def _habits(eqn: JaxprEqn) -> Habits:
    habits = usual_habits(eqn)._replace(is_never_repeated=has(eqn, Trait.SHARED_ON_GPU))
    if not has(eqn, Trait.REDUCES):
        return habits
    terms, sums = bytes_of(eqn.invars[0]), bytes_of(eqn.outvars[0])
    return habits._replace(stores_result=terms > LONGEST_FUSED_SUM * sums)


def _products(graph: Graph) -> Iterator[tuple[Var, Labelled, JaxprEqn]]:
    """Each sum of looked-up rows times a broadcast factor, which XLA treats as a matrix product."""
    for eqn in graph.eqns:
        if eqn.primitive is not ops.reduce_sum:
            continue
        addition = graph.maker(eqn.invars[0], ops.add)
        terms = addition.invars if addition else eqn.invars
        for product in filter(None, (graph.maker(term, ops.mul) for term in terms)):
            for rows, other in (product.invars, product.invars[::-1]):
                is_lookup = site_of(graph.maker(rows)) or graph.maker(rows, ops.concatenate)
                factor = graph.origin(Labelled.of(other))
                is_broadcast = factor.varies_along and bytes_of(factor.atom) < bytes_of(rows)
                if isinstance(rows, Var) and is_lookup and is_broadcast:
                    yield rows, factor, eqn


def _narrow_inputs(graph: Graph) -> Iterator[Var]:
    """The products and casts that fusing moved from the rows to a job's weights and ids."""
    for site in filter(None, map(site_of, graph.eqns)):
        made_by = (
            (site.inputs.weights, ops.mul),
            (site.inputs.segment_ids, ops.convert_element_type),
        )
        for atom, op in made_by if site.job.notes.is_fused else ():
            if atom is not None and (eqn := graph.maker(graph.origin(Labelled.of(atom)).atom, op)):
                yield eqn.outvars[0]


def _sorted_updates(graph: Graph) -> Iterator[Var]:
    """The updates of narrow floats, which our kernel reads from memory to round their sums once."""
    for site in filter(None, map(site_of, graph.eqns)):
        is_native = site.job.rounds_sums and site.job.access.segments is None
        if is_native and isinstance(site.inputs.dense, Var):
            yield site.inputs.dense


def _costly_tables(graph: Graph) -> set[Var]:
    """The costly values that a lookup would compute again for each slot, were they not stored."""
    reached, costly = set[Var](), set[Var]()
    for eqn in reversed(graph.eqns):
        if site := site_of(eqn):
            access = site.job.access
            if access.is_static and access.density > 1:
                tables = site.inputs.table, site.inputs.dense if access.segments else None
                reached.update(x for x in tables if isinstance(x, Var))
        elif not reached.isdisjoint(eqn.outvars) and not stores_result(eqn):
            if arithmetic(eqn):
                costly.update(eqn.outvars)
            else:
                reached.update(x for x in eqn.invars if isinstance(x, Var))
    return costly
