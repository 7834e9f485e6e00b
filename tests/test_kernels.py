"""Each kernel family is reached by the plans it is meant for, and agrees with the general path at
sizes where tiles, tasks and blocks have edges."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgather as jg
from tests import cases, engines, reference


def rows(axis=0):
    return functools.partial(jg.take, axis=axis)


def along(axis):
    return functools.partial(jg.take_along_axis, axis=axis)


def windows(shape, mode):
    return functools.partial(jg.gather_windows, window_shape=shape, mode=mode)


STAGED, LINES, SORTED = "staged in shared memory", "by line", "sorted rows"
COPIES, STRIPS, SEGMENTS, BUCKETS = "row copies", "column strip", "by segment", "bucketed"
ALIGNED, SHIFTED, DIRECT, BAGS = "aligned runs", "shifted runs", "direct loads", "bag sums"
F32, BF16, F16, F8 = "float32", "bfloat16", "float16", "float8_e5m2"

# The call, its operand, its indices and their bound; then the kernels on CPU and on CUDA.
# fmt: off
PLANS = {
    "rows": (rows(), BF16, (3001, 136), (1203,), 3001, (COPIES, BUCKETS), (ALIGNED, SORTED)),
    "odd rows": (rows(), F16, (2001, 77), (1500,), 2001, (COPIES, BUCKETS), (SHIFTED, SORTED)),
    "short rows": (rows(), F32, (9001, 23), (12001,), 9001, (COPIES, SEGMENTS), (DIRECT, SORTED)),
    "tiny rows": (rows(), F32, (5000, 3), (40001,), 5000, (COPIES, SEGMENTS), (DIRECT, SORTED)),
    "scalars": (rows(), F32, (200_003,), (10001,), 200_003, (COPIES, SEGMENTS), (DIRECT, SORTED)),
    "few scalars": (rows(), F16, (200_003,), (9001,), 200_003, (COPIES, BUCKETS), (DIRECT, SORTED)),
    "long rows": (rows(), F32, (3, 140_001), (2,), 3, (COPIES, BUCKETS), (SHIFTED, SORTED)),
    "columns": (rows(1), F32, (301, 520), (264,), 520, (COPIES, SEGMENTS), (STAGED, LINES)),
    "few columns": (rows(1), F32, (3001, 10), (7,), 10, (COPIES, SEGMENTS), (STAGED, LINES)),
    "last axis": (along(1), BF16, (700, 132), (700, 140), 132, (COPIES, SEGMENTS), (STAGED, LINES)),
    "odd axis": (along(1), F32, (701, 131), (701, 97), 131, (COPIES, SEGMENTS), (STAGED, LINES)),
    "first axis": (along(0), F32, (130, 2124), (70, 2124), 130, (STRIPS, STRIPS), (STAGED, LINES)),
    "tall tile": (
        along(1), F32, (9, 1700, 70), (9, 430, 70), 1700, (COPIES, SEGMENTS), (None, LINES)),
    "row, then columns": (
        lambda x, i, **k: jg.index(x, (i[:, :1], i), **k), F32, (700, 700), (90, 600), 700,
        (COPIES, SEGMENTS), (DIRECT, SORTED)),
    "crops": (
        windows((9, 16, 3), "clip"), F8, (90, 91, 3), (700, 2), 80,
        (COPIES, SEGMENTS), (SHIFTED, SORTED)),
    "stencils": (
        windows((3, 5), "fill"), F32, (401, 403), (18001, 2), 396,
        (COPIES, SEGMENTS), (DIRECT, SORTED)),
    "frames": (
        windows((400,), "fill"), F32, (150_000,), (300, 1), 150_000,
        (COPIES, BUCKETS), (SHIFTED, SORTED)),
    "padded": (
        windows((12, 40), "pad"), F32, (60, 70), (200, 2), 60,
        (COPIES, SEGMENTS), (SHIFTED, SORTED)),
    "ring": (
        windows((50, 3), "wrap"), F16, (40, 3), (500, 1), 40,
        (COPIES, SEGMENTS), (SHIFTED, SORTED)),
    "bags": (jg.gather_sum, BF16, (900, 200), (130, 21), 900, (BAGS, BUCKETS), (BAGS, SORTED)),
    "long bags": (jg.gather_sum, F32, (900, 71), (3, 1301), 900, (BAGS, SEGMENTS), (BAGS, SORTED)),
}
# fmt: on


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize(
    "kernels", [*(f"cpu/default/{level}" for level in engines.CPU.levels()), *engines.CUDA]
)
def test_fast_paths_equal_the_general_path(name, kernels):
    call, dtype, shape, index_shape, bound, on_cpu, on_cuda = PLANS[name]
    rng, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    table, indices = (
        cases.small_numbers(rng, shape, dtype),
        rng.integers(0, bound, index_shape, np.int32),
    )
    wild = np.where(
        rng.random(index_shape) < 0.02, rng.integers(-2 * bound, 2 * bound, index_shape), indices
    ).astype(np.int32)
    dense = cases.small_numbers(rng, jax.eval_shape(call, table, indices).shape, dtype)

    def both(table, indices, dense):
        result, backward = jax.vjp(lambda x: call(x, indices, implementation="ffi"), table)
        return result, *backward(dense)

    with engines.using("cpu/general") as general:
        compiled = general.compile(both, table, indices, dense)
        expected = [jax.device_get(compiled(table, i, dense)) for i in (indices, wild)]
    with engines.using(kernels) as engine:
        report = jg.explain(both, table, indices, dense)
        chosen = [line for line in report.splitlines() if "native:" in line]
        for line, kernel in zip(chosen, on_cpu if engine.name == "cpu" else on_cuda, strict=True):
            assert kernel is None or kernel in line
        compiled = engine.compile(both, table, indices, dense)
        for i, results in zip((indices, wild), expected, strict=True):
            for got, want in zip(compiled(table, i, dense), results, strict=True):
                reference.assert_same_bits(got, want, nan_payloads=False)


@pytest.mark.parametrize("width", [16, 300])
def test_results_that_bypass_the_cache(cpu, width):
    table = np.random.default_rng(0).integers(0, 2**31, (1000, width), np.int32)
    picks = np.arange(17 * 2**18 // width) * 7 % 1003
    result = cpu.run(functools.partial(jg.take, axis=0, fill_value=-1), table, picks)
    np.testing.assert_array_equal(
        result, np.pad(table, ((0, 3), (0, 0)), constant_values=-1)[picks]
    )


@pytest.mark.parametrize("level", engines.CPU.levels())
@pytest.mark.parametrize(("dtype", "weight_dtype"), [(F32, F32), (BF16, BF16), (BF16, F32)])
def test_bag_sums_of_every_number_of_registers(level, dtype, weight_dtype):
    """Bags of 37 do not divide a block's rows, and bags of 600 span blocks."""
    rng = np.random.default_rng(0)
    widths = [*range(1, 18), *range(23, 200, 8), 256, 389]
    tables = [cases.small_numbers(rng, (50, width), jnp.dtype(dtype)) for width in widths]
    for shape in [(30, 37), (2, 600)]:
        picks = rng.integers(0, 52, shape, np.int32)
        weights = cases.small_numbers(rng, shape, jnp.dtype(weight_dtype))

        def sums(tables, picks, weights):
            return [jg.gather_sum(t, picks, weights, implementation="ffi") for t in tables]

        with engines.using(f"cpu/default/{level}") as engine:
            results = engine.run(sums, tables, picks, weights)
        for table, result in zip(tables, results, strict=True):
            rows = np.pad(table.astype(float), ((0, 2), (0, 0)))[picks]
            expected = np.einsum("bk,bkd->bd", weights.astype(float), rows)
            np.testing.assert_array_equal(result, expected.astype(result.dtype))
