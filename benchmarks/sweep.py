"""A seeded random sweep over the functions, types and sizes that programs use.

Nothing is tuned to these calls. They show how the default does between the listed workloads.
"""

import dataclasses
import functools
import math
import random
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgather as jg
from benchmarks import program_sweep
from benchmarks.workloads import Shape, Workload

FORWARD_CALLS, GRADIENT_CALLS = 130, 70
FLOATS = ["float32"] * 4 + ["bfloat16"] * 2 + ["float16"]
OTHERS = ["int32", "int16", "int8", "uint8", "float8_e4m3fn"]
WIDTHS = [1, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 50, 64, 100, 128, 256, 300, 512, 768, 1024, 4096]
ROWS = lax.ScatterDimensionNumbers((1,), (0,), (0,))

Array = Callable[[np.random.Generator], np.ndarray]


def _numbers(shape: Shape, dtype: Any) -> Array:
    def make(rng: np.random.Generator) -> np.ndarray:
        choices = np.arange(-8, 8) / (1 if jnp.issubdtype(dtype, jnp.integer) else 8)
        choices = abs(choices) if jnp.issubdtype(dtype, jnp.unsignedinteger) else choices
        return np.resize(rng.choice(choices, 100_003).astype(dtype), shape)

    return make


class _Draw:
    """The sizes and types of one call."""

    def __init__(self, seed: str, scale: int, is_gradient: bool) -> None:
        self.random = random.Random(seed)
        self.dtype = jnp.dtype(self.pick(FLOATS if is_gradient else FLOATS + OTHERS))
        self.table_size = self.between(2**15, 2**26) * min(scale, 4) // self.dtype.itemsize
        self.gathered_size = self.between(2**18, 2**24) * scale // max(self.dtype.itemsize, 2)
        self.is_skewed = self.random.random() < 0.25
        self.width = self.pick(WIDTHS)
        self.rows = max(self.table_size // self.width, 16)
        self.count = max(self.gathered_size // self.width, 64)
        self.table = _numbers((self.rows, self.width), self.dtype)

    def pick(self, choices: Any) -> Any:
        return self.random.choice(choices)

    def between(self, low: int, high: int) -> int:
        return round(math.exp(self.random.uniform(math.log(low), math.log(high))))

    def ids(self, bound: int, *shape: int, is_sorted: bool = False) -> Array:
        def make(rng: np.random.Generator) -> np.ndarray:
            ids = (bound * rng.random(shape) ** (6 if self.is_skewed else 1)).astype(np.int32)
            return np.sort(ids) if is_sorted else ids

        return make

    def workload(
        self, name: str, arrays: list[Array], ours: Callable[..., Any], plain: Callable[..., Any]
    ) -> Workload:
        def inputs() -> tuple[jax.Array, ...]:
            rng = np.random.default_rng(0)
            return tuple(jnp.array(make(rng)) for make in arrays)

        skew = ", skewed" * self.is_skewed
        return Workload(f"{name}, {self.dtype}{skew}", inputs, ours, (plain,))


def _take(d: _Draw) -> Workload:
    mode = d.pick([None, None, "clip", "wrap"])
    return d.workload(
        f"take {d.count} of {d.rows}x{d.width}{f' {mode}' * bool(mode)}",
        [d.table, d.ids(2**31 - 1 if mode == "wrap" else d.rows, d.count)],
        *(functools.partial(np_.take, axis=0, mode=mode) for np_ in (jg, jnp)),
    )


def _take_long_rows(d: _Draw) -> Workload:
    width = d.between(2**13, 2**20)
    rows, count = max(d.table_size // width, 4), max(d.gathered_size // width, 2)
    return d.workload(
        f"take {count} of {rows}x{width}",
        [_numbers((rows, width), d.dtype), d.ids(rows, count)],
        *(functools.partial(np_.take, axis=0) for np_ in (jg, jnp)),
    )


def _along(d: _Draw) -> Workload:
    """Picks on the middle axis of a table whose last axis is often 1."""
    axis, inner = d.between(8, 8192), d.pick([1, 1, 1, 4, 64, 512])
    picks = d.pick([axis, d.between(1, axis), d.between(1, axis)])
    outer = max(min(d.gathered_size // picks, 2**24 // axis) // inner, 1)
    name, ours, plain, shape = d.pick(
        [
            ("take", jg.take, jnp.take, (picks,)),
            ("take_along_axis", jg.take_along_axis, jnp.take_along_axis, (outer, picks, 1)),
            ("take_along_axis", jg.take_along_axis, jnp.take_along_axis, (outer, picks, inner)),
            ("gather_elements", jg.gather_elements, jnp.take_along_axis, (outer, picks, inner)),
        ]
    )
    return d.workload(
        f"{name} {'x'.join(map(str, shape))} in {outer}x{axis}x{inner}",
        [_numbers((outer, axis, inner), d.dtype), d.ids(axis, *shape)],
        *(functools.partial(fn, axis=1) for fn in (ours, plain)),
    )


def _index(d: _Draw) -> Workload:
    side, count = math.isqrt(d.rows), d.count
    shapes = d.pick([[(count,), (count,)], [(math.isqrt(count), 1), (1, math.isqrt(count))]])
    return d.workload(
        f"index {'x'.join(map(str, np.broadcast_shapes(*shapes)))} of {side}x{side}x{d.width}",
        [_numbers((side, side, d.width), d.dtype), *(d.ids(side, *shape) for shape in shapes)],
        lambda x, *key, **k: jg.index(x, key, **k),
        lambda x, *key: x[key],
    )


def _windows(d: _Draw) -> Workload:
    channels, size = d.pick([1, 1, 3, 16]), d.pick([2, 3, 3, 5, 8, 16, 32])
    side, window = max(math.isqrt(d.table_size // channels), 2 * size), (size, size, channels)
    count, mode = max(d.gathered_size // math.prod(window), 8), d.pick(["gather", "pad", "edge"])
    numbers = lax.GatherDimensionNumbers((1, 2, 3), (), (0, 1))
    options = {"dimension_numbers": numbers, "slice_sizes": window, "mode": "clip"}

    def plain(x: jax.Array, starts: jax.Array) -> jax.Array:
        if mode != "gather":
            x = jnp.pad(x, ((0, size), (0, size), (0, 0)), "edge" if mode == "edge" else "constant")
        return lax.gather(x, starts, **options)

    return d.workload(
        f"{mode} {count} windows {size}x{size} of {side}x{side}x{channels}",
        [_numbers((side, side, channels), d.dtype), d.ids(side, count, 2)],
        functools.partial(jg.gather, **options)
        if mode == "gather"
        else functools.partial(jg.gather_windows, window_shape=window, mode=mode),
        plain,
    )


def _bags(d: _Draw) -> Workload:
    size = d.between(2, 200)
    shape = max(d.count // size, 4), size
    weights = [_numbers(shape, d.dtype)] * d.pick([0, 1])

    def plain(t: jax.Array, i: jax.Array, *w: jax.Array) -> jax.Array:
        return (t[i] * w[0][..., None] if w else t[i]).sum(1, dtype=t.dtype)

    return d.workload(
        f"gather_sum {shape[0]}x{size}{' weighted' * len(weights)} of {d.rows}x{d.width}",
        [d.table, d.ids(d.rows, *shape), *weights],
        jg.gather_sum,
        plain,
    )


def _ragged(d: _Draw) -> Workload:
    count, is_sorted = max(d.count // d.between(2, 100), 4), d.pick([False, True])
    return d.workload(
        f"gather_reduce {d.count} of {d.rows}x{d.width} to {count}{' sorted' * is_sorted}",
        [d.table, d.ids(d.rows, d.count), d.ids(count, d.count, is_sorted=is_sorted)],
        lambda t, i, s, **k: jg.gather_reduce(
            t, i, segment_ids=s, num_segments=count, segments_are_sorted=is_sorted, **k
        ),
        lambda t, i, s: jax.ops.segment_sum(t[i], s, count, is_sorted),
    )


def _dots(d: _Draw) -> Workload:
    return d.workload(
        f"gather_dot {d.count} of {d.rows}x{d.width}",
        [d.table, d.ids(d.rows, d.count), d.ids(d.rows, d.count)],
        lambda t, i, j, **k: jg.gather_dot(t, i, t, j, **k),
        lambda t, i, j: (t[i] * t[j]).sum(-1, dtype=t.dtype),
    )


def _segment_sum(d: _Draw) -> Workload:
    count, is_sorted = max(d.count // d.between(2, 100), 4), d.pick([False, True])
    options = {"num_segments": count, "indices_are_sorted": is_sorted}
    return d.workload(
        f"segment_sum {d.count}x{d.width} to {count}{' sorted' * is_sorted}",
        [_numbers((d.count, d.width), d.dtype), d.ids(count, d.count, is_sorted=is_sorted)],
        *(functools.partial(fn, **options) for fn in (jg.segment_sum, jax.ops.segment_sum)),
    )


def _scatter_add(d: _Draw) -> Workload:
    return d.workload(
        f"scatter_add {d.count} into {d.rows}x{d.width}",
        [d.table, d.ids(d.rows, d.count, 1), _numbers((d.count, d.width), d.dtype)],
        *(functools.partial(m.scatter_add, dimension_numbers=ROWS) for m in (jg, lax)),
    )


_COPIES = [_take, _take, _take, _take_long_rows, _along, _along, _index, _windows, _windows]
_KINDS = [*_COPIES, _bags, _ragged, _dots, _segment_sum, _scatter_add]


def groups(scale: int, seed: int) -> dict[str, list[Workload]]:
    def drawn(n: int, is_gradient: bool) -> Workload:
        kinds = _KINDS[:-1] if is_gradient else _KINDS  # a scatter's gradient is its cotangent
        work = kinds[n % len(kinds)](_Draw(f"{seed} {n} {is_gradient}", scale, is_gradient))
        return dataclasses.replace(work, gradient_by=(0,) * is_gradient)

    return {
        "sweep": [drawn(n, False) for n in range(FORWARD_CALLS)],
        "sweep-gradient": [drawn(n, True) for n in range(GRADIENT_CALLS)],
        "sweep-programs": program_sweep.workloads(scale, seed),
    }
