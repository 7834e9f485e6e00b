"""Wraps the part of a program that some platform may chunk in the primitive of `primitive.py`."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from jax.extend.core import JaxprEqn, Var

from jaxgather import _compat
from jaxgather._backends.cpu_costs import CpuCosts
from jaxgather._compat import ShapedArray, ops
from jaxgather._compiler.chunks import budget, pairs, primitive
from jaxgather._compiler.chunks.budget import Options
from jaxgather._compiler.chunks.passes import body_of
from jaxgather._compiler.chunks.slotwise import regions_of
from jaxgather._compiler.cost import Lifetimes, bytes_of, steps_of
from jaxgather._compiler.foreign import hides_lookups
from jaxgather._compiler.graph import Graph, renamed
from jaxgather._compiler.indices import makes_indices
from jaxgather._compiler.loops.generate import Regions
from jaxgather._compiler.loops.iterations import may_iterate
from jaxgather._compiler.loops.lookups import FEWEST_SLOTS, any_site, converts_whole_table, is_large
from jaxgather._compiler.regions.flatten import flattened, opened_body
from jaxgather._compiler.rewrite.rules.loops import indexes_narrow_table
from jaxgather._tracing.inlining import CHUNKABLE
from jaxgather._tracing.sites import Atom, can_be_site, type_of


def deferred(
    eqns: list[JaxprEqn], results: Sequence[Atom], options: Options, copies: int, for_cpu: bool
) -> list[JaxprEqn]:
    """`eqns` with the work that lowering may change wrapped in the primitive.

    Returns `eqns` itself if everything is small. `copies` is the batch size of any `vmap` around
    the program, which multiplies every size. Only a plan `for_cpu` gets more than chunks.
    """
    least, nested = (
        budget.least_bytes_on_any_platform(options) / copies,
        list(_with_calls_opened(eqns)),
    )
    is_heavy = sum(bytes_of(var) for eqn in nested for var in eqn.outvars) > least
    finders: list[Callable[[Graph], set[Var]]] = []
    if is_heavy and any(can_be_site(eqn) or body_of(eqn) for eqn in nested):
        finders.append(functools.partial(_in_chunks, least))
    if for_cpu and any(_is_work_on_points(eqn, copies) for eqn in nested):
        finders.append(functools.partial(_on_points, copies))
    if any(map(indexes_narrow_table, nested)):  # so that we see the loop that is its gradient
        finders.append(lambda x: {v for y in x.eqns if indexes_narrow_table(y) for v in y.outvars})
    if for_cpu and copies >= FEWEST_SLOTS and any(map(_becomes_lookup, nested)):
        span = range(len(eqns))
    else:
        span = _span(eqns, results, finders) if finders else range(0)
    return wrapped(eqns, results, options, span) if span else eqns


def wrapped(
    eqns: list[JaxprEqn], results: Sequence[Atom], options: Options, span: range
) -> list[JaxprEqn]:
    """`eqns` with those in `span` inside the primitive, but for any that it cannot hold."""
    ordered = eqns[span.stop :]
    needed = _variables([*results, *(atom for eqn in ordered for atom in eqn.invars)])
    for outside, inside in reversed(_parts(eqns[span.start : span.stop])):
        ends = [var for eqn in inside for var in eqn.outvars if var in needed]
        own = [*outside, primitive.equation(inside, ends, options)] if ends else outside
        needed |= _variables(atom for eqn in own for atom in eqn.invars)
        ordered[:0] = own
    return [*eqns[: span.start], *ordered]


def is_changed_whole(eqn: JaxprEqn, copies: int = 1) -> bool:
    """Whether lowering for a CPU may replace this very equation, whatever surrounds it."""
    return any(test(eqn, copies) for test in (makes_indices, hides_lookups, converts_whole_table))


def _is_work_on_points(eqn: JaxprEqn, copies: int) -> bool:
    site = any_site(eqn)
    return (
        is_large(site, copies)
        if site
        else may_iterate(eqn, copies) or is_changed_whole(eqn, copies)
    )


def _becomes_lookup(eqn: JaxprEqn) -> bool:
    """Whether it is or holds an index by a scalar, which `vmap` may turn into a gather."""
    steps = steps_of(eqn)
    return any(map(_becomes_lookup, steps.eqns)) if steps else eqn.primitive is ops.dynamic_slice


def with_least_chunks(options: Options, eqns: Sequence[JaxprEqn]) -> Options:
    """`options` with the least `chunk_bytes` given to it or to any `accelerate` inside `eqns`."""
    held = (x.params["options"] for x in _with_calls_opened(eqns) if x.primitive is CHUNKABLE)
    every = [options, *held]
    return options._replace(
        chunk_bytes=min(filter(None, (x.chunk_bytes for x in every)), default=None),
        bounds_memory=any(x.bounds_memory for x in every),
    )


def _with_calls_opened(eqns: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    for eqn in eqns:
        yield eqn
        if (body := opened_body(eqn)) is not None:
            yield from _with_calls_opened(body.eqns)


def _variables(atoms: Iterable[Atom]) -> set[Var]:
    return {atom for atom in atoms if isinstance(atom, Var)}


def _span(
    eqns: Sequence[JaxprEqn],
    results: Sequence[Atom],
    finders: Sequence[Callable[[Graph], set[Var]]],
) -> range:
    """From the first equation that makes or reads a value that is found to the last such one."""
    names: dict[Var, Atom] = {}
    opened = [flattened([eqn], names)[0] for eqn in eqns]
    graph = Graph([eqn for own in opened for eqn in own], renamed(names, results))
    large = set[Var]().union(*(find(graph) for find in finders))

    def touches(n: int) -> bool:
        return any(large & _variables([*eqn.invars, *eqn.outvars]) for eqn in opened[n])

    positions = range(len(opened) if large else 0)
    first, last = (next(filter(touches, x), None) for x in (positions, reversed(positions)))
    return range(0) if first is None or last is None else range(first, last + 1)


def _on_points(copies: int, graph: Graph) -> set[Var]:
    regions = Regions(graph.eqns, graph.results, copies=copies)
    eqns = [eqn for x in (*regions.all, *regions.iterations) for eqn in regions.originals(x)]
    eqns += [eqn for eqn in graph.eqns if is_changed_whole(eqn, copies)]
    return {var for eqn in eqns for var in eqn.outvars}


def _in_chunks(least: float, graph: Graph) -> set[Var]:
    lifetimes, covered, large = Lifetimes(graph.eqns, CpuCosts.stores_for), set[Var](), set[Var]()
    for region in regions_of(graph, covered=covered):
        # Compare the total and not the peak, since a backward pass would need all the values at
        # once.
        if lifetimes.memory(region.avoidable).total > least and not _are_on_a_mesh(region.axes):
            large |= region.made
            covered.update(region.axes)
    for pair in pairs.pairs_in(graph):
        large.update(pair.passed if sum(map(bytes_of, pair.passed)) > least else ())
    return large


def _are_on_a_mesh(arrays: Iterable[Var]) -> bool:
    """Whether the arrays may be sharded, so that a chunk would lie on only some devices."""
    meshes = {type_of(var).sharding.mesh for var in arrays}
    return any(x.shape[name] > 1 for x in meshes for name in (*x.auto_axes, *x.explicit_axes))


def _parts(eqns: Sequence[JaxprEqn]) -> list[tuple[list[JaxprEqn], list[JaxprEqn]]]:
    """Splits `eqns` into consecutive pairs: (equations outside the primitive, equations inside).

    An equation must stay outside if it has an effect, for example. Each goes into the earliest pair
    that its operands allow. The uses of one ref keep their order, and so do all other effects.
    """
    parts: dict[int, tuple[list[JaxprEqn], list[JaxprEqn]]]
    parts = collections.defaultdict(lambda: ([], []))
    latest: dict[Var | None, int] = {}  # the part of the last use of a ref, or of another effect
    made_in: dict[Var, tuple[int, bool]] = {}  # each value's part, and whether it is inside
    for eqn in eqns:
        is_inside = all(map(_is_array, (*eqn.invars, *eqn.outvars))) and _compat.is_pure_and_plain(
            eqn
        )
        sources = [made_in[var] for var in _variables(eqn.invars) if var in made_in]
        part = max((n + (was_inside and not is_inside) for n, was_inside in sources), default=0)
        if not is_inside:
            uses: list[Var | None] = [x for x in _variables(eqn.invars) if not _is_array(x)]
            uses += [None] * (eqn.primitive not in (ops.get, ops.swap, ops.addupdate))
            part = max(part, *(latest.get(use, 0) for use in uses))
            latest |= dict.fromkeys(uses, part)
        parts[part][is_inside].append(eqn)
        made_in.update(dict.fromkeys(eqn.outvars, (part, is_inside)))
    return [parts[n] for n in sorted(parts)]


def _is_array(atom: Atom) -> bool:
    return type(atom.aval) is ShapedArray
