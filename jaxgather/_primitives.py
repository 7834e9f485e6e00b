"""The three primitives and their rules.

Gather, scatter-add and the dot products of gathered rows are the partial derivatives of one form,
`sum(weights * operand[indices] * dense)`. So each one's transposes are the other two, and a single
set of rules serves them all.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import NamedSharding, PartitionSpec

from jaxgather import _compat, _lowering, _sharding
from jaxgather._access import Access, Arrays, Fill, Job, Output, Shape, sum_dtype, with_roles

PRIMITIVES: dict[Output, Primitive] = {
    "dense": Primitive("jaxgather_gather"),
    "operand": Primitive("jaxgather_scatter_add"),
    "weights": Primitive("jaxgather_gather_dot"),
}


def parameters(job: Job, roles: tuple[str, ...], out_sharding: Any) -> dict[str, Any]:
    """Those of an equation. Fields at their defaults are left out, to keep jaxprs readable."""
    values = {field: getattr(job.access, field.name) for field in dataclasses.fields(Access)}
    given = {field.name: value for field, value in values.items() if value != field.default}
    return {**given, "dtype": job.dtype, "roles": roles, "out_sharding": out_sharding}


def _unpack(
    output: Output, args: Sequence[Any], params: dict[str, Any]
) -> tuple[Job, Arrays[Any], Any]:
    fields = dict(params)
    dtype, roles, out_sharding = (fields.pop(name) for name in ("dtype", "roles", "out_sharding"))
    return Job(output, dtype, Access(**fields)), with_roles(roles, args), out_sharding


def _varying(array: Any) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying


def _without_reduced_axes(array: Any) -> Any:
    """JAX's own rule for `reshard` then gives such an array its unreduced gradient."""
    sharding = jax.typeof(array).sharding
    if not sharding.spec.reduced:
        return array
    return jax.reshard(array, sharding.update(spec=sharding.spec.update(reduced=frozenset())))


def bind(job: Job, arrays: Arrays[Any], out_sharding: NamedSharding | None = None) -> jax.Array:
    # Inside `shard_map`, the transpose of this cast is what sums a replicated table's gradient.
    varying = frozenset().union(*map(_varying, arrays.flat))
    args = [
        lax.pcast(array, tuple(sorted(missing, key=str)), to="varying")
        if (missing := varying - _varying(array))
        else array
        for array in map(_without_reduced_axes, arrays.flat)
    ]
    return PRIMITIVES[job.output].bind(*args, **parameters(job, arrays.roles, out_sharding))


@functools.lru_cache(maxsize=1024)
def lax_gather_shape(
    operand: Shape, indices: Shape, numbers: lax.GatherDimensionNumbers, slice_sizes: Shape
) -> Shape:
    """The shape that `lax.gather` gives, or its error."""
    gather = functools.partial(lax.gather, dimension_numbers=numbers, slice_sizes=slice_sizes)
    stand_ins = jax.ShapeDtypeStruct(operand, np.float32), jax.ShapeDtypeStruct(indices, np.int32)
    return jax.eval_shape(gather, *stand_ins).shape


def _abstract_eval(output: Output, *args: Any, **params: Any) -> Any:
    job, avals, sharding = _unpack(output, args, params)
    access, numbers = job.access, job.access.dimension_numbers
    # The ordinary gather that this one stands for: operand padded or cropped, indices stacked.
    virtual = [
        size + window if access.padded or size == 0 else size
        for size, window in zip(access.operand_shape, access.slice_sizes, strict=True)
    ]
    for a, b in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        virtual[a] = access.batch_shape[b]
    stacked = (*access.batch_shape, sum(aval.shape[-1] for aval in avals.indices))
    lax_gather_shape(tuple(virtual), stacked, numbers, access.slice_sizes)

    if sharding is None:
        mesh = _sharding.explicit_mesh([aval.sharding for aval in args])
        meshes = [aval.sharding.mesh for aval in args if not aval.sharding.mesh.empty]
        sharding = (
            _sharding.infer(job, avals, mesh)
            if mesh is not None
            else NamedSharding(meshes[0] if meshes else args[0].sharding.mesh, PartitionSpec())
        )
    like = avals.operand if job.only_copies else avals.base
    weak_type = like is not None and like.weak_type
    return args[0].update(shape=job.shape, dtype=job.dtype, weak_type=weak_type, sharding=sharding)


def _linear(job: Job) -> Access:
    return job.access.replace(fill=Fill())


def sharding_to_match(aval: Any) -> NamedSharding | None:
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def _jvp(
    output: Output, primals: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[Any, Any]:
    job, arrays, _ = _unpack(output, primals, params)
    result = PRIMITIVES[output].bind(*primals, **params)
    sharding = sharding_to_match(jax.typeof(result))
    moved = {
        r: t for r, t in zip(arrays.roles, tangents, strict=True) if not isinstance(t, ad.Zero)
    }
    linear = dataclasses.replace(job, access=_linear(job))
    total = moved.pop("base", None)
    for role, tangent in moved.items():
        base = total if output == "operand" else None
        term = bind(linear, arrays._replace(base=base, **{role: tangent}), sharding)
        total = term if total is None or base is not None else total + term
    if total is None:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, _resharded(total, jax.typeof(result))


def _resharded(array: jax.Array, like: Any) -> jax.Array:
    sharding = sharding_to_match(like)
    if sharding is None or jax.typeof(array).sharding == sharding:
        return array
    return jax.reshard(array, sharding)


def _cotangent_dtype(job: Job, role: Output, primal: np.dtype, others: Arrays[Any]) -> np.dtype:
    """A `custom_vjp` may give a result a cotangent of another type. As in JAX, it is passed on."""
    if role == "weights":
        dense: Any = others.dense
        return sum_dtype(jnp.finfo(dense.dtype).dtype)
    return getattr(others, job.output).dtype if primal == job.dtype else primal


def _transpose(output: Output, cotangent: Any, *args: Any, **params: Any) -> list[Any]:
    job, arrays, _ = _unpack(output, args, params)

    def cotangent_of(role: Any, aval: Any) -> Any:
        if isinstance(cotangent, ad.Zero):
            return ad.Zero(aval)
        if role == "base":
            return _resharded(cotangent, aval)
        swapped: dict[str, Any] = {"base": None, role: None, output: cotangent}
        others = arrays._replace(**swapped)
        transposed = Job(role, _cotangent_dtype(job, role, aval.dtype, others), _linear(job))
        if transposed.shape == aval.shape:
            return bind(transposed, others, sharding_to_match(aval))
        broadcast = [d for d, n in enumerate(aval.shape) if n != transposed.shape[d]]
        return _resharded(bind(transposed, others).sum(broadcast, keepdims=True), aval)

    return [
        cotangent_of(role, arg.aval) if ad.is_undefined_primal(arg) else None
        for role, arg in arrays.items()
    ]


def _batch(
    output: Output, axis_data: Any, args: Sequence[Any], dims: Sequence[int | None], **params: Any
) -> tuple[Any, int | None]:
    if all(dim is None for dim in dims):
        return PRIMITIVES[output].bind(*args, **params), None
    job, arrays, sharding = _unpack(output, args, params)
    size, mesh_axes = axis_data.size, axis_data.explicit_mesh_axis
    mapped = dict(zip(arrays.roles, dims, strict=True))

    # The operand is read where it lies, unless the new axis would cut the rows of a sum.
    table_axis = mapped.get("operand", mapped.get("base"))
    rows_from = len(job.access.operand_shape) - len(job.access.dimension_numbers.offset_dims)
    if table_axis is None:
        table_axis = 0 if output == "operand" else None
    elif job.access.summed and table_axis > rows_from:
        table_axis = 0

    def placed(role: str, array: Any, dim: int | None) -> Any:
        if role in ("operand", "base") and dim is not None:
            return jnp.moveaxis(array, dim, table_axis or 0)
        if role in ("base", "dense"):
            return batching.bdim_at_front(array, dim, size, mesh_axes)
        if dim is None:
            return array if role == "operand" else lax.expand_dims(array, [0])
        return jnp.moveaxis(array, dim, 0)

    batched = with_roles(arrays.roles, list(map(placed, arrays.roles, args, dims)))
    result_axis = (table_axis or 0) if output == "operand" else 0
    if sharding is not None:
        entries = [*sharding.spec.partitions, *[None] * len(job.shape)][: len(job.shape)]
        entries.insert(result_axis, mesh_axes)
        sharding = sharding.update(spec=sharding.spec.update(partitions=entries))
    job = dataclasses.replace(job, access=job.access.batched(size, table_axis))
    return bind(job, batched, sharding), result_axis


def _partition(output: Output, result: Any, *args: Any, **params: Any) -> jax.Array:
    job, arrays, _ = _unpack(output, args, params)
    sharding = NamedSharding(jax.sharding.get_abstract_mesh(), result.sharding.spec)
    return _sharding.run_without_partitioner(job, arrays, sharding, bind)


def _lower(output: Output, ctx: Any, *values: Any, **params: Any) -> Sequence[Any]:
    job, arrays, _ = _unpack(output, values, params)
    return _lowering.lower(ctx, job, arrays)


for _output, _primitive in PRIMITIVES.items():
    _primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
    _primitive.def_abstract_eval(functools.partial(_abstract_eval, _output))
    ad.primitive_jvps[_primitive] = functools.partial(_jvp, _output)
    ad.primitive_transposes[_primitive] = functools.partial(_transpose, _output)
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _output)
    _compat.register_partitioning(_primitive, functools.partial(_partition, _output))
    # A cached rule is lowered apart from the program, where it cannot see its producers.
    mlir.register_lowering(_primitive, functools.partial(_lower, _output), cacheable=False)
