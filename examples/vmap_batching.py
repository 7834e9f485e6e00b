"""However `vmap` is nested, the result is one native call, and shared inputs are not copied."""

import jax
import jax.numpy as jnp

import jaxgather


def lookup(table: jax.Array, ids: jax.Array) -> jax.Array:
    return jaxgather.take(table, ids, axis=0)


tables = jax.random.normal(jax.random.key(0), (3, 100, 16))  # an ensemble of three
sentences = jax.random.randint(jax.random.key(1), (8, 20), 0, 100)

every_pair = jax.vmap(jax.vmap(lookup, in_axes=(None, 0)), in_axes=(0, None))
result = jax.jit(every_pair)(tables, sentences)

print(jaxgather.explain(every_pair, tables, sentences))
print("shape", result.shape, "equal:", equal := bool(jnp.all(result == tables[:, sentences])))
assert equal
