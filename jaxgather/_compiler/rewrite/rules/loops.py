"""Rounds a table of narrow floats only once, if a `scan` carries it just to scatter into it.

The gradient of a lookup inside a loop does that. The steps either output their updates for one
scatter after the loop, or add into a wider table, whichever takes less memory.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxgather._compiler.graph import Graph, Rewrite, live
from jaxgather._compiler.rewrite.rules.gradients import Addends, addends
from jaxgather._core import primitives
from jaxgather._core.dtypes import sum_dtype, widened
from jaxgather._core.totals import Sum, Term
from jaxgather._tracing import constructs, inlining
from jaxgather._tracing.binding import run_program
from jaxgather._tracing.constructs import open_jaxpr, scan_like
from jaxgather._tracing.sites import Atom, as_site, type_of

_STEPS = "the steps of a scan"


def round_after_scan(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    if not constructs.is_plain_scan(eqn):
        return None
    body, length = open_jaxpr(eqn.params["jaxpr"]), eqn.params["length"]
    if length < 2 or not inlining.holds_site(body):
        return None
    carries, first_carry = constructs.carry_count(eqn), constructs.first_carry(eqn)
    first_x = first_carry + carries
    eqns, results = inlining.inlined(body)
    step_graph = Graph(list(map(as_site, eqns)), results)
    pairs = enumerate(zip(body.invars[first_carry:first_x], results, strict=False))
    totals = {c: parts for c, pair in pairs if (parts := _scatters_into(step_graph, *pair))}
    if not totals:
        return None
    stacked = {c for c, parts in totals.items() if _is_stacking_smaller(parts, length)}

    # A step that returns the totals unchanged, and the inputs of their scatters as extra results.
    kept = [body.invars[first_carry + c] if c in totals else x for c, x in enumerate(results)]
    made = [*kept, *(atom for parts in totals.values() for atom in parts.scatter_inputs)]
    unnamed = body.debug_info._replace(result_paths=None)
    opened = body.replace(eqns=live(step_graph.eqns, made), outvars=made, debug_info=unnamed)

    def rewritten(*args: jax.Array) -> list[jax.Array]:
        consts, first = args[:first_carry], args[first_carry:first_x]

        def step(carry: list[Any], xs: Sequence[jax.Array]) -> tuple[list[Any], Any]:
            narrow = [first[c] if c in totals else x for c, x in enumerate(carry)]
            values: list[Any] = run_program(opened, [*consts, *narrow, *xs])
            after, rest, updates = values[:carries], values[len(results) :], {}
            for c, parts in totals.items():
                own, rest = rest[: len(parts.scatter_inputs)], rest[len(parts.scatter_inputs) :]
                after[c] = None if c in stacked else _added(carry[c], parts, own)
                # XLA:CPU would convert a whole stack of narrow floats at every step.
                updates[c] = [widened(x, sum_dtype(x.dtype)) for x in own if c in stacked]
            return after, (values[carries : len(results)], updates)

        start = [
            None if c in stacked else widened(x, sum_dtype(x.dtype)) if c in totals else x
            for c, x in enumerate(first)
        ]
        last, (ys, updates) = scan_like(eqn, step, start, args[first_x:])
        # Copy, since JAX may return a loop's input as it is, and a rewrite must define each result.
        outputs = [x if c in totals else lax.copy_p.bind(x) for c, x in enumerate([*last, *ys])]
        for c, parts in totals.items():
            if c in stacked:
                outputs[c] = _added_for_all_steps(first[c], parts, updates[c], length)
            outputs[c] = outputs[c].astype(first[c].dtype)
        return outputs

    return graph.rewrite(eqn, rewritten, eqn.invars)


def _scatters_into(graph: Graph, before: Var, after: Atom) -> Addends | None:
    """The scatters that a step adds to a narrow carry, if the step does nothing else with it."""
    dtype = getattr(before.aval, "dtype", None)
    if dtype is None or sum_dtype(dtype) == dtype or not graph.is_read_once(before):
        return None
    parts = addends(graph, [after], with_bases=True)
    arrays = [atom for atom in parts.arrays if not graph.is_zeros(atom)]
    can_rewrite = bool(parts.scatters) and all(site.can_rewrite for site in parts.scatters)
    return parts if can_rewrite and len(arrays) == 1 and arrays[0] is before else None


def _is_stacking_smaller(parts: Addends, length: int) -> bool:
    """Whether the updates of all steps take no more memory than a wide table would."""
    job, types = parts.scatters[0].job, map(type_of, parts.scatter_inputs)
    each_step = sum(aval.size * sum_dtype(aval.dtype).itemsize for aval in types)
    return length * each_step <= math.prod(job.shape) * sum_dtype(job.dtype).itemsize


def _added(wide: jax.Array, parts: Addends, values: Sequence[jax.Array]) -> jax.Array:
    for job, inputs in parts.terms(values):
        job = job.with_dtype(wide.dtype).with_fused(_STEPS)
        wide = primitives.bind(job, inputs.replace(base=wide))
    return wide


def _added_for_all_steps(
    table: jax.Array, parts: Addends, stacks: Sequence[jax.Array], length: int
) -> jax.Array:
    summed = Sum(table)
    for job, inputs in parts.terms(stacks):
        job = job.with_access(job.access.batched(length, None)).with_fused(_STEPS)
        summed = summed.plus(Term(job, inputs), primitives.bind)
    return summed.rounded
