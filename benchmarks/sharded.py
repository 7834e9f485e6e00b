"""Data-parallel calls on four devices under Auto axes, beside the same calls in `shard_map`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import P

import jaxgather as jg
from benchmarks.workloads import Workload, gradient_of, ids, values

DEVICES = 4


def _data_parallel(
    name: str,
    table: tuple[int, int],
    batch: tuple[int, ...],
    ours: Callable[..., Any],
    plain: Callable[..., Any],
) -> Workload:
    @functools.cache
    def mesh() -> jax.sharding.Mesh:
        return jax.sharding.Mesh(jax.devices()[:DEVICES], "batch")

    def inputs() -> tuple[jax.Array, ...]:
        whole, split = (jax.NamedSharding(mesh(), spec) for spec in (P(), P("batch")))
        arrays = values(table), ids(table[0], batch), values(batch)
        return jax.device_put(arrays, (whole, split, split))

    def mapped(*args: jax.Array) -> jax.Array:
        specs = P(), P("batch"), P("batch")
        return jax.shard_map(ours, mesh=mesh(), in_specs=specs, out_specs=P("batch"))(*args)

    return Workload(
        name,
        inputs,
        gradient_of(ours),
        (gradient_of(plain),),
        rivals={"shard_map": gradient_of(mapped)},
        is_program=True,
    )


def workloads(s: int) -> list[Workload]:
    def bags(t: Any, i: Any, w: Any) -> Any:
        return (t[i] * w[..., None]).sum(1)

    return [
        _data_parallel("bags, with gradient", (20000, 64), (8192 * s, 32), jg.gather_sum, bags),
        _data_parallel(
            "bags under accelerate", (4000, 128), (4096 * s, 24), jg.accelerate(bags), bags
        ),
        _data_parallel(
            "bags of a large table", (200_000, 32), (16384 * s, 16), jg.gather_sum, bags
        ),
    ]
