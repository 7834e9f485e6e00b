"""Deep models, for the time that tracing and lowering take. Nothing is compiled or run."""

import gc
import itertools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ops import segment_max, segment_sum

import jaxgather as jg
from benchmarks.runs import Row

Loss = Callable[..., jax.Array]


class Model(NamedTuple):
    loss: Loss  # of the parameters, and then the data
    args: tuple[Any, ...]  # only their types


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.int32)


def transformer(layers: int) -> Model:
    """With rotary positions that are looked up, and two experts out of eight for each token."""
    batch, length, width, heads, experts = 8, 1024, 512, 8, 8

    def rotated(x: jax.Array, angles: jax.Array, positions: jax.Array) -> jax.Array:
        cos, sin = (f(angles)[positions][:, :, None] for f in (jnp.cos, jnp.sin))
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    def attended(w: Any, x: jax.Array, angles: jax.Array, positions: jax.Array) -> jax.Array:
        q, k, v = ((x @ w[name]).reshape(batch, length, heads, -1) for name in "qkv")
        q, k = (rotated(y, angles, positions) for y in (q, k))
        scores = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8)
        return jnp.einsum("bhqk,bkhd->bqhd", scores, v).reshape(x.shape) @ w["o"]

    def mixed(w: Any, x: jax.Array) -> jax.Array:
        gates, chosen = lax.top_k(jax.nn.softmax(x @ w["router"]), 2)
        order = jnp.argsort(chosen.ravel())
        groups = x[order // 2].reshape(experts, -1, width)
        rows = (jax.nn.gelu(groups @ w["up"]) @ w["down"]).reshape(-1, width)
        return segment_sum(rows * gates.ravel()[order][:, None], order // 2, len(x))

    def loss(p: Any, angles: jax.Array, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        x = p["embedding"][tokens]
        for w in p["layers"]:
            x += attended(w, jax.nn.standardize(x), angles, positions)
            x += mixed(w, jax.nn.standardize(x).reshape(-1, width)).reshape(x.shape)
        scores = jax.nn.log_softmax(x @ p["embedding"].T)
        return -jnp.take_along_axis(scores, tokens[..., None], -1).mean()

    layer = dict.fromkeys("qkvo", floats(width, width)) | {"router": floats(width, experts)}
    layer |= {"up": floats(experts, width, 2 * width), "down": floats(experts, 2 * width, width)}
    p = {"embedding": floats(8000, width), "layers": [layer] * layers}
    return Model(loss, (p, floats(length, width // heads // 2), *[integers(batch, length)] * 2))


def graph_network(layers: int) -> Model:
    """With an MLP and a softmax on each edge."""
    nodes, edges, width = 10_000, 200_000, 64

    def loss(p: Any, h: jax.Array, s: jax.Array, r: jax.Array) -> jax.Array:
        for w in p:
            hidden = jax.nn.silu(jnp.concatenate([h[s], h[r]], -1) @ w["in"])
            scores = hidden @ w["score"]
            scores = jnp.exp(scores - lax.stop_gradient(segment_max(scores, r, nodes))[r])
            messages = scores / segment_sum(scores, r, nodes)[r] * (hidden @ w["out"])
            h = jax.nn.standardize(h + segment_sum(messages, r, nodes))
        return (h**3).mean()

    layer = {"in": floats(2 * width, width), "score": floats(width, 1), "out": floats(width, width)}
    return Model(loss, ([layer] * layers, floats(nodes, width), *[integers(edges)] * 2))


def typed_edges(types: int) -> Model:
    """One layer of a graph with several types of edge, each with a count of its own."""
    nodes, width = 10_000, 64

    def loss(p: Any, edges: Any) -> jax.Array:
        h = total = p["h"]
        for w, (s, r) in zip(p["types"], edges, strict=True):
            total += segment_sum(jnp.tanh(h[s] @ w + h[r]), r, nodes)
        return (total**2).mean()

    p = {"h": floats(nodes, width), "types": [floats(width, width)] * types}
    return Model(loss, (p, [[integers(150_000 + 1009 * n)] * 2 for n in range(types)]))


def particle_mesh(steps: int) -> Model:
    """Steps in a Python loop, each of which deposits particles on a mesh and reads it back."""
    side, offsets = 64, np.array(list(itertools.product((0, 1), repeat=3)))

    def loss(x: jax.Array) -> jax.Array:
        for _ in range(steps):
            corners = jnp.floor(x)[:, None] + offsets
            weights = (1 - jnp.abs(x[:, None] - corners)).prod(-1)
            cells = jnp.unstack(corners.astype(int) % side, axis=-1)
            density = jnp.zeros((side,) * 3).at[cells].add(weights)
            x += (jnp.tanh(density)[cells] * weights).sum(-1)[:, None] / 100
        return (x**2).mean()

    return Model(loss, (floats(side**3, 3),))


MODELS: dict[str, Callable[[int], Model]] = {
    "transformer": transformer,
    "graph network": graph_network,
    "types of edge": typed_edges,
    "particle-mesh steps": particle_mesh,
}
# How each is put around a loss, given `accelerate` or a function that does nothing.
USES: dict[str, Callable[..., Loss]] = {
    "grad inside": lambda change, loss: change(jax.grad(loss)),
    "grad outside": lambda change, loss: jax.grad(change(loss)),
}
DEPTHS = 24, 48
ROUNDS = 2


class Case(NamedTuple):
    model: str
    depth: int
    use: str

    @property
    def name(self) -> str:
        return f"{self.model} ({self.depth}), {self.use}"

    def measure(self) -> Row:
        """The least time of each side, from empty caches."""
        changes = {"jax": lambda loss: loss, "ours": jg.accelerate}
        seconds = dict.fromkeys(changes, math.inf)
        for _, (side, change) in itertools.product(range(ROUNDS), changes.items()):
            loss, args = MODELS[self.model](self.depth)
            jax.clear_caches()
            gc.collect()
            start = time.perf_counter()
            jax.jit(USES[self.use](change, loss)).lower(*args)
            seconds[side] = min(seconds[side], time.perf_counter() - start)
        return {"name": self.name, "seconds": seconds}


CASES = [Case(*each) for each in itertools.product(MODELS, DEPTHS, USES)]
