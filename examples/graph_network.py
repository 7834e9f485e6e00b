"""Trains a graph network, written in plain JAX, with and without `jaxgather.accelerate`.

Each node has a noisy hint of its community, and most edges stay inside one. Two rounds of message
passing recover the communities. Plain JAX stores a row for every edge, and the kernels store none.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgather

NODES, EDGES, WIDTH, COMMUNITIES = 10_000, 200_000, 32, 8

rng = np.random.default_rng(0)
labels = np.arange(NODES) % COMMUNITIES
receivers = rng.integers(0, NODES, EDGES)
hops = rng.integers(0, NODES // COMMUNITIES, EDGES) * COMMUNITIES + (rng.random(EDGES) < 0.2)
senders = (receivers + hops) % NODES
features = np.eye(WIDTH)[labels] + rng.standard_normal((NODES, WIDTH))
graph = jax.tree.map(jnp.asarray, (features, senders, receivers, labels))


def loss(weights: list[jax.Array], h: jax.Array, senders: Any, receivers: Any, labels: Any) -> Any:
    scale = jax.lax.rsqrt(1 + jax.ops.segment_sum(jnp.ones(EDGES), receivers, NODES))
    norms = scale[senders] * scale[receivers]
    for w in weights[:-1]:
        h = jnp.tanh(jax.ops.segment_sum((h @ w)[senders] * norms[:, None], receivers, NODES))
    return -jax.nn.log_softmax(h @ weights[-1])[jnp.arange(NODES), labels].mean()


def step(weights: list[jax.Array], graph: Any) -> tuple[list[jax.Array], jax.Array]:
    value, gradients = jax.value_and_grad(loss)(weights, *graph)
    return [w - 2 * g for w, g in zip(weights, gradients, strict=True)], value


def train(name: str, step: Callable[..., Any]) -> float:
    draw, times = np.random.default_rng(1).standard_normal, []
    weights = [jnp.asarray(draw((WIDTH, n)) / WIDTH**0.5) for n in (WIDTH, WIDTH, COMMUNITIES)]
    for _ in range(20):
        start = time.perf_counter()
        weights, value = jax.block_until_ready(step(weights, graph))
        times.append(time.perf_counter() - start)
    print(f"{name:12} loss {value:.4f}   {1e3 * statistics.median(times):.1f} ms a step")
    return float(value)


plain = train("plain JAX", jax.jit(step))
accelerated = train("accelerated", jax.jit(jaxgather.accelerate(step)))
assert plain < np.log(COMMUNITIES) / 2
assert abs(plain - accelerated) < 1e-3
