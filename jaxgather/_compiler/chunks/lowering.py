"""Lowers the primitive: as loops where the platform's budget says so, and otherwise as its body."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.extend.mlir import ir

from jaxgather import _compat
from jaxgather._backends import indices as index_kernels
from jaxgather._backends import llvm
from jaxgather._compat import Equation
from jaxgather._compiler import foreign, indices
from jaxgather._compiler.chunks import chunking, pairs, sharing
from jaxgather._compiler.chunks.budget import Budget, Options, budget_for
from jaxgather._compiler.flow import GENERATED, Boundary
from jaxgather._compiler.graph import applied, live, renamed
from jaxgather._compiler.loops import direct, generate
from jaxgather._compiler.loops.judge import Limits
from jaxgather._compiler.planner import Planner
from jaxgather._compiler.regions.flatten import flattened
from jaxgather._compiler.rewrite.rules.masks import product_as_selection
from jaxgather._core.dtypes import x64_if_needed
from jaxgather._core.notes import STORED, Reader
from jaxgather._dispatch import local, log, running
from jaxgather._tracing.binding import run_equations, types_in, value_of
from jaxgather._tracing.inlining import CHUNKABLE
from jaxgather._tracing.memo import planning
from jaxgather._tracing.sites import Atom


def register() -> None:
    _compat.set_lowering_rule(CHUNKABLE, _lower)
    GENERATED.multiple_results = True
    GENERATED.def_abstract_eval(lambda *_, code, types: types)
    _compat.set_lowering_rule(GENERATED, lambda x, *args, code, types: code.lower(x.context, *args))
    llvm.register()
    running.set_loop_generator(direct.in_loop)
    index_kernels.register()


@planning()
def _lower(
    equation: Equation, *args: ir.Value, jaxpr: Jaxpr, options: Options
) -> Sequence[ir.Value]:
    is_multi_process = equation.device_groups.size > 1 and jax.process_count() > 1
    runs_here = not (equation.is_exported or is_multi_process)
    budgets = {x: budget_for(options, x, runs_here=runs_here) for x in equation.platforms}
    needed = live(jaxpr.eqns, jaxpr.outvars)
    is_for_this_cpu = [*equation.platforms] == ["cpu"] and not equation.is_exported
    flat, names = flattened(needed)
    flat_results = renamed(names, jaxpr.outvars)
    if is_for_this_cpu and any(map(foreign.hides_lookups, flat)):
        entered = [_entered(eqn, options) for eqn in flat]
        body = jaxpr.replace(eqns=entered, outvars=flat_results, debug_info=jaxpr.debug_info)
        return _lower(equation, *args, jaxpr=body, options=options)
    known = zip(jaxpr.invars, (local.constant_of(x, equation) for x in args), strict=True)
    constants = {var: value for var, value in known if value is not None}

    def run(budget: Budget, *arrays: jax.Array) -> list[jax.Array]:
        eqns, results = needed, jaxpr.outvars
        changed, ends = pairs.with_residuals_recomputed(flat, flat_results, budget, options)
        if equation.device_count == 1:  # otherwise a chunk would lie on only some of the devices
            if is_for_this_cpu and any(map(indices.makes_indices, changed)):
                rule = functools.partial(indices.on_kernels, options.bounds_memory)
                changed = applied([rule], changed, ends)
            generates = options.generates and is_for_this_cpu
            changed = (
                _in_loops_or_chunks(changed, ends, budget, constants)
                if generates
                else chunking.in_chunks(changed, ends, budget)
            )
        if changed is not flat:
            eqns, results = live(changed, ends), ends
        values = dict(zip(jaxpr.invars, arrays, strict=True))
        run_equations(eqns, values, sharing.binder(eqns))
        return [value_of(values, atom) for atom in results]

    def on_each_platform(*arrays: jax.Array) -> Sequence[jax.Array] | jax.Array:
        branches = {name: functools.partial(run, budget) for name, budget in budgets.items()}
        if len(set(budgets.values())) > 1:
            made = jax.lax.platform_dependent(*arrays, **branches)
        else:
            made = branches[equation.platforms[0]](*arrays)
        return made if len(made) > 1 else made[0]

    with x64_if_needed(types_in(flat)):
        return equation.emit(on_each_platform, args, equation.inputs)


def _entered(eqn: JaxprEqn, options: Options) -> JaxprEqn:
    """Turns a primitive of another library that hides lookups into a call of its planned body."""
    if not (foreign.hides_lookups(eqn) and (body := foreign.body_of(eqn))):
        return eqn
    log.announce(foreign.Entered(eqn))
    body = Planner(options=options).planned(body, Boundary.around(body, STORED, Reader.MEMORY))
    return eqn.replace(primitive=CHUNKABLE, params={"jaxpr": body, "options": options})


def _in_loops_or_chunks(
    eqns: list[JaxprEqn], results: Sequence[Atom], budget: Budget, constants: dict[Var, np.ndarray]
) -> list[JaxprEqn]:
    """Returns `eqns` itself if neither gains."""
    # The planner has applied this rule, but differentiation may since have added such products.
    changed = needed = applied([product_as_selection], eqns, results)
    limits = Limits(budget.most_bytes, may_add_memory=not budget.bounds_memory)
    reserved = chunking.beyond_loops(needed, results, budget)
    changed = generate.with_loops(changed, results, constants, reserved, limits)
    changed = chunking.in_chunks(changed, results, budget)
    if not reserved.isdisjoint(map(id, changed)):  # chunks have left some of their work whole
        judged = set(map(id, changed)) - reserved
        changed = generate.with_loops(changed, results, constants, judged, limits)
    return eqns if changed is needed else changed
