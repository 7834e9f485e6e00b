"""Programs with work on each edge that no kernel can take, so that only chunks bound their memory.

Each is `fn(p, s, r)`, on the arguments of `spellings.py` and positions `x`.
"""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ops import segment_max

import jaxgather as jg
from tests import spellings
from tests.spellings import clipped_gradient, summed


def arguments(nodes, edges, width, seed=0):
    """No edge joins a node to itself, so only a made-up slot would have no length."""
    p, s, r = spellings.arguments(nodes, edges, width, seed)
    p["x"] = np.float32(np.random.default_rng(seed).standard_normal((nodes, 3)))
    return p, s, np.where(s == r, 0, r)


def hidden(p, s, r, h=None):
    h = p["h"] if h is None else h
    return jax.nn.silu(jnp.concatenate([h[s], h[r]], -1) @ p["wide"] + p["a"])


def messages(p, s, r, h=None):
    return jnp.tanh(hidden(p, s, r, h) @ p["w"])


def layer(p, s, r, h):
    return h + summed(p, messages(p, s, r, h), r) / 16


def basis(p, s, r):
    lengths = jnp.linalg.norm(p["x"][s] - p["x"][r], axis=-1, keepdims=True)
    return jnp.exp(-((lengths - jnp.linspace(0, 4, 8)) ** 2))


def convolved(p, s, r, layers=2):
    h, radial = p["h"], basis(p, s, r)
    for n in range(layers):
        h = jnp.tanh(summed(p, jnp.tanh(radial @ p["w"][n : n + 8]) @ p["v"] * h[s], r) / 8)
    return h


def forces(p, s, r):
    return jax.grad(lambda x: convolved(p | {"x": x}, s, r).sum())(p["x"])


def attended(p, s, r):
    scores = hidden(p, s, r) @ p["v"][:, :1]
    scores = jnp.exp(scores - lax.stop_gradient(segment_max(scores, r, len(p["h"])))[r])
    return summed(p, scores / summed(p, scores, r)[r] * messages(p, r, s), r)


def normalised(p, s, r):
    x = hidden(p, s, r)
    return summed(p, jnp.tanh((x - x.mean(0)) / x.std(0) @ p["w"]), r)


def neighbours(p, s, _):
    near = s[: len(s) // len(p["h"]) * len(p["h"])].reshape(len(p["h"]), -1)
    return jnp.tanh(jax.nn.gelu(p["h"][near] - p["g"][:, None]) @ p["w"])


def flat_neighbours(p, s, _):
    count = len(s) // len(p["h"])
    rows = p["h"][s[: count * len(p["h"])]] * jnp.repeat(p["g"], count, 0)
    return jnp.tanh(rows @ p["w"]).reshape(len(p["h"]), count, -1).mean(1)


def batched(graphs):
    def fn(p, s, r):
        s, r = (x[: len(x) // graphs * graphs].reshape(graphs, -1) for x in (s, r))
        h = p["h"][:8] * jnp.linspace(1, 2, graphs)[:, None, None]
        return jax.vmap(lambda h, s, r: layer(p | {"h": h}, s % 8, r % 8, h))(h, s, r)

    return fn


def scanned(step):
    def fn(p, s, r):
        def one(h, w):
            return step(lambda h, w: layer(p | {"w": w}, s, r, h))(h, w), None

        return lax.scan(one, p["h"], jnp.stack([p["w"], p["v"], p["w"].T]))[0]

    return fn


def dropped_out(p, s, r, key=None):
    x = hidden(p, s, r)
    kept = jax.random.bernoulli(jax.random.key(3) if key is None else key, 0.7, x.shape)
    return summed(p, jnp.tanh(x * kept @ p["w"]), r)


def nested_scans(p, s, r):
    return lax.scan(lambda h, _: (ALL["scan"](p | {"h": h}, s, r) / 2, None), p["h"], length=2)[0]


def forces_of_scan(p, s, r):
    return jax.grad(lambda h: (ALL["scan"](p | {"h": h}, s, r) ** 2).mean())(p["h"])


def outer_products(p, s, r):
    x, y, z = jnp.unstack(p["x"][s] - p["x"][r], axis=1)
    harmonics = jnp.stack([x * y, y * z, x * x - y * y], -1)
    rows = jnp.einsum("ei,ej->eij", harmonics, p["h"][s, :16]).reshape(len(s), -1)
    return summed(p, jnp.tanh(jnp.tile(rows, (1, 2))), r)


def clipped(p, s, r):
    x = clipped_gradient(messages(p, s, r))
    return summed(p, x * summed(p, x, r)[s], r) / 16


# These need no memory for a row on each edge.
BOUNDED = {
    "mlp": lambda p, s, r: summed(p, messages(p, s, r), r),
    "gates": lambda p, s, r: summed(p, jax.nn.sigmoid(p["g"][s] + p["g"][r]) * p["h"][s], r),
    "two layers": lambda p, s, r: layer(p, s, r, layer(p, s, r, p["h"])),
    "radial filters": convolved,
    "forces": forces,
    "softmax": attended,
    "statistics": normalised,
    "loss on each edge": lambda p, s, r: jnp.mean((messages(p, s, r) @ p["b"] - p["e"][:, 0]) ** 2),
    "scores returned": lambda p, s, r: messages(p, s, r) @ p["b"],
    "neighbour lists": lambda p, s, r: neighbours(p, s, r).sum(1),
    "maximum of neighbours": lambda p, s, r: neighbours(p, s, r).max(1),
    "flat neighbour lists": flat_neighbours,
    "few graphs": batched(2),
    "many graphs": batched(67),
    "scan": scanned(lambda f: f),
    "nested scans": nested_scans,
    "forces of a scan": forces_of_scan,
    "scan of remat": scanned(jax.checkpoint),
    "remat of a layer": lambda p, s, r: jax.checkpoint(layer)(p, s, r, layer(p, s, r, p["h"])),
    "remat of the messages": lambda p, s, r: summed(p, jax.checkpoint(messages)(p, s, r), r),
    "dropout": dropped_out,
    "positions": lambda p, s, r: summed(
        p, messages(p, s, r) * jnp.sin(jnp.arange(len(s)) % 7.0)[:, None], r
    ),
    "outer products": outer_products,
    "padded edges": lambda p, s, r: summed(
        p, jnp.where(p["e"] > -1, messages(p, s, r), 0), jnp.where(s % 5 == 0, len(p["h"]), r)
    ),
    "custom gradient": clipped,
}


def with_edge_state(p, s, r, layers=4):
    h, state = p["h"], p["e"] * p["a"]
    for _ in range(layers):
        state += jnp.tanh(jax.nn.relu(state @ p["v"] + h[s] - h[r]) @ p["w"])
        h = jnp.tanh(h + summed(p, state, r) / 64)
    return h


# These store some rows, since they return them, compare them or mix them.
ALL = BOUNDED | {
    "rows returned": messages,
    "segment_max": lambda p, s, r: jnp.tanh(segment_max(messages(p, s, r), r, len(p["h"]))),
    "maximum of all": lambda p, s, r: messages(p, s, r).max(0),
    "cumsum": lambda p, s, r: summed(p, jnp.tanh(messages(p, s, r).cumsum(0) / 99 @ p["v"]), r),
    "reversed": lambda p, s, r: summed(p, jnp.tanh(hidden(p, s, r)[::-1] * messages(p, s, r)), r),
    "edge state": with_edge_state,
}


def drawn(seed):
    """A random program of the same kind, in which any step may read any value before it."""

    def fn(p, s, r):
        draw = random.Random(seed)
        edges, nodes, count = [p["h"][s] * p["e"], p["g"][r]], [p["h"], p["g"]], len(p["h"])

        def pick(pool):
            return pool[-1] if draw.random() < 0.5 else draw.choice(pool)

        def softmax(x, ends):
            x = jnp.exp(x - segment_max(x, ends, count)[ends])
            return x / summed(p, x, ends)[ends]

        on_edges = [
            lambda x, y, h, ends: jnp.tanh(x @ p["w"] + y),
            lambda x, y, h, ends: jax.nn.gelu(jnp.concatenate([x, h[ends]], 1) @ p["wide"]),
            lambda x, y, h, ends: x * jax.nn.sigmoid(jnp.take(h, ends, 0) - y),
            lambda x, y, h, ends: y * softmax(x @ p["v"][:, :1], ends),
            lambda x, y, h, ends: jnp.sin(x - y.mean(0)),
            lambda x, y, h, ends: jax.nn.standardize(x + y, epsilon=1),
            lambda x, y, h, ends: jnp.maximum(x * y + p["a"], h[ends]),
            lambda x, y, h, ends: jnp.cos(x) + jnp.roll(y, 1, 0),
            lambda x, y, h, ends: jax.checkpoint(lambda x: jnp.tanh(x @ p["v"]))(x) * y,
            lambda x, y, h, ends: x * jax.random.uniform(jax.random.key(seed), y.shape),
            lambda x, y, h, ends: jnp.tanh(x.reshape(-1, 4) @ p["w"][:4, :4]).reshape(y.shape),
        ]
        to_nodes = [
            lambda x, y, h, ends: jnp.tanh(summed(p, x * y, ends) / 8),
            lambda x, y, h, ends: jnp.asarray(h).at[ends].add(x / 8).at[s].add(y / 8),
            lambda x, y, h, ends: jg.segment_sum(x * h[s], ends, count) / 8,
            lambda x, y, h, ends: jnp.asarray(h).at[ends].max(x + y * p["b"]),
            lambda x, y, h, ends: h @ jnp.tanh(x.T @ y / len(s)),
        ]
        for _ in range(draw.randint(2, 7)):
            pool, steps = draw.choice([(edges, on_edges), (edges, on_edges), (nodes, to_nodes)])
            step = draw.choice(steps)
            step = jax.jit(step) if draw.random() < 0.2 else step
            pool.append(step(pick(edges), pick(edges), pick(nodes), draw.choice([s, r])))
        last = summed(p, edges[-1], r) / 8 + nodes[-1]
        return last if draw.random() < 0.7 else edges[-1] + last[s]

    return fn


def check(seed):
    """Compares it in chunks with plain JAX."""
    draw = random.Random(seed)
    args = arguments(draw.randint(8, 20), draw.randint(30, 200), 16, seed)
    chunked = functools.partial(jg.accelerate, chunk_bytes=draw.choice([300, 1000, 3000]))
    name = draw.choice(list(spellings.USES))
    ours, plain = (jax.jit(spellings.USES[name](x, drawn(seed))) for x in (chunked, lambda f: f))
    try:
        spellings.assert_close(ours(*args), plain(*args))
    except AssertionError as error:
        error.add_note(f"The seed is {seed}, with {name}.")
        raise
    return ours, args
