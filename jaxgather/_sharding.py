"""Explicit mesh axes: the result's sharding, and a job as one job for each shard.

The operand stays where it is. Each axis of the gathered array is split as the operand, the result
or the indices already split it, and mesh axes that split an indexed axis or a sum end in one
all-reduce.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxgather import _xla
from jaxgather._access import Arrays, Fill, Job, bit_width, layout, sum_dtype, with_roles

Names = tuple[str, ...]  # the mesh axes over which one array axis is split
Spec = list[Names]
Run = Callable[[Job, Arrays[Any]], jax.Array]


def explicit_mesh(shardings: Sequence[Any]) -> AbstractMesh | None:
    return next((s.mesh for s in shardings if s is not None and s.mesh.explicit_axes), None)


def spec_of(sharding: NamedSharding, rank: int) -> Spec:
    entries = [*sharding.spec.partitions, *[None] * rank][:rank]
    return [() if e is None else e if isinstance(e, tuple) else (e,) for e in entries]


def _spec(aval: Any) -> Spec:
    return spec_of(aval.sharding, aval.ndim)


def _partition(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(None if not n else n[0] if len(n) == 1 else n for n in spec))


def _names(spec: Spec) -> set[str]:
    return {name for names in spec for name in names}


def _first_free(candidates: Sequence[Sequence[Names]], taken: set[str]) -> Spec:
    """For each axis, the first of its candidates whose mesh axes are not in use."""
    chosen = []
    for options in candidates:
        chosen.append(next((names for names in options if names and taken.isdisjoint(names)), ()))
        taken = taken | set(chosen[-1])
    return chosen


def _walked(job: Job, role: str) -> list[int | None]:
    """For each axis of the gathered array, the axis that it walks in the array with this role."""
    access = job.access
    if role in ("operand", "base"):
        return [axis.operand for axis in access.axes]
    if role == "dense":
        dense = access.dense_axes
        return [dense.index(axis) if axis in dense else None for axis in access.axes]
    return [axis.batch for axis in access.axes]


def _offers(job: Job, specs: Sequence[tuple[str, Spec]]) -> list[list[Names]]:
    """For each axis of the gathered array, how each of these arrays splits it."""
    access = job.access
    offers: list[list[Names]] = [[] for _ in access.axes]
    for role, spec in specs:
        for offer, axis, own in zip(offers, access.axes, _walked(job, role), strict=True):
            whole = axis.operand is None or axis.extent == access.operand_shape[axis.operand]
            if own is not None and whole:
                offer.append(spec[own])
    return offers


def infer(job: Job, avals: Arrays[Any], mesh: AbstractMesh) -> NamedSharding:
    """The result is split as the inputs are, axis by axis."""
    offers = _offers(job, [(role, _spec(aval)) for role, aval in avals.items()])
    by_axis = dict(zip(_walked(job, job.output), offers, strict=True))
    own: Spec = [()] * len(job.shape) if avals.base is None else _spec(avals.base)
    more = _first_free(
        [[] if names else by_axis.get(d, []) for d, names in enumerate(own)], _names(own)
    )
    return NamedSharding(mesh, _partition([a or b for a, b in zip(own, more, strict=True)]))


@dataclasses.dataclass(frozen=True)
class Split:
    """How a job is divided over a mesh."""

    job: Job
    mesh: AbstractMesh
    work: Spec  # of the gathered array
    rows: dict[int, Names]  # of the indexed axes, each shard of which looks up what it holds

    def spec(self, role: str, shape: Sequence[Any]) -> Spec:
        spec: Spec = [()] * len(shape)
        for names, own in zip(self.work, _walked(self.job, role), strict=True):
            if own is not None and shape[own] != 1:
                spec[own] = names
        if role in ("operand", "base"):
            spec = [self.rows.get(a, names) for a, names in enumerate(spec)]
        return spec

    @property
    def row_names(self) -> set[str]:
        return _names(list(self.rows.values()))

    def shards(self, names: Names) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def moves_more(self, avals: Arrays[Any], result: NamedSharding) -> bool:
        """Whether anything crosses devices but the all-reduce and what the row shards all need."""

        def is_slicing(have: Spec, want: Spec) -> bool:
            kept = (tuple(n for n in names if n not in self.row_names) for names in have)
            return all(a == b[: len(a)] or h == b for h, a, b in zip(have, kept, want, strict=True))

        job = self.job
        steps = [(_spec(aval), self.spec(role, aval.shape)) for role, aval in avals.items()]
        steps.append((self.spec(job.output, job.shape), spec_of(result, len(job.shape))))
        return not all(is_slicing(*step) for step in steps)


def split(job: Job, avals: Arrays[Any], result: NamedSharding) -> Split:
    access = job.access
    wanted = spec_of(result, len(job.shape))
    table = wanted if job.output == "operand" else _spec(avals.operand)
    indexed = access.dimension_numbers.start_index_map
    by_window = not access.padded or all(access.slice_sizes[a] == 1 for a in indexed)
    rows = {a: table[a] for a in indexed if table[a] and access.slice_sizes[a] == 1 and by_window}
    splittable = [axis.operand not in indexed for axis in access.axes]

    def allowed(specs: Sequence[tuple[str, Spec]]) -> list[list[Names]]:
        return [o if ok else [] for o, ok in zip(_offers(job, specs), splittable, strict=True)]

    fixed = _first_free(allowed([("operand", table)]), set())
    others = [(role, _spec(aval)) for role, aval in avals.items()] + [(job.output, wanted)]
    offers = [[] if names else o for names, o in zip(fixed, allowed(others), strict=True)]
    more = _first_free(offers, _names([*fixed, *rows.values()]))
    mesh: Any = result.mesh
    return Split(job, mesh, [a or b for a, b in zip(fixed, more, strict=True)], rows)


def run_split(how: Split, arrays: Arrays[Any], result: NamedSharding, run: Run) -> jax.Array:
    job = how.job
    specs = [_partition(how.spec(role, array.shape)) for role, array in arrays.items()]
    placed = [
        jax.reshard(a, NamedSharding(how.mesh, s)) for a, s in zip(arrays.flat, specs, strict=True)
    ]
    per_shard = jax.shard_map(
        lambda *shards: _run_shard(how, with_roles(arrays.roles, shards), run),
        mesh=how.mesh,
        in_specs=tuple(specs),
        out_specs=_partition(how.spec(job.output, job.shape)),
        axis_names=set(how.mesh.explicit_axes),
        check_vma=False,
    )
    return jax.reshard(per_shard(*placed), result)


def run_without_partitioner(
    job: Job, arrays: Arrays[Any], result: NamedSharding, run: Run
) -> jax.Array:
    """Splits any job, whatever the collectives cost. `jax_partitioning` leaves no other way."""
    if job.access.is_empty:
        whole = jax.tree.map(lambda array: jax.reshard(array, PartitionSpec()), arrays)
        return jax.reshard(_xla.run(job, whole), result)
    return run_split(split(job, jax.tree.map(jax.typeof, arrays), result), arrays, result, run)


def _run_shard(how: Split, arrays: Arrays[Any], run: Run) -> jax.Array:
    job, access = how.job, how.job.access
    axes = [
        a._replace(extent=a.extent // how.shards(n))
        for a, n in zip(access.axes, how.work, strict=True)
    ]
    table = how.spec("operand", access.operand_shape)
    shape = tuple(
        n // how.shards(names) for n, names in zip(access.operand_shape, table, strict=True)
    )
    local = access.replace(**layout(axes, access.dimension_numbers.start_index_map, shape))

    inside = None
    if how.rows:
        # Bounds belong to the whole table. After them, a row of another shard is out of range.
        coordinates, inside = _xla.places_of(job, arrays.indices)
        for a, names in how.rows.items():
            coordinates[a] -= lax.axis_index(names) * shape[a]
        windows = access.dimension_numbers.offset_dims
        starts = tuple(lax.squeeze(c, windows)[..., None] for c in coordinates.values())
        arrays = arrays._replace(indices=starts)
        local = local.replace(mode="fill", wrap_negative_indices=False, fill=Fill())

    kept = _names(how.spec(job.output, job.shape))
    reduced = tuple(sorted((_names(how.work) | how.row_names) - kept))
    if not reduced:
        return run(dataclasses.replace(job, access=local), arrays)
    if job.only_copies:
        found = _merge_bits(run(dataclasses.replace(job, access=local), arrays), reduced)
        return _xla.with_fills(job, found, inside, arrays.mask)
    wide = sum_dtype(job.dtype)
    total = lax.psum(run(Job(job.output, wide, local), arrays._replace(base=None)), reduced)
    return (total if arrays.base is None else arrays.base.astype(wide) + total).astype(job.dtype)


def _merge_bits(values: jax.Array, names: Names) -> jax.Array:
    """Each element from the one shard that has it. A sum of floats would turn -0.0 into 0.0."""
    if jnp.issubdtype(values.dtype, jnp.complexfloating):
        return lax.complex(*_merge_bits(jnp.stack([values.real, values.imag]), names))
    if values.dtype == np.bool_:
        return _merge_bits(values.astype(np.uint8), names) != 0
    width = bit_width(values.dtype)
    bits = lax.bitcast_convert_type(values, jnp.dtype(f"uint{width}"))
    merged = lax.psum(bits.astype(f"uint{max(width, 8)}"), names).astype(bits.dtype)
    return lax.bitcast_convert_type(merged, values.dtype)
