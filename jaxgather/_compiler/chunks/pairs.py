"""Rematerialises the per-slot residuals that a `scan` or a `shard_map` saves for its backward pass.

JAX's gradient of either is a second `scan` or `shard_map`, which reads the residuals of the first.
The second can recompute them from far smaller values.
"""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxgather._compiler.chunks.budget import Budget, Options
from jaxgather._compiler.chunks.passes import Passed, body_of, pass_of
from jaxgather._compiler.chunks.residuals import residuals_for
from jaxgather._compiler.cost import bytes_of
from jaxgather._compiler.graph import Graph, renamed
from jaxgather._tracing.inlining import holds_site
from jaxgather._tracing.sites import Atom


class Pair(NamedTuple):
    first: JaxprEqn
    second: JaxprEqn
    passed: list[Var]  # the results of `first` that `second` reads

    @property
    def bodies(self) -> tuple[Jaxpr | None, Jaxpr | None]:
        return body_of(self.first), body_of(self.second)


def pairs_in(graph: Graph) -> Iterator[Pair]:
    for second in filter(body_of, graph.eqns):
        makers = (graph.maker(atom, second.primitive) for atom in second.invars)
        for first in {id(eqn): eqn for eqn in makers if eqn}.values():
            body, is_alike = body_of(first), first.params.get("mesh") == second.params.get("mesh")
            if body is not None and body is not body_of(second) and is_alike and holds_site(body):
                passed = [var for var in first.outvars if any(var is x for x in second.invars)]
                yield Pair(first, second, passed)


def with_residuals_recomputed(
    eqns: list[JaxprEqn], results: list[Atom], budget: Budget, options: Options
) -> tuple[list[JaxprEqn], list[Atom]]:
    """The equations and results, with each pair rematerialised where that is worth it.

    Returns `eqns` itself if nothing changed.
    """
    tried: set[object] = set()
    while True:
        graph = Graph(eqns, results)
        if not (pairs := [x for x in pairs_in(graph) if x.bodies not in tried]):
            return eqns, results
        new, names, waiting = dict[int, list[JaxprEqn]](), dict[Var, Atom](), set()
        for pair in pairs:
            if id(pair.first) in new or id(pair.second) in new:
                waiting.add(pair.bodies)  # until that equation's replacement is in the program
            elif change := _rematerialised(graph, pair, budget, options):
                new |= change[0]
                names |= change[1]
        tried |= {pair.bodies for pair in pairs} - waiting
        for var, atom in names.items():  # a pass may hand on what another has just replaced
            while isinstance(atom, Var) and atom in names:
                atom = names[var] = names[atom]
        if new:
            eqns = [x for eqn in graph.eqns for x in new.get(id(eqn), [eqn])]
            eqns = [eqn.replace(invars=renamed(names, eqn.invars)) for eqn in eqns]
            results = renamed(names, results)


def _rematerialised(
    graph: Graph, pair: Pair, budget: Budget, options: Options
) -> tuple[dict[int, list[JaxprEqn]], dict[Var, Atom]] | None:
    """Makes the second pass recompute its residuals, or returns None if that is not worth it.

    Returns the replacement of each of the two equations, by its `id`, and the new names of their
    results.
    """
    first, second = pass_of(pair.first), pass_of(pair.second)
    made_as = dict(zip(pair.first.outvars, first.results, strict=True))
    # Maps an input of the second body to the value of the first body that it receives.
    wanted = {
        var: result.atom
        for var, (atom, way) in second.inputs.items()
        if isinstance(atom, Var) and (result := made_as.get(atom)) and result.way == way
        if isinstance(result.atom, Var) and result.atom.aval == var.aval and not result.is_carried
    }
    results = [result.atom for result in first.results]
    residuals = residuals_for(
        first.eqns, results, [*wanted.values()], budget.least_bytes / first.runs
    )
    # An input of the first pass can go straight to the second too. The rest must be saved.
    given = {
        var: x for var, x in first.inputs.items() if var in residuals.saved and not x.is_carried
    }
    saved = [Passed(var, first.way_of_saved(var)) for var in residuals.saved if var not in given]
    bytes_avoided = sum(map(bytes_of, set(wanted.values()))) - sum(bytes_of(x.atom) for x in saved)
    must_save_memory = bytes_avoided * first.runs > budget.most_bytes
    if bytes_avoided * first.runs <= budget.least_bytes or not (
        must_save_memory or residuals.is_faster_to_recompute
    ):
        return None

    dropped_reads = collections.Counter(second.inputs[var].atom for var in wanted)
    kept = [x for x in made_as if made_as[x].is_carried or len(graph.readers(x)) > dropped_reads[x]]
    first.results = [*(made_as[var] for var in kept), *saved]
    forward, made = first.traced(graph, options)
    names = dict(zip(kept, made, strict=False))

    handed = (x._replace(atom=atom) for x, atom in zip(saved, made[len(kept) :], strict=True))
    second.inputs |= given | dict(
        zip((x for x in residuals.saved if x not in given), handed, strict=True)
    )
    second.eqns = [
        *residuals.repeated,
        *(x.replace(invars=renamed(wanted, x.invars)) for x in second.eqns),
    ]
    second.results = [x._replace(atom=renamed(wanted, [x.atom])[0]) for x in second.results]
    backward, made = second.traced(graph, options)
    names |= dict(zip(pair.second.outvars, renamed(names, made), strict=True))
    return {id(pair.first): forward, id(pair.second): backward}, names
