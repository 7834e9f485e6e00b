"""Trains a network with an MLP on each edge, on a graph whose plain step would not fit in memory.

It compiles the step both ways, prints what each would need, and runs only the accelerated one.
Pass a number of GiB to size the graph for that much memory, in place of the device's.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgather

NODES, WIDTH, COMMUNITIES, STEPS = 20_000, 32, 8, 4
GIB = 2**30


def loss(weights: Any, h: jax.Array, senders: Any, receivers: Any, labels: Any) -> jax.Array:
    first, second, last = weights
    hidden = jax.nn.silu(jnp.concatenate([h[senders], h[receivers]], -1) @ first)
    sums = jax.ops.segment_sum(jnp.tanh(hidden @ second), receivers, NODES)
    logits = sums * (NODES / len(senders)) @ last
    return -jax.nn.log_softmax(logits)[jnp.arange(NODES), labels].mean()


def step(weights: Any, graph: Any) -> tuple[Any, jax.Array]:
    value, gradients = jax.value_and_grad(loss)(weights, *graph)
    return jax.tree.map(lambda w, g: w - 2 * g, weights, gradients), value


def device_memory() -> float:
    facts = jax.devices()[0].memory_stats() or {}
    return facts.get("bytes_limit", os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))


def scratch(fn: Callable[..., Any], edges: int) -> int:
    """Compiles `fn` for a graph that is never made."""
    ends = jax.ShapeDtypeStruct((edges,), np.int32)
    lowered = jax.jit(fn).lower(weights, (features, ends, ends, labels))
    return lowered.compile().memory_analysis().temp_size_in_bytes


rng = np.random.default_rng(0)
labels = np.arange(NODES, dtype=np.int32) % COMMUNITIES
features = np.float32(np.eye(WIDTH)[labels] + rng.standard_normal((NODES, WIDTH)))
shapes = (2 * WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH, COMMUNITIES)
weights = tuple(np.float32(rng.standard_normal(shape) / shape[0] ** 0.5) for shape in shapes)

memory = float(sys.argv[1]) * GIB if sys.argv[1:] else device_memory()
edges = int(1.2 * memory / (scratch(step, 2**20) / 2**20))
# By default a GPU chunks only what its own memory cannot hold, and a smaller size may be given.
accelerated = jaxgather.accelerate(step, chunk_bytes=memory / 32 if sys.argv[1:] else None)
plain_bytes, our_bytes = scratch(step, edges), scratch(accelerated, edges)
print(f"{edges:,} edges, and {memory / GIB:.2f} GiB of memory")
print(f"plain JAX would need {plain_bytes / GIB:.2f} GiB of scratch")
print(f"accelerated, it needs {our_bytes / GIB:.2f} GiB")
assert plain_bytes > memory > 4 * our_bytes

receivers = rng.integers(0, NODES, edges, np.int32)
senders = (receivers + rng.integers(0, NODES // COMMUNITIES, edges, np.int32) * COMMUNITIES) % NODES
graph = jax.device_put((features, senders, receivers, labels))
run, losses = jax.jit(accelerated), []
for _ in range(STEPS):
    start = time.perf_counter()
    weights, value = run(weights, graph)
    losses.append(float(value))
    print(f"loss {losses[-1]:.4f}   {time.perf_counter() - start:.1f} s")
assert losses[-1] < losses[0]
