"""Training steps on large embedding tables, with their state donated.

Plain JAX updates every row. From a fresh state, the sparse step gives the same result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax

import jaxgather as jg
from benchmarks.workloads import Workload, ids, torch, values

BAG = 8


def _loss(tables: Sequence[jax.Array], picks: Sequence[jax.Array]) -> Any:
    return sum(((t[i].mean(1) - 1) ** 2).sum() for t, i in zip(tables, picks, strict=True))


def _training(name: str, kind: str, sizes: Sequence[int], width: int, lookups: int) -> Workload:
    optimizer = getattr(optax, kind)(0.01)

    def inputs() -> tuple[Any, ...]:
        tables = [values((n, width)) for n in sizes]
        # A few rows are popular.
        picks = [(n * (ids(2**20, (lookups // BAG, BAG)) / 2**20) ** 4).astype(int) for n in sizes]
        return (tables, optimizer.init(tables)), picks

    def plain(carry: Any, picks: Any) -> Any:
        tables, state = carry
        updates, state = optimizer.update(jax.grad(_loss)(tables, picks), state, tables)
        return optax.apply_updates(tables, updates), state

    def ours(carry: Any, picks: Any) -> Any:
        tables, state = carry
        _, grads = jg.value_and_sparse_grad(_loss)(tables, picks)
        return jg.sparse_update(optimizer, grads, state, tables)

    def pytorch(carry: Any, picks: Any) -> Callable[[], Any]:
        options = {"freeze": False, "mode": "mean", "sparse": True}
        bags = [torch.nn.EmbeddingBag.from_pretrained(table, **options) for table in carry[0]]
        peer = {"adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}[kind]
        stepper = peer([bag.weight for bag in bags], lr=0.01)
        torch.sparse.check_sparse_tensor_invariants.disable()

        def step() -> Any:
            stepper.zero_grad()
            total = sum(((bag(i) - 1) ** 2).sum() for bag, i in zip(bags, picks, strict=True))
            total.backward()
            stepper.step()
            return total

        return step

    return Workload(
        name, inputs, ours, (plain,), pytorch_setup=pytorch, is_program=True, carries=True
    )


def workloads(s: int) -> list[Workload]:
    t = min(s, 4)
    several = [n * t for n in (900_000, 300_000, 90000, 30000, 9000, 900)]
    return [
        _training("adagrad, 2M rows", "adagrad", [2_000_000 * t], 32, 32768 * s),
        _training("adagrad, 200k rows", "adagrad", [200_000 * t], 32, 32768 * s),
        _training("adam, wide rows", "adam", [300_000 * t], 128, 16384 * s),
        _training("adagrad, six tables", "adagrad", several, 32, 16384 * s),
    ]
