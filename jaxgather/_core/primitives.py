"""The three primitives and their rules.

Gather, scatter-add and the dot products of gathered rows are the partial derivatives of one form,
`sum(weights * table[indices] * dense)`. So each one's transposes are the other two, and a single
set of rules serves them all.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import NamedSharding, PartitionSpec

from jaxgather import _compat
from jaxgather._compat import Params, ShapedArray, UndefinedPrimal, Zero
from jaxgather._core import specs
from jaxgather._core.access import Access, Fill, Output, Shape
from jaxgather._core.dtypes import sum_dtype, x64_if_needed
from jaxgather._core.inputs import Inputs, Role, with_roles
from jaxgather._core.job import Job
from jaxgather._core.notes import Notes
from jaxgather._core.totals import Sum, Term

T = TypeVar("T")

PRIMITIVES: dict[Output, Primitive] = {
    "dense": Primitive("jaxgather_gather"),
    "table": Primitive("jaxgather_scatter_add"),
    "weights": Primitive("jaxgather_gather_dot"),
}
_DEFAULTS = [(field.name, field.default) for field in dataclasses.fields(Access)]
_NO_NOTES = Notes()


def parameters(
    job: Job, roles: tuple[Role, ...], out_sharding: NamedSharding | None
) -> dict[str, object]:
    """The parameters of the job's equation. Defaults are left out, to keep jaxprs readable."""
    given = {name: x for name, default in _DEFAULTS if (x := getattr(job.access, name)) != default}
    if job.notes != _NO_NOTES:
        given["notes"] = job.notes
    return {**given, "dtype": job.dtype, "roles": roles, "out_sharding": out_sharding}


def unpack(output: Output, args: Sequence[T], params: Params) -> tuple[Job, Inputs[T]]:
    """The inverse of `parameters`, apart from the sharding."""
    fields = {k: v for k, v in params.items() if k not in ("dtype", "roles", "out_sharding")}
    notes = fields.pop("notes", _NO_NOTES)
    return Job(output, params["dtype"], _access(**fields), notes), with_roles(params["roles"], args)


_access = functools.lru_cache(1024)(Access)  # equal layers then share what an access caches


def _varying(array: jax.Array) -> frozenset[str]:
    return jax.typeof(array).manual_axis_type.varying


def _without_reduced_axes(array: jax.Array) -> jax.Array:
    """Drops a sharding's `reduced` axes by `reshard`, whose transpose then handles the gradient."""
    sharding = jax.typeof(array).sharding
    if not sharding.spec.reduced:
        return array
    return jax.reshard(array, sharding.update(spec=sharding.spec.update(reduced=frozenset())))


def varying_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, casts them all to vary along the same mesh axes.

    The transpose of that cast is what sums a replicated table's gradient over the shards.
    """
    varying = frozenset().union(*map(_varying, arrays))
    return [varying_along(varying, array) for array in arrays]


def varying_along(axes: frozenset[str], array: jax.Array) -> jax.Array:
    missing = axes - _varying(array)
    return lax.pcast(array, tuple(sorted(missing, key=str)), to="varying") if missing else array


def bind(
    job: Job, inputs: Inputs[jax.Array], out_sharding: NamedSharding | None = None
) -> jax.Array:
    args = varying_alike(inputs.map(_without_reduced_axes).flat)
    return PRIMITIVES[job.output].bind(*args, **parameters(job, inputs.roles, out_sharding))


@functools.lru_cache(maxsize=1024)
def lax_gather_shape(
    table: Shape, indices: Shape, numbers: lax.GatherDimensionNumbers, slice_sizes: Shape
) -> Shape:
    """The shape that `lax.gather` gives, or its error."""
    gather = functools.partial(lax.gather, dimension_numbers=numbers, slice_sizes=slice_sizes)
    stand_ins = jax.ShapeDtypeStruct(table, np.float32), jax.ShapeDtypeStruct(indices, np.int32)
    return jax.eval_shape(gather, *stand_ins).shape


def _abstract_eval(output: Output, *args: ShapedArray, **params: object) -> ShapedArray:
    job, avals = unpack(output, args, params)
    access, numbers = job.access, job.access.dimension_numbers
    # Check the ordinary gather that this one stands for: table padded or cropped, indices stacked.
    virtual = [
        size + window if access.padded or size == 0 else size
        for size, window in zip(access.table_shape, access.slice_sizes, strict=True)
    ]
    for a, b in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        virtual[a] = access.batch_shape[b]
    stacked = (*access.batch_shape, sum(aval.shape[-1] for aval in avals.indices))
    lax_gather_shape(tuple(virtual), stacked, numbers, access.slice_sizes)

    sharding = params["out_sharding"]
    if sharding is None:
        mesh = specs.explicit_mesh(aval.sharding for aval in args)
        meshes = [aval.sharding.mesh for aval in args if not aval.sharding.mesh.empty]
        sharding = (
            specs.result_sharding(job, avals, mesh)
            if mesh is not None
            else NamedSharding(meshes[0] if meshes else args[0].sharding.mesh, PartitionSpec())
        )
    like = avals.table if job.only_copies else avals.base
    weak_type = like is not None and like.weak_type
    return args[0].update(shape=job.shape, dtype=job.dtype, weak_type=weak_type, sharding=sharding)


def _resharded(array: jax.Array, like: ShapedArray) -> jax.Array:
    sharding = specs.sharding_to_match(like)
    if sharding is None or jax.typeof(array).sharding == sharding:
        return array
    return jax.reshard(array, sharding)


def _jvp(
    output: Output,
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | Zero],
    **params: object,
) -> tuple[jax.Array, jax.Array | Zero]:
    job, inputs = unpack(output, primals, params)
    result = PRIMITIVES[output].bind(*primals, **params)
    sharding = specs.sharding_to_match(jax.typeof(result))
    nonzero = {r: t for r, t in zip(inputs.roles, tangents, strict=True) if not isinstance(t, Zero)}
    total = nonzero.pop("base", None)
    linear = job.with_access(job.access.with_fill(Fill()))  # a fill is a constant
    for role, tangent in nonzero.items():
        base = total if output == "table" else None
        term = bind(
            linear, inputs.without_fill_of(role).replace(base=base, **{role: tangent}), sharding
        )
        total = term if total is None or base is not None else total + term
    if total is None:
        return result, Zero(jax.typeof(result).to_tangent_aval())
    return result, _resharded(total, jax.typeof(result))


def _cotangent_dtype(
    job: Job, role: Output, primal: np.dtype, others: Inputs[jax.Array]
) -> np.dtype:
    """The type of the cotangent of the input `role`.

    A `custom_vjp` may give a result a cotangent of another type. As in JAX, that type is passed on.
    """
    if role == "weights":
        return sum_dtype(jnp.finfo(others["dense"].dtype).dtype)
    return others[job.output].dtype if primal == job.dtype else primal


def _transpose(
    output: Output,
    cotangent: jax.Array | Zero,
    args: Sequence[jax.Array | UndefinedPrimal],
    totals: Sequence[_compat.Total | None],
    **params: object,
) -> list[jax.Array | Zero | None]:
    job, inputs = unpack(output, args, params)

    def cotangent_of(
        role: Role, aval: ShapedArray, total: _compat.Total | None
    ) -> jax.Array | Zero | None:
        if isinstance(cotangent, Zero):
            return Zero(aval)
        if role == "base":
            return _resharded(cotangent, aval)
        # The unknown input becomes the output, and the output's cotangent takes its place.
        made = cast(Output, role)
        swapped = inputs.without_fill_of(role).replace(
            **{"base": None, made: None, output: cotangent}
        )
        others = cast(Inputs[jax.Array], swapped)
        dtype = _cotangent_dtype(job, made, aval.dtype, others)
        transposed = Job(made, dtype, job.access.with_fill(Fill()), job.notes.of_transpose(made))
        if made == "table" and total is not None and _add_into(total, transposed, others, aval):
            return None
        if transposed.only_copies:  # its table may be wider than the updates were
            copies = transposed.with_dtype(cotangent.dtype)
            return bind(copies, others, specs.sharding_to_match(aval)).astype(dtype)
        if transposed.shape == aval.shape:
            return bind(transposed, others, specs.sharding_to_match(aval))
        broadcast = [d for d, n in enumerate(aval.shape) if n != transposed.shape[d]]
        return _resharded(bind(transposed, others).sum(broadcast, keepdims=True), aval)

    with x64_if_needed([job, *(getattr(arg, "aval", arg) for arg in args)]):
        return [
            cotangent_of(role, arg.aval, total) if isinstance(arg, UndefinedPrimal) else None
            for (role, arg), total in zip(inputs.items(), totals, strict=True)
        ]


def _add_into(total: _compat.Total, job: Job, inputs: Inputs[jax.Array], aval: ShapedArray) -> bool:
    """Scatters into the gradient that JAX has summed so far, and returns whether it could.

    That gradient must have the job's type, and no sum over devices may be pending.
    """
    ref, sharding = total.ref, specs.sharding_to_match(aval)
    base = total.array if ref is None else ref
    if specs.has_pending_sum(aval) or (base is not None and base.dtype != job.dtype):
        return False
    if ref is not None:
        # Outside a compiled program, reading the ref would copy it.
        add = _jitted_add_into_ref if _compat.is_eager() else _add_into_ref
        add(job, inputs.roles, sharding, ref, inputs.flat)
        return True
    scatter = functools.partial(bind, out_sharding=sharding)
    summed = (total.history or Sum(total.array)).plus(Term(job, inputs), scatter)
    total.write(summed.rounded, history=summed)
    return True


def _add_into_ref(
    job: Job,
    roles: tuple[Role, ...],
    sharding: NamedSharding | None,
    ref: jax.Ref,
    arrays: list[jax.Array],
) -> None:
    ref[...] = bind(job, with_roles(roles, arrays).replace(base=ref[...]), sharding)


_jitted_add_into_ref = jax.jit(_add_into_ref, static_argnums=(0, 1, 2))


def _batch(
    output: Output,
    mapped: _compat.MappedAxis,
    args: Sequence[jax.Array],
    dims: Sequence[int | None],
    **params: object,
) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return PRIMITIVES[output].bind(*args, **params), None
    job, inputs = unpack(output, args, params)
    if job.access.match:  # the keys must keep the shapes of the arrays that they belong to
        args = [_compat.mapped_axis_first(*pair, mapped) for pair in zip(args, dims, strict=True)]
        dims = [0] * len(args)
    dim_of = dict(zip(inputs.roles, dims, strict=True))
    access, segments = job.access, job.access.segments

    # A mapped table keeps its new axis where it is, unless that is inside the rows of a sum.
    table_axis = dim_of.get("table", dim_of.get("base"))
    rows_from = len(access.table_shape) - len(access.dimension_numbers.offset_dims)
    if table_axis is None:
        table_axis = 0 if output == "table" else None
    elif access.summed and table_axis > rows_from - (segments.head_rank if segments else 0):
        table_axis = 0
    # Segment ids can reach one dense array from every member of the batch, so it is not copied.
    shares_dense = (
        inputs.segment_ids is not None
        and inputs.dense is not None
        and dim_of["dense"] is None
        and access.bag_axes.start == 0
    )

    def with_mapped_axis(role: Role, array: jax.Array, dim: int | None) -> jax.Array:
        if role in ("table", "base") and dim is not None:
            return jnp.moveaxis(array, dim, table_axis or 0)
        if role == "dense" and shares_dense:
            return array
        if role in ("base", "dense"):
            return _compat.mapped_axis_first(array, dim, mapped)
        if dim is None:
            return array if role == "table" else lax.expand_dims(array, [0])
        return jnp.moveaxis(array, dim, 0)

    batched = with_roles(inputs.roles, map(with_mapped_axis, inputs.roles, args, dims))
    result_axis = (table_axis or 0) if output == "table" else 0
    sharding = cast(NamedSharding | None, params["out_sharding"])
    if sharding is not None:
        entries = [*sharding.spec.partitions, *[None] * len(job.shape)][: len(job.shape)]
        entries.insert(result_axis, mapped.explicit_mesh_axis)
        sharding = sharding.update(spec=sharding.spec.update(partitions=entries))
    job = job.with_access(access.batched(mapped.size, table_axis, in_bag=shares_dense))
    return bind(job.with_notes(tuned=None), batched, sharding), result_axis


for _output, _primitive in PRIMITIVES.items():
    _primitive.def_abstract_eval(functools.partial(_abstract_eval, _output))
    _compat.compile_when_eager(_primitive)
    _compat.set_derivative_rules(
        _primitive, functools.partial(_jvp, _output), functools.partial(_transpose, _output)
    )
    _compat.set_batching_rule(_primitive, functools.partial(_batch, _output))
