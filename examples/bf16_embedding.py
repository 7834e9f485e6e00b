"""Trains a bfloat16 embedding on skewed tokens, and measures both gradients against float64.

Summed in bfloat16, a frequent token's gradient stops growing once each new term is below its last
bit. jaxgather sums in float32 and rounds once.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxgather

rng = np.random.default_rng(0)
tokens = ((rng.zipf(1.2, 20_000) - 1) % 1000).astype(np.int32)
targets = rng.normal(size=(1000, 32)).astype(np.float32)[tokens]
counts = np.maximum(np.bincount(tokens, minlength=1000), 1)[:, None]


def train(take: Callable[..., jax.Array]) -> tuple[float, float]:
    def loss(table: jax.Array) -> jax.Array:
        return ((take(table, tokens, axis=0).astype(np.float32) - targets) ** 2).sum() / 2

    value_and_grad = jax.jit(jax.value_and_grad(loss))
    table = jnp.zeros((1000, 32), jnp.bfloat16)
    exact = np.zeros(table.shape)
    np.add.at(exact, tokens, -targets.astype(np.float64))
    error = np.linalg.norm(np.float64(value_and_grad(table)[1]) - exact) / np.linalg.norm(exact)
    for _ in range(8):
        table -= (value_and_grad(table)[1] / counts / 2).astype(table.dtype)
    return error, float(value_and_grad(table)[0]) / len(tokens)


results = {"jnp.take": train(jnp.take), "jaxgather.take": train(jaxgather.take)}
for name, (error, final) in results.items():
    print(f"{name:15} gradient error against float64 {error:7.2%}   loss after 8 steps {final:.5f}")
assert results["jaxgather.take"][0] < 0.01
