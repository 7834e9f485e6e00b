"""Trains a recommender twice: with dense gradients, and on only the rows that each batch touches.

Users and items have hidden tastes, and a click is likelier where the two agree. Adagrad leaves an
untouched row alone, so both ways reach the same losses. The two steps differ in two lines.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

import jaxgather

USERS, ITEMS, WIDTH, BATCH, STEPS = 300_000, 100_000, 16, 4096, 40


class Recommender(nn.Module):
    @nn.compact
    def __call__(self, users: jax.Array, items: jax.Array) -> jax.Array:
        both = nn.Embed(USERS, WIDTH)(users) * nn.Embed(ITEMS, WIDTH)(items)
        return both.sum(-1) + nn.Dense(1)(both)[:, 0]


model, optimizer = Recommender(), optax.adagrad(0.3)


def loss(params: Any, users: jax.Array, items: jax.Array, clicks: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(model.apply(params, users, items), clicks).sum()


def dense_step(params: Any, state: Any, batch: Any) -> Any:
    value, grads = jax.value_and_grad(loss)(params, *batch)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, value


def sparse_step(params: Any, state: Any, batch: Any) -> Any:
    value, grads = jaxgather.value_and_sparse_grad(loss)(params, *batch)
    return *jaxgather.sparse_update(optimizer, grads, state, params), value


rng = np.random.default_rng(0)
users, items = (np.int32(n * rng.random((STEPS, BATCH)) ** 12) for n in (USERS, ITEMS))
clicks = np.float32((users + items) % 2 == 0)  # the hidden taste is whether an id is even
batches = list(zip(users, items, clicks, strict=True))


def train(name: str, step: Callable[..., Any]) -> list[float]:
    params = jax.jit(model.init)(jax.random.key(0), users[0], items[0])
    state, losses, times = optimizer.init(params), [], []
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, batches[0]).compile()
    for batch in batches:
        start = time.perf_counter()
        params, state, value = jax.block_until_ready(compiled(params, state, batch))
        times.append(time.perf_counter() - start)
        losses.append(float(value) / BATCH)
    memory = compiled.memory_analysis().temp_size_in_bytes / 2**20
    print(
        f"{name:7} loss {losses[0]:.4f} -> {losses[-1]:.4f}   "
        f"{1e3 * statistics.median(times):5.1f} ms a step   {memory:4.1f} MiB of temporary memory"
    )
    return losses


dense, sparse = train("dense", dense_step), train("sparse", sparse_step)
assert dense[-1] < 0.8 * dense[0]
np.testing.assert_allclose(sparse, dense, rtol=1e-3)
