"""Draws small random programs of plain JAX, around the shapes that the planner rewrites.

A program's values make float32 sums exact in any order, so its results are compared exactly. Each
has one kind of values, which tests one clause of the law in docs/choice.md:

    small       small integers
    fine        multiples of 1/8, which are also scaled and cast to narrower types
    offset      also some near 2**23, which are subtracted from each other before they are summed
    not finite  small integers, with a few that are NaN or infinite
"""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from jaxgather._tracing.sites import site_of

# For each type, a factor that gives "fine" values more bits than it holds.
ROUNDED = {jnp.bfloat16: 33, np.float16: 129, jnp.float8_e5m2: 1}
NARROW = list(ROUNDED)
LARGE = 400  # a scale at which the cost rule takes the kernels
TINY_CHUNKS = 100  # bytes; a few slots of a small program


class Program:
    """`program(floats, indices)` returns a list of arrays."""

    def __init__(self, seed, scale=1):
        """`scale` multiplies the number of slots and the length of a row."""
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.values = self.pick("small", "fine", "fine", "offset", "not finite", "not finite")
        self.dtype = self.pick(np.float32, np.float32, jnp.bfloat16, np.float16)
        if self.values in ("fine", "offset") or scale > 1:
            self.dtype = np.float32
        self.is_exact = self.dtype == np.float32  # JAX rounds each step of a narrow sum
        self.rounds_gradients = self.shares_factor = self.recomputes = False
        self.is_wild = self.pick(True, False)  # some indices are out of range
        self.floats, self.indices, self.scale = [], [], scale
        self.shape = self.pick((5,), (5, 3), (6, 4), (4, 3, 2), (5, 1, 2))
        if scale > 1:  # as many rows as int8 can index, so that each gets few terms
            self.shape = (120, *self.shape[1:-1], self.shape[-1] * 8)
        self.table = self.new_floats(self.shape)
        self.parts = [self.wrapped(self.part()) for _ in range(self.pick(1, 1, 2, 3))]

    def __call__(self, floats, indices):
        return [part(floats, indices) for part in self.parts]

    def pick(self, *options):
        return self.random.choice(options)

    def new_floats(self, shape, dtype=None, offset=0, is_weight=False):
        values = self.numbers.integers(-2, 3, shape) + np.float64(offset)
        if self.values == "fine" and not is_weight:
            values = values + self.numbers.integers(0, 8, shape) / 8
        if self.values == "not finite" and self.pick(True, False):
            special = self.numbers.choice([np.nan, np.inf, -np.inf], shape)
            values = np.where(self.numbers.random(shape) * values.size < 1.5, special, values)
        self.floats.append(np.asarray(values).astype(dtype or self.dtype))
        n = len(self.floats) - 1
        return lambda floats, _: floats[n]

    def slots(self, *options):
        first, *rest = self.pick(*options)
        return (first * self.scale, *rest)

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
        batch = self.slots((3,), (3, 2), (2, 4), (2, 3, 2), (1, 3))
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
        picks = self.new_indices(self.slots((3, 2), (2, 4), (2, 2, 2), (4,)), self.shape[axis])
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
        other = self.new_floats(smaller, self.pick(None, None, np.float32), is_weight=True)
        keep = self.new_mask(self.some_of(smaller))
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
        if self.pick(*range(4)) == 0:
            return self.masked_product(rows, other, keep)
        return lambda *a: change(rows(*a), other(*a))

    def new_mask(self, shape):
        picks = self.new_indices(shape, 3)
        return lambda *a: picks(*a) % 3 > 0

    def masked_product(self, rows, weights, keep):
        return self.pick(
            lambda *a: jnp.where(keep(*a), rows(*a), 0) * weights(*a),
            lambda *a: jnp.where(keep(*a), rows(*a) * weights(*a), 0),
            lambda *a: jnp.where(keep(*a), jnp.where(keep(*a), rows(*a), 0) * weights(*a), 0),
            lambda *a: rows(*a) * jnp.where(keep(*a), weights(*a), 0),
        )

    def reduced(self, rows):
        shape = self.shape_of(rows)
        rank = len(shape)
        if not rank:
            return rows
        axes = self.random.sample(range(rank), self.pick(1, 1, 1, min(2, rank)))
        kind = self.pick("sum", "sum", "mean", "einsum", "einsum", "matmul", "none")
        if kind == "einsum":
            own = sorted({*axes, *(d for d in range(rank) if self.pick(True, False))})
            other = self.new_floats([shape[d] for d in own], is_weight=True)
            result = [d for d in self.random.sample(range(rank), rank) if d not in axes]
            return lambda *a: jnp.einsum(other(*a), own, rows(*a), range(rank), result)
        if kind == "matmul" and rank == 3:
            other = self.new_floats(shape[:2], is_weight=True)
            return lambda *a: jax.vmap(jnp.matmul)(other(*a), rows(*a))
        if kind == "mean":
            self.is_exact = False
            return lambda *a: rows(*a).mean(axes)
        return rows if kind == "none" else lambda *a: rows(*a).sum(axes)

    def scatter(self):
        table, key, mode = self.table, self.key(), self.pick("drop", "clip", None)
        shape = self.shape_of(lambda *a: table(*a)[key(*a)])
        row, weights = (
            self.new_floats(self.some_of(shape)),
            self.new_floats(self.some_of(shape), is_weight=True),
        )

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
        weights = self.new_floats(shape, is_weight=True)
        change = self.pick(
            lambda x, w: x,
            lambda x, w: x * w,
            lambda x, w: -x * w,
            lambda x, w: jnp.where(w > 0, x, 0),
        )

        def looked_up(*a):
            return table(*a).at[picks(*a)].get(mode=mode, fill_value=fill)

        if self.pick(*range(3)) == 0:
            keep = self.new_mask((*batch, *[1] * (len(self.shape) - 1)))
            return self.masked_product(looked_up, weights, keep)
        return lambda *a: change(looked_up(*a), weights(*a))

    def casts(self):
        """A table, rows or updates that are cast to a narrow type, and summed in float32."""
        narrow, batch = self.pick(*NARROW), self.slots((2,), (2, 2), (3, 4))
        picks, table = self.new_indices(batch, self.shape[0]), self.table
        weights = self.new_floats((*batch, *[1] * (len(self.shape) - 1)))
        # With distinct rows, a narrow scatter has no sum to round.
        distinct = self.numbers.permutation(self.shape[0])[:3]

        def cast(x):
            return jnp.asarray(x * ROUNDED[narrow]).astype(narrow)

        def summed(rows):
            return rows.astype(np.float32).sum(len(batch) - 1)

        def scattered(updates, rows, dtype):
            return jnp.zeros(self.shape, dtype).at[rows].add(updates).astype(np.float32)

        def weighed(*a):
            return table(*a)[picks(*a)] * cast(weights(*a)).astype(np.float32)

        self.rounds_gradients = True
        return self.pick(
            lambda *a: summed(cast(table(*a))[picks(*a)]),
            lambda *a: summed(cast(table(*a)[picks(*a)])),
            lambda *a: summed(weighed(*a)),
            lambda *a: scattered(weighed(*a), picks(*a), np.float32),
            lambda *a: scattered(cast(table(*a)[distinct[::-1]]), distinct, narrow),
            lambda *a: scattered(cast(table(*a)[:3]), distinct, narrow),
        )

    def differences(self):
        """Of rows that are nearly equal, in several spellings."""
        batch, large = self.slots((9,), (4, 5)), self.new_floats(self.shape, offset=2**23)
        left, right = (self.new_indices(batch, self.shape[0]) for _ in range(2))
        difference = self.pick(
            lambda t, i, j: t[i] - t[j],
            lambda t, i, j: t[i] + (-t)[j],
            lambda t, i, j: -t[j] + t[i],
            lambda t, i, j: t[i] + t[j] * -1,
        )

        def rows(*a):
            return difference(jnp.asarray(large(*a)), left(*a), right(*a))

        def scattered(x, *a):
            return jnp.zeros(self.shape).at[right(*a)].add(x)

        return self.pick(
            lambda *a: rows(*a).sum(len(batch) - 1),
            lambda *a: scattered(rows(*a), *a),
            lambda *a: (scattered(rows(*a), *a) / 4 + self.table(*a)) + (large(*a) + -large(*a)),
            lambda *a: (scattered(rows(*a), *a) + self.table(*a) / 4) + (large(*a) + -large(*a)),
        )

    def messages(self):
        batch, mode = self.slots((7,), (7,), (3, 2)), self.pick("drop", "clip", None)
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
        batch = self.slots((7,), (3, 2))
        left, right, self.shares_factor = self.rows(batch), self.rows(batch), True
        return self.pick(
            lambda *a: (left(*a) * right(*a)).sum(-1),
            lambda *a: jnp.einsum("...d,...d->...", left(*a), right(*a)),
        )

    def looked_up(self, picks):
        table, options = self.pick(self.table, self.new_floats(self.shape)), {}
        if self.pick(True, False):
            options = {"mode": self.pick("clip", "fill"), "fill_value": self.pick(None, 0, 2)}
        return lambda *a: table(*a).at[picks(*a)].get(**options)

    def by_row(self, picks, is_exact=False):
        """A function of the row that each slot looks up."""
        rows, width = self.looked_up(picks), self.shape[-1]
        for _ in range(self.pick(0, 1, 1, 2, 3) * (len(self.shape) > 1)):
            matrix, vector = (
                self.new_floats(n, is_weight=True) for n in ((width, width), (width,))
            )
            other = self.looked_up(picks)
            exact = (
                lambda x, *a: jax.nn.relu(x),
                lambda x, *a: jnp.abs(x)[..., ::-1],
                lambda x, *a, w=matrix: x @ w(*a),
                lambda x, *a, w=matrix: jnp.einsum("dk,...d->...k", w(*a), x),
                lambda x, *a, b=vector: x + b(*a),
                lambda x, *a, b=vector: x * b(*a),
                lambda x, *a, y=other: x * y(*a),
                lambda x, *a, y=other: jnp.where(y(*a) > 0, x, 0),
                lambda x, *a, y=other: jnp.concatenate([x, y(*a)], -1)[..., 1 : width + 1],
                lambda x, *a: x - x.sum(-1, keepdims=True),
                lambda x, *a: x.cumsum(-1),
            )
            rounded = (
                lambda x, *a: jnp.tanh(x / 4),
                lambda x, *a: jax.nn.softplus(x),
                lambda x, *a: x / jnp.sqrt((x * x).sum(-1, keepdims=True) + 1),
            )
            step = self.pick(*exact, *(() if is_exact or self.dtype != np.float32 else rounded))
            rows = functools.partial(lambda f, g, *a: f(g(*a), *a), step, rows)
        return rows

    def edges(self):
        """Work on each row, then a sum, an extreme or a score, perhaps with a linear map."""
        self.is_exact, self.shares_factor, size = False, True, self.shape[0]
        batch = self.slots((9,), (9,), (4, 3))
        senders, receivers = (self.new_indices(batch, size) for _ in range(2))
        if self.pick(True, False, False):
            return self.extremes(batch, self.by_row(senders, is_exact=True), receivers)
        rows, theirs, more = (self.by_row(i) for i in (senders, receivers, senders))
        each, width = (*batch, *[1] * (len(self.shape) - 1)), self.shape[-1]
        weights, edge = (
            self.new_floats(each, is_weight=True),
            self.new_floats((*batch, *self.shape[1:])),
        )
        matrix, vector = (
            self.new_floats(n, is_weight=True) for n in ((3 * width, width), (2, width))
        )
        options = [
            rows,
            lambda *a: rows(*a) * weights(*a),
            lambda *a: rows(*a) * weights(*a) * theirs(*a),
            lambda *a: rows(*a) * weights(*a) * more(*a),
            lambda *a: jnp.ones_like(rows(*a)),
        ]
        if len(self.shape) > 1:
            options += [
                lambda *a: rows(*a) * theirs(*a) * vector(*a)[0],
                lambda *a: rows(*a) * vector(*a)[0] + theirs(*a) * vector(*a)[1],
                lambda *a: (rows(*a) * weights(*a)) @ matrix(*a)[:width] + vector(*a)[0],
                lambda *a: jnp.concatenate([rows(*a), edge(*a), theirs(*a)], -1) @ matrix(*a),
            ]
        terms, mode = self.pick(*options), self.pick("drop", "clip", "promise_in_bounds")
        return self.pick(
            terms,
            lambda *a: terms(*a).sum(-1),
            lambda *a: terms(*a).sum(len(batch) - 1),
            lambda *a: self.table(*a).at[receivers(*a)].add(terms(*a), mode=mode),
            lambda *a: self.table(*a).at[receivers(*a)].subtract(terms(*a)),
            lambda *a: jax.ops.segment_sum(
                terms(*a).reshape(-1, *self.shape[1:]), receivers(*a).ravel(), size
            ),
        )

    def extremes(self, batch, rows, receivers):
        name, each = self.pick("max", "min"), (*batch, *[1] * (len(self.shape) - 1))
        keep, weights = self.new_mask(each), self.new_floats(each, is_weight=True)
        masked = self.pick(-np.inf, np.inf, 0, 1)
        terms = self.pick(
            rows,
            rows,
            lambda *a: rows(*a) * weights(*a),
            lambda *a: jnp.where(keep(*a), rows(*a), masked),
        )
        options = [
            lambda *a: getattr(self.table(*a).at[receivers(*a)], name)(terms(*a)),
            lambda *a: getattr(jax.ops, f"segment_{name}")(
                terms(*a).reshape(-1, *self.shape[1:]), receivers(*a).ravel(), self.shape[0]
            ),
        ]
        if self.scale == 1:  # on CPU, JAX 0.10.2 loses a NaN in a larger reduction
            options.append(lambda *a: getattr(terms(*a), name)(len(batch) - 1))
        return self.pick(*options)

    def sparse_product(self):
        from jax.experimental import sparse

        self.shares_factor, (count,), size = True, self.slots((9,)), self.shape[0]
        data, where = self.new_floats((count,), is_weight=True), self.new_indices((count, 2), size)
        multiply = self.pick(lambda m, x: m @ x, lambda m, x: m.T @ x, lambda m, x: x.T @ m)
        return lambda *a: multiply(
            sparse.BCOO((data(*a), abs(where(*a).astype(int))), shape=(size, size)),
            self.table(*a).reshape(size, -1),
        )

    def part(self):
        if self.values != "offset" and self.pick(True, False):
            return self.pick(*[self.edges] * 9, self.sparse_product)()
        if self.values in ("fine", "offset") and self.pick(True, True, False):
            return self.casts() if self.values == "fine" else self.differences()
        if self.pick(*range(3)) == 0:
            return self.pick(self.messages, self.messages, self.scores)()
        if self.pick(*range(5)) == 0:
            return self.scatter()
        rows = self.lookup()
        count = len(self.floats)
        for _ in range(self.pick(0, 1, 1, 2)):
            rows = self.changed(rows)
        result = self.reduced(rows)
        self.shares_factor |= len(self.floats) > count + 1
        return result

    def wrapped(self, part):
        def body(*a):
            return jax.checkpoint(part)(*a) if self.recomputes else part(*a)

        def in_scan(floats, indices):
            steps = [jnp.stack([i, i // 2]) for i in indices]
            return lax.map(functools.partial(body, floats), steps) if steps else part(floats, [])

        def in_cond(*a):
            return lax.cond(a[0][0].sum() > 0, lambda *a: body(*a), lambda *a: -body(*a), *a)

        return self.pick(part, part, part, jax.jit(part), jax.checkpoint(part), in_scan, in_cond)


def small_integers(like):
    return np.arange(like.size, dtype=np.float32).reshape(like.shape) % 3 - 1


def gradient(fn):
    """Of a loss whose cotangents are small integers, even where a result is NaN."""

    def loss(floats, indices):
        results = fn(floats, indices)
        scales = [small_integers(x) for x in results]
        return sum((x * scale).sum() for x, scale in zip(results, scales, strict=True))

    return jax.grad(loss)


def mapped(fn):
    return lambda floats, indices: jax.vmap(fn, (None, 0))(
        floats, [jnp.stack([i, i // 2]) for i in [*indices, np.int32(0)]]
    )


def second_derivative(fn):
    return gradient(gradient(fn))


def tangent(fn):
    """Along small integers. With a broadcast of ones, XLA:CPU of JAX 0.10.2 can miscompile it."""
    return lambda floats, indices: jax.jvp(
        lambda floats: fn(floats, indices),
        [floats],
        [[small_integers(x).astype(x.dtype) for x in floats]],
    )[1]


# How each is put around a program `fn`, given `accelerate` or a function that does nothing.
USES = {
    "values": lambda change, fn: change(fn),
    "grad inside": lambda change, fn: change(gradient(fn)),
    "grad outside": lambda change, fn: gradient(change(fn)),
    "grad of grad inside": lambda change, fn: gradient(change(gradient(fn))),
    "grad of grad outside": lambda change, fn: second_derivative(change(fn)),
    "jvp outside": lambda change, fn: tangent(change(fn)),
    "vmap inside": lambda change, fn: change(mapped(fn)),
    "vmap outside": lambda change, fn: mapped(change(fn)),
}


def check(seed, use, accelerate, scale=1):
    """Returns the accelerated program, traced."""
    program = Program(seed, scale)
    if scale > 1 and program.rounds_gradients:
        use = "values"  # JAX rounds each of the many steps of such a gradient
    args, has_gradient = (program.floats, program.indices), use.startswith("grad")
    traced, plain = (jax.jit(USES[use](f, program)).trace(*args) for f in (accelerate, lambda f: f))
    # XLA may itself drop a cast that another follows at once, in either program.
    options = {"xla_allow_excess_precision": False}
    got, expected = (each.lower().compile(options)(*args) for each in (traced, plain))
    # Where the NaNs differ, JAX may have a second answer. Its product of booleans and NaN depends
    # on whether control flow saves the booleans, and LLVM in JAX 0.10.2 can optimise a NaN away.
    for recomputes, more in ((True, {}), (False, {"xla_backend_optimization_level": 0})):
        disputed = [jnp.isnan(a) != jnp.isnan(b) for a, b in zip(got, expected, strict=True)]
        if has_gradient and any(x.any() for x in disputed):
            program.recomputes = recomputes
            second = jax.jit(USES[use](lambda f: f, program)).lower(*args).compile(options | more)
            expected = list(map(jnp.where, disputed, second(*args), expected))
    for a, b in zip(got, expected, strict=True):
        name = f"seed {seed}, {use}, scale {scale}, {program.values} values"
        assert jax.typeof(a) == jax.typeof(b), name
        a, b = np.float32(a), np.float32(b)
        if program.shares_factor or use.startswith("grad of"):
            # A factor that is taken out of a sum may give infinity for NaN, or NaN for infinity.
            a, b = (np.where(np.isinf(x), np.nan, x) for x in (a, b))
        if program.is_exact and not (has_gradient and program.rounds_gradients):
            np.testing.assert_array_equal(a, b, name)
        else:
            is_narrow = program.dtype != np.float32 or program.rounds_gradients
            size = np.abs(b[np.isfinite(b)]).max(initial=1)
            np.testing.assert_allclose(
                a, b, atol=size * (3e-2 if is_narrow else 1e-5), err_msg=name
            )
    return traced


def sites_in(fn, *args):
    """Those of `jax.jit(fn)`, at any depth."""

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            yield from filter(None, [site_of(eqn)])
            for inner in jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return list(walk(jax.jit(fn).trace(*args).jaxpr.jaxpr))
