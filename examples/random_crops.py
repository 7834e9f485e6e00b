"""Random shifts of a batch of images, read from a padding that is never made."""

import jax
import jax.numpy as jnp

import jaxgather

PAD = 4


@jax.jit
@jax.vmap
def shift(image: jax.Array, start: jax.Array) -> jax.Array:
    return jaxgather.gather_windows(image, start, image.shape, mode="edge")


@jax.vmap
def shift_by_padding(image: jax.Array, start: jax.Array) -> jax.Array:
    padded = jnp.pad(image, ((PAD, PAD), (PAD, PAD), (0, 0)), mode="edge")
    return jax.lax.dynamic_slice(padded, (*(start + PAD), 0), image.shape)


images = jax.random.bits(jax.random.key(0), (64, 84, 84, 3), jnp.uint8)
starts = jax.random.randint(jax.random.key(1), (64, 2), -PAD, PAD + 1)

print(jaxgather.explain(shift, images, starts))
print("equal:", equal := bool(jnp.all(shift(images, starts) == shift_by_padding(images, starts))))
assert equal
