"""Rounds a table of narrow floats only once, if a `scan` carries it just to add to it.

The gradient of a lookup inside a loop does that. The steps either output their updates for one
scatter after the loop, or add into a wider table, whichever takes less memory. What a step adds
from a loop, a branch or a call of its own goes into a wider table.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxgather import _compat
from jaxgather._compat import ClosedJaxpr, ShapedArray, ops
from jaxgather._compiler.graph import Graph, Rewrite, applied, is_explicitly_sharded, live
from jaxgather._compiler.rewrite.rules.gradients import Addends, addends
from jaxgather._core import primitives
from jaxgather._core.dtypes import sum_dtype, widened
from jaxgather._core.totals import Sum, Term
from jaxgather._tracing import constructs, inlining
from jaxgather._tracing.binding import run_program
from jaxgather._tracing.constructs import AnyJaxpr, open_jaxpr, scan_like
from jaxgather._tracing.sites import Atom, as_site, site_of, type_of

STEPS = "the steps of a scan"
_INDEXING = ops.named("gather scatter_add dynamic_slice dynamic_update_slice")


def indexes_narrow_table(eqn: JaxprEqn) -> bool:
    """Whether it is a `scan` whose steps all index one table of narrow floats."""
    length = eqn.params["length"] if eqn.primitive is ops.scan else None
    if not isinstance(length, int) or length < 2:
        return False
    shared = eqn.invars[: constructs.first_carry(eqn) + constructs.carry_count(eqn)]
    sizes = {type_of(x).size for x in shared if _is_narrow(x)}
    return bool(sizes) and not sizes.isdisjoint(_indexed_sizes(open_jaxpr(eqn.params["jaxpr"])))


def _is_narrow(atom: Atom) -> bool:
    dtype = getattr(atom.aval, "dtype", None)
    return dtype is not None and sum_dtype(dtype) != dtype and _is_static(atom)


def _is_static(atom: Atom) -> bool:
    return type(atom.aval) is ShapedArray and isinstance(atom.aval.size, int)


def _indexed_sizes(body: Jaxpr) -> set[int]:
    """The sizes of the tables that it indexes, and of the arrays that those are slices of."""
    sizes = set[int]()
    for eqn in body.eqns:
        if site := site_of(eqn):
            sizes.add(math.prod(site.job.access.table_shape))
        elif eqn.primitive in _INDEXING and _is_static(eqn.invars[0]):
            sizes.add(type_of(eqn.invars[0]).size)
        sizes.update(*map(_indexed_sizes, jaxprs_in_params(eqn.params)))
    for eqn in body.eqns:
        if sizes and eqn.primitive in (ops.slice, ops.pad):
            both = {type_of(x).size for x in (eqn.invars[0], eqn.outvars[0])}
            sizes |= both if both & sizes else set()
    return sizes


def rounded_once(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """`jaxpr` with `round_after_scan` applied at every depth."""
    body = open_jaxpr(jaxpr)
    eqns = [constructs.with_inner_rewritten(eqn, rounded_once) for eqn in body.eqns]
    if any(map(indexes_narrow_table, eqns)):
        eqns = applied([round_after_scan], eqns, body.outvars)
    if list(map(id, eqns)) == list(map(id, body.eqns)):
        return jaxpr
    return (
        body.replace(eqns=eqns) if body is jaxpr else jaxpr.replace(jaxpr=body.replace(eqns=eqns))
    )


def widen_tangents(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """Has a `grad` further out sum in a wider table, if the `scan` has effects.

    `chunks/primitive.py` cannot hold such a loop, so `round_after_scan` would never see its
    gradient. No step reads the wide table, so only its gradient is ever stored.
    """
    if _compat.is_pure(eqn) or not indexes_narrow_table(eqn):
        return None
    body, first_carry = open_jaxpr(eqn.params["jaxpr"]), constructs.first_carry(eqn)
    sizes, carries = _indexed_sizes(body), constructs.carry_count(eqn)
    shared = enumerate(eqn.invars[:first_carry])
    tables = [n for n, x in shared if _is_narrow(x) and type_of(x).size in sizes]

    def rewritten(*args: jax.Array) -> list[jax.Array]:
        consts, first_x = args[:first_carry], first_carry + carries
        wide = {n: consts[n].astype(sum_dtype(consts[n].dtype)) for n in tables}

        def step(carry: list[jax.Array], xs: Sequence[jax.Array]) -> tuple[Any, Any]:
            own = [_with_tangent_of(x, wide[n]) if n in wide else x for n, x in enumerate(consts)]
            values = run_program(eqn.params["jaxpr"], [*own, *carry, *xs])
            return values[:carries], values[carries:]

        last, ys = scan_like(eqn, step, list(args[first_carry:first_x]), args[first_x:])
        return [lax.copy_p.bind(x) for x in (*last, *ys)]  # a rewrite must define each result

    return graph.rewrite(eqn, rewritten, eqn.invars, keeps_shardings=True) if tables else None


@jax.custom_jvp
def _with_tangent_of(table: jax.Array, _: jax.Array) -> jax.Array:
    """`table` must keep a tangent of its own, since JAX 0.10 may drop this rule inside a `scan`."""
    return table


@_with_tangent_of.defjvp
def _(values: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    return _with_tangent_of(*values), tangents[1].astype(values[0].dtype)


def _window_as_scatter(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    """The gradient of a lookup by a scalar, as that of any other lookup."""
    if eqn.primitive is not ops.dynamic_update_slice or not graph.is_zeros(eqn.invars[0]):
        return None
    axes = tuple(range(type_of(eqn.invars[0]).ndim))

    def scattered(zeros: jax.Array, window: jax.Array, *starts: jax.Array) -> jax.Array:
        numbers = lax.ScatterDimensionNumbers(axes, (), axes)
        return lax.scatter_add(zeros, jnp.stack(starts), window, numbers, mode="clip")

    return (
        graph.rewrite(eqn, scattered, eqn.invars) if axes and _is_narrow(eqn.outvars[0]) else None
    )


def round_after_scan(graph: Graph, eqn: JaxprEqn) -> Rewrite | None:
    if not indexes_narrow_table(eqn):
        return None
    body, length = open_jaxpr(eqn.params["jaxpr"]), eqn.params["length"]
    carries, first_carry = constructs.carry_count(eqn), constructs.first_carry(eqn)
    first_x = first_carry + carries
    eqns, results = inlining.inlined(body)
    step_graph = Graph(list(map(as_site, applied([_window_as_scatter], eqns, results))), results)
    pairs = enumerate(zip(body.invars[first_carry:first_x], results, strict=False))
    sizes = _indexed_sizes(body)
    tables = ((c, x) for c, x in pairs if _is_narrow(x[0]) and type_of(x[0]).size in sizes)
    totals = {c: parts for c, pair in tables if (parts := _added_to(step_graph, *pair))}
    if not totals:
        return None
    stacked = {c for c, parts in totals.items() if _is_stacking_smaller(parts, length)}

    # A step that returns the totals unchanged, and the inputs of their scatters as extra results.
    kept = [body.invars[first_carry + c] if c in totals else x for c, x in enumerate(results)]
    made = [*kept, *(atom for parts in totals.values() for atom in _inputs_of(parts))]
    unnamed = body.debug_info._replace(result_paths=None)
    opened = body.replace(eqns=live(step_graph.eqns, made), outvars=made, debug_info=unnamed)
    closed = ClosedJaxpr(opened, eqn.params["jaxpr"].consts)

    def rewritten(*args: jax.Array) -> list[jax.Array]:
        consts, first = args[:first_carry], args[first_carry:first_x]

        def step(carry: list[Any], xs: Sequence[jax.Array]) -> tuple[list[Any], Any]:
            narrow = [first[c] if c in totals else x for c, x in enumerate(carry)]
            values: list[Any] = run_program(closed, [*consts, *narrow, *xs])
            after, rest, updates = values[:carries], values[len(results) :], {}
            for c, parts in totals.items():
                own, rest = rest[: len(_inputs_of(parts))], rest[len(_inputs_of(parts)) :]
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

    return graph.rewrite(eqn, rewritten, eqn.invars, keeps_shardings=True)


def _added_to(graph: Graph, before: Var, after: Atom) -> Addends | None:
    """The scatters and cotangents that a step adds to a carry, if it does nothing else with it."""
    if not (graph.is_read_once(before) and graph.is_read_once(after)):
        return None
    parts = addends(graph, [after], with_bases=True)
    terms, waiting = list[Atom](), [atom for atom in parts.arrays if not graph.is_zeros(atom)]
    while waiting:
        addition = graph.maker(atom := waiting.pop(), ops.add_any)
        if addition and graph.is_read_once(atom):
            waiting += addition.invars
        else:
            terms.append(atom)
    others = [atom for atom in terms if atom is not before]
    is_sum = len(others) < len(terms) and (others or parts.scatters)
    can_rewrite = all(site.can_rewrite for site in parts.scatters)
    return Addends(others, parts.scatters) if is_sum and can_rewrite else None


def _inputs_of(parts: Addends) -> list[Atom]:
    return [*parts.arrays, *parts.scatter_inputs]


def _is_stacking_smaller(parts: Addends, length: int) -> bool:
    """Whether the updates of all steps take no more memory than a wide table would."""
    if parts.arrays or is_explicitly_sharded(parts.scatters[0].eqn.outvars):
        return False
    job, types = parts.scatters[0].job, map(type_of, parts.scatter_inputs)
    each_step = sum(aval.size * sum_dtype(aval.dtype).itemsize for aval in types)
    return length * each_step <= math.prod(job.shape) * sum_dtype(job.dtype).itemsize


def _added(wide: jax.Array, parts: Addends, values: Sequence[jax.Array]) -> jax.Array:
    for array in values[: len(parts.arrays)]:
        wide += widened(array, wide.dtype)
    for job, inputs in parts.terms(values[len(parts.arrays) :]):
        job = job.with_dtype(wide.dtype).with_fused(STEPS)
        wide = primitives.bind(job, inputs.replace(base=wide))
    return wide


def _added_for_all_steps(
    table: jax.Array, parts: Addends, stacks: Sequence[jax.Array], length: int
) -> jax.Array:
    summed = Sum(table)
    for job, inputs in parts.terms(stacks):
        job = job.with_access(job.access.batched(length, None)).with_fused(STEPS)
        summed = summed.plus(Term(job, inputs), primitives.bind)
    return summed.rounded
