"""Programs whose time goes to making indices, and reductions of stored rows. They are for a CPU."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxgather as jg
from benchmarks.workloads import Workload, accelerated, ids, torch, values


def _argsort(name: str, keys: Callable[[], jax.Array]) -> Workload:
    def pytorch(x: Any) -> Any:
        return torch.argsort(x, stable=True)

    ours = jg.accelerate(jnp.argsort)
    return Workload(name, lambda: (keys(),), ours, (jnp.argsort,), pytorch, is_program=True)


def _sorts(count: int) -> list[Workload]:
    def normal() -> jax.Array:
        return jax.random.normal(jax.random.key(0), (count,))

    return [
        _argsort("argsort of integers", lambda: ids(2**30, (count,))),
        _argsort("argsort of floats", normal),
        accelerated(
            "unique, with the inverse",
            lambda: (ids(count // 10, (count,)),),
            lambda i: jnp.unique(i, return_inverse=True, size=count // 10),
        ),
        accelerated(
            "shuffled rows",
            lambda: (jax.random.PRNGKey(0), values((count // 2, 8))),
            jax.random.permutation,
        ),
        accelerated(
            "selected rows",
            lambda: (values((4 * count, 4)),),
            lambda x: x[jnp.nonzero(x[:, 0] > 0.8, size=count // 2)],
        ),
    ]


def _reducer(name: str, slots: int, row: tuple[int, ...]) -> Workload:
    count = slots // 20

    def ours(x: Any, i: Any) -> Any:
        if name == "softmax":
            return jg.segment_softmax(x, i, count)
        return jg.segment_reduce(x, i, count, reduce=name)

    def plain(x: Any, i: Any) -> Any:
        if name != "softmax":
            return getattr(jax.ops, f"segment_{name}")(x, i, count)
        each = jnp.exp(x - jax.ops.segment_max(x, i, count)[i])
        return each / jax.ops.segment_sum(each, i, count)[i]

    def pytorch(x: Any, i: Any) -> Any:
        def reduced(terms: Any, how: str) -> Any:
            at = i.view(-1, *[1] * len(row)).expand_as(x)
            return x.new_zeros(count, *row).scatter_reduce_(0, at, terms, how, include_self=False)

        if name != "softmax":
            return reduced(x, {"max": "amax"}.get(name, name))
        each = (x - reduced(x, "amax").index_select(0, i)).exp()
        return each / reduced(each, "sum").index_select(0, i)

    def inputs() -> tuple[jax.Array, ...]:
        return 1 + values((slots, *row)) / 8, ids(slots, (slots,), "permutation") % count

    title = f"segment {name} of {f'{row[0]} columns' if row else 'scalars'}"
    return Workload(title, inputs, ours, (plain,), pytorch, is_program=True)


def groups(s: int) -> dict[str, list[Workload]]:
    sizes = (1_000_000 * s, ()), (100_000 * s, (64,))
    reducers = [_reducer(name, *size) for name in ("max", "prod", "softmax") for size in sizes]
    return {"indices": _sorts(1_000_000 * s), "reducers": reducers}
