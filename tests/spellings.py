"""Programs as users write them, none of which need store a row for each edge.

Each is `fn(p, s, r)`: `p` holds the floats, and `s` and `r` are senders and receivers.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.ops import segment_max, segment_min, segment_sum
from numpy.testing import assert_allclose

BAG = 8


def arguments(nodes, edges, width, seed=0):
    """Some rows are read by no edge."""
    rng = np.random.default_rng(seed)
    shapes = {
        **dict.fromkeys(("h", "g"), (nodes, width)),
        **dict.fromkeys(("w", "v"), (width, width)),
        **dict.fromkeys(("a", "b"), (width,)),
        **{"wide": (2 * width, width), "e": (edges, 1)},
    }
    floats = {k: np.float32(rng.standard_normal(shape)) for k, shape in shapes.items()}
    floats |= {k: floats[k] / np.float32(width**0.5) for k in ("w", "v", "wide")}
    return floats, *rng.integers(3, nodes - 3, (2, edges), np.int32)


def assert_close(got, expected, tolerance=1e-4):
    def compare(a, b):
        a, b = np.float64(a), np.float64(b)
        assert_allclose(a, b, atol=tolerance * np.abs(b[np.isfinite(b)]).max(initial=1))

    jax.tree.map(compare, got, expected)


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


def summed(p, rows, r):
    return segment_sum(rows, r, len(p["h"]))


def in_heads(x):
    return x.reshape(*x.shape[:-1], 2, -1)


def in_bags(i):
    return i.reshape(-1, BAG)


def attention(p, s, r, logits):
    scores = jnp.exp(jax.nn.leaky_relu(logits) / 8)
    return summed(p, in_heads(p["h"])[s] * (scores / summed(p, scores, r)[r])[..., None], r)


def mlp(p, x):
    return jax.nn.gelu(jnp.tanh(x @ p["w"] + p["a"]) @ p["v"] + p["b"])


HOISTED = {
    "tanh": lambda p, s, r: summed(p, jnp.tanh(p["h"][s]), r),
    "relu": lambda p, s, r: summed(p, jax.nn.relu(p["h"][s] @ p["w"]) * p["e"], r),
    "softplus": lambda p, s, r: summed(p, jax.nn.softplus(jnp.take(p["h"], s, 0)), r),
    "matrix": lambda p, s, r: summed(p, p["h"][s] @ p["w"] + p["a"], r),
    "mlp": lambda p, s, r: summed(p, jax.jit(mlp)(p, p["h"][s]), r),
    "mapped mlp": lambda p, s, r: summed(
        p, jax.vmap(lambda k: mlp(p, jnp.asarray(p["h"])[k]))(s), r
    ),
    "normalised": lambda p, s, r: summed(
        p, p["h"][s] / jnp.linalg.norm(p["h"][s], axis=1, keepdims=True), r
    ),
    "layer norm": lambda p, s, r: summed(p, jax.nn.standardize(p["h"][s]) * p["a"] + p["b"], r),
    "two tables": lambda p, s, r: summed(p, jax.nn.sigmoid(p["g"][s]) * p["e"] * p["h"][s], r),
    "receiver's gate": lambda p, s, r: (
        jnp.asarray(p["g"]).at[r].add(jax.nn.sigmoid(p["g"][r]) * p["h"][s] * p["e"])
    ),
    "behind the sum": lambda p, s, r: summed(p, (p["h"][s] * p["e"]) @ p["w"], r),
    "bags": lambda p, s, r: jnp.tanh(p["h"][in_bags(s)] @ p["w"]).mean(1),
    "bilinear": lambda p, s, r: jnp.einsum("ed,dk,ek->e", p["h"][s], p["w"], p["g"][r]),
    "cosine": lambda p, s, r: (
        lambda x, y: (x * y).sum(-1) / jnp.linalg.norm(x, axis=1) / jnp.linalg.norm(y, axis=1)
    )(p["h"][s], p["g"][r]),
    "scores of heads": lambda p, s, r: attention(
        p, s, r, (in_heads(p["h"][s] * p["a"]) + in_heads(p["h"][r] * p["b"])).sum(-1)
    ),
    "scores of a concatenation": lambda p, s, r: attention(
        p,
        s,
        r,
        (jnp.concatenate([in_heads(p["h"])[s], in_heads(p["h"])[r]], -1) * p["w"][:2]).sum(-1),
    ),
    "blocks": lambda p, s, r: attention(
        p, s, r, jnp.concatenate([p["h"][s], p["g"][r]], -1) @ p["wide"][:, :2]
    ),
    "mapped graphs": lambda p, s, r: jax.vmap(
        lambda h, s, r: summed(p, jnp.tanh(h[s] @ p["w"]), r)
    )(jnp.stack([p["h"], p["g"]]), s.reshape(2, -1), r.reshape(2, -1)),
}

FUSED = {
    "segment_max": lambda p, s, r: jnp.tanh(segment_max(p["h"][s], r, len(p["h"]))),
    "segment_min": lambda p, s, r: jnp.tanh(segment_min(jnp.take(p["h"], s, 0), r, len(p["h"]))),
    "minimum as a maximum": lambda p, s, r: jnp.tanh(-segment_max(-p["h"][s], r, len(p["h"]))),
    "columns": lambda p, s, r: jnp.zeros_like(p["h"].T).at[:, r].add(p["h"].T[:, s] * p["e"].T),
    "at max": lambda p, s, r: jnp.asarray(p["g"]).at[r].max(p["h"][s]),
    "at min": lambda p, s, r: jnp.asarray(p["g"]).at[r].min(p["h"][s], mode="clip"),
    "max of a layer": lambda p, s, r: jnp.tanh(
        segment_max(jax.nn.relu(p["h"][s] @ p["w"]), r, len(p["h"]))
    ),
    "masked segment_max": lambda p, s, r: jnp.tanh(
        segment_max(jnp.where(p["e"] > 0, p["h"][s], -jnp.inf), r, len(p["h"]))
    ),
    "max of a bag": lambda p, s, r: p["h"][in_bags(s)].max(1),
    "min of a padded bag": lambda p, s, r: jnp.where(
        in_bags(r)[..., None] % 3 > 0, jnp.take(p["h"], in_bags(s), 0), 1.0
    ).min(1),
    "subtract": lambda p, s, r: jnp.asarray(p["g"]).at[r].subtract(p["h"][s] * p["e"]),
    "weighted score": lambda p, s, r: (p["h"][s] * p["e"] * p["g"][r]).sum(-1),
    "diagonal score": lambda p, s, r: (p["h"][s] * p["g"][r] * p["a"]).sum(-1),
    "two readers": lambda p, s, r: (
        lambda rows: summed(p, rows * p["e"], r) * summed(p, rows, r[::-1])
    )(p["h"][s]),
    "mean": lambda p, s, r: (
        lambda rows: summed(p, rows, r) / jnp.maximum(summed(p, jnp.ones_like(rows), r), 1)
    )(p["h"][s]),
}

ALL = HOISTED | FUSED


def with_gradients(fn):
    def run(p, *indices):
        result, backward = jax.vjp(lambda p: fn(p, *indices), p)
        scales = (jnp.arange(result.size).reshape(result.shape) % 3 - 1).astype(result.dtype)
        return result, backward(scales)

    return run


# How each is put around a program, given `accelerate` or a function that does nothing.
USES = {
    "values": lambda change, fn: change(fn),
    "grad inside": lambda change, fn: change(with_gradients(fn)),
    "grad outside": lambda change, fn: with_gradients(change(fn)),
}
