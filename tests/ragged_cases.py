"""Random calls of `gather_reduce`, `gather_dot` and `segment_sum`, against NumPy loops."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxgather as jg
from tests import reference
from tests.draws import (
    INTEGERS,
    SUM_TYPES,
    SUMMED,
    assert_same_numbers,
    draw_indices,
    random_shape,
    random_size,
    small_numbers,
    some_ones,
)

INDEX_TYPES = ["int32"] * 12 + INTEGERS


def _with_gradients(fn, arrays, cotangent):
    result, backward = jax.vjp(fn, *arrays)
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, [None] * len(arrays)
    return result, [
        None if g is None or g.dtype == jax.dtypes.float0 else g for g in backward(cotangent)
    ]


def _assert_gradient(got, exact):
    """`exact` may still have the axes along which the input was broadcast."""
    if got is None:
        return
    exact = exact.sum(tuple(range(exact.ndim - got.ndim)))
    exact = exact.sum(tuple(a for a, n in enumerate(got.shape) if n == 1), keepdims=True)
    exact = exact if got.dtype.kind == "c" else exact.real
    assert_same_numbers(got, exact)


def _draw_ids(rng, slots, count, dtype, draw):
    """Sorted, then unsorted and wild, then sorted and wild."""
    ids = draw_indices(rng, (slots,), count, dtype, wild=draw % 3 > 0)
    return ids if draw % 3 == 1 else np.sort(ids)


def _draw_offsets(rng, slots, count, dtype, draw):
    """Every third draw is bad."""
    if draw % 3 == 2:
        return draw_indices(rng, (count + 1,), slots + 1, dtype, wild=True)
    return np.sort(draw_indices(rng, (count + 1,), slots + 1, dtype, wild=False))


def check_gather_reduce(random, engine, draws):
    rng = np.random.default_rng(random.randrange(2**32))
    given = random.choice(["segment_ids", "segment_ids", "offsets", None])
    reduce = random.choice(["sum", "sum", "mean", "max", "min"])
    shape = (random_size(random, False), *random_shape(random, random.randint(0, 2), 200))
    slots = (random_size(random) * random.choice([1, 1, 9]),)
    slots = slots if given else random_shape(random, random.randint(1, 3), 100)
    count = random_size(random) if given else int(np.prod(slots[:-1]))
    types = [pair for pair in SUM_TYPES if "float8" not in pair[0] or reduce == "sum"]
    types = [p for p in types if reduce in ("sum", "mean") or "complex" not in "".join(p)]
    # The extreme of products that overflow would depend on the type in which they are made.
    types = [p for p in types if reduce == "sum" or p[0] != "uint8"]
    table_type, weight_type = map(jnp.dtype, random.choice(types))
    gathered = (*slots, *shape[1:])
    weight_shape = random.choice([None, some_ones(random, slots), some_ones(random, gathered)])
    mask_shape = some_ones(random, slots) if random.randrange(3) == 2 else None
    mode, wrap = random.choice(["fill", "clip", "promise_in_bounds"]), random.randrange(3) < 2
    index_type, segment_type = random.choice(INDEX_TYPES), random.choice(INDEX_TYPES)
    options = {"reduce": reduce, "mode": mode, "wrap_negative_indices": wrap}
    options |= {"segments_are_sorted": random.random() < 0.5}
    options |= {"num_segments": count} if given == "segment_ids" else {}
    result_shape = (*((count,) if given else slots[:-1]), *shape[1:])

    def call(table, weights, indices, mask, segments):
        more = {given: segments} if given else {}
        return jg.gather_reduce(
            table,
            indices,
            weights,
            mask=mask,
            implementation=engine.implementation,
            **options,
            **more,
        )

    def everything(table, weights, cotangent, *rest):
        alone = call(table, weights, *rest)
        cotangent = cotangent.astype(alone.dtype)
        return alone, *_with_gradients(lambda t, w: call(t, w, *rest), (table, weights), cotangent)

    compiled = None
    for draw in range(draws):
        indices = draw_indices(rng, slots, shape[0], index_type, wild=draw % 3 > 0)
        mask = None if mask_shape is None else rng.random(mask_shape) < 0.7
        table = small_numbers(rng, shape, table_type)
        weights = None if weight_shape is None else small_numbers(rng, weight_shape, weight_type)
        segments, ids = None, np.repeat(np.arange(count), slots[-1]).tolist()
        if given == "segment_ids":
            segments = _draw_ids(rng, slots[0], count, segment_type, draw)
            ids = segments.tolist()
        elif given == "offsets":
            segments = _draw_offsets(rng, slots[0], count, segment_type, draw)
            ids = [sum(o <= e for o in segments.tolist()) - 1 for e in range(slots[0])]

        read, written = (
            reference.take(
                shape, indices, 0, m if mode == "promise_in_bounds" else mode, wrap, mask
            )
            for m in ("clip", "fill")
        )
        factors = np.ones(()) if weights is None else reference.exact(weights)
        if factors.ndim != len(gathered):
            factors = factors.reshape(factors.shape + (1,) * (len(shape) - 1))
        factors = np.broadcast_to(factors, gathered)
        rows = reference.read(reference.exact(table), read, 0, 0)
        by_slot = (len(ids), int(np.prod(shape[1:])))
        expected, shares, sizes = reference.reduce_by_segment(
            (rows * factors).reshape(by_slot), (read >= 0).reshape(by_slot), ids, count, reduce
        )
        # A mean's gradients are exact for a multiple of its divisor, if that is a power of two.
        scale = sizes if reduce == "mean" else 1
        unit = rng.integers(-1, 2, expected.shape) * (scale & (scale - 1) == 0)
        cotangent = np.float64(unit * scale).reshape(result_shape)
        spread = np.pad(unit, ((0, 1), (0, 0)))[[s if 0 <= s < count else -1 for s in ids]]
        spread = (spread * shares).reshape(gathered)
        arguments = (table, weights, cotangent, indices, mask, segments)
        try:
            compiled = compiled or engine.compile(
                everything, *arguments, empty=not (read.size and count), indexes=given == "offsets"
            )
            alone, result, (by_table, by_weights) = compiled(*arguments)
            if given == "offsets" and draw % 3 == 2:
                continue  # any result will do
            expected = expected.reshape(result_shape)
            for got in (alone, result):
                if reduce == "mean":
                    tolerance = 4 * float(jnp.finfo(got.dtype).eps)
                    np.testing.assert_allclose(reference.exact(got), expected, rtol=tolerance)
                else:
                    assert_same_numbers(got, expected)
            if np.array_equal(cotangent.astype(result.dtype), cotangent):
                terms = reference.add(np.zeros(shape, complex), written, spread * factors)
                _assert_gradient(by_table, terms)
                dots = rows * spread
                if weights is not None and weights.ndim != len(gathered):
                    dots = dots.sum(tuple(range(len(slots), len(gathered))))
                _assert_gradient(by_weights, dots)
        except Exception as error:
            error.add_note(
                f"gather_reduce {options}: {table_type}{shape} at {index_type}{slots}, weights "
                f"{weight_type}{weight_shape}, {count} of {given}, mask {mask_shape}, draw {draw}"
            )
            raise


def check_gather_dot(random, engine, draws):
    rng = np.random.default_rng(random.randrange(2**32))
    row = random_shape(random, random.randint(1, 3), 150)
    shapes = [(random_size(random, False), *row) for _ in range(2)]
    common = random_shape(random, random.randint(0, 3), 100)
    index_shapes = [some_ones(random, common)[random.choice([0, 0, 1]) :] for _ in range(2)]
    slots = np.broadcast_shapes(*index_shapes)
    types = list(map(jnp.dtype, random.sample(random.choice(SUM_TYPES), 2)))
    index_types = [random.choice(INDEX_TYPES) for _ in range(2)]
    mask_shape = some_ones(random, slots) if random.randrange(3) == 2 else None
    mode, wrap = random.choice(["fill", "clip", "promise_in_bounds"]), random.randrange(3) < 2
    options = {"mode": mode, "wrap_negative_indices": wrap, "implementation": engine.implementation}

    def everything(tables, indices, mask, cotangent):
        def call(a, b):
            return jg.gather_dot(a, indices[0], b, indices[1], mask=mask, **options)

        return _with_gradients(call, tables, cotangent)

    compiled, dtype = None, jnp.result_type(*types)
    for draw in range(draws):
        tables = [small_numbers(rng, *pair) for pair in zip(shapes, types, strict=True)]
        specs = zip(index_shapes, shapes, index_types, strict=True)
        indices = [
            draw_indices(rng, own, shape[0], t, wild=draw % 3 > 0) for own, shape, t in specs
        ]
        mask = None if mask_shape is None else np.asarray(rng.random(mask_shape) < 0.7)
        cotangent = small_numbers(rng, (*slots, *row[:-1]), dtype)
        read, written = (
            [
                reference.take(shape, np.broadcast_to(i, slots), 0, each, wrap, mask)
                for shape, i in zip(shapes, indices, strict=True)
            ]
            for each in (m if mode == "promise_in_bounds" else mode for m in ("clip", "fill"))
        )
        rows = [
            reference.read(reference.exact(t), r, 0, 0) for t, r in zip(tables, read, strict=True)
        ]
        arguments = (tables, indices, mask, cotangent)
        try:
            compiled = compiled or engine.compile(everything, *arguments, empty=not read[0].size)
            result, gradients = compiled(*arguments)
            assert result.dtype == dtype
            assert_same_numbers(result, np.asarray((rows[0] * rows[1]).sum(-1)))
            for k, gradient in enumerate(gradients):
                terms = reference.exact(cotangent)[..., None] * rows[1 - k]
                _assert_gradient(
                    gradient, reference.add(np.zeros(shapes[k], complex), written[k], terms)
                )
        except Exception as error:
            error.add_note(
                f"gather_dot {options}: {types}{shapes} at {index_types}{index_shapes}, "
                f"mask {mask_shape}, draw {draw}"
            )
            raise


def check_segment_sum(random, engine, draws):
    rng = np.random.default_rng(random.randrange(2**32))
    slots, count = random_size(random) * random.choice([1, 9]), random_size(random, False)
    shape = (count, *random_shape(random, random.randint(0, 2), 100))
    dtype, id_type = jnp.dtype(random.choice([*SUMMED, *INTEGERS])), random.choice(INDEX_TYPES)
    mode, has_mask = random.choice([None, "clip", "promise_in_bounds"]), random.randrange(3) == 2
    # XLA may trust a false hint, if it is asked for by name.
    is_hinted = engine.name != "xla" and random.random() < 0.5

    def call(data, ids, mask):
        options = {"mode": mode, "mask": mask, "implementation": engine.implementation}
        return jg.segment_sum(data, ids, count, is_hinted, **options)

    compiled = None
    for draw in range(draws):
        data, ids = (
            small_numbers(rng, (slots, *shape[1:]), dtype),
            _draw_ids(rng, slots, count, id_type, draw),
        )
        mask = rng.random(slots) < 0.7 if has_mask else None
        written = reference.take(shape, ids, 0, "clip" if mode == "clip" else "fill", False, mask)
        try:
            compiled = compiled or engine.compile(call, data, ids, mask, empty=not data.size)
            result = compiled(data, ids, mask)
            assert result.dtype == dtype
            assert_same_numbers(result, reference.add(np.zeros(shape, dtype), written, data))
        except Exception as error:
            error.add_note(
                f"segment_sum: {dtype}{data.shape} into {count}, mode {mode}, draw {draw}"
            )
            raise


CHECKS = {
    "gather_reduce": check_gather_reduce,
    "gather_dot": check_gather_dot,
    "segment_sum": check_segment_sum,
}
