"""What is timed: each workload in jaxgather, in plain JAX and, where it can say it, in PyTorch."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxgather as jg

try:
    import torch
except ImportError:
    torch = None

F32, BF16, U8 = jnp.float32, jnp.bfloat16, jnp.uint8
Shape = tuple[int, ...]

_seeds = itertools.count()


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    inputs: Callable[[], tuple[jax.Array, ...]]
    ours: Callable[..., Any]  # also takes `implementation`, unless it is a program
    plain: tuple[Callable[..., Any], ...]  # the fastest spelling counts
    pytorch: Callable[..., Any] | None = None
    # In place of that: takes the tensors, does any set-up, and returns the call to time.
    pytorch_setup: Callable[..., Callable[[], Any]] | None = dataclasses.field(
        default=None, kw_only=True
    )
    # Other forms of ours that are timed too, by name.
    rivals: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict, kw_only=True)
    gradient_by: tuple[int, ...] = ()  # time the gradient by these inputs, not the value
    is_program: bool = False  # it is timed as it is, and its temporary memory is reported
    carries: bool = False  # its first argument is donated, and its result is the next call's
    is_eager: bool = False  # it is called with no `jit` around it
    x64: bool = False  # its floats and indices have 64 bits
    is_deterministic: bool = False  # every contender must give the same bits on each run of a GPU
    needs_values: bool = False  # the shapes of its inputs depend on their values


def accelerated(name: str, inputs: Callable[[], Any], plain: Callable[..., Any]) -> Workload:
    return Workload(name, inputs, jg.accelerate(plain), (plain,), is_program=True)


def _key() -> jax.Array:
    return jax.random.key(next(_seeds), impl="rbg")


def values(shape: Shape, dtype: Any = F32) -> jax.Array:
    return _values(_key(), shape, dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _values(key: jax.Array, shape: Shape, dtype: Any) -> jax.Array:
    bits = jax.random.bits(key, shape, U8)
    return bits if dtype == U8 else (bits / 128 - 1).astype(dtype)


def sorted_receivers(nodes: int, count: int, skew: float = 1.6) -> jax.Array:
    """With a long tail of degrees."""
    ranks = (nodes * (ids(2**20, (count,)) / 2**20) ** skew).astype(int)
    return jnp.sort(ids(nodes, (nodes,), "permutation")[ranks])


def gradient_of(fn: Callable[..., Any], by: int | tuple[int, ...] = 0) -> Callable[..., Any]:
    return jax.grad(lambda *args: (fn(*args).astype(F32) ** 2).sum(), by)


def ids(bound: int, shape: Shape, spread: str = "uniform") -> jax.Array:
    if spread == "permutation":
        return jax.random.permutation(_key(), bound)[: shape[0]]
    return _ids(_key(), bound, shape, spread)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _ids(key: jax.Array, bound: int, shape: Shape, spread: str) -> jax.Array:
    uniform = (jax.random.bits(key, shape) % jnp.uint32(bound)).astype(jnp.int32)
    if spread == "skewed":  # close to Zipf's law with exponent 1.2; the far tail wraps around
        rank = jax.random.uniform(jax.random.fold_in(key, 1), shape) ** -5.0 - 1
        return jnp.where(rank < bound, rank.astype(jnp.int32), uniform)
    if spread == "local":  # as on a mesh that is numbered in order
        return (jnp.arange(shape[0]) * (bound // shape[0]) + uniform % 5000) % bound
    if spread == "a third outside":
        return uniform + bound // 3
    return {"uniform": uniform, "sorted": jnp.sort(uniform), "equal": uniform * 0 + 7}[spread]


def _rows_as_words(x: jax.Array, i: jax.Array) -> jax.Array:
    words = lax.bitcast_convert_type(x.reshape(len(x), -1, 4 // x.dtype.itemsize), jnp.uint32)
    return lax.bitcast_convert_type(words[i], x.dtype).reshape(len(i), -1)


def take(
    name: str, shape: Shape, count: int, dtype: Any = F32, axis: int = 0, spread: str = "uniform"
) -> Workload:
    narrow_rows = dtype != F32 and axis == 0 and shape[-1] % 4 == 0
    return Workload(
        name,
        lambda: (values(shape, dtype), ids(shape[axis], (count,), spread)),
        functools.partial(jg.take, axis=axis),
        (functools.partial(jnp.take, axis=axis), *[_rows_as_words] * narrow_rows),
        None if "outside" in spread else lambda x, i: torch.index_select(x, axis, i),
    )


def along(
    name: str, shape: Shape, index_shape: Shape, dtype: Any = F32, axis: int = -1
) -> Workload:
    full = list(shape)
    full[axis] = index_shape[axis]
    return Workload(
        name,
        lambda: (values(shape, dtype), ids(shape[axis], index_shape)),
        functools.partial(jg.take_along_axis, axis=axis),
        (functools.partial(jnp.take_along_axis, axis=axis),),
        lambda x, i: torch.gather(x, axis, i.expand(full)),
    )


def windows(
    name: str, shape: Shape, window: Shape, count: int, indexed: int, dtype: Any = F32
) -> Workload:
    numbers = lax.GatherDimensionNumbers(tuple(range(1, len(shape) + 1)), (), tuple(range(indexed)))
    options = {"dimension_numbers": numbers, "slice_sizes": window, "mode": "clip"}
    return Workload(
        name,
        lambda: (values(shape, dtype), ids(min(shape[:indexed]) - max(window), (count, indexed))),
        functools.partial(jg.gather, **options),
        (functools.partial(lax.gather, **options),),
    )


def bags(name: str, shape: Shape, count: int, size: int, dtype: Any = F32) -> Workload:
    return Workload(
        name,
        lambda: (values(shape, dtype), ids(shape[0], (count, size)), values((count, size), dtype)),
        jg.gather_sum,
        (
            lambda t, i, w: (t[i] * w[..., None]).sum(-2),
            lambda t, i, w: jnp.einsum("bk,bkd->bd", w, t[i]),
        ),
        lambda t, i, w: torch.nn.functional.embedding_bag(i, t, per_sample_weights=w, mode="sum"),
    )


def gradient(work: Workload, by: tuple[int, ...] = (0,)) -> Workload:
    plain = tuple(f for f in work.plain if f is not _rows_as_words)
    return dataclasses.replace(work, plain=plain, gradient_by=by)


def _slices(x: jax.Array, starts: jax.Array, window: Shape) -> jax.Array:
    return jax.vmap(lambda start: lax.dynamic_slice(x, tuple(start), window))(starts)


def _crops(images: jax.Array, starts: jax.Array) -> jax.Array:
    padded = jnp.pad(images, ((0, 0), (4, 4), (4, 4), (0, 0)), mode="edge")
    return jax.vmap(lambda x, s: lax.dynamic_slice(x, (*s, 0), images.shape[1:]))(padded, starts)


def _forms(s: int, t: int) -> list[Workload]:
    def by_key(name: str, inputs: Callable[[], Any]) -> Workload:
        def plain(x: Any, *key: Any) -> Any:
            return x[key]

        return Workload(name, inputs, lambda x, *key, **k: jg.index(x, key, **k), (plain,), plain)

    return [
        Workload(
            "masked rows",
            lambda: (values((200_000 * t, 128)), ids(200_000 * t, (32768 * s,))),
            lambda x, i, **k: jg.take(x, i, axis=0, mask=i % 2 == 0, **k),
            (lambda x, i: jnp.where((i % 2 == 0)[:, None], x[i], 0),),
        ),
        Workload(
            "zero-padded patches",
            lambda: (values((2048 * t, 2048 * t)), ids(2048 * t, (8192 * s, 2))),
            lambda x, i, **k: jg.gather_windows(x, i - 8, (16, 16), mode="pad", **k),
            (lambda x, i: _slices(jnp.pad(x, 8), i, (16, 16)),),
        ),
        Workload(
            "edge-padded crops u8",
            lambda: (values((256 * s, 84, 84, 9), U8), ids(9, (256 * s, 2))),
            lambda *a, **k: jax.vmap(
                lambda x, i: jg.gather_windows(x, i - 4, x.shape, mode="edge", **k)
            )(*a),
            (_crops,),
        ),
        by_key(
            "rows by columns",
            lambda: (values((4096, 4096)), ids(4096, (2048 * s, 1)), ids(4096, (1, 1024))),
        ),
        by_key(
            "3-d points",
            lambda: (values((160,) * 3), *(ids(160, (1_000_000 * s,)) for _ in range(3))),
        ),
    ]


def _embed(np_: Any, table: Any, tokens: Any, positions: Any, **k: Any) -> Any:
    h = np_.take(table, tokens, axis=0, **k) * 27.7 + positions
    return h * lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-6)


def _cross_entropy(logits: Any, np_: Any, labels: Any, **k: Any) -> Any:
    picked = np_.take_along_axis(logits, labels, -1, **k)[:, 0]
    return (jax.nn.logsumexp(logits, -1) - picked).mean()


def pair_energy(positions: Any, np_: Any, neighbours: Any, **k: Any) -> Any:
    apart = np_.take(positions, neighbours, axis=0, **k) - positions[:, None]
    return jnp.exp(-(apart * apart).sum(-1)).sum()


def _models(s: int) -> list[Workload]:
    def model(name: str, inputs: Callable[[], Any], step: Callable[..., Any]) -> Workload:
        return Workload(name, inputs, functools.partial(step, jg), (functools.partial(step, jnp),))

    def tokens(spread: str) -> Callable[[], Any]:
        return lambda: (values((50257, 768)), ids(50257, (8 * s, 512), spread), values((512, 768)))

    return [
        model("embed, scale, normalise", tokens("uniform"), _embed),
        model(
            "cast table, then take",
            lambda: (values((32000, 1024)), ids(32000, (512 * s,))),
            lambda np_, x, i, **k: np_.take(x.astype(BF16), i, axis=0, **k),
        ),
        model(
            "embedding step",
            tokens("skewed"),
            lambda np_, x, *a, **k: jax.grad(lambda x: _embed(np_, x, *a, **k)[..., 0].sum())(x),
        ),
        model(
            "cross-entropy step",
            lambda: (values((512 * s, 32000)), ids(32000, (512 * s, 1))),
            lambda np_, x, i, **k: jax.grad(_cross_entropy)(x, np_, i, **k),
        ),
        model(
            "neighbour-list forces",
            lambda: (values((20000 * s, 3)), ids(20000 * s, (20000 * s, 64))),
            lambda np_, x, i, **k: jax.grad(pair_energy)(x, np_, i, **k),
        ),
    ]


def groups(s: int) -> dict[str, list[Workload]]:
    """`s` multiplies the sizes: 1 suits a CPU, and 16 a data-centre GPU."""
    t = min(s, 4)  # for tables that are large already
    both_ways = [
        along("permute rows f32", (2048 * s, 1024), (2048 * s, 1024)),
        along("permute rows bf16", (4096 * s, 1024), (4096 * s, 1024), BF16),
        along("along axis 0", (2048, 1024 * s), (2048, 1024 * s), axis=0),
        along("router top-8 of 64", (65536 * s, 64), (65536 * s, 8)),
        along("beam reorder", (32 * s, 4, 32768), (32 * s, 4, 1), axis=1),
        take("embedding f32", (50257 * t, 768), 4096 * s),
        take("embedding bf16 skewed", (32000 * t, 4096), 8192 * t, BF16, spread="skewed"),
        take("64-byte rows", (4_000_000 * t, 16), 262144 * s),
        take("12-byte rows", (100_000 * s, 3), 2_000_000 * s),
        take("scalars", (16_000_000 * t,), 2_000_000 * s),
        take("columns", (2048 * s, 2048), 1024, axis=1),
        windows("windows 2x4", (1024 * t, 1024 * t), (2, 4), 262144 * s, 2),
        windows("patches 16x16", (2048 * t, 2048 * t), (16, 16), 8192 * s, 2),
        windows("audio frames", (4_000_000 * s,), (400,), 8192 * s, 1),
    ]
    sums = [
        bags("sparse x dense", (4096 * t, 256), 4096 * s, 32),
        bags("embedding bag", (1_000_000 * t, 64), 8192 * s, 20),
        bags("expert combine bf16", (16384 * s, 1024), 2048 * s, 8, BF16),
    ]
    spreads = ("uniform", "skewed", "equal", "sorted", "permutation")
    return {
        "forward": [
            *both_ways,
            take("paged cache bf16", (8, 1024 * s, 16, 128), 512 * s, BF16, axis=1),
            take("int8 rows", (262144 * t, 256), 65536 * s, U8),
            windows("crops u8", (2048 * t, 2048 * t, 3), (32, 32, 3), 4096 * s, 2, U8),
        ],
        "gradient": [gradient(work) for work in both_ways],
        "forms": _forms(s, t),
        "sum": sums,
        "model": _models(s),
        "sum-gradient": [gradient(work, by=(0, 2)) for work in sums],
        "spread": [
            gradient(take(f"{name}, {spread}", shape, shape[0], dtype, spread=spread))
            for name, shape, dtype in [
                ("bf16 rows", (32768 * s, 256), BF16),
                ("f32 pairs", (1_000_000 * s, 2), F32),
            ]
            for spread in spreads
        ],
        "odd": [
            along("permute 1001", (2001 * s, 1001), (2001 * s, 1001)),
            along("permute 24 f16", (170_003 * s, 24), (170_003 * s, 24), jnp.float16),
            along("middle axis", (67 * s, 301, 101), (67 * s, 299, 101), axis=1),
            along("top-40 of 50021", (128 * s, 50021), (128 * s, 40)),
            take("small lookup u8", (251,), 4_000_037 * s, U8),
            take("rows of 77 bf16", (100_003 * t, 77), 50_021 * s, BF16),
            windows("crops 31x31 u8", (2001 * t, 2001 * t, 3), (31, 31, 3), 4001 * s, 2, U8),
            take("3 of 10 columns", (500_001 * s, 10), 3, axis=1),
            windows("stencils 3x3", (1001 * t, 1001 * t), (3, 3), 200_001 * s, 2),
            take("scalars, a third filled", (50_021,), 2_000_003 * s, spread="a third outside"),
            gradient(take("mesh, gradient", (12_000_000 * t,), 6_000_000 * t, spread="local")),
            gradient(take("rows of 5, gradient", (100_003 * s, 5), 700_001 * s)),
            gradient(windows("5x5, gradient", (701 * t, 701 * t), (5, 5), 100_001 * s, 2)),
        ],
        "small": [
            take("8 rows", (100, 64), 8),
            along("8 by 4 picks", (8, 64), (8, 4)),
            gradient(take("8 rows, gradient", (100, 64), 8, BF16)),
        ],
    }
