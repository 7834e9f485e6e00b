"""A `scan` or a `while_loop` with lookups, as the flat equations of one step.

If its slots are independent, each vector of them can take all its steps at once, and keep its carry
in registers. It then also stops as soon as its own slots have ended.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var

from jaxgather._compat import ShapedArray, ops
from jaxgather._compiler.cost import steps_of
from jaxgather._compiler.graph import Graph, renamed, traced_at
from jaxgather._compiler.loops.expressions import Expr, variable
from jaxgather._compiler.loops.lookups import (
    any_site,
    is_large,
    is_short_scan,
    parts_from,
    parts_of_site,
    unrolled,
)
from jaxgather._compiler.regions.flatten import all_branches, flattened, is_plain_cond
from jaxgather._tracing.constructs import carry_count, first_carry, open_jaxpr
from jaxgather._tracing.inlining import append_body
from jaxgather._tracing.memo import per_equation
from jaxgather._tracing.sites import Atom

FEWEST_LANES = 16  # slots in each step; XLA compiles a narrower loop as one kernel

CARRY = Primitive("carry")  # a value at the start of a step, which at first is its operand
STEP = Primitive("step")  # where the step lies in the stacked inputs and results of a `scan`


class Iteration(NamedTuple):
    eqns: list[JaxprEqn]
    step: Expr  # the variable of its loop; that of a `while_loop` has an assumed extent
    position: Var  # the result of `STEP`
    carries: dict[Var, Atom]  # each result of `CARRY`, with its value after the step
    stacked: Sequence[Atom]  # what each step adds to the further results of a `scan`
    test: Atom | None  # where a `while_loop` takes the step; its axes are each carry's first


def may_iterate(eqn: JaxprEqn, copies: int = 1) -> bool:
    """Whether it is a loop of JAX's with many lookups, and enough slots in a step for a vector."""
    if (steps := steps_of(eqn)) is None or steps.length < 2:
        return False
    return any(
        is_large(site, copies * steps.length)
        and math.prod(site.job.access.batch_shape) * copies >= FEWEST_LANES
        for site in filter(None, map(any_site, _opened(steps.eqns, ())[0]))
    )


@per_equation
def iteration_of(eqn: JaxprEqn) -> Iteration:
    steps, params, eqns = steps_of(eqn), eqn.params, list[JaxprEqn]()
    assert steps is not None
    step, position = variable(steps.length, object()), Var(ShapedArray((), np.int32))
    about = {"step": step, "reverse": params.get("reverse", False)}
    eqns.append(eqn.replace([], [position], STEP, about))
    is_scan = eqn.primitive is ops.scan
    first = first_carry(eqn) if is_scan else len(eqn.invars) - len(eqn.outvars)
    count = carry_count(eqn) if is_scan else len(eqn.outvars)
    constants, stacks = eqn.invars[:first], eqn.invars[first + count :]
    carries = [Var(var.aval) for var in eqn.outvars[:count]]
    for start, var in zip(eqn.invars[first:], carries, strict=False):
        eqns.append(eqn.replace([start], [var], CARRY, about))

    def run(program: Jaxpr, args: Sequence[Atom]) -> list[Atom]:
        return append_body(eqns, open_jaxpr(program), args, eqn, is_copy=True)

    if is_scan:
        args = [position, *stacks]
        slices = run(traced_at(eqn, _slices, args), args)
        results = run(params["jaxpr"], [*constants, *carries, *slices])
    else:
        own = params["cond_nconsts"]
        results = run(params["body_jaxpr"], [*constants[own:], *carries])
        results += run(params["cond_jaxpr"], [*constants[:own], *carries])
    eqns, results = _opened(eqns, results)
    after, rest = dict(zip(carries, results, strict=False)), results[count:]
    needed = Graph(eqns, [*results, *carries, position]).eqns
    return Iteration(needed, step, position, after, *((rest, None) if is_scan else ((), *rest)))


def _slices(position: jax.Array, *stacks: jax.Array) -> list[jax.Array]:
    return [lax.dynamic_index_in_dim(x, position, 0, False) for x in stacks]


def _opened(eqns: Sequence[JaxprEqn], results: Sequence[Atom]) -> tuple[list[JaxprEqn], list[Atom]]:
    """Inlines calls and short `scan`s, and takes all the branches of a `cond`."""
    names: dict[Var, Atom] = {}

    def parts(given: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
        for whole in given:
            for eqn in flattened([whole], names)[0]:
                inner = _simpler(eqn)
                yield from [eqn] if inner is None else parts(inner)

    return list(parts(eqns)), renamed(names, results)


def _simpler(eqn: JaxprEqn) -> list[JaxprEqn] | None:
    if is_plain_cond(eqn):
        return parts_from(eqn, traced_at(eqn, functools.partial(all_branches, eqn), eqn.invars))
    return unrolled(eqn) if is_short_scan(eqn) else parts_of_site(eqn)
