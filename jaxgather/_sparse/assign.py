"""Overwrites some distinct rows of an array. Indices past its end are padding, and are dropped.

It is a primitive so that `checkify` does not report the padding as out of range.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir

from jaxgather import _compat
from jaxgather._backends.native import custom_call_for
from jaxgather._backends.platforms import native_backend
from jaxgather._compat import UndefinedPrimal, Zero
from jaxgather._core import specs
from jaxgather._core.inputs import Inputs
from jaxgather._core.job import Job
from jaxgather._core.primitives import varying_alike
from jaxgather._sparse.slots import row_access, take_rows

_PRIMITIVE = Primitive("jaxgather_set_rows")


def with_rows_set(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """`array.at[rows].set(values)`.

    Any axes of `rows` before its last are batch axes, which `array` and `values` start with too.
    """
    return _PRIMITIVE.bind(*varying_alike([array, rows, values]))


def _on_xla(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    if rows.ndim > 1:
        return jax.vmap(_on_xla)(array, rows, values)
    # Give each padding index a different value. Then all are unique, and a GPU needs no atomics.
    beyond = np.int32(len(array)) + lax.iota(np.int32, len(rows))
    return array.at[jnp.where(rows < len(array), rows, beyond)].set(
        values,
        mode="drop",
        unique_indices=True,
        wrap_negative_indices=False,
        out_sharding=specs.sharding_to_match(jax.typeof(array)),
    )


def _by_adding_bits(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """Sets 16-bit rows with our scatter-add, by viewing them as integers and adding `new - old`."""
    old, new = (
        lax.bitcast_convert_type(x, np.uint16) for x in (take_rows(array, rows, "clip"), values)
    )
    job = Job("table", old.dtype, row_access(array, rows, "fill"))
    as_bits = jax.ShapeDtypeStruct(array.shape, old.dtype)
    inputs = Inputs(base=array, indices=(rows[:, None],), dense=new - old)
    backend = native_backend("cpu")
    call = custom_call_for(
        job, inputs, backend.offer(job, inputs.replace(base=as_bits)).candidates[0]
    )
    results = {**call.results, "table": as_bits.update(dtype=array.dtype)}
    return backend.emit(call._replace(results=results))[0]


def _lower(equation: _compat.Equation, *values: ir.Value) -> Sequence[ir.Value]:
    array, rows, updates = equation.inputs
    xla_copies_it = _compat.WIDENS_BFLOAT16 and array.dtype == jnp.bfloat16
    has_kernel = list(equation.platforms) == ["cpu"] and native_backend("cpu").extension is not None
    is_plain = rows.ndim == 1 and equation.device_count == 1 and not equation.is_exported
    is_native = xla_copies_it and has_kernel and is_plain and updates.size > 0
    return equation.emit(_by_adding_bits if is_native else _on_xla, values, equation.plain_inputs)


def _batch(
    mapped: _compat.MappedAxis, args: Sequence[jax.Array], dims: Sequence[int | None]
) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return with_rows_set(*args), None
    return with_rows_set(
        *map(functools.partial(_compat.mapped_axis_first, axis=mapped), args, dims)
    ), 0


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | Zero]
) -> tuple[jax.Array, jax.Array]:
    array, _, values = map(_compat.instantiate_zeros, tangents)
    return with_rows_set(*primals), with_rows_set(array, primals[1], values)


def _transpose(cotangent: Any, args: Sequence[Any], _: object) -> list[jax.Array | None]:
    array, rows, values = (x.aval if isinstance(x, UndefinedPrimal) else x for x in args)
    transposed = jax.linear_transpose(lambda a, v: _on_xla(a, rows, v), array, values)
    of_array, of_values = transposed(_compat.instantiate_zeros(cotangent))
    pairs = zip(args, (of_array, None, of_values), strict=True)
    return [found if isinstance(x, UndefinedPrimal) else None for x, found in pairs]


_compat.compile_when_eager(_PRIMITIVE)
_PRIMITIVE.def_abstract_eval(lambda array, *_: array.update(weak_type=False))
_compat.set_lowering_rule(_PRIMITIVE, _lower)
_compat.set_partitioning_rule(_PRIMITIVE, lambda _, *arrays: _on_xla(*arrays))
_compat.set_batching_rule(_PRIMITIVE, _batch)
_compat.set_derivative_rules(_PRIMITIVE, _jvp, _transpose)
