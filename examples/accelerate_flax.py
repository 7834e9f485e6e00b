"""Trains a small Flax language model with and without `jaxgather.accelerate`.

Needs `pip install flax optax`. The model has a large table of hashed word pairs, so its gathers
matter; where matrix products dominate, the two step times are the same.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgather

WORDS, PAIRS = 128, 200_003


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        pairs = (tokens * 7919 + jnp.roll(tokens, 1, axis=1) * 104_729) % PAIRS
        hidden = nn.Embed(WORDS, 64)(tokens) + nn.Embed(PAIRS, 64)(pairs)
        return nn.Dense(WORDS)(nn.gelu(nn.LayerNorm()(hidden)))


model, optimiser = Model(), optax.sgd(0.5)


def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
    def loss(params: Any) -> jax.Array:
        logits = model.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    params, moments = state
    value, gradient = jax.value_and_grad(loss)(params)
    updates, moments = optimiser.update(gradient, moments)
    return (optax.apply_updates(params, updates), moments), value


def train(name: str, step: Callable[..., Any]) -> float:
    rng, times = np.random.default_rng(0), []
    params = model.init(jax.random.key(0), jnp.zeros((1, 2), int))
    state = params, optimiser.init(params)
    for _ in range(20):
        tokens = rng.zipf(2.0, (32, 129)).cumsum(1) % WORDS
        start = time.perf_counter()
        state, value = jax.block_until_ready(step(state, tokens))
        times.append(time.perf_counter() - start)
    print(f"{name:12} loss {value:.4f}   {1e3 * statistics.median(times):.1f} ms a step")
    return float(value)


plain = train("plain JAX", jax.jit(step, donate_argnums=0))
accelerated = train("accelerated", jax.jit(jaxgather.accelerate(step), donate_argnums=0))
assert abs(plain - accelerated) < 1e-2
