"""The primitive's derivatives: a forward pass with no per-slot residuals, and a linear pass.

The linear pass recomputes those residuals from the tables, as under `jax.checkpoint`. Where
lowering makes no loops, XLA merges the recomputation with the forward pass. It cannot do so across
a `scan` or in a second derivative, so there a device recomputes only if memory would run short.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, Var

from jaxgather import _compat
from jaxgather._compat import UndefinedPrimal, Zero
from jaxgather._compiler.chunks import budget, primitive
from jaxgather._compiler.chunks.budget import Options
from jaxgather._compiler.chunks.deferral import is_changed_whole, wrapped
from jaxgather._compiler.chunks.primitive import chosen, merged, traced
from jaxgather._compiler.chunks.residuals import residuals_for
from jaxgather._compiler.graph import Graph, applied, live, program_of
from jaxgather._compiler.loops.iterations import may_iterate
from jaxgather._compiler.regions.flatten import flattened
from jaxgather._compiler.rewrite.rules import gradients, loops
from jaxgather._tracing.binding import run_program
from jaxgather._tracing.inlining import CHUNKABLE
from jaxgather._tracing.sites import type_of

_STAYS_WRAPPED = is_changed_whole, may_iterate, loops.indexes_narrow_table


def _bind(body: Jaxpr, args: Sequence[Any], options: Options) -> list[jax.Array]:
    """A custom derivative may have brought effects into `body`, and those must stay outside."""
    if all(map(_compat.is_pure, body.eqns)):
        return primitive.bind(body, args, options)
    eqns = wrapped(body.eqns, body.outvars, options, range(len(body.eqns)))
    return run_program(body.replace(eqns=eqns), args)


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | Zero],
    jaxpr: Jaxpr,
    options: Options,
) -> tuple[list[jax.Array], list[jax.Array | Zero]]:
    are_perturbed = [not isinstance(tangent, Zero) for tangent in tangents]
    given, count = [*primals, *chosen(tangents, are_perturbed)], len(jaxpr.outvars)

    def linearized(*args: jax.Array) -> list[jax.Array]:
        fixed = chosen(args[: len(are_perturbed)], [not flag for flag in are_perturbed])
        results, linear = jax.linearize(
            lambda *perturbed: run_program(jaxpr, merged(are_perturbed, perturbed, fixed)),
            *chosen(args[: len(are_perturbed)], are_perturbed),
        )
        return [*results, *linear(*args[len(are_perturbed) :])]

    both, consts = traced(linearized, given)
    values: dict[Var, Any] = dict(zip(both.invars, [*consts, *given], strict=True))
    linear = _compat.dependents(
        both, [n >= len(consts) + len(are_perturbed) for n in range(len(values))]
    )
    have_tangent = [isinstance(atom, Var) and atom in linear for atom in both.outvars[count:]]
    tangent_outs = chosen(both.outvars[count:], have_tangent)
    are_linear = [any(isinstance(x, Var) and x in linear for x in eqn.invars) for eqn in both.eqns]
    forward = chosen(both.eqns, [not flag for flag in are_linear])
    backward = live(chosen(both.eqns, are_linear), tangent_outs)
    wanted = [var for var in program_of(backward, tangent_outs).invars if var not in linear]
    residuals = residuals_for(
        forward, both.outvars[:count], wanted, budget.least_bytes_on_any_platform(options)
    )

    def run(eqns: Any, results: Sequence[Any]) -> list[jax.Array]:
        body = program_of(eqns, results)
        return _bind(body, [values[var] for var in body.invars], options)

    must_save_memory = residuals.bytes_stored > budget.most_bytes_on_tightest_platform(options)
    repeats = residuals.repeated and (
        must_save_memory or (not options.avoids_repeats and residuals.is_faster_to_recompute)
    )
    if not repeats:
        residuals = residuals._replace(saved=wanted, repeated=[])
    if repeats or any(test(eqn) for eqn in flattened(both.eqns)[0] for test in _STAYS_WRAPPED):
        saved = [var for var in residuals.saved if var not in values]
        made = run(forward, [*both.outvars[:count], *saved])
        values.update(zip(saved, made[count:], strict=True))
        keys = (
            var
            for var in residuals.saved
            if repeats and jax.dtypes.issubdtype(type_of(var).dtype, jax.dtypes.prng_key)
        )
        values |= {var: jax.random.clone(values[var]) for var in keys}  # the reuse is deliberate
        out_tangents = run([*residuals.repeated, *backward], tangent_outs) if tangent_outs else []
    else:
        made = run_program(both, [*consts, *given])
        out_tangents = chosen(made[count:], have_tangent)
    unperturbed = chosen(made[:count], [not flag for flag in have_tangent])
    zeros = [Zero(jax.typeof(result).to_tangent_aval()) for result in unperturbed]
    return made[:count], merged(have_tangent, out_tangents, zeros)


def _transpose(
    cotangents: Sequence[jax.Array | Zero],
    args: Sequence[jax.Array | UndefinedPrimal],
    totals: Sequence[_compat.Total | None],
    jaxpr: Jaxpr,
    options: Options,
) -> list[jax.Array | Zero | None]:
    """Transposes the body, and adds into the gradients that JAX has accumulated in `totals`.

    A separate gradient would be a whole table, which might be far larger than the work.
    """
    are_given = [not isinstance(cotangent, Zero) for cotangent in cotangents]
    body, are_used = _compat.with_only_results(jaxpr, are_given)
    positions = chosen(range(len(args)), are_used)
    are_linear = [isinstance(args[n], UndefinedPrimal) for n in positions]
    linear = chosen(positions, are_linear)
    known = [args[n] for n in positions if not isinstance(args[n], UndefinedPrimal)]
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
    program = loops.rounded_once(program)
    rules = (gradients.drop_zeros, gradients.scatter_into_sum) * bool(sums)
    graph = Graph(applied(rules, program.eqns, program.outvars), program.outvars)
    made = _bind(program.replace(eqns=graph.eqns), [*consts, *given], options)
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
    _compat.set_derivative_rules(CHUNKABLE, _jvp, _transpose)
