"""Puts the part of a program that some platform may chunk into the primitive."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from jax.extend.core import JaxprEqn, Var

from jaxgather import _compat
from jaxgather._backends.cpu_costs import CpuCosts
from jaxgather._compat import ShapedArray
from jaxgather._program.chunks import budget, pairs, primitive
from jaxgather._program.chunks.budget import Options
from jaxgather._program.chunks.measures import bytes_of
from jaxgather._program.chunks.passes import body_of
from jaxgather._program.chunks.slotwise import regions_of
from jaxgather._program.graph import Graph, renamed
from jaxgather._program.regions.flatten import flattened, opened_body
from jaxgather._program.sites import Atom, can_be_site, site_of, type_of
from jaxgather._program.unrolling.expansions import has_short_rows
from jaxgather._program.unrolling.groups import Unrolling


def deferred(
    eqns: list[JaxprEqn], results: Sequence[Atom], options: Options, copies: int
) -> list[JaxprEqn]:
    """`eqns` itself if all is small. A `vmap` around the program will make so many `copies`."""
    least, within = budget.least_of_any_platform(options) / copies, list(_within(eqns))
    is_large = sum(bytes_of(var) for eqn in within for var in eqn.outvars) > least
    may_index = any(can_be_site(eqn) or body_of(eqn) for eqn in within)
    has_points = any(has_short_rows(site) for site in map(site_of, within) if site)
    if not ((has_points or (is_large and may_index)) and (span := _span(eqns, results, least))):
        return eqns
    ordered = eqns[span.stop :]
    needed = _variables([*results, *(atom for eqn in ordered for atom in eqn.invars)])
    for outside, inside in reversed(_parts(eqns[span.start : span.stop])):
        ends = [var for eqn in inside for var in eqn.outvars if var in needed]
        own = [*outside, primitive.equation(inside, ends, options)] if ends else outside
        needed |= _variables(atom for eqn in own for atom in eqn.invars)
        ordered[:0] = own
    return [*eqns[: span.start], *ordered]


def with_least_chunks(options: Options, eqns: Sequence[JaxprEqn]) -> Options:
    """With the least `chunk_bytes` that it or any `accelerate` inside was given."""
    held = (x.params["options"] for x in _within(eqns) if x.primitive is primitive.PRIMITIVE)
    given = (each.chunk_bytes for each in (options, *held))
    return options._replace(chunk_bytes=min(filter(None, given), default=None))


def _within(eqns: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    for eqn in eqns:
        yield eqn
        if (body := opened_body(eqn)) is not None:
            yield from _within(body.eqns)


def _variables(atoms: Iterable[Atom]) -> set[Var]:
    return {atom for atom in atoms if isinstance(atom, Var)}


def _span(eqns: Sequence[JaxprEqn], results: Sequence[Atom], least: float) -> range:
    """From the first equation that makes or reads a large region's values to the last."""
    names: dict[Var, Atom] = {}
    opened = [flattened([eqn], names)[0] for eqn in eqns]
    graph = Graph([eqn for own in opened for eqn in own], renamed(names, results))
    large = Unrolling(graph.eqns, renamed(names, results)).values
    for region in regions_of(graph):
        # It goes by the total, since a backward pass would need them all at once.
        if region.avoidable(CpuCosts.stores_for).total > least and not _are_on_a_mesh(region.axes):
            large |= region.made
    for pair in pairs.pairs_in(graph):
        large.update(pair.passed if sum(map(bytes_of, pair.passed)) > least else ())
    found = [
        n
        for n, own in enumerate(opened if large else ())
        if any(large & _variables([*eqn.invars, *eqn.outvars]) for eqn in own)
    ]
    return range(found[0], found[-1] + 1) if found else range(0)


def _are_on_a_mesh(arrays: Iterable[Var]) -> bool:
    """A chunk of a sharded axis would lie on only some of the devices."""
    meshes = {type_of(var).sharding.mesh for var in arrays}
    return any(x.shape[name] > 1 for x in meshes for name in (*x.auto_axes, *x.explicit_axes))


def _parts(eqns: Sequence[JaxprEqn]) -> list[tuple[list[JaxprEqn], list[JaxprEqn]]]:
    """Pairs of the equations that must stay outside, as for an effect, and those that may follow.

    Each goes into the earliest pair that it can. The uses of one ref keep their order, and so do
    all other effects.
    """
    parts: dict[int, tuple[list[JaxprEqn], list[JaxprEqn]]]
    parts = collections.defaultdict(lambda: ([], []))
    latest: dict[Var | None, int] = {}  # the part of the last use of a ref, or of another effect
    homes: dict[Var, tuple[int, bool]] = {}
    for eqn in eqns:
        is_inside = all(map(_is_array, (*eqn.invars, *eqn.outvars))) and _compat.is_pure_and_plain(
            eqn
        )
        sources = [homes[var] for var in _variables(eqn.invars) if var in homes]
        part = max((n + (was_inside and not is_inside) for n, was_inside in sources), default=0)
        if not is_inside:
            uses: list[Var | None] = [x for x in _variables(eqn.invars) if not _is_array(x)]
            uses += [None] * (eqn.primitive.name not in ("get", "swap", "addupdate"))
            part = max(part, *(latest.get(use, 0) for use in uses))
            latest |= dict.fromkeys(uses, part)
        parts[part][is_inside].append(eqn)
        homes.update(dict.fromkeys(eqn.outvars, (part, is_inside)))
    return [parts[n] for n in sorted(parts)]


def _is_array(atom: Atom) -> bool:
    return type(atom.aval) is ShapedArray
