"""Random programs of gathers, scatters, moves and reductions, with axes of any length anywhere.

The numbers are small integers in every type, so that no order of a sum can change a result.
"""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.testing import assert_array_equal

import jaxgather as jg
from jaxgather._compiler.loops.generate import Generated
from tests import engines, guarded

EXTENTS = 1, 2, 2, 3, 3, 4, 5, 8, 10, 12, 16, 17, 24, 37, 40, 67, 130
TYPES = ["float32"] * 5 + ["int32", "int32", "uint8", "int16", "bfloat16", "complex64", "bool"]
WILD = 2**31 - 1, -(2**31), 2**30, -1, 70_000
MOST_ELEMENTS = 20_000


class Program:
    """Each step takes the latest value, and makes up the other arrays that it needs."""

    def __init__(self, seed, given):
        self.draw, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.given, self.made, self.pool = given, [], []
        self.dtype = jnp.dtype(self.draw.choice(TYPES))

    def argument(self, values):
        self.made.append(values)
        return jnp.asarray(values) if self.given is None else self.given[len(self.made) - 1]

    def shape(self, rank, most=MOST_ELEMENTS):
        while math.prod(shape := [self.draw.choice(EXTENTS) for _ in range(rank)]) > max(most, 1):
            pass
        return shape

    def array(self, shape):
        numbers = self.rng.integers(-3, 4, (2, *shape))
        values = numbers[0] + 1j * numbers[1] if self.dtype.kind == "c" else numbers[0]
        return self.argument(np.asarray(values > 0 if self.dtype == bool else values, self.dtype))

    def small(self, x):
        """Keeps the numbers so small that even bfloat16 holds their products."""
        if x.dtype == bool or jnp.issubdtype(x.dtype, jnp.integer):
            return x
        if x.dtype.kind == "c":
            return lax.complex(self.small(x.real), self.small(x.imag))
        return jnp.clip(x, -3, 3)

    def indices(self, shape, size, like=None):
        kind = self.draw.choice(["stored", "stored", "counted", "counted", "computed", "mixed"])
        kind = "stored" if kind == "mixed" and max(shape[-1:], default=9) > 4 else kind
        if kind == "counted" and shape:
            # Each axis steps by nothing, by a little, or by all that the later axes span.
            spans = [math.prod(shape[d + 1 :]) for d in range(len(shape))]
            steps = [self.draw.choice([0, 0, 1, -1, 3, span, span]) for span in spans]
            counts = (lax.broadcasted_iota("int32", shape, d) * n for d, n in enumerate(steps))
            return sum(counts) + self.draw.randint(-1, 1)
        values = self.rng.integers(-1, size + 1, shape)
        values = np.where(self.rng.random(shape) < 0.05, self.rng.choice(WILD, shape), values)
        if kind == "mixed" and shape:
            return jnp.stack(
                [self.indices(shape[:-1], size).astype("int32") for _ in range(shape[-1])], -1
            )
        stored = self.argument(values.astype(self.draw.choice(["int32"] * 4 + ["uint32", "int16"])))
        if kind == "computed" and like is not None and list(like.shape) == shape:
            return stored.astype("int32") + jnp.real(like).astype("int32")
        return stored.astype("int32") if stored.dtype == "int16" else stored

    def layout(self, table, batch):
        """Dimension numbers and slice sizes for a table and a batch of these shapes."""
        draw, axes = self.draw, range(len(table))
        indexed = draw.sample(axes, draw.randint(1, len(table)))
        paired = [a for a in axes if a not in indexed and table[a] in batch][: draw.randint(0, 1)]
        sizes = [
            draw.choice([1, 1, min(2, n)] if a in indexed else [n, n, 1])
            for a, n in enumerate(table)
        ]
        sizes = [1 if a in paired else n for a, n in enumerate(sizes)]
        collapsed = [a for a in axes if sizes[a] == 1 and a not in paired and draw.random() < 0.8]
        windows = len(table) - len(collapsed) - len(paired)
        offsets = sorted(draw.sample(range(windows + len(batch)), windows))
        offsets = draw.choice([offsets, range(len(batch), len(batch) + windows)])
        fields = offsets, collapsed, indexed, paired, [batch.index(table[a]) for a in paired]
        return [tuple(field) for field in fields], sizes

    def starts(self, table, batch, indexed, like=None):
        columns = [self.indices(batch, table[a], like).astype("int32") for a in indexed]
        return (
            jnp.stack(columns, -1)
            if len(columns) > 1
            else self.indices(batch, table[indexed[0]], like)[..., None]
        )

    def lookup(self, table, batch, like=None):
        fields, sizes = self.layout(table.shape, batch)
        starts = self.starts(table.shape, batch, fields[2], like)
        mode, numbers = self.draw.choice(["clip", "fill"]), lax.GatherDimensionNumbers(*fields)
        return lax.gather(
            table, starts, numbers, sizes, mode=mode, fill_value=self.dtype.type(1).item()
        )

    def gather_from(self, x):
        return self.lookup(x, self.shape(self.draw.randint(1, 2), 300)) if x.ndim else x

    def gather_at(self, x):
        table = self.array(self.shape(self.draw.randint(1, 3), 500))
        return self.lookup(table, list(x.shape), x)

    def scatter(self, x):
        """Scatters `x`, with some of its axes as windows."""
        draw = self.draw
        windows = sorted(draw.sample(range(x.ndim), draw.randint(0, min(2, max(x.ndim - 1, 0)))))
        batch = [n for d, n in enumerate(x.shape) if d not in windows]
        roles = [("window", x.shape[d]) for d in windows]
        for role in ["inserted"] * draw.randint(1, 2) + ["paired"] * (
            bool(batch) * draw.randint(0, 1)
        ):
            extent = batch[0] if role == "paired" else draw.choice([*EXTENTS[:12], 900])
            roles.insert(draw.randint(0, len(roles)), (role, extent))
        having = lambda name: tuple(a for a, (role, _) in enumerate(roles) if role == name)  # noqa: E731
        indexed = (*having("inserted"), *having("window")[: draw.randint(0, 1)])
        shape = [n + 2 * (a in indexed and role == "window") for a, (role, n) in enumerate(roles)]
        numbers = lax.ScatterDimensionNumbers(
            tuple(windows),
            having("inserted"),
            indexed,
            having("paired"),
            (0,) * len(having("paired")),
        )
        kinds = [lax.scatter] + [lax.scatter_add] * 2 * (self.dtype != bool)
        if self.dtype.kind != "c":
            kinds += [lax.scatter_max, lax.scatter_min]
        kinds += [lax.scatter_sub] * (self.dtype != bool)
        kinds += [lax.scatter_mul] * (self.dtype.kind in "iu")
        kind, mode = draw.choice(kinds), draw.choice(["clip", "fill"])
        table = self.array(shape) if draw.random() < 0.5 else jnp.zeros(shape, self.dtype)
        wide = "float32" if self.dtype == jnp.bfloat16 and self.given is None else self.dtype
        table = table.astype(wide)
        for _ in range(draw.choice([1, 1, 2])):
            table = kind(
                table, self.starts(shape, batch, indexed), x.astype(wide), numbers, mode=mode
            )
        return table.astype(self.dtype)

    def combine(self, x):
        shape = [self.draw.choice([n, n, 1]) for n in x.shape]
        alike = [y for y in (*self.pool, x) if y.shape == x.shape]
        other = self.draw.choice(alike) if self.draw.random() < 0.4 else self.array(shape)
        return self.draw.choice([jnp.add, jnp.multiply, lambda a, b: jnp.where(a == b, a, b)])(
            x, other
        )

    def reduce(self, x):
        axes = self.draw.sample(range(x.ndim), self.draw.randint(0, min(x.ndim, 2)))
        kinds = [jnp.sum] * 2 + [jnp.max, jnp.min] * (self.dtype.kind != "c")
        kinds = [jnp.any, jnp.all] if self.dtype == bool else kinds
        made = self.draw.choice(kinds)(x, axes, keepdims=True).astype(self.dtype)
        return x + self.small(made) if self.draw.random() < 0.3 else made.squeeze(axes)

    def contract(self, x):
        axis = self.draw.randrange(x.ndim)
        return jnp.tensordot(x, self.array([x.shape[axis], self.draw.randint(1, 3)]), (axis, 0))

    def move(self, x):
        draw, axis = self.draw, self.draw.randrange(x.ndim)
        extent, order = x.shape[axis], draw.sample(range(x.ndim), x.ndim)
        factor = draw.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
        sides = draw.randint(-(extent > 1), 2), draw.randint(0, 2), draw.randint(0, 1)
        padding = [sides if d == axis else (0, 0, 0) for d in range(x.ndim)]
        start = self.argument(np.int32(draw.randint(-2, extent + 2)))
        part = lax.slice_in_dim(x, 0, draw.randint(1, extent), axis=axis)
        moves = [
            lambda: x.transpose(order),
            lambda: x.reshape(factor, -1),
            lambda: x.reshape(*x.shape[:axis], -1),
            lambda: lax.reshape(x, (x.size,), order),
            lambda: jnp.flip(x, axis),
            lambda: jnp.roll(x, 1, axis),
            lambda: lax.slice_in_dim(x, draw.randrange(extent), None, draw.randint(1, 3), axis),
            lambda: jnp.stack([x, self.array(x.shape), x], axis),
            lambda: jnp.concatenate([part, x], axis),
            lambda: draw.choice(jnp.unstack(x, axis=axis)[:3]),
            lambda: jnp.split(x, [extent // 2], axis)[1],
            lambda: lax.pad(x, self.dtype.type(1), padding),
            lambda: jnp.tile(x, 2),
            lambda: jnp.broadcast_to(x[..., None], (*x.shape, draw.choice([2, 12]))),
            lambda: lax.dynamic_slice_in_dim(x, start, part.shape[axis], axis),
            lambda: lax.dynamic_update_slice_in_dim(x, jnp.flip(part), start, axis),
        ]
        return draw.choice(moves)()

    def run(self):
        draw = self.draw
        self.pool.append(self.gather_from(self.array(self.shape(draw.randint(1, 3), 2000))))
        steps = [self.gather_at, self.gather_from, self.scatter, self.combine] * 2
        steps += [self.reduce] * 2 + [self.move] * 5 + [self.contract]
        for _ in range(draw.randint(2, 7)):
            x = self.pool[-1] if draw.random() < 0.8 else draw.choice(self.pool)
            made = draw.choice(steps)(x if x.ndim else x[None])
            if made.size <= MOST_ELEMENTS and made.ndim <= 5:
                self.pool.append(self.small(made))
        return [self.pool[-1], *draw.sample(self.pool, draw.randint(0, 1))]


def check(seed):
    """Compares its loops with plain JAX. Returns how many calls of generated code it has."""
    found = []

    def plain():
        found.append(program := Program(seed, None))
        return program.run()

    expected = jax.jit(plain)()
    ours = jg.accelerate(lambda *given: Program(seed, given).run())
    with engines.generating_at_any_cost() as heard, guarded.guard_pages():
        got = jax.jit(ours)(*found[0].made)
    for a, b in zip(got, expected, strict=True):
        assert_array_equal(np.asarray(a), np.asarray(b), f"The seed is {seed}.", strict=True)
    return sum(len(x.calls) for x in heard if isinstance(x, Generated))
