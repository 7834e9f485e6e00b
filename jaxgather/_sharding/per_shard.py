"""Runs a split job inside `shard_map`, and combines what the shards make."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxgather._backends import places, xla
from jaxgather._core import specs
from jaxgather._core.access import Fill
from jaxgather._core.dtypes import bit_width, sum_dtype
from jaxgather._core.inputs import Inputs, with_roles
from jaxgather._core.job import Job
from jaxgather._core.notes import STORED
from jaxgather._core.specs import MeshAxes
from jaxgather._sharding.split import Split, split_of

Run = Callable[[Job, Inputs[jax.Array]], jax.Array]


def run_split(how: Split, inputs: Inputs[jax.Array], result: NamedSharding, run: Run) -> jax.Array:
    job = how.job
    wanted = [specs.as_partition_spec(how.spec(role, x.shape)) for role, x in inputs.items()]
    placed = [
        jax.reshard(a, NamedSharding(how.mesh, s)) for a, s in zip(inputs.flat, wanted, strict=True)
    ]
    per_shard = jax.shard_map(
        lambda *shards: _run_shard(how, with_roles(inputs.roles, shards), run),
        mesh=how.mesh,
        in_specs=tuple(wanted),
        out_specs=specs.as_partition_spec(how.spec(job.output, job.shape)),
        axis_names=set(how.mesh.explicit_axes),
        check_vma=False,
    )
    return jax.reshard(per_shard(*placed), result)


def run_without_partitioner(
    job: Job, inputs: Inputs[jax.Array], result: NamedSharding, run: Run
) -> jax.Array:
    """Splits any job, whatever the collectives cost. `jax_partitioning` leaves no other way."""
    if job.access.is_empty:
        whole = inputs.map(lambda array: jax.reshard(array, PartitionSpec()))
        return jax.reshard(xla.run_empty(job, whole), result)
    return run_split(split_of(job, inputs.map(jax.typeof), result), inputs, result, run)


def _run_shard(how: Split, inputs: Inputs[jax.Array], run: Run) -> jax.Array:
    job, access = how.job, how.job.access
    axes = [
        a._replace(extent=a.extent // how.shards(n))
        for a, n in zip(access.axes, how.work, strict=True)
    ]
    table = how.spec("table", access.table_shape)
    shape = tuple(
        n // how.shards(names) for n, names in zip(access.table_shape, table, strict=True)
    )
    local = access.with_axes(axes, access.indexed, shape)

    if inputs.offsets is not None and (names := how.work[access.bag_axes.start]):
        first_slot = lax.axis_index(names) * local.bag_size
        inputs = inputs.replace(offsets=jnp.maximum(inputs.offsets, 0) - first_slot)

    inside = None
    if how.indexed:
        # First apply the bounds of the whole table. Then count from this shard's first row, so
        # that another shard's rows are out of range here, and are dropped or read as zeros.
        coordinates, inside = places.places_of(job, inputs.indices)
        for a, names in how.indexed.items():
            coordinates[a] -= lax.axis_index(names) * shape[a]
        windows = access.dimension_numbers.offset_dims
        starts = tuple(lax.squeeze(c, windows)[..., None] for c in coordinates.values())
        inputs = inputs.replace(indices=starts)
        if producers := job.notes.producers:
            # XLA's partitioner would compute these indices too, so they do not count against us.
            job = job.with_notes(producers=producers.replace(indices=(STORED,) * len(starts)))
        local = dataclasses.replace(local, mode="fill", wrap_negative_indices=False, fill=Fill())

    kept = specs.used_by(how.spec(job.output, job.shape))
    reduced = tuple(sorted((specs.used_by(how.work) | how.summed_axes) - kept))
    if not reduced:
        return run(job.with_access(local), inputs)
    if job.only_copies:
        found = _merge_bits(run(job.with_access(local), inputs), reduced)
        return places.with_fills(job, found, inside, inputs.mask)
    wide = sum_dtype(job.dtype)
    total = lax.psum(
        run(job.with_access(local).with_dtype(wide), inputs.replace(base=None)), reduced
    )
    return (total if inputs.base is None else inputs.base.astype(wide) + total).astype(job.dtype)


def _merge_bits(values: jax.Array, names: MeshAxes) -> jax.Array:
    """Each element from the one shard that has it. A sum of floats would turn -0.0 into 0.0."""
    if jnp.issubdtype(values.dtype, jnp.complexfloating):
        return lax.complex(*_merge_bits(jnp.stack([values.real, values.imag]), names))
    if values.dtype == np.bool_:
        return _merge_bits(values.astype(np.uint8), names) != 0
    width = bit_width(values.dtype)
    bits = lax.bitcast_convert_type(values, jnp.dtype(f"uint{width}"))
    merged = lax.psum(bits.astype(f"uint{max(width, 8)}"), names).astype(bits.dtype)
    return lax.bitcast_convert_type(merged, values.dtype)
