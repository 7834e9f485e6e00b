"""Draws small random programs of plain JAX, around the shapes that the planner rewrites.

All values are small integers or halves, so that float32 sums are exact in any order.
"""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from jaxgather._program.sites import site_of


class Program:
    """`program(floats, indices)` returns a list of arrays."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = self.pick(np.float32, np.float32, jnp.bfloat16, np.float16)
        self.is_wild = self.pick(True, False, False)  # some indices are out of range
        self.floats, self.indices = [], []
        self.shape = self.pick((5,), (5, 3), (6, 4), (4, 3, 2), (5, 1, 2))
        self.table = self.new_floats(self.shape)
        self.parts = [self.wrapped(self.part()) for _ in range(self.pick(1, 1, 2, 3))]

    def __call__(self, floats, indices):
        return [part(floats, indices) for part in self.parts]

    def pick(self, *options):
        return self.random.choice(options)

    def new_floats(self, shape, dtype=None):
        self.floats.append(self.numbers.integers(-2, 3, shape).astype(dtype or self.dtype))
        n = len(self.floats) - 1
        return lambda floats, _: floats[n]

    def new_indices(self, shape, size):
        reach = size + 2 * self.is_wild
        dtype = self.pick(np.int32, np.int32, np.int8, np.uint8)
        low = 0 if dtype == np.uint8 else -reach
        self.indices.append(self.numbers.integers(low, reach, shape).astype(dtype))
        n = len(self.indices) - 1
        return lambda _, indices: indices[n]

    def some_of(self, shape):
        """A shape that broadcasts to `shape`."""
        return tuple(self.pick(n, n, 1) for n in shape)

    def shape_of(self, fn):
        return jax.eval_shape(fn, self.floats, self.indices).shape

    def key(self):
        """For `table[key]`, with arrays that broadcast, counting indices, integers and slices."""
        batch = self.pick((3,), (3, 2), (2, 4), (2, 3, 2), (1, 3))
        if len(self.shape) > 1 and self.pick(*range(6)) == 0:
            pairs, order = self.new_indices((*batch, 2), min(self.shape)), self.pick((0, 1), (1, 0))
            return lambda *a: tuple(pairs(*a)[..., c] for c in order)
        items = []
        for axis, size in enumerate(self.shape):
            kind = self.pick("array", "count", "slice", "slice", "slice", "integer", "part")
            if kind == "array" or (axis == 0 and self.pick(True, True, False)):
                items.append(self.new_indices(self.some_of(batch), size))
            elif kind == "count":
                d = self.random.randrange(len(batch))
                shape = [n if a == d else 1 for a, n in enumerate(batch)]
                items.append(lambda *_, shape=shape: jnp.arange(max(shape)).reshape(shape))
            else:
                item = {"slice": slice(None), "integer": -1, "part": slice(0, 2)}[kind]
                items.append(lambda *_, item=item: item)
        return lambda *a: tuple(item(*a) for item in items)

    def lookup(self):
        table, axis = self.table, self.pick(0, 0, 0, len(self.shape) - 1)
        mode, fill = self.pick("fill", "fill", "clip"), self.pick(None, None, 0, 2, np.inf)
        kind = self.pick("key", "key", "get", "take", "take", "along", "vmap")
        if kind in ("key", "get"):
            key, options = self.key(), {"mode": mode, "fill_value": fill} if kind == "get" else {}
            return lambda *a: table(*a).at[key(*a)].get(**options)
        if kind == "along":
            shape = [3 if d == axis else n for d, n in enumerate(self.some_of(self.shape))]
            picks = self.new_indices(shape, self.shape[axis])
            return lambda *a: jnp.take_along_axis(table(*a), picks(*a), axis, mode, fill)
        picks = self.new_indices(self.pick((3, 2), (2, 4), (2, 2, 2), (4,)), self.shape[axis])
        if kind == "vmap":
            one = self.pick(lambda t, i: t[i], lambda t, i: lax.dynamic_slice_in_dim(t, i, 2))
            return lambda *a: jax.vmap(one, (None, 0))(table(*a), picks(*a).ravel().astype(int))
        mode = self.pick(mode, mode, "wrap")
        return lambda *a: jnp.take(table(*a), picks(*a), axis, mode=mode, fill_value=fill)

    def changed(self, rows):
        """Weighted, masked, divided, cast or transposed."""
        shape = self.shape_of(rows)
        kept = self.random.randint(0, len(shape))
        smaller = self.pick(self.some_of(shape), (*shape[:kept], *[1] * (len(shape) - kept)))
        other = self.new_floats(smaller, self.pick(None, None, np.float32))
        order = self.random.sample(range(len(shape)), len(shape))
        change = self.pick(
            lambda x, w: x * w,
            lambda x, w: w * x,
            lambda x, w: jnp.broadcast_to(w, x.shape) * x,
            lambda x, w: x * 2,
            lambda x, w: x / jnp.where(w > 0, 2, 1).astype(w.dtype),
            lambda x, w: jnp.where(w > 0, x, 0),
            lambda x, w: jnp.where(w > 0, 0, x),
            lambda x, w: x.astype(np.float32),
            lambda x, w: x.transpose(order),
        )
        return lambda *a: change(rows(*a), other(*a))

    def reduced(self, rows):
        shape = self.shape_of(rows)
        rank = len(shape)
        if not rank:
            return rows
        axes = self.random.sample(range(rank), self.pick(1, 1, 1, min(2, rank)))
        kind = self.pick("sum", "sum", "mean", "einsum", "einsum", "matmul", "none")
        if kind == "einsum":
            own = sorted({*axes, *(d for d in range(rank) if self.pick(True, False))})
            other = self.new_floats([shape[d] for d in own])
            result = [d for d in self.random.sample(range(rank), rank) if d not in axes]
            return lambda *a: jnp.einsum(other(*a), own, rows(*a), range(rank), result)
        if kind == "matmul" and rank == 3:
            other = self.new_floats(shape[:2])
            return lambda *a: jax.vmap(jnp.matmul)(other(*a), rows(*a))
        if kind == "mean":
            return lambda *a: rows(*a).mean(axes)
        return rows if kind == "none" else lambda *a: rows(*a).sum(axes)

    def scatter(self):
        table, key, mode = self.table, self.key(), self.pick("drop", "clip", None)
        shape = self.shape_of(lambda *a: table(*a)[key(*a)])
        row, weights = self.new_floats(self.some_of(shape)), self.new_floats(self.some_of(shape))

        def added(base, *a):
            return base.at[key(*a)].add(row(*a) * weights(*a), mode=mode)

        def alone(*a):
            return added(jnp.zeros_like(table(*a)), *a)

        return self.pick(
            lambda *a: added(table(*a), *a),
            lambda *a: added(added(table(*a), *a), *a),
            lambda *a: alone(*a) + table(*a) + alone(*a),
            alone,
        )

    def rows(self, batch):
        """Whole rows of the table or of another like it, perhaps weighted or masked."""
        table = self.pick(self.table, self.new_floats(self.shape))
        picks, mode = (
            self.new_indices(batch, self.shape[0]),
            self.pick(None, "clip", "fill", "fill"),
        )
        fill, kept = self.pick(None, None, 0, 2), self.pick(0, 0, 0, 1, len(self.shape) - 1)
        shape = (
            *self.some_of(batch),
            *(n if a < kept else 1 for a, n in enumerate(self.shape[1:])),
        )
        weights = self.new_floats(shape)
        change = self.pick(
            lambda x, w: x,
            lambda x, w: x * w,
            lambda x, w: -x * w,
            lambda x, w: jnp.where(w > 0, x, 0),
        )
        return lambda *a: change(
            table(*a).at[picks(*a)].get(mode=mode, fill_value=fill), weights(*a)
        )

    def messages(self):
        batch, mode = self.pick((7,), (7,), (3, 2)), self.pick("drop", "clip", None)
        rows, receivers, table = (
            self.rows(batch),
            self.new_indices(batch, self.shape[0]),
            self.table,
        )
        other = self.rows(batch)
        return self.pick(
            lambda *a: (
                jnp.asarray(table(*a)).at[receivers(*a)].add(rows(*a) + other(*a), mode=mode)
            ),
            lambda *a: jnp.asarray(table(*a)).at[receivers(*a)].add(rows(*a), mode=mode),
            lambda *a: jax.ops.segment_sum(
                rows(*a).reshape(-1, *self.shape[1:]), receivers(*a).ravel(), 4, mode=mode
            ),
        )

    def scores(self):
        batch = self.pick((7,), (3, 2))
        left, right = self.rows(batch), self.rows(batch)
        return self.pick(
            lambda *a: (left(*a) * right(*a)).sum(-1),
            lambda *a: jnp.einsum("...d,...d->...", left(*a), right(*a)),
        )

    def part(self):
        if self.pick(*range(4)) == 0:
            return self.pick(self.messages, self.messages, self.scores)()
        if self.pick(*range(5)) == 0:
            return self.scatter()
        rows = self.lookup()
        for _ in range(self.pick(0, 1, 1, 2)):
            rows = self.changed(rows)
        return self.reduced(rows)

    def wrapped(self, part):
        def in_scan(floats, indices):
            steps = [jnp.stack([i, i // 2]) for i in indices]
            return lax.map(functools.partial(part, floats), steps) if steps else part(floats, [])

        def in_cond(*a):
            return lax.cond(a[0][0].sum() > 0, part, lambda *a: -part(*a), *a)

        return self.pick(part, part, part, jax.jit(part), jax.checkpoint(part), in_scan, in_cond)


def gradient(fn):
    """Of a loss whose cotangents are small integers, even where a result is NaN."""

    def loss(floats, indices):
        results = fn(floats, indices)
        scales = [np.arange(x.size, dtype=np.float32).reshape(x.shape) % 3 - 1 for x in results]
        return sum((x * scale).sum() for x, scale in zip(results, scales, strict=True))

    return jax.grad(loss)


def mapped(fn):
    return lambda floats, indices: jax.vmap(fn, (None, 0))(
        floats, [jnp.stack([i, i // 2]) for i in [*indices, np.int32(0)]]
    )


# How each is put around a program `fn`, given `accelerate` or a function that does nothing.
USES = {
    "values": lambda change, fn: change(fn),
    "grad inside": lambda change, fn: change(gradient(fn)),
    "grad outside": lambda change, fn: gradient(change(fn)),
    "vmap outside": lambda change, fn: mapped(change(fn)),
}


def check(seed, use, accelerate):
    """Returns the accelerated program, traced."""
    program = Program(seed)
    args = program.floats, program.indices
    traced = jax.jit(USES[use](accelerate, program)).trace(*args)
    got, expected = traced.lower().compile()(*args), jax.jit(USES[use](lambda f: f, program))(*args)
    for a, b in zip(got, expected, strict=True):
        assert jax.typeof(a) == jax.typeof(b), (seed, use)
        tolerance = 1e-5 if program.dtype == np.float32 else 3e-2
        a, b = np.float32(a), np.float32(b)
        scale = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, atol=tolerance * scale, err_msg=f"{seed} {use}")
    return traced


def sites_in(fn, *args):
    """Those of `jax.jit(fn)`, at any depth."""

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            yield from filter(None, [site_of(eqn)])
            for inner in jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return list(walk(jax.jit(fn).trace(*args).jaxpr.jaxpr))
