"""Auto mesh axes: only XLA's partitioner learns how the arrays are split, so it calls us back.

A job is emitted twice: as XLA's own operations, and as a *split call* that takes the inputs and
XLA's result. XLA's operations decide how shardings spread, as in plain JAX. The partitioner then
replaces the call by a native program for each shard, and drops XLA's operations. If a native
program would not gain, the call just passes XLA's result on.
"""

import concurrent.futures
import dataclasses
import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir

from jaxgather import _compat
from jaxgather._compat import ShardProgram, Tiling
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.inputs import Inputs, with_roles
from jaxgather._core.job import Job
from jaxgather._core.specs import MeshAxes, Spec
from jaxgather._sharding.collective import reduce_over_devices
from jaxgather._sharding.per_shard import Run, Shard, run_shard
from jaxgather._sharding.split import Split, split_of
from jaxgather._sharding.tilings import Grid
from jaxgather._sharding.traffic import may_add_traffic

SWITCH = "JAXGATHER_AUTO_SHARDING"


class LeftToXlaError(Exception):
    """Its message says why a split call keeps XLA's result."""


@dataclasses.dataclass(frozen=True)
class SplitCall:
    job: Job
    inputs: Inputs[jax.ShapeDtypeStruct]
    platform: str
    groups: tuple[tuple[int, ...], ...]  # as `Equation.device_groups`
    has_x64: bool
    exchanged_dtype: np.dtype  # the type in which the shards' partial sums are added
    settings: str  # all else that `run` depends on, for the key
    # Runs a shard's job natively, or raises `LeftToXlaError`.
    run: Run = dataclasses.field(repr=False)
    # Called with the reason if the job is left to XLA.
    report: Callable[[str], None] | None = None

    @property
    def key(self) -> str:
        """A digest that is the same in every process, as the compilation cache's key holds it."""
        notes = vars(self.job.notes)  # the `repr` of `Notes` leaves most fields out
        return hashlib.sha256(repr((_version(), self, notes)).encode()).hexdigest()


# A lowered program may be compiled at any time, so these are kept.
_CALLS: dict[str, SplitCall] = {}
_PRIMITIVE = Primitive("jaxgather_split")


@functools.cache
def _version() -> str:
    return importlib.metadata.version("jaxgather")


@functools.cache
def _is_registered() -> bool:
    return _compat.register_partitioner(_partition)


def obstacle() -> str:
    """Why no call can be split, or "" if calls can be."""
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH} is 0"
    if _compat.jax_partitions() or not _compat.uses_shardy():
        return "native calls have been tested only with the Shardy partitioner"
    return "" if _is_registered() else "this JAX has no hook into XLA's partitioner"


def exchanged_dtype(job: Job, widened: Sequence[np.dtype]) -> np.dtype:
    """The type in which shards exchange partial sums: the wider one, if that adds no traffic.

    XLA widens the types in `widened` anyway.
    """
    is_bag = job.output == "dense" and not job.access.segments  # `jnp.sum` adds it in float32
    can_stay = job.dtype.itemsize == 2 or jnp.issubdtype(job.dtype, jnp.integer)
    stays = can_stay and not is_bag and job.dtype not in widened
    return job.dtype if stays else sum_dtype(job.dtype)


def bind(call: SplitCall, inputs: Inputs[jax.Array], on_xla: jax.Array) -> jax.Array:
    key, devices = call.key, len(call.groups[0])
    _CALLS[key] = call
    return _PRIMITIVE.bind(*inputs.flat, lax.iota(np.int32, devices), on_xla, key=key)


def _lower(equation: _compat.Equation, *values: ir.Value, key: str) -> Sequence[ir.Value]:
    return _compat.emit_split_call(key, equation.inputs[-2].size, values)


_PRIMITIVE.def_abstract_eval(lambda *args, key: args[-1])
_compat.set_lowering_rule(_PRIMITIVE, _lower)


@dataclasses.dataclass(frozen=True)
class _PartitionedShard(Shard):
    call: SplitCall
    grid: Grid
    number: jax.Array  # of the device
    # For a reduce-scatter: the axis of the result to scatter along, and the mesh axes in order.
    scattered: tuple[int, MeshAxes] | None

    def index(self, names: MeshAxes) -> jax.Array:
        index = jnp.zeros((), np.int32)
        for name in names:
            size = self.grid.sizes[name]
            index = index * size + self.number // self.grid.strides[name] % size
        return index

    def all_reduce(self, names: MeshAxes, values: jax.Array, how: str) -> jax.Array:
        groups = np.array(self.call.groups)
        if len(groups) == 1:
            axis, names = self.scattered or (None, names)
            return reduce_over_devices(values, how, self.grid.groups(names), axis)
        # Inside a `shard_map`, XLA numbers each group's devices in an order of its own.
        if set(names) != set(self.grid.sizes):
            raise LeftToXlaError("inside shard_map, it would sum over only some of the Auto axes")
        return reduce_over_devices(values, how, groups)

    def exchanged_dtype(self, job: Job) -> np.dtype:
        return self.call.exchanged_dtype


def _partition(key: str, arguments: Sequence[Tiling], result: Tiling) -> ShardProgram | None:
    call = _CALLS.get(key)
    if call is None:  # another process lowered the program
        return None
    try:
        # This thread may be tracing, or have a mesh set. A new one has none of JAX's contexts.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(_shard_program, call, arguments, result).result()
    except LeftToXlaError as reason:
        if call.report is not None and str(reason):
            call.report(str(reason))
        return None
    except Exception as error:  # XLA's own operations might break the call's promises on sums
        raise RuntimeError(
            f"jaxgather could not split a {call.job.name} over the mesh: {error}. Please report "
            f"this, and meanwhile set {SWITCH}=0 to leave such calls to XLA."
        ) from error


def _shard_program(call: SplitCall, arguments: Sequence[Tiling], result: Tiling) -> ShardProgram:
    job, roles = call.job, call.inputs.roles
    how, grid, asked = _find_split(call, arguments[: len(roles)], result)
    made = how.spec(job.output, job.shape)
    scattered = how.scattered_as(asked) if len(call.groups) == 1 else None
    if scattered:
        made[scattered[0]] += scattered[1]
    # After the inputs come the devices' numbers, and XLA's result.
    arrays = [
        *call.inputs.flat,
        jax.ShapeDtypeStruct((result.size,), np.int32),
        jax.ShapeDtypeStruct(job.shape, job.dtype),
    ]
    wanted = [*(how.spec(r, x.shape) for r, x in call.inputs.items()), [tuple(grid.sizes)], made]
    tiles = [x.update(shape=how.tile(x.shape, s)) for x, s in zip(arrays, wanted, strict=True)]

    def on_shard(*parts: jax.Array) -> jax.Array:
        shard = _PartitionedShard(call, grid, parts[-2][0], scattered)
        return run_shard(how, with_roles(roles, parts[:-2]), call.run, shard)

    with jax.enable_x64(call.has_x64):
        traced = jax.jit(on_shard, keep_unused=True).trace(*tiles)
        lowered = traced.lower(lowering_platforms=(call.platform,))
    return ShardProgram(lowered, list(map(grid.tiling, wanted)), grid.tiling(made))


def _find_split(
    call: SplitCall, arguments: Sequence[Tiling], result: Tiling
) -> tuple[Split, Grid, Spec]:
    """How to shard the job, the mesh behind XLA's shardings, and XLA's spec for the result."""
    is_forced = call.job.access.implementation == "ffi"
    tilings = [*arguments, result]
    grid = Grid.of(tilings)
    if grid is None and is_forced:
        tilings = [np.arange(result.size).reshape(*[1] * (t.ndim - 1), -1) for t in tilings]
        grid = Grid.of(tilings)
    if grid is None:
        raise LeftToXlaError("its arrays are not split over one mesh")
    *found, wanted = map(grid.spec, tilings)
    given = with_roles(call.inputs.roles, found)
    how = split_of(call.job, given, wanted, grid.sizes)
    if not is_forced and may_add_traffic(how, call.inputs, given, wanted):
        raise LeftToXlaError("running per shard could take more traffic than XLA's partitioner")
    return how, grid, wanted
