"""Spares a `scan` over layers the entries that it would stack for its backward pass.

JAX's gradient of a scan is a second scan, which reads what the first has saved of each step. The
second can compute those entries again from far less.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxgather._program import constructs
from jaxgather._program.chunks import primitive
from jaxgather._program.chunks.budget import Budget
from jaxgather._program.chunks.measures import bytes_of
from jaxgather._program.chunks.residuals import residuals_for
from jaxgather._program.constructs import open_jaxpr
from jaxgather._program.graph import Graph, live, program_of
from jaxgather._program.inlining import holds_site, inlined
from jaxgather._program.sites import Atom


def stacks_read(graph: Graph, second: JaxprEqn) -> tuple[JaxprEqn | None, list[int]]:
    """The scan with a site that stacks the most for `second`, and the positions of those inputs."""
    found: dict[int, list[int]] = {}
    if _is_plain_scan(second):
        start = constructs.first_carry(second) + constructs.carry_count(second)
        for n, atom in list(enumerate(second.invars))[start:]:
            first = graph.maker(atom, "scan")
            if (
                first is None
                or not _is_plain_scan(first)
                or not holds_site(_body(first))
                or _body(first) is _body(second)
            ):
                continue
            if first.outvars.index(atom) >= constructs.carry_count(first):  # type: ignore[arg-type]
                found.setdefault(id(first), []).append(n)
    most = max(found.values(), key=lambda x: sum(bytes_of(second.invars[n]) for n in x), default=[])
    return graph.maker(second.invars[most[0]]) if most else None, most


def without_stacked_entries(
    eqns: list[JaxprEqn], results: Sequence[Atom], budget: Budget, chunk_bytes: float | None
) -> list[JaxprEqn]:
    """`eqns` itself if nothing changed."""
    for made in [eqn.outvars[0] for eqn in eqns if _is_plain_scan(eqn)]:
        tried: set[Atom] = set()
        while second := (graph := Graph(eqns, results)).maker(made):
            first, positions = stacks_read(graph, second)
            stacks = [second.invars[n] for n in positions]
            if first is None or tried.issuperset(stacks):
                break
            tried.update(stacks)
            new = _repeating(graph, first, second, positions, budget, chunk_bytes)
            eqns = [x for eqn in eqns for x in new.get(id(eqn), [eqn])] if new else eqns
    return eqns


def _is_plain_scan(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "scan" or not eqn.outvars or not isinstance(eqn.params["length"], int):
        return False
    return not eqn.effects and not _body(eqn).constvars


def _body(scan: JaxprEqn) -> Jaxpr:
    return open_jaxpr(scan.params["jaxpr"])


def _repeating(
    graph: Graph,
    first: JaxprEqn,
    second: JaxprEqn,
    positions: Sequence[int],
    budget: Budget,
    chunk_bytes: float | None,
) -> dict[int, list[JaxprEqn]]:
    """What replaces the two scans, by their `id`."""
    forward, results = inlined(_body(first))
    entry_of: dict[Atom, Atom] = dict(zip(first.outvars, results, strict=True))
    positions = [n for n in positions if isinstance(entry_of[second.invars[n]], Var)]
    wanted: list[Any] = [entry_of[second.invars[n]] for n in positions]
    residuals = residuals_for(forward, results, wanted, budget.least_bytes / first.params["length"])
    spared = sum(map(bytes_of, set(wanted))) - sum(
        bytes_of(var) for var in residuals.saved if var not in _body(first).invars
    )
    spared *= first.params["length"]
    if spared <= budget.least_bytes or not (spared > budget.most_bytes or residuals.gain_time):
        return {}

    # What the first scan was given, the second can be given too. The rest is stacked.
    start, carries = constructs.first_carry(first), constructs.carry_count(first)
    given = dict(zip(_body(first).invars, first.invars, strict=True))
    shared = [var for var in residuals.saved if var in _body(first).invars[:start]]
    sliced = [var for var in residuals.saved if var in _body(first).invars[start + carries :]]
    stacked = [var for var in residuals.saved if var not in (*shared, *sliced)]
    dropped = {second.invars[n] for n in positions}
    kept = [
        n < carries or any(x is not second or var not in dropped for x in graph.readers(var))
        for n, var in enumerate(first.outvars)
    ]
    ends = [*primitive.chosen(results, kept), *stacked]
    one, made = _scan_of(graph, first, forward, ends, {}, {}, chunk_bytes)
    names = dict(zip(made, primitive.chosen(first.outvars, kept), strict=False))
    one = [eqn.replace(outvars=[names.get(var, var) for var in eqn.outvars]) for eqn in one]

    backward, ends = inlined(_body(second))
    inputs = _body(second).invars
    renamed: dict[Atom, Atom] = {inputs[n]: var for n, var in zip(positions, wanted, strict=True)}

    def rename(atoms: Sequence[Atom]) -> list[Atom]:
        return [renamed.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

    backward = [*residuals.repeated, *(x.replace(invars=rename(x.invars)) for x in backward)]
    consts = {var: given[var] for var in shared}
    xs = {var: given[var] for var in sliced} | dict(zip(stacked, made[sum(kept) :], strict=True))
    other, made = _scan_of(graph, second, backward, rename(ends), consts, xs, chunk_bytes)
    names = dict(zip(made, second.outvars, strict=True))
    other = [eqn.replace(outvars=[names.get(var, var) for var in eqn.outvars]) for eqn in other]
    return {id(first): one, id(second): other}


def _scan_of(
    graph: Graph,
    scan: JaxprEqn,
    eqns: Sequence[JaxprEqn],
    results: Sequence[Atom],
    more_consts: dict[Var, Atom],
    more_xs: dict[Var, Atom],
    chunk_bytes: float | None,
) -> tuple[list[JaxprEqn], list[Atom]]:
    """`scan` with another body, which may run in chunks."""
    step = program_of(live(eqns, results), results)
    start, carries = constructs.first_carry(scan), constructs.carry_count(scan)
    pairs = list(zip(_body(scan).invars, scan.invars, strict=True))
    consts, state = dict(pairs[:start]) | more_consts, dict(pairs[start : start + carries])
    xs = {k: x for k, x in (dict(pairs[start + carries :]) | more_xs).items() if k in step.invars}
    options = {name: scan.params[name] for name in ("length", "reverse", "unroll")}

    def run(*arrays: jax.Array) -> list[jax.Array]:
        def one(carry: Sequence[jax.Array], parts: Sequence[jax.Array]) -> Any:
            values = dict(
                zip([*consts, *state, *xs], [*arrays[: len(consts)], *carry, *parts], strict=True)
            )
            made = primitive.bind(step, [values[var] for var in step.invars], chunk_bytes)
            return made[:carries], made[carries:]

        rest = list(arrays[len(consts) :])
        last, ys = lax.scan(one, rest[:carries], rest[carries:], **options)
        return [*last, *ys]

    return graph.trace(scan, run, [*consts.values(), *state.values(), *xs.values()])
