"""`mode="raise"`: finds the first index out of range on the device, and reports it on the host."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxgather import _compat
from jaxgather._access import Access, Arrays

_NOWHERE = np.iinfo(np.int32).max


def checked(access: Access, arrays: Arrays[Any]) -> Arrays[Any]:
    """The same arrays, with indices that cannot be computed without passing the check."""
    axes = iter(access.dimension_numbers.start_index_map)
    indices = []
    for array in arrays.indices:
        zero = np.zeros((), array.dtype)
        for c in range(array.shape[-1]):
            column = lax.index_in_dim(array, c, -1, keepdims=False)
            zero = zero + _check_column(access, next(axes), column, arrays.mask)
        indices.append(array + zero)
    return arrays._replace(indices=tuple(indices))


def _check_column(access: Access, axis: int, index: jax.Array, mask: Any) -> Any:
    size, last = access.operand_shape[axis], access.last_start(axis)
    if 0 in access.batch_shape:
        return np.zeros((), index.dtype)
    if size == 0 and mask is None:
        # The result is then a constant, which would not wait for a check.
        raise IndexError(f"every index is out of range for axis {axis} of size 0")

    def within(low: Any, high: Any) -> jax.Array:
        if not isinstance(size, int):
            return (index.astype(int) >= low) & (index.astype(int) <= high)
        info = jnp.iinfo(index.dtype)
        low, high = max(low, info.min), min(high, info.max)
        if low > high:
            return jnp.zeros_like(index, bool)
        return (index >= index.dtype.type(low)) & (index <= index.dtype.type(high))

    fine = within(0, last)
    if access.wrap_negative_indices:
        fine |= within(-size, last - size)
    bad = ~fine if mask is None else ~fine & mask
    # Only reductions, which work under any sharding.
    found, position = bad.any(), []
    for d, extent in enumerate(bad.shape):
        steps = lax.broadcasted_iota(
            np.int32, [extent if a == d else 1 for a in range(bad.ndim)], d
        )
        position.append(jnp.where(bad, steps, _NOWHERE).min())
        bad &= steps == position[-1]
    value = jnp.where(bad, index, np.zeros((), index.dtype)).sum(dtype=index.dtype)
    described = jnp.asarray([size, access.slice_sizes[axis]])
    return _check_p.bind(value, found, described, *position, axis=axis)


def _raise_first(
    value: Any, found: Any, described: Any, *position: Any, axis: int, shards: int = 0
) -> None:
    """Leading axes are `shards` from `shard_map`, then one from each `vmap`."""
    if not np.any(found):
        return
    first = tuple(np.argwhere(np.asarray(found))[0])
    where = tuple(int(p) for p in (*first[shards:], *(np.asarray(p)[first] for p in position)))
    size, window = np.asarray(described)[first]
    message = f"index {np.asarray(value)[first]} at position {where} is out of range"
    message += f" for axis {axis} of size {size}"
    raise IndexError(message + (f", with a window of {window}" if window != 1 else ""))


def _check_now(*report: Any, axis: int) -> jax.Array:
    _raise_first(*report, axis=axis)
    return jnp.zeros_like(report[0])


def _check_batched(
    axis_data: Any, report: Sequence[Any], dims: Sequence[Any], *, axis: int
) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return _check_p.bind(*report, axis=axis), None
    size, mesh_axes = axis_data.size, axis_data.explicit_mesh_axis
    fronted = [
        batching.bdim_at_front(x, d, size, mesh_axes) for x, d in zip(report, dims, strict=True)
    ]
    return _check_p.bind(*fronted, axis=axis), 0


def _check_partitioned(result: Any, *report: jax.Array, axis: int) -> jax.Array:
    whole = [jax.reshard(x, jax.P()) for x in report]
    check = functools.partial(_check_p.bind, axis=axis)
    zeros = jax.shard_map(check, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(*whole)
    return jax.reshard(zeros, result.sharding.spec)


def _check_compiled(ctx: Any, *values: Any, axis: int) -> Any:
    manual = tuple(sorted(getattr(ctx.module_context.axis_context, "manual_axes", ()), key=str))

    def check(*report: jax.Array) -> jax.Array:
        if _compat.jax_partitions() and jax.sharding.get_abstract_mesh().explicit_axes:
            return _check_partitioned(*ctx.avals_out, *report, axis=axis)
        # Every device must fail, or the others would wait for it in the next collective.
        shared = [lax.all_gather(x, manual) for x in report] if manual else report
        fail = functools.partial(_fail_p.bind, axis=axis, shards=int(bool(manual)))
        zero = lax.cond(shared[1].any(), fail, lambda *_: np.int32(0), *shared)
        return jnp.zeros_like(report[0]) + zero.astype(report[0].dtype)

    return mlir.lower_fun(check, multiple_results=False)(ctx, *values)


def _fail_on_every_device(ctx: Any, *values: Any, **params: Any) -> Any:
    # `jax.pure_callback` would run on one device only.
    results, _, _ = mlir.emit_python_callback(
        ctx,
        functools.partial(_raise_first, **params),
        None,
        list(values),
        ctx.avals_in,
        ctx.avals_out,
        has_side_effect=False,
        returns_token=False,
    )
    return results


_check_p = Primitive("jaxgather_check_indices")
_check_p.def_impl(_check_now)
_check_p.def_abstract_eval(lambda value, *_, axis: value)
batching.fancy_primitive_batchers[_check_p] = _check_batched
_compat.register_partitioning(_check_p, _check_partitioned)
mlir.register_lowering(_check_p, _check_compiled, cacheable=False)

_fail_p = Primitive("jaxgather_index_error")
_fail_p.def_abstract_eval(lambda *_, **__: jax.core.ShapedArray((), np.int32))
mlir.register_lowering(_fail_p, _fail_on_every_device, cacheable=False)
