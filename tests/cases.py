"""Random programs over every public function, and the differential check of one of them.

A program fixes shapes, dtypes and options; it is compiled once and run on several draws of data.
Generators take anything with the interface of `random.Random`, which Hypothesis can shrink.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgather as jg
from tests import ragged_cases, reference, sparse_cases
from tests.draws import (
    INTEGERS,
    SUM_TYPES,
    SUMMED,
    any_bits,
    assert_same_numbers,
    draw_indices,
    random_shape,
    random_size,
    small_numbers,
    some_ones,
)

DTYPES = [*SUMMED, *SUMMED, *INTEGERS, "bool"]
MODES = ["clip", "fill", "promise_in_bounds"]


@dataclasses.dataclass
class Program:
    described: str
    shape: tuple
    index_shapes: list
    sizes: list  # of the indexed axes, to draw indices around
    mask_shape: tuple
    mode: str
    call: Callable  # (operand, indices, **options)
    sources: Callable  # (indices, mode, mask)
    plain: Callable | None = None  # the same in JAX, where JAX has it
    numbers: lax.GatherDimensionNumbers | None = None


def gather(random):
    shape = random_shape(random, random.randint(0, 4))
    axes = range(len(shape))
    kinds = [
        random.choice(["offset", "offset", "collapsed", "batching"]) if n else "offset"
        for n in shape
    ]
    batching = [a for a in axes if kinds[a] == "batching"]
    indexed = [a for a in axes if a not in batching and random.randrange(3) < 2]
    random.shuffle(indexed)
    sizes = [
        random.choice([n, random.randint(min(n, 1), n)]) if k == "offset" else 1
        for n, k in zip(shape, kinds, strict=True)
    ]
    batch = [(n, None) for n in random_shape(random, random.randint(0, 2), 40)] + [
        (shape[a], a) for a in batching
    ]
    random.shuffle(batch)
    offsets = kinds.count("offset")
    numbers = lax.GatherDimensionNumbers(
        tuple(sorted(random.sample(range(len(batch) + offsets), offsets))),
        tuple(a for a in axes if kinds[a] == "collapsed"),
        tuple(indexed),
        tuple(batching),
        tuple([paired for _, paired in batch].index(a) for a in batching),
    )
    batch_shape = tuple(n for n, _ in batch)
    return Program(
        f"gather {numbers} {sizes}",
        shape,
        [(*batch_shape, len(indexed))],
        [[shape[a] - sizes[a] + 1 for a in indexed]],
        batch_shape,
        random.choice(MODES),
        lambda x, i, **options: jg.gather(x, i[0], numbers, sizes, **options),
        lambda i, mode, mask: reference.gather(shape, i[0], numbers, sizes, mode, mask),
        lambda x, i, **options: lax.gather(x, i[0], numbers, sizes, **options),
        numbers,
    )


def take(random):
    shape = random_shape(random, random.randint(1, 3), empty=False)
    axis, wrap = random.randrange(len(shape)), random.randrange(3) < 2
    index_shape, mode = (
        random_shape(random, random.randint(0, 2), 70),
        random.choice(["fill", "clip", "wrap"]),
    )
    return Program(
        f"take axis {axis} wrap {wrap}",
        shape,
        [index_shape],
        [shape[axis]],
        index_shape,
        mode,
        lambda x, i, **options: jg.take(x, i[0], axis, wrap_negative_indices=wrap, **options),
        lambda i, mode, mask: reference.take(
            shape, i[0], axis, mode, wrap and mode == "fill", mask
        ),
    )


def take_along_axis(random):
    full = random_shape(random, random.randint(1, 4))
    axis, wrap = random.randrange(len(full)), random.randrange(3) < 2
    shape = tuple(n or int(a == axis) for a, n in enumerate(some_ones(random, full)))
    index_shape = tuple(
        random_size(random) if a == axis else n for a, n in enumerate(some_ones(random, full))
    )
    result = np.broadcast_shapes(index_shape, (*shape[:axis], 1, *shape[axis + 1 :]))
    return Program(
        f"take_along_axis axis {axis} wrap {wrap}",
        shape,
        [index_shape],
        [shape[axis]],
        result,
        random.choice(MODES),
        lambda x, i, **options: jg.take_along_axis(
            x, i[0], axis, wrap_negative_indices=wrap, **options
        ),
        lambda i, mode, mask: reference.along(shape, i[0], axis, mode, wrap, mask),
    )


def gather_elements(random):
    shape = random_shape(random, random.randint(1, 3), empty=False)
    axis = random.randrange(len(shape))
    index_shape = tuple(
        random_size(random) if a == axis else random.randint(1, n) for a, n in enumerate(shape)
    )
    return Program(
        f"gather_elements axis {axis}",
        shape,
        [index_shape],
        [shape[axis]],
        index_shape,
        random.choice(MODES),
        lambda x, i, **options: jg.gather_elements(x, i[0], axis, **options),
        lambda i, mode, mask: reference.along(shape, i[0], axis, mode, True, mask, crop=True),
    )


def gather_windows(random):
    shape = random_shape(random, random.randint(1, 3), empty=False)
    mode = random.choice(["pad", "edge", "wrap", "clip", "fill"])
    indexed = random.sample(range(len(shape)), random.randint(0, len(shape)))
    extra = 0 if mode in ("clip", "fill") else 3
    window = tuple(random.choice([n, random.randint(1, n + extra)]) for n in shape)
    batch = random_shape(random, random.randint(0, 2), 12)
    return Program(
        f"gather_windows {window} {indexed}",
        shape,
        [(*batch, len(indexed))],
        [[shape[a] for a in indexed]],
        batch,
        mode,
        lambda x, i, **options: jg.gather_windows(
            x, i[0], window, dimension_map=indexed, **options
        ),
        lambda i, mode, mask: reference.windows(shape, i[0], window, indexed, mode, mask),
    )


def index(random):
    shape = random_shape(random, random.randint(1, 4), empty=False)
    common, wrap = random_shape(random, random.randint(0, 3), 60), random.randrange(3) < 2
    key, index_shapes, sizes, certain = [], [], [], random.randrange(len(shape))
    for a, n in enumerate(shape):
        key += [None] * (random.randrange(6) == 5)
        if a == certain or random.randrange(2):
            key.append(len(sizes))
            index_shapes.append(some_ones(random, common)[random.randint(0, len(common)) :])
            sizes.append(n)
        else:
            bounds = [random.choice([None, None, random.randint(-n, n)]) for _ in range(2)]
            key.append(slice(*bounds, random.choice([None, None, 2, -1])))

    def filled(indices):
        return tuple(indices[item] if isinstance(item, int) else item for item in key)

    return Program(
        f"index {key} wrap {wrap}",
        shape,
        index_shapes,
        sizes,
        np.broadcast_shapes(*index_shapes),
        random.choice(MODES),
        lambda x, i, **options: jg.index(x, filled(i), wrap_negative_indices=wrap, **options),
        lambda i, mode, mask: reference.index(shape, filled(i), mode, wrap, mask),
    )


GATHERS = [gather, take, take_along_axis, gather_elements, gather_windows, index]


def check_gather(make, random, engine, draws=3):
    """Values bit for bit, then the gradient, and for `gather` also `scatter_add` and `lax`."""
    program, rng = make(random), np.random.default_rng(random.randrange(2**32))
    dtype = jnp.dtype(random.choice(DTYPES))
    index_types = [random.choice(["int32"] * 8 + INTEGERS) for _ in program.sizes]
    mask_shape = some_ones(random, program.mask_shape) if random.randrange(3) == 2 else None
    fill, mode = random.choice([None, None, 3]), program.mode
    options = {"mode": mode, "implementation": engine.implementation}
    inexact, scatters = jnp.issubdtype(dtype, jnp.inexact), program.numbers and dtype != np.bool_

    def everything(bits, numbers, indices, mask, dense):
        def call(x):
            return program.call(x, indices, mask=mask, fill_value=fill, **options)

        gradient = jax.vjp(call, numbers)[1](dense)[0] if inexact else None
        if not scatters:
            return call(bits), gradient, None
        transposed = lax.ScatterDimensionNumbers(*program.numbers)
        return (
            call(bits),
            gradient,
            jg.scatter_add(numbers, indices[0], dense, transposed, mask=mask, **options),
        )

    compiled = None
    for draw in range(draws):
        specs = zip(program.index_shapes, program.sizes, index_types, strict=True)
        indices = [draw_indices(rng, *spec, wild=draw % 3 > 0) for spec in specs]
        mask = None if mask_shape is None else np.asarray(rng.random(mask_shape) < 0.7)
        read, written = (
            program.sources(indices, m if mode == "promise_in_bounds" else mode, mask)
            for m in ("clip", "fill")
        )
        bits, numbers = (
            any_bits(rng, program.shape, dtype),
            small_numbers(rng, program.shape, dtype),
        )
        dense = small_numbers(rng, read.shape, dtype)
        if inexact:
            dense[written < 0] = np.nan
        arguments = (bits, numbers, indices, mask, dense)
        try:
            compiled = compiled or engine.compile(
                everything, *arguments, empty=not (read.size and bits.size)
            )
            values, gradient, scattered = compiled(*arguments)
            outside = fill or (reference.default_fill(dtype) if mode == "fill" else 0)
            expected = reference.read(bits, read, outside, fill or 0)
            reference.assert_same_bits(values, np.asarray(expected), engine.name != "xla")
            if gradient is not None:
                assert_same_numbers(gradient, reference.add(np.zeros_like(numbers), written, dense))
            if scattered is not None:
                assert_same_numbers(scattered, reference.add(numbers, written, dense))
            if (
                program.plain
                and draw == 1
                and mask is None
                and index_types == ["int32"]
                and bits.size
            ):
                plain = jax.jit(lambda *a: program.plain(*a, mode=mode, fill_value=fill))(
                    bits, indices
                )
                reference.assert_same_bits(values, plain, nan_payloads=False)
        except Exception as error:
            error.add_note(
                f"{program.described}: {dtype}{program.shape} "
                f"at {index_types}{program.index_shapes}, "
                f"mode {mode}, mask {mask_shape}, fill {fill}, draw {draw}"
            )
            raise


def check_sum(random, engine, draws=3):
    rng = np.random.default_rng(random.randrange(2**32))
    shape = (random_size(random, False), *random_shape(random, random.randint(0, 2), 300))
    index_shape = random_shape(random, random.randint(1, 3), 150)
    table_type, weight_type = map(jnp.dtype, random.choice(SUM_TYPES))
    weight_shape = (
        some_ones(random, index_shape)[random.choice([0, 0, 1]) :]
        if random.randrange(4) < 3
        else None
    )
    mask_shape = some_ones(random, index_shape) if random.randrange(3) == 2 else None
    mode, wrap, index_type = (
        random.choice(["fill", "clip"]),
        random.randrange(3) < 2,
        random.choice(["int32"] * 8 + INTEGERS),
    )
    dtype = table_type if weight_shape is None else jnp.result_type(table_type, weight_type)

    def everything(table, weights, indices, mask, dense):
        options = {
            "mode": mode,
            "wrap_negative_indices": wrap,
            "implementation": engine.implementation,
        }
        result, backward = jax.vjp(
            lambda t, w: jg.gather_sum(t, indices, w, mask=mask, **options), table, weights
        )
        if not jnp.issubdtype(dtype, jnp.inexact):
            return result, None, None
        return result, *(
            None if g is None or g.dtype == jax.dtypes.float0 else g for g in backward(dense)
        )

    compiled, bag_axis = None, len(index_shape) - 1
    for draw in range(draws):
        indices = draw_indices(rng, index_shape, shape[0], index_type, wild=draw % 3 > 0)
        mask = None if mask_shape is None else rng.random(mask_shape) < 0.7
        table, dense = (
            small_numbers(rng, shape, table_type),
            small_numbers(rng, index_shape[:-1] + shape[1:], dtype),
        )
        weights = None if weight_shape is None else small_numbers(rng, weight_shape, weight_type)
        sources = reference.take(shape, indices, 0, mode, wrap, mask)
        rows = reference.read(reference.exact(table), sources, 0, 0)
        factors = np.broadcast_to(1 if weights is None else reference.exact(weights), index_shape)
        factors = factors.reshape(index_shape + (1,) * (len(shape) - 1))
        spread = np.expand_dims(reference.exact(dense), bag_axis)
        arguments = (table, weights, indices, mask, dense)
        try:
            compiled = compiled or engine.compile(everything, *arguments, empty=not sources.size)
            result, by_table, by_weights = compiled(*arguments)
            assert result.dtype == dtype
            assert_same_numbers(result, (rows * factors).sum(bag_axis))
            if by_table is not None:
                terms = spread * factors if table_type.kind == "c" else (spread * factors).real
                assert_same_numbers(by_table, reference.add(np.zeros_like(table), sources, terms))
            if by_weights is not None:
                dots = (rows * spread).sum(tuple(range(bag_axis + 1, rows.ndim)))
                dots = dots.sum(tuple(range(dots.ndim - weights.ndim)))
                dots = dots.sum(
                    tuple(a for a, n in enumerate(weight_shape) if n == 1), keepdims=True
                )
                assert_same_numbers(by_weights, dots if weight_type.kind == "c" else dots.real)
        except Exception as error:
            error.add_note(
                f"gather_sum: {table_type}{shape} at {index_type}{index_shape}, weights "
                f"{weight_type}{weight_shape}, mode {mode}, wrap {wrap}, "
                f"mask {mask_shape}, draw {draw}"
            )
            raise


CHECKS = {"gather_sum": check_sum, **ragged_cases.CHECKS, "sparse": sparse_cases.check_sparse_bags}
KINDS = [*(make.__name__ for make in GATHERS), *CHECKS]


def check(kind, random, engine, draws=3):
    with jax.enable_x64():
        if kind in CHECKS:
            return CHECKS[kind](random, engine, draws)
        return check_gather(globals()[kind], random, engine, draws)
