"""Each kernel gets the plans that it is meant for. Every kernel that can run a plan agrees with
NumPy, at sizes where tiles, tasks and blocks have edges."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgather as jg
from tests import engines, reference
from tests.draws import small_numbers

pytestmark = pytest.mark.kernels


# Each gives the call, where NumPy finds each element of its result, and what a missing one is.
def rows(axis=0):
    def sources(shape, i):
        return reference.take(shape, i, axis, "fill", True)

    return functools.partial(jg.take, axis=axis), sources, np.nan


def along(axis):
    def sources(shape, i):
        return reference.along(shape, i, axis, "fill", True)

    return functools.partial(jg.take_along_axis, axis=axis), sources, np.nan


def windows(window, mode):
    def sources(shape, i):
        return reference.windows(shape, i, window, range(i.shape[-1]), mode)

    call = functools.partial(jg.gather_windows, window_shape=window, mode=mode)
    return call, sources, 0 if mode == "pad" else np.nan


ROW_THEN_COLUMNS = (
    lambda x, i, **k: jg.index(x, (i[:, :1], i), mode="fill", **k),
    lambda shape, i: reference.index(shape, (i[:, :1], i), "fill", True),
    np.nan,
)
SUMS = jg.gather_sum, rows()[1], 0

STAGED, LINES = "axis staged in shared memory", "sums by line in shared memory"
ALIGNED, SHIFTED, DIRECT = "aligned runs", "shifted runs", "direct loads"
COPIES, STRIPS, STRIP_SUMS = "row copies", "column strips", "sums by column strip"
SECTIONS, BUCKETS = "sums by section", "sums bucketed by destination"
SORTED, BAGS, SEGMENTS = "sums over sorted rows", "bag sums", "sums by segment"
TILES, ELSE_SECTIONS, ELSE_BUCKETS = (
    f"{SEGMENTS}, else by {x}" for x in ("tile", "section", "bucket")
)
F32, BF16, F16, F8 = "float32", "bfloat16", "float16", "float8_e5m2"

# The call, its operand, its indices and their bound; then the kernels on CPU and on CUDA.
# fmt: off
PLANS = {
    "rows": (rows(), BF16, (3001, 136), (1203,), 3001, (COPIES, BUCKETS), (ALIGNED, SORTED)),
    "odd rows": (rows(), F16, (2001, 77), (1500,), 2001, (COPIES, BUCKETS), (SHIFTED, SORTED)),
    "short rows": (rows(), F32, (9001, 23), (12001,), 9001, (COPIES, SECTIONS), (DIRECT, SORTED)),
    "tiny rows": (rows(), F32, (5000, 3), (40001,), 5000, (COPIES, SECTIONS), (DIRECT, SORTED)),
    "scalars": (rows(), F32, (200_003,), (10001,), 200_003, (COPIES, SECTIONS), (DIRECT, SORTED)),
    "few scalars": (rows(), F16, (200_003,), (9001,), 200_003, (COPIES, BUCKETS), (DIRECT, SORTED)),
    "long rows": (rows(), F32, (3, 140_001), (2,), 3, (COPIES, BUCKETS), (SHIFTED, SORTED)),
    "columns": (rows(1), F32, (301, 520), (264,), 520, (COPIES, SECTIONS), (STAGED, LINES)),
    "few columns": (rows(1), F32, (3001, 10), (7,), 10, (COPIES, SECTIONS), (STAGED, LINES)),
    "last axis": (along(1), BF16, (700, 132), (700, 140), 132, (COPIES, SECTIONS), (STAGED, LINES)),
    "odd axis": (along(1), F32, (701, 131), (701, 97), 131, (COPIES, SECTIONS), (STAGED, LINES)),
    "first axis": (
        along(0), F32, (130, 2124), (70, 2124), 130, (STRIPS, STRIP_SUMS), (STAGED, LINES)),
    "tall tile": (
        along(1), F32, (9, 1700, 70), (9, 430, 70), 1700, (COPIES, SECTIONS), (DIRECT, LINES)),
    "row, then columns": (
        ROW_THEN_COLUMNS, F32, (700, 700), (90, 600), 700,
        (COPIES, SECTIONS), (DIRECT, SORTED)),
    "crops": (
        windows((9, 16, 3), "clip"), F8, (90, 91, 3), (700, 2), 80,
        (COPIES, SECTIONS), (SHIFTED, SORTED)),
    "stencils": (
        windows((3, 5), "fill"), F32, (401, 403), (18001, 2), 396,
        (COPIES, SECTIONS), (DIRECT, SORTED)),
    "frames": (
        windows((400,), "fill"), F32, (150_000,), (300, 1), 150_000,
        (COPIES, BUCKETS), (SHIFTED, SORTED)),
    "padded": (
        windows((12, 40), "pad"), F32, (60, 70), (200, 2), 60,
        (COPIES, SECTIONS), (SHIFTED, SORTED)),
    "ring": (
        windows((50, 3), "wrap"), F16, (40, 3), (500, 1), 40,
        (COPIES, SECTIONS), (SHIFTED, SORTED)),
    "bags": (SUMS, BF16, (900, 200), (130, 21), 900, (BAGS, BUCKETS), (BAGS, SORTED)),
    "long bags": (SUMS, F32, (900, 71), (3, 1301), 900, (SEGMENTS, SECTIONS), (SEGMENTS, SORTED)),
}
# fmt: on


@functools.lru_cache(1)
def case(name):
    """The call with its gradient. Then inputs and NumPy's results, for indices that are all in
    range and for some that are not."""
    (call, sources_of, fill), dtype, shape, index_shape, bound, *_ = PLANS[name]
    rng, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    table, tame = small_numbers(rng, shape, dtype), rng.integers(0, bound, index_shape)
    wild = np.where(
        rng.random(index_shape) < 0.02, rng.integers(-2 * bound, 2 * bound, index_shape), tame
    )
    dense = small_numbers(rng, jax.eval_shape(call, table, np.int32(tame)).shape, dtype)

    def both(table, indices, dense):
        result, backward = jax.vjp(lambda x: call(x, indices, implementation="ffi"), table)
        return result, *backward(dense)

    draws = []
    for indices in map(np.int32, (tame, wild)):
        sources = sources_of(shape, indices)
        result, updates = reference.read(table, sources, fill, 0), dense
        if call is jg.gather_sum:
            result, updates = reference.exact(result).sum(1), dense[:, None]
        gradient = reference.add(np.zeros_like(table), sources, updates)
        draws.append(((table, indices, dense), (result.astype(dtype), gradient.astype(dtype))))
    return both, draws


@pytest.mark.parametrize(
    "spec", [*(f"cpu/default/{level}" for level in engines.FULL_LEVELS), *engines.CUDA]
)
@pytest.mark.parametrize("name", PLANS)
def test_the_usual_kernels_and_all_others_agree_with_numpy(name, spec):
    both, draws = case(name)
    on_cpu, on_cuda = PLANS[name][-2:]
    others = [(COPIES, BUCKETS), (STRIPS, SECTIONS), (STRIP_SUMS, BAGS), (SEGMENTS,)]
    others += [(ELSE_SECTIONS, ELSE_BUCKETS)]
    if not spec.startswith("cpu"):
        others = [(DIRECT, SORTED), (STAGED, LINES), (ALIGNED, SHIFTED, BAGS), (SEGMENTS,)]
        others += [engines.VARIANTS["cuda"][variant][1] for variant in ("deep", "shared")]
    seen = set()
    for preferred in [(), *others]:
        with engines.using(spec, preferred) as engine:
            chosen = tuple(re.findall("native: (.*)", jg.explain(both, *draws[0][0])))
            assert preferred or chosen == (on_cpu if engine.name == "cpu" else on_cuda)
            if seen.issuperset(chosen):
                continue
            seen.update(chosen)
            compiled = engine.compile(both, *draws[0][0])
            for args, results in draws[1:] if preferred else draws:
                for got, want in zip(compiled(*args), results, strict=True):
                    reference.assert_same_bits(got, want, nan_payloads=False)


@pytest.mark.parametrize("width", [16, 300])
def test_results_that_bypass_the_cache(cpu, width):
    table = np.random.default_rng(0).integers(0, 2**31, (1000, width), np.int32)
    picks = np.arange(17 * 2**18 // width) * 7 % 1003
    take = functools.partial(jg.take, axis=0, fill_value=-1, implementation="ffi")
    result = cpu.run(take, table, picks)
    np.testing.assert_array_equal(
        result, np.pad(table, ((0, 3), (0, 0)), constant_values=-1)[picks]
    )


@pytest.mark.parametrize("level", engines.CPU.levels())
@pytest.mark.parametrize(("dtype", "weight_dtype"), [(F32, F32), (BF16, BF16), (BF16, F32)])
def test_bag_sums_of_every_number_of_registers(level, dtype, weight_dtype):
    """Bags of 37 do not divide a block's rows, and bags of 600 span blocks."""
    rng = np.random.default_rng(0)
    widths = [*range(1, 18), *range(23, 200, 8), 256, 389]
    tables = [small_numbers(rng, (50, width), jnp.dtype(dtype)) for width in widths]
    for shape in [(30, 37), (2, 600)]:
        picks = rng.integers(0, 52, shape, np.int32)
        weights = small_numbers(rng, shape, jnp.dtype(weight_dtype))

        def sums(tables, picks, weights):
            return [jg.gather_sum(t, picks, weights, implementation="ffi") for t in tables]

        with engines.using(f"cpu/default/{level}") as engine:
            results = engine.run(sums, tables, picks, weights)
        for table, result in zip(tables, results, strict=True):
            rows = np.pad(table.astype(float), ((0, 2), (0, 0)))[picks]
            expected = np.einsum("bk,bkd->bd", weights.astype(float), rows)
            np.testing.assert_array_equal(result, expected.astype(result.dtype))


@pytest.mark.parametrize("level", engines.FULL_LEVELS)
@pytest.mark.parametrize("dtype", ["int32", "uint32", "int16"])
def test_the_remainder_of_any_index(level, dtype):
    """The kernel multiplies by a reciprocal, which errs first beside a multiple of the size."""
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    with engines.using(f"cpu/default/{level}") as engine:
        for size in (1, 3, 49, 1024, 99_991, 2**24 + 1):
            drawn = np.append(rng.integers(info.min, info.max, 2000), [info.min, info.max, 0])
            near = (drawn // size * size)[:, None] + [-1, 0, 1]
            picks = np.append(drawn, near.clip(info.min, info.max))
            wrapped = functools.partial(jg.take, mode="wrap", implementation="ffi")
            result = engine.run(wrapped, np.arange(size, dtype=np.int32), picks.astype(dtype))
            np.testing.assert_array_equal(result, picks % size)


@pytest.mark.parametrize("variant", ["default", "segments"])
@pytest.mark.parametrize(("dtype", "width"), [(F32, 1), (F32, 4), (F32, 24), (BF16, 3), (F16, 100)])
@pytest.mark.parametrize("dropped", [0, 0.2])
def test_short_segments_in_order(variant, dtype, width, dropped):
    """They are added in memory, between cuts or in a buffer, and there are gaps among them."""
    rng, count = np.random.default_rng(0), 60_000
    ids = np.sort(rng.integers(0, 25_000, count, np.int32))
    ids = np.where(rng.random(count) < dropped, -1, ids + 3000 * (ids > 9000))
    rows = small_numbers(rng, (count, width), jnp.dtype(dtype))
    expected = np.zeros((29_001, width))
    np.add.at(expected, ids, rows.astype(float))

    def sums(rows, ids):
        options = {"num_segments": 29_000, "implementation": "ffi"}
        return (
            jg.segment_sum(rows, ids, indices_are_sorted=True, **options),
            jg.gather_reduce(rows, jnp.arange(count), segment_ids=ids, **options),
        )

    with engines.using(f"cpu/{variant}") as engine:
        assert re.findall("native: ([^,\n]*)", jg.explain(sums, rows, ids)) == [SEGMENTS] * 2
        for result in engine.run(sums, rows, ids):
            np.testing.assert_array_equal(result, expected[:-1].astype(rows.dtype))


@pytest.mark.parametrize("level", engines.FULL_LEVELS)
@pytest.mark.parametrize("dtype", [F32, "float64", "int32"])
@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_sums_of_rows_of_up_to_four_numbers(x64, level, dtype, width):
    """Segments are empty, shorter than a vector, or longer than a block. Some slots drop out."""
    rng, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    lengths = np.append(rng.integers(0, 20, 9000), [1500, 0, 0, 70_000, 1])
    lengths = rng.permutation(np.append(lengths, -lengths.sum() % 5))
    ids, count = np.repeat(np.arange(len(lengths)), lengths), len(lengths)
    table, weights = (small_numbers(rng, shape, dtype) for shape in [(700, width), ids.shape])
    picks, order = rng.integers(0, 700, len(ids)), rng.permutation(len(ids))
    picks[rng.integers(0, len(ids), 100)] = 700
    terms = np.pad(table, ((0, 1), (0, 0)))[picks] * weights[:, None]
    expected = np.zeros((count, width), dtype)
    np.add.at(expected, ids, terms)

    def sums(table, picks, weights, ids, offsets, shuffled, terms):
        reduce = functools.partial(jg.gather_reduce, table, implementation="ffi")
        return (
            reduce(picks, weights, offsets=offsets),
            reduce(picks, weights, segment_ids=ids, num_segments=count),
            reduce(*shuffled[:2], segment_ids=shuffled[2], num_segments=count),
            jg.segment_sum(terms, ids, count, indices_are_sorted=True, implementation="ffi"),
            reduce(picks.reshape(-1, 5), weights.reshape(-1, 5)),
        )

    shuffled = picks[order], weights[order], ids[order]
    args = table, picks, weights, ids, np.append(0, lengths.cumsum()), shuffled, terms
    with engines.using(f"cpu/default/{level}") as engine:
        chosen = re.findall("native: (.*)", jg.explain(sums, *args))
        assert chosen == [SEGMENTS, TILES, TILES, ELSE_SECTIONS, SEGMENTS]
        *ragged, bags = engine.run(sums, *args)
    for result in ragged:
        np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(bags, terms.reshape(-1, 5, width).sum(1))


@pytest.mark.parametrize("reach", [1000, 9_000_000])
def test_scalars_that_land_near_each_other_or_anywhere_in_a_large_table(reach):
    """The near ones need no buckets."""
    rng, size, count = np.random.default_rng(0), 9_000_000, 100_000
    picks = np.int32(np.arange(count) * (size // count) + rng.integers(0, reach, count)) % (
        size + 9
    )
    updates = small_numbers(rng, (count,), jnp.dtype(F32))

    def added(picks, updates):
        take = functools.partial(jg.take, indices=picks, implementation="ffi")
        return jax.linear_transpose(take, jnp.zeros(size))(updates)[0]

    with engines.using("cpu", [BUCKETS]) as engine:
        assert re.findall("native: (.*)", jg.explain(added, picks, updates)) == [BUCKETS]
        result = engine.run(added, picks, updates)
    np.testing.assert_array_equal(result, np.bincount(picks, updates, size)[:size])


@pytest.mark.parametrize("dtype", [F32, BF16, F8, "int8", "uint16", "float64"])
def test_dot_products_of_every_short_width(cpu, x64, dtype):
    rng = np.random.default_rng(0)
    widths = [*range(1, 10), 16, 17, 300, 2049]
    tables = [abs(small_numbers(rng, (40, n), jnp.dtype(dtype))) for n in widths]
    i, j = rng.integers(0, 42, (2, 1100), np.int32)

    def dots(tables, i, j):
        return [jg.gather_dot(t, i, t[::-1], j, implementation="ffi") for t in tables]

    for table, result in zip(tables, cpu.run(dots, tables, i, j), strict=True):
        a, b = (np.pad(t.astype(int), ((0, 2), (0, 0))) for t in (table, table[::-1]))
        np.testing.assert_array_equal(result, (a[i] * b[j]).sum(1).astype(table.dtype))


def test_a_narrow_table_is_not_widened_for_a_dot_product(cpu):
    table, picks = jax.ShapeDtypeStruct((10**6, 64), np.int8), np.zeros(5000, np.int32)
    compiled = cpu.compile(lambda t, i: jg.gather_dot(t, i, t, i), table, picks)
    assert compiled.memory_analysis().temp_size_in_bytes < 10**6
