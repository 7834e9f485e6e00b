"""Runs an analysed program, with a list of `Slots` in place of each sparse value."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive

from jaxgather import _compat
from jaxgather._compat import ShapedArray, ops
from jaxgather._compiler.checks import is_original
from jaxgather._core.dtypes import sum_dtype, widened
from jaxgather._core.inputs import with_roles
from jaxgather._sparse import slots
from jaxgather._sparse.analysis import Level, Sparse, Step
from jaxgather._sparse.slots import Slots
from jaxgather._tracing.binding import bind_equation, in_context_of, value_of
from jaxgather._tracing.constructs import carry_count, first_carry, scan_like
from jaxgather._tracing.sites import Atom, site_of, type_of

Value = Any  # an array, or a list of `Slots`


def parts_of(value: Value) -> list[Slots]:
    """The slots of a sparse value. An array in that position can only be zeros, and has none."""
    return value if isinstance(value, list) else []


def evaluate(level: Level, args: Sequence[Value]) -> list[Value]:
    values = dict(zip(level.inputs, args, strict=True))
    read = functools.partial(value_of, values)
    eqns, newly_masked = level.fused()
    for eqn in eqns:
        operands = list(map(read, eqn.invars))
        found = next((level.sparse[var] for var in eqn.outvars if var in level.sparse), None)
        if is_original(eqn):
            operands = list(map(_zeros_if_sparse, operands, eqn.invars))
        results: Sequence[Value]
        if found is None:
            results = bind_equation(eqn, operands)
        elif found.step is Step.CONSTRUCT:
            with in_context_of(eqn):
                results = _CONSTRUCTS.get(eqn.primitive, _call)(level, eqn, operands)
        else:
            with in_context_of(eqn):
                results = [_sparse_value(eqn, operands, found, eqn.outvars[0] in newly_masked)]
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, level.results))


def _zeros_if_sparse(value: Value, atom: Atom) -> jax.Array:
    return lax.full_like(type_of(atom), 0) if isinstance(value, list) else value


def _sparse_value(
    eqn: JaxprEqn, operands: Sequence[Value], found: Sparse, touch_masked: bool
) -> list[Slots]:
    step, rows = found
    if site := site_of(eqn):
        inputs = with_roles(site.inputs.roles, operands)
        return parts_of(inputs.base) + slots.slots_of(site.job, inputs, rows, touch_masked)
    if step is Step.ONE_ROW:
        if eqn.primitive is ops.pad:
            values, row = operands[0], eqn.params["padding_config"][0][0]
        else:
            values, row = operands[1:3]
        row = jnp.clip(row, 0, min(rows - 1, np.iinfo(jnp.result_type(row)).max))
        return [Slots.of_rows(row.astype(np.int32)[None], values)]
    parts = [part for operand in operands for part in parts_of(operand)]
    if step is Step.SUM_OVER_DEVICES:
        return [part.from_all_devices(tuple(eqn.params["axes"])) for part in parts]
    if eqn.primitive is ops.reshard:  # it may also change the types of the mesh's axes
        return jax.reshard(parts, type_of(eqn.outvars[0]).sharding.update(spec=jax.P()))
    if step is Step.TRANSPOSE and parts:
        before = type_of(eqn.invars[0])
        distinct, sums = slots.summed(parts, rows, sum_dtype(before.dtype))
        moved = sums.reshape(-1, *before.shape[1:]).transpose(eqn.params["permutation"])
        return [slots.from_sums(distinct, moved, rows, slots.implementation_of(parts))]
    if (
        eqn.primitive is ops.convert_element_type
        and parts
        and (narrow := _rounds_to(eqn)) is not None
    ):
        distinct, sums = slots.summed(parts, rows, narrow)
        return [slots.from_sums(distinct, sums, rows, slots.implementation_of(parts))]
    return parts


def _rounds_to(cast: JaxprEqn) -> np.dtype | None:
    """The type to which a gradient must be rounded at a cast, or None if it need not be.

    As in `rules/casts.py`, a sum of bfloat16 that is then widened may stay wide.
    """
    before, after = (type_of(atom).dtype for atom in (*cast.invars, *cast.outvars))
    if before == after:
        return None
    if after.itemsize <= before.itemsize:
        return after
    return before if sum_dtype(before) != before and before != jnp.bfloat16 else None


def _results(level: Level, eqn: JaxprEqn, body: Level, args: Sequence[Value]) -> list[Value]:
    """Evaluates a `body` of `eqn`. Each result that is sparse in `level` is a list of slots."""
    pairs = zip(eqn.outvars, evaluate(body, args), strict=True)
    return [parts_of(value) if var in level.sparse else value for var, value in pairs]


def _call(level: Level, eqn: JaxprEqn, args: list[Value]) -> list[Value]:
    (body,) = level.inside(eqn)
    if eqn.params.get("differentiated") and eqn.params["prevent_cse"]:
        args = lax.optimization_barrier(args)  # which is how JAX lowers a `remat`
    return _results(level, eqn, body, args)


def _scan(level: Level, eqn: JaxprEqn, args: list[Value]) -> list[Value]:
    """Runs a scan, and stacks the slots of its steps.

    If the stack would be larger than the table, the steps add into a dense table instead.
    """
    (body,), length = level.inside(eqn), eqn.params["length"]
    start, count = first_carry(eqn), carry_count(eqn)
    totals = [c for c, var in enumerate(eqn.outvars) if var in level.sparse]
    consts, first, xs = args[:start], args[start : start + count], args[start + count :]

    def without_totals(carry: Sequence[Value]) -> list[Value]:
        return [[] if c in totals else value for c, value in enumerate(carry)]

    @functools.partial(jax.jit, inline=_compat.INLINE_WHILE_TRACING)
    def run_body(carry: list[Value], x: list[Value]) -> list[Value]:
        results = _results(level, eqn, body, [*consts, *carry, *x])
        # Widen first, or XLA:CPU would convert a whole stack of narrow floats at every step.
        wide = jax.tree.map(lambda x: widened(x, sum_dtype(x.dtype)), [results[c] for c in totals])
        return [dict(zip(totals, wide, strict=True)).get(c, x) for c, x in enumerate(results)]

    one_step = [type_of(var) for var in body.inputs[start + count :]]
    types = jax.eval_shape(run_body, without_totals(first), one_step)
    tables = {
        c: _empty_table(type_of(eqn.outvars[c]), level.sparse[eqn.outvars[c]].rows, types[c])
        for c in totals
        if _outgrows(types[c], length, type_of(eqn.outvars[c]))
    }

    def step(carry: tuple[list[Value], Any], x: list[Value]) -> tuple[Any, Any]:
        results, sums = run_body(carry[0], x), dict(carry[1])
        for c in sums:
            for part in results[c]:
                sums[c] = slots.added_to(sums[c][0], sums[c][1], part)
        stacked = {c: results[c] for c in totals if c not in sums}
        return (without_totals(results[:count]), sums), (results[count:], stacked)

    (last, tables), (ys, stacks) = scan_like(eqn, step, (without_totals(first), tables), xs)
    for c, parts in stacks.items():
        last[c] = parts_of(first[c]) + [part.unstacked() for part in parts if length]
    for c, (sums, touched) in tables.items():
        rows = jnp.where(touched > 0, lax.iota(np.int32, len(touched)), slots.DROPPED)
        last[c] = [
            *parts_of(first[c]),
            Slots.of_rows(rows, sums, slots.implementation_of(types[c])),
        ]
    return [*last, *ys]


def _outgrows(parts: Sequence[Slots], steps: int, table: ShapedArray) -> bool:
    each = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(parts))
    return steps * each > table.size * sum_dtype(table.dtype).itemsize


def _empty_table(
    table: ShapedArray, rows: int, parts: Sequence[Slots]
) -> tuple[jax.Array, jax.Array]:
    """Zero sums and counts for `slots.added_to`. The counts are floats, so never wrap to zero."""
    dtype = jnp.result_type(*(part.dense.dtype for part in parts))
    zeros = jnp.zeros((rows, table.size // rows), dtype), jnp.zeros(rows, np.float32)
    varying = frozenset().union(
        *(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(parts))
    )
    return lax.pcast(zeros, tuple(sorted(varying, key=str)), to="varying") if varying else zeros


def _cond(level: Level, eqn: JaxprEqn, args: list[Value]) -> list[Value]:
    """Runs a cond. To make the types agree, a branch also returns the others' slots, dropped."""
    branches = [
        jax.jit(functools.partial(_results, level, eqn, body)) for body in level.inside(eqn)
    ]
    types = [jax.eval_shape(branch, args[1:]) for branch in branches]

    def run(chosen: int) -> list[Value]:
        results = branches[chosen](args[1:])
        return [
            [
                part if b == chosen else part.all_dropped()
                for b, theirs in enumerate(types)
                for part in (value if b == chosen else theirs[r])
            ]
            if isinstance(value, list)
            else value
            for r, value in enumerate(results)
        ]

    runs = [functools.partial(run, b) for b in range(len(branches))]
    if platforms := eqn.params.get("branches_platforms"):
        named = {p: each for names, each in zip(platforms, runs, strict=True) for p in names or ()}
        return lax.platform_dependent(**named, default=None if platforms[-1] else runs[-1])
    return lax.switch(args[0], runs)


def _shard_map(level: Level, eqn: JaxprEqn, args: list[Value]) -> list[Value]:
    (body,), params = level.inside(eqn), eqn.params
    pairs = zip(eqn.outvars, params["out_specs"], strict=True)
    return jax.shard_map(
        lambda *shards: _results(level, eqn, body, shards),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=[jax.P() if var in level.sparse else spec for var, spec in pairs],
        axis_names=_compat.manual_axes_of(params),
        check_vma=params["check_vma"],
    )(*args)


_CONSTRUCTS: dict[Primitive, Callable[[Level, JaxprEqn, list[Value]], list[Value]]] = {
    ops.scan: _scan,
    ops.cond: _cond,
    ops.shard_map: _shard_map,
}
