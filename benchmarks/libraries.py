"""Unmodified code of public libraries under `accelerate`, also where it gains nothing.

The extra `libraries` installs them. Each is imported when its program runs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse
from jax.scipy.ndimage import map_coordinates

from benchmarks.workloads import F32, Workload, accelerated, gradient_of, ids, values

Function = Callable[..., Any]


def _graph(nodes: int, edges: int, width: int, has_edge_features: bool = False) -> Any:
    import jraph

    return jraph.GraphsTuple(
        nodes=values((nodes, width)),
        edges=values((edges, width)) if has_edge_features else None,
        senders=ids(nodes, (edges,)),
        receivers=ids(nodes, (edges,)),
        globals=None,
        n_node=jnp.array([nodes]),
        n_edge=jnp.array([edges]),
    )


def _attention_loss(p: Any, graph: Any) -> Any:
    """The README's example."""
    import jraph

    def score(sent: Any, received: Any, _: None) -> Any:
        return jax.nn.leaky_relu((sent * p["s"] + received * p["r"]).sum(-1, keepdims=True))

    layer = jraph.GAT(lambda nodes: (nodes @ p["w"]).reshape(-1, 4, 16), score)
    return jnp.tanh(layer(graph).nodes).sum()


def _graph_network(layers: Any, graph: Any) -> Any:
    import jraph

    def dense(weights: Any, activation: Function) -> Function:
        return lambda own, a, b, _: activation(jnp.concatenate([own, a, b], -1) @ weights)

    for edge, node in layers:
        graph = jraph.GraphNetwork(dense(edge, jax.nn.relu), dense(node / 4, jnp.tanh))(graph)
    return graph.nodes


def _convolution(weights: Any, graph: Any) -> Any:
    import jraph

    for w in weights:
        graph = jraph.GraphConvolution(lambda x, w=w: jnp.tanh(x @ w), add_self_edges=True)(graph)
    return graph.nodes


def _max_pooling(graph: Any) -> Any:
    import jraph

    def pooled(h: Any) -> Any:
        return jraph.segment_max_or_constant(h[graph.senders], graph.receivers, len(h))

    return gradient_of(pooled)(graph.nodes)


def _jraph(s: int) -> list[Workload]:
    def attention() -> tuple[Any, ...]:
        shapes = {"w": (64, 64), "s": (4, 16), "r": (4, 16)}
        return {k: values(x) / 4 for k, x in shapes.items()}, _graph(10_000 * s, 150_000 * s, 64)

    return [
        accelerated("jraph: graph attention", attention, jax.value_and_grad(_attention_loss)),
        accelerated(
            "jraph: GraphNetwork",
            lambda: (values((2, 2, 96, 32)) / 6, _graph(10_000 * s, 80_000 * s, 32, True)),
            gradient_of(_graph_network),
        ),
        accelerated(
            "jraph: max pooling", lambda: (_graph(20_000 * s, 200_000 * s, 64),), _max_pooling
        ),
        accelerated(
            "jraph: GCN of Cora's size",
            lambda: (
                [values((1433, 16)) / 20, values((16, 7))],
                _graph(2708, 10_556, 1433),
            ),
            gradient_of(_convolution),
        ),
    ]


def _equivariant_energy(x: Any, h: Any, w: Any, senders: Any, receivers: Any) -> Any:
    import e3nn_jax as e3nn

    apart = x[receivers] - x[senders]
    harmonics = e3nn.spherical_harmonics("0e+1o", apart, True)
    features = e3nn.IrrepsArray("16x0e+8x1o", h)[senders]
    messages = e3nn.tensor_product(features, harmonics, filter_ir_out=["0e", "1o"])
    messages *= e3nn.bessel(jnp.linalg.norm(apart, axis=-1), 8, 5.0) @ w
    return jnp.tanh(e3nn.scatter_sum(messages, dst=receivers, output_size=len(x)).array / 20).sum()


def _atoms(count: int) -> tuple[Any, ...]:
    senders = ids(count, (20 * count,))
    receivers = (senders + 1 + ids(count - 1, senders.shape)) % count
    return 2 * values((count, 3)), values((count, 40)), values((8, 48)), senders, receivers


def _lennard_jones(side: int) -> Workload:
    box = 1.1 * side

    @functools.cache
    def system() -> tuple[Any, Function]:
        from jax_md import energy, partition, space

        return energy.lennard_jones_neighbor_list(
            space.periodic(box)[0], box, dr_threshold=0.3, format=partition.Dense
        )

    def inputs() -> tuple[Any, ...]:
        x = (1.1 * _lattice(side).reshape(-1, 3) + values((side**3, 3)) / 12) % box
        return x, system()[0].allocate(x)

    forces = jax.grad(lambda x, near: system()[1](x, neighbor=near))
    work = accelerated("JAX MD: Lennard-Jones forces", inputs, forces)
    return dataclasses.replace(work, needs_values=True)


def _lattice(side: int) -> jax.Array:
    return jnp.moveaxis(jnp.indices((side,) * 3, F32), 0, -1)


def _particle_mesh(name: str, side: int) -> Workload:
    def run(mesh: Any, x: Any) -> Any:
        from jaxpm import painting

        return getattr(painting, name)(mesh, x)

    def inputs() -> tuple[Any, ...]:
        return values((side,) * 3), (_lattice(side) + 3 * values((side,) * 3 + (3,))) % side

    return accelerated(f"JaxPM: {name}", inputs, run)


def _matrix(kind: Any, size: int, per_row: int) -> Any:
    columns = jnp.sort(ids(size, (size, per_row))).ravel()
    parts = values(columns.shape), columns, jnp.arange(size + 1) * per_row
    matrix = sparse.BCSR(parts, shape=(size, size))
    return matrix if kind is sparse.BCSR else matrix.to_bcoo()


def _smoothing(b: Any, edges: Any) -> Any:
    senders, receivers = jnp.concatenate([edges, edges[::-1]], 1)
    diagonal = 1 + jnp.bincount(receivers, length=len(b))[:, None]

    def product(x: Any) -> Any:
        return diagonal * x - jax.ops.segment_sum(x[senders], receivers, len(x))

    return jax.scipy.sparse.linalg.cg(product, b, tol=0, maxiter=8)[0]


def _of_jax(s: int) -> list[Workload]:
    def volume() -> tuple[Any, ...]:
        grid = jnp.indices((96 * s, 96, 96), F32)
        return values(grid.shape[1:]), grid + 3 * jnp.sin(grid[::-1] / 17) + 0.3

    return [
        accelerated(
            "JAX: BCOO times a matrix",
            lambda: (_matrix(sparse.BCOO, 30_000 * s, 16), values((30_000 * s, 32))),
            gradient_of(lambda a, x: a @ x, 1),
        ),
        accelerated(
            "JAX: BCSR times a vector",
            lambda: (_matrix(sparse.BCSR, 200_000 * s, 20), values((200_000 * s,))),
            lambda a, x: a @ x,
        ),
        accelerated(
            "JAX: conjugate gradients",
            lambda: (values((20_000 * s, 32)), ids(20_000 * s, (2, 100_000 * s))),
            _smoothing,
        ),
        accelerated(
            "JAX: map_coordinates",
            volume,
            gradient_of(lambda image, at: map_coordinates(image, list(at), order=1)),
        ),
        accelerated(
            "JAX: bincount",
            lambda: (ids(10_000, (8_000_000 * s,)),),
            functools.partial(jnp.bincount, length=10_000),
        ),
    ]


def _cross_entropy(logits: Any, labels: Any) -> Any:
    import optax

    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _language_model(s: int) -> Workload:
    @functools.cache
    def model() -> Any:
        from flax import linen

        # The gradient of the keys' bias would be rounding noise, which cannot be compared.
        attention = linen.MultiHeadAttention(4, use_bias=False)
        layers = linen.Embed(4000, 256), attention, linen.LayerNorm()
        return linen.Sequential([*layers, linen.Dense(4000)])

    def inputs() -> tuple[Any, ...]:
        tokens = ids(4000, (8 * s, 129))
        return model().init(jax.random.key(0), tokens), tokens

    def loss(params: Any, tokens: Any) -> Any:
        return _cross_entropy(model().apply(params, tokens[:, :-1]), tokens[:, 1:])

    return accelerated("Flax: attention language model", inputs, jax.grad(loss))


def workloads(s: int) -> list[Workload]:
    root = np.cbrt(s)
    return [
        *_jraph(s),
        accelerated(
            "e3nn: forces of a NequIP layer",
            lambda: _atoms(2000 * s),
            jax.grad(_equivariant_energy, (0, 1)),
        ),
        _lennard_jones(round(22 * root)),
        *(_particle_mesh(name, round(80 * root)) for name in ("cic_read", "cic_paint")),
        *_of_jax(s),
        _language_model(s),
        accelerated(
            "Optax: cross-entropy",
            lambda: (values((8192 * s, 1000)), ids(1000, (8192 * s,))),
            jax.value_and_grad(_cross_entropy),
        ),
    ]
