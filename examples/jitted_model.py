"""A bag-of-words classifier under `jax.jit`, with padded sentences, and what runs inside it."""

import jax
import jax.numpy as jnp

import jaxgather


def loss(params: dict[str, jax.Array], tokens: jax.Array, labels: jax.Array) -> jax.Array:
    is_word = tokens >= 0  # -1 pads a sentence; a masked slot is never read, and gives zeros
    words = jaxgather.take(params["embedding"], tokens, axis=0, mask=is_word)
    logits = words.sum(1) / is_word.sum(1, keepdims=True) @ params["output"]
    return -jaxgather.take_along_axis(jax.nn.log_softmax(logits), labels[:, None]).mean()


@jax.jit
def step(
    params: dict[str, jax.Array], tokens: jax.Array, labels: jax.Array
) -> tuple[dict[str, jax.Array], jax.Array]:
    value, gradient = jax.value_and_grad(loss)(params, tokens, labels)
    return jax.tree.map(lambda p, g: p - 5 * g, params, gradient), value


keys = jax.random.split(jax.random.key(0), 3)
params = {"embedding": jax.random.normal(keys[0], (1000, 32)), "output": jnp.zeros((32, 4))}
lengths = jax.random.randint(keys[1], (128, 1), 1, 13)
tokens = jnp.where(jnp.arange(12) < lengths, jax.random.randint(keys[2], (128, 12), 0, 1000), -1)
labels = tokens[:, 0] % 4

print(jaxgather.explain(step, params, tokens, labels), end="\n\n")
losses = []
for _ in range(60):
    params, value = step(params, tokens, labels)
    losses.append(float(value))
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
assert losses[-1] < losses[0] / 2
