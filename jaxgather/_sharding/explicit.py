"""Explicit mesh axes: the types say how the arrays are split, and `shard_map` runs the shards."""

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxgather._backends import xla
from jaxgather._core import specs
from jaxgather._core.dtypes import sum_dtype
from jaxgather._core.inputs import Inputs, with_roles
from jaxgather._core.job import Job
from jaxgather._core.specs import MeshAxes, Spec
from jaxgather._sharding.per_shard import Run, Shard, run_shard
from jaxgather._sharding.split import Split, split_of


class _MappedShard(Shard):
    def index(self, names: MeshAxes) -> jax.Array:
        return lax.axis_index(names)

    def all_reduce(self, names: MeshAxes, values: jax.Array, how: str) -> jax.Array:
        return getattr(lax, f"p{how}")(values, names)

    def exchanged_dtype(self, job: Job) -> np.dtype:
        return sum_dtype(job.dtype)


def _layout(
    job: Job, inputs: Inputs[jax.Array], result: NamedSharding
) -> tuple[Split, Inputs[Spec], Spec]:
    given, wanted = specs.specs_of(inputs.map(jax.typeof)), specs.spec_of(result, len(job.shape))
    return split_of(job, given, wanted, result.mesh.shape), given, wanted


def needs_resharding(job: Job, inputs: Inputs[jax.Array], result: NamedSharding) -> bool:
    how, given, wanted = _layout(job, inputs, result)
    return how.needs_resharding(inputs, given, wanted)


def run_split(job: Job, inputs: Inputs[jax.Array], result: NamedSharding, run: Run) -> jax.Array:
    """Splits any job of static sizes, whatever the collectives cost."""
    if job.access.is_empty:
        whole = inputs.map(lambda array: jax.reshard(array, PartitionSpec()))
        return jax.reshard(xla.run_empty(job, whole), result)
    (how, _, _), mesh = _layout(job, inputs, result), result.mesh.abstract_mesh
    wanted = [specs.as_partition_spec(how.spec(role, x.shape)) for role, x in inputs.items()]
    placed = [
        jax.reshard(a, NamedSharding(mesh, s)) for a, s in zip(inputs.flat, wanted, strict=True)
    ]
    per_shard = jax.shard_map(
        lambda *parts: run_shard(how, with_roles(inputs.roles, parts), run, _MappedShard()),
        mesh=mesh,
        in_specs=tuple(wanted),
        out_specs=specs.as_partition_spec(how.spec(job.output, job.shape)),
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )
    return jax.reshard(per_shard(*placed), result)
