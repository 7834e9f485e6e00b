"""Mixture-of-experts dispatch with a masked `take`, and combine with `gather_sum`."""

import jax
import jax.numpy as jnp

import jaxgather

TOKENS, WIDTH, EXPERTS, CHOICES, CAPACITY = 256, 32, 8, 2, 72


def route(x: jax.Array, router: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each token and choice: its gate, its expert and its place in that expert's queue."""
    gates, experts = jax.lax.top_k(jax.nn.softmax(x @ router), CHOICES)
    queues = jax.nn.one_hot(experts.ravel(), EXPERTS, dtype=int).cumsum(0) - 1
    places = jaxgather.take_along_axis(queues, experts.reshape(-1, 1))
    return gates, experts, places.reshape(experts.shape)


@jax.jit
def layer(x: jax.Array, router: jax.Array, weights: jax.Array) -> jax.Array:
    gates, experts, places = route(x, router)
    owners = jnp.full((EXPERTS, CAPACITY), -1).at[experts, places].set(jnp.arange(TOKENS)[:, None])
    dispatched = jaxgather.take(x, owners, axis=0, mask=owners >= 0)
    outputs = jnp.tanh(dispatched @ weights).reshape(-1, WIDTH)
    # A token that overflowed its expert's queue contributes nothing.
    return jaxgather.gather_sum(outputs, experts * CAPACITY + places, gates, mask=places < CAPACITY)


def dense_layer(x: jax.Array, router: jax.Array, weights: jax.Array) -> jax.Array:
    gates, experts, places = route(x, router)
    shares = (jax.nn.one_hot(experts, EXPERTS) * (gates * (places < CAPACITY))[..., None]).sum(1)
    return jnp.einsum("te,etw->tw", shares, jnp.tanh(x @ weights))


shapes = [(TOKENS, WIDTH), (WIDTH, EXPERTS), (EXPERTS, WIDTH, WIDTH)]
args = [jax.random.normal(jax.random.key(k), shape) / 3 for k, shape in enumerate(shapes)]
with jax.default_matmul_precision("highest"):
    error = jnp.abs(layer(*args) - dense_layer(*args)).max()
print(f"largest difference from running every expert on every token: {error:.1e}")
assert error < 1e-4
