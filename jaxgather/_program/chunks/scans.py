"""Spares a `scan` over layers the entries that it would stack for its backward pass.

JAX's gradient of a scan is a second scan, which reads what the first has saved of each step. The
second can make those entries again from far less.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxgather._program import constructs
from jaxgather._program.chunks import primitive
from jaxgather._program.chunks.budget import Budget
from jaxgather._program.chunks.measures import bytes_of
from jaxgather._program.chunks.residuals import residuals_for
from jaxgather._program.graph import Graph, live, program_of, renamed
from jaxgather._program.inlining import holds_site, inlined
from jaxgather._program.sites import Atom


class Pair(NamedTuple):
    first: JaxprEqn
    second: JaxprEqn
    stacks: list[Var]  # that the first makes and the second scans over


class _Scan(NamedTuple):
    """Each dictionary goes from an input of the body to the scan's own."""

    eqn: JaxprEqn
    consts: dict[Var, Atom]
    carries: dict[Var, Atom]
    xs: dict[Var, Atom]
    eqns: list[JaxprEqn]
    results: list[Atom]

    @classmethod
    def of(cls, eqn: JaxprEqn) -> Self:
        body, start = _body(eqn), constructs.first_carry(eqn)
        pairs = list(zip(body.invars, eqn.invars, strict=True))
        stop = start + constructs.carry_count(eqn)
        inputs = dict(pairs[:start]), dict(pairs[start:stop]), dict(pairs[stop:])
        return cls(eqn, *inputs, *inlined(body))

    def traced(self, graph: Graph, chunk_bytes: float | None) -> tuple[list[JaxprEqn], list[Atom]]:
        """With a body that may run in chunks."""
        step, count = program_of(live(self.eqns, self.results), self.results), len(self.carries)
        xs = {var: atom for var, atom in self.xs.items() if var in step.invars}
        inputs = self.consts | self.carries | xs
        options = {name: self.eqn.params[name] for name in ("length", "reverse", "unroll")}

        def run(*arrays: jax.Array) -> list[jax.Array]:
            consts, rest = arrays[: len(self.consts)], list(arrays[len(self.consts) :])

            def one(carry: Sequence[jax.Array], parts: Sequence[jax.Array]) -> Any:
                values = dict(zip(inputs, [*consts, *carry, *parts], strict=True))
                made = primitive.bind(step, [values[var] for var in step.invars], chunk_bytes)
                return made[:count], made[count:]

            last, ys = lax.scan(one, rest[:count], rest[count:], **options)
            return [*last, *ys]

        return graph.trace(self.eqn, run, list(inputs.values()))


def pairs_in(graph: Graph) -> Iterator[Pair]:
    for second in filter(_is_plain_scan, graph.eqns):
        xs = second.invars[constructs.first_carry(second) + constructs.carry_count(second) :]
        makers = {id(eqn): eqn for eqn in map(graph.maker, xs) if eqn and _is_plain_scan(eqn)}
        for first in makers.values():
            body, ys = _body(first), first.outvars[constructs.carry_count(first) :]
            stacks = [var for var in ys if any(var is atom for atom in xs)]
            if stacks and holds_site(body) and body is not _body(second):
                yield Pair(first, second, stacks)


def without_stacked_entries(
    eqns: list[JaxprEqn], results: list[Atom], budget: Budget, chunk_bytes: float | None
) -> tuple[list[JaxprEqn], list[Atom]]:
    """With `eqns` itself if nothing changed."""
    tried: set[tuple[Jaxpr, Jaxpr]] = set()
    while True:
        graph = Graph(eqns, results)
        untried = (x for x in pairs_in(graph) if (_body(x.first), _body(x.second)) not in tried)
        if (pair := next(untried, None)) is None:
            return eqns, results
        tried.add((_body(pair.first), _body(pair.second)))
        if change := _repeating(graph, pair, budget, chunk_bytes):
            new, names = change
            eqns = [x for eqn in graph.eqns for x in new.get(id(eqn), [eqn])]
            eqns = [eqn.replace(invars=renamed(names, eqn.invars)) for eqn in eqns]
            results = renamed(names, results)


def _body(scan: JaxprEqn) -> Jaxpr:
    return constructs.open_jaxpr(scan.params["jaxpr"])


def _is_plain_scan(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "scan" or not eqn.outvars or not isinstance(eqn.params["length"], int):
        return False
    return not eqn.effects and not _body(eqn).constvars


def _repeating(
    graph: Graph, pair: Pair, budget: Budget, chunk_bytes: float | None
) -> tuple[dict[int, list[JaxprEqn]], dict[Var, Atom]] | None:
    """What replaces each of the two scans, by its `id`, and what their results become."""
    first, second, length = _Scan.of(pair.first), _Scan.of(pair.second), pair.first.params["length"]
    entries = dict(zip(pair.first.outvars, first.results, strict=True))
    # From an input of the second's body to the value in the first's that it stands for.
    wanted = {
        var: entry
        for var, stack in second.xs.items()
        if isinstance(stack, Var) and stack in pair.stacks
        if isinstance(entry := entries[stack], Var)
    }
    least = budget.least_bytes / max(length, 1)
    residuals = residuals_for(first.eqns, first.results, list(wanted.values()), least)
    # What the first scan was given, the second can be given too. The rest must be stacked.
    stacked = [var for var in residuals.saved if var not in first.consts | first.xs]
    spared = length * (sum(map(bytes_of, set(wanted.values()))) - sum(map(bytes_of, stacked)))
    if spared <= budget.least_bytes or not (spared > budget.most_bytes or residuals.gain_time):
        return None

    dropped = {id(second.xs[var]) for var in wanted}
    kept = [
        var
        for n, var in enumerate(pair.first.outvars)
        if n < len(first.carries)
        or any(reader is not pair.second or id(var) not in dropped for reader in graph.readers(var))
    ]
    forward = first._replace(results=[*(entries[var] for var in kept), *stacked])
    forward_eqns, made = forward.traced(graph, chunk_bytes)
    names = dict(zip(kept, made, strict=False))
    own = (eqn.replace(invars=renamed(wanted, eqn.invars)) for eqn in second.eqns)
    backward = second._replace(
        consts=second.consts
        | {var: x for var, x in first.consts.items() if var in residuals.saved},
        xs=second.xs | first.xs | dict(zip(stacked, made[len(kept) :], strict=True)),
        eqns=[*residuals.repeated, *own],
        results=renamed(wanted, second.results),
    )
    backward_eqns, made = backward.traced(graph, chunk_bytes)
    names |= dict(zip(pair.second.outvars, renamed(names, made), strict=True))
    return {id(pair.first): forward_eqns, id(pair.second): backward_eqns}, names
