"""Runs one shard's part of a split job, and combines what the shards make."""

import abc
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgather._backends import places, xla_segments
from jaxgather._core import specs
from jaxgather._core.access import Fill
from jaxgather._core.dtypes import bit_width, widened
from jaxgather._core.inputs import GATES, Inputs
from jaxgather._core.job import Job
from jaxgather._core.notes import STORED
from jaxgather._core.reducers import SUM, Extreme
from jaxgather._core.specs import MeshAxes
from jaxgather._sharding.split import Split

Run = Callable[[Job, Inputs[jax.Array]], jax.Array]


class Shard(abc.ABC):
    """One device's position in the mesh, and its collectives."""

    @abc.abstractmethod
    def index(self, names: MeshAxes) -> jax.Array: ...

    @abc.abstractmethod
    def all_reduce(self, names: MeshAxes, values: jax.Array, how: str) -> jax.Array:
        """`how` is "sum" or "max"."""

    @abc.abstractmethod
    def exchanged_dtype(self, job: Job) -> np.dtype:
        """The type in which the shards' partial sums are added."""


def run_shard(how: Split, inputs: Inputs[jax.Array], run: Run, shard: Shard) -> jax.Array:
    job, access = how.job, how.job.access
    extents = how.tile((axis.extent for axis in access.axes), how.work)
    axes = [axis._replace(extent=n) for axis, n in zip(access.axes, extents, strict=True)]
    shape = how.tile(access.table_shape, how.spec("table", access.table_shape))
    local, reduced = access.with_axes(axes, access.indexed, shape), how.reduced_axes
    job, inputs = _without_padding(how, inputs, shard)

    if inputs.offsets is not None and (names := how.work[access.bag_axes.start]):
        first_slot = shard.index(names) * local.bag_size
        inputs = inputs.replace(offsets=jnp.maximum(inputs.offsets, 0) - first_slot)

    inside = None
    if how.indexed:
        # First apply the bounds of the whole table. Then count from this shard's first row, so
        # that another shard's rows are out of range here, and are dropped or read as zeros.
        coordinates, inside = places.places_of(job, inputs.indices)
        for a, names in how.indexed.items():
            if access.table_shape[a] % how.shards(names):  # the padding is outside too
                coordinates[a] = jnp.where(
                    coordinates[a] < access.table_shape[a], coordinates[a], -1
                )
            coordinates[a] -= shard.index(names) * shape[a]
        windows = access.dimension_numbers.offset_dims
        starts = tuple(lax.squeeze(c, windows)[..., None] for c in coordinates.values())
        inputs = inputs.replace(indices=starts)
        if producers := job.notes.producers:
            # XLA's partitioner would compute these indices too, so they do not count against us.
            job = job.with_notes(producers=producers.replace(indices=(STORED,) * len(starts)))
        local = dataclasses.replace(local, mode="fill", wrap_negative_indices=False, fill=Fill())

    if not reduced:
        return run(job.with_access(local), inputs)
    if job.only_copies:
        found = run(job.with_access(local), inputs)
        # An unread slot is zeros on every shard, so one of them supplies the fill values.
        filled = places.with_fills(job, found, inside, inputs.mask)
        return _merge_bits(lax.select(shard.index(reduced) == 0, filled, found), reduced, shard)
    wide, all_reduce = shard.exchanged_dtype(job), functools.partial(shard.all_reduce, reduced)
    part = run(job.with_access(local).with_dtype(wide), inputs.replace(base=None))
    if access.reducer == SUM:
        total = SUM.across_devices(part, all_reduce)
        total = total if inputs.base is None else widened(inputs.base, wide) + total
        return total.astype(job.dtype)
    assert isinstance(access.reducer, Extreme)
    # A segment with no slot on this shard holds zero, which must not win.
    counts = xla_segments.slot_counts(job.with_access(local), inputs)
    part = jnp.where(counts > 0, part, access.reducer.identity(wide))
    best = access.reducer.across_devices(part, all_reduce)
    return jnp.where(all_reduce(counts, "sum") > 0, best, 0).astype(job.dtype)


def _without_padding(
    how: Split, inputs: Inputs[jax.Array], shard: Shard
) -> tuple[Job, Inputs[jax.Array]]:
    """Masks out the padding of each summed axis that the mesh does not divide evenly."""
    job, mask, access = how.job, inputs.mask, how.job.access
    for position, (axis, names) in enumerate(zip(access.axes, how.work, strict=True)):
        if axis.extent % how.shards(names) == 0 or names[0] not in how.reduced_axes:
            continue
        (length,) = how.tile([axis.extent], [names])
        is_real = lax.iota(np.int32, length) < axis.extent - shard.index(names) * length
        if axis.batch is not None:
            others = [b for b in range(len(access.batch_shape)) if b != axis.batch]
            is_real = lax.expand_dims(is_real, others)
            gates = {role: gate | ~is_real for role, gate in inputs.items() if role in GATES}
            mask, inputs = places.both(mask, is_real), inputs.replace(**gates)
            continue
        # Only dot products sum along a row. Both of their factors may hold NaN there.
        for role in ("table", "dense"):
            array, own = inputs[role], specs.walked(job, role)[position]
            keep = lax.expand_dims(is_real, [d for d in range(array.ndim) if d != own])
            inputs = inputs.replace(**{role: places.select(keep, array, np.zeros((), array.dtype))})
    if mask is not inputs.mask and job.notes.producers:
        job = job.with_notes(producers=job.notes.producers.replace(mask=STORED))
    return job, inputs.replace(mask=mask)


def _merge_bits(values: jax.Array, names: MeshAxes, shard: Shard) -> jax.Array:
    """Takes each element from the one shard that has it, by a sum of the bits as integers.

    A sum of floats would turn -0.0 into 0.0.
    """
    if jnp.issubdtype(values.dtype, jnp.complexfloating):
        parts = _merge_bits(jnp.stack([values.real, values.imag], -1), names, shard)
        return lax.complex(parts[..., 0], parts[..., 1])
    if values.dtype == np.bool_:
        return _merge_bits(values.astype(np.uint8), names, shard) != 0
    width = bit_width(values.dtype)
    bits = lax.bitcast_convert_type(values, jnp.dtype(f"uint{width}"))
    merged = shard.all_reduce(names, bits.astype(f"uint{max(width, 8)}"), "sum").astype(bits.dtype)
    return lax.bitcast_convert_type(merged, values.dtype)
