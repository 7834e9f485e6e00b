"""The derivatives of the primitive: a forward pass that saves no entries, and a linear pass.

The linear pass computes the entries again from the tables, as under `jax.checkpoint`. Where
lowering makes no loops, XLA merges that copy with the forward pass.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, Var

from jaxgather import _compat
from jaxgather._compat import UndefinedPrimal, Zero
from jaxgather._program.chunks import budget, primitive
from jaxgather._program.chunks.budget import Options
from jaxgather._program.chunks.primitive import chosen, merged, traced
from jaxgather._program.chunks.residuals import residuals_for
from jaxgather._program.graph import Graph, applied, live, program_of, run_program
from jaxgather._program.rules import gradients
from jaxgather._program.sites import type_of


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | Zero],
    jaxpr: Jaxpr,
    options: Options,
) -> tuple[list[jax.Array], list[jax.Array | Zero]]:
    moves = [not isinstance(tangent, Zero) for tangent in tangents]
    given, count = [*primals, *chosen(tangents, moves)], len(jaxpr.outvars)

    def linearized(*args: jax.Array) -> list[jax.Array]:
        fixed = chosen(args[: len(moves)], [not flag for flag in moves])
        results, linear = jax.linearize(
            lambda *moving: run_program(jaxpr, merged(moves, moving, fixed)),
            *chosen(args[: len(moves)], moves),
        )
        return [*results, *linear(*args[len(moves) :])]

    both, consts = traced(linearized, given)
    values: dict[Var, Any] = dict(zip(both.invars, [*consts, *given], strict=True))
    linear = _compat.dependents(both, [n >= len(consts) + len(moves) for n in range(len(values))])
    are_moved = [isinstance(atom, Var) and atom in linear for atom in both.outvars[count:]]
    moved = chosen(both.outvars[count:], are_moved)
    forward = [eqn for eqn in both.eqns if linear.isdisjoint(eqn.outvars)]
    backward = live([eqn for eqn in both.eqns if not linear.isdisjoint(eqn.outvars)], moved)
    wanted = [var for var in program_of(backward, moved).invars if var not in linear]
    residuals = residuals_for(
        forward, both.outvars[:count], wanted, budget.least_of_any_platform(options)
    )

    def run(eqns: Any, results: Sequence[Any]) -> list[jax.Array]:
        body = program_of(eqns, results)
        return primitive.bind(body, [values[var] for var in body.invars], options)

    is_needed = residuals.bytes_stored > budget.needed_on_some_platform(options)
    if residuals.repeated and (is_needed or residuals.gain_time):
        saved = [var for var in residuals.saved if var not in values]
        made = run(forward, [*both.outvars[:count], *saved])
        values.update(zip(saved, made[count:], strict=True))
        keys = (
            var
            for var in residuals.saved
            if jax.dtypes.issubdtype(type_of(var).dtype, jax.dtypes.prng_key)
        )
        values |= {var: jax.random.clone(values[var]) for var in keys}  # the reuse is meant
        changes = run([*residuals.repeated, *backward], moved) if moved else []
    else:
        made = run_program(both, [*consts, *given])
        changes = chosen(made[count:], are_moved)
    still = chosen(made[:count], [not flag for flag in are_moved])
    zeros = [Zero(jax.typeof(result).to_tangent_aval()) for result in still]
    return made[:count], merged(are_moved, changes, zeros)


def _transpose(
    cotangents: Sequence[jax.Array | Zero],
    args: Sequence[jax.Array | UndefinedPrimal],
    totals: Sequence[_compat.Total | None],
    jaxpr: Jaxpr,
    options: Options,
) -> list[jax.Array | Zero | None]:
    """It adds into the gradients so far, since a table of its own might be far larger."""
    are_given = [not isinstance(cotangent, Zero) for cotangent in cotangents]
    body, are_used = _compat.with_only_results(jaxpr, are_given)
    positions = chosen(range(len(args)), are_used)
    are_linear = [isinstance(args[n], UndefinedPrimal) for n in positions]
    linear = chosen(positions, are_linear)
    known = [args[n] for n in positions if n not in linear]
    sums = {n: x for n in linear if (x := _sum_so_far(totals[n], args[n].aval)) is not None}
    given = [*known, *sums.values(), *chosen(cotangents, are_given)]

    def transposed(*arrays: jax.Array) -> list[jax.Array]:
        before = dict(zip(sums, arrays[len(known) :], strict=False))
        made = jax.linear_transpose(
            lambda *unknown: run_program(body, merged(are_linear, unknown, arrays[: len(known)])),
            *(args[n].aval for n in linear),
        )(list(arrays[len(known) + len(sums) :]))
        return [before[n] + x if n in before else x for n, x in zip(linear, made, strict=True)]

    found: list[jax.Array | Zero | None] = [None] * len(args)
    if not linear:
        return found
    program, consts = traced(transposed, given)
    rules = (gradients.drop_zeros, gradients.scatter_into_sum) * bool(sums)
    graph = Graph(applied(rules, program.eqns, program.outvars), program.outvars)
    made = primitive.bind(program.replace(eqns=graph.eqns), [*consts, *given], options)
    for n, atom, value in zip(linear, program.outvars, made, strict=True):
        if n in sums:
            totals[n].replace(value)
        elif not graph.is_zeros(atom):
            found[n] = value
    return found


def _sum_so_far(total: _compat.Total | None, aval: Any) -> jax.Array | None:
    array = None if total is None else total.array if total.ref is None else total.ref[...]
    return array if array is not None and jax.typeof(array) == aval else None


def register() -> None:
    _compat.set_derivative_rules(primitive.PRIMITIVE, _jvp, _transpose)
