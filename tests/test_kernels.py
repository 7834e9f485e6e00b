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

# The call, its operand, its indices and their bound; then the kernels on CPU and on CUDA.
PLANS = {
    "rows": (
        rows(),
        "bfloat16",
        (3001, 136),
        (1203,),
        3001,
        ("row copies", "bucketed"),
        ("aligned runs", SORTED),
    ),
    "odd rows": (
        rows(),
        "float16",
        (2001, 77),
        (1500,),
        2001,
        ("row copies", "bucketed"),
        ("shifted runs", SORTED),
    ),
    "tiny rows": (
        rows(),
        "float32",
        (5000, 3),
        (40001,),
        5000,
        ("row copies", "by segment"),
        ("direct loads", SORTED),
    ),
    "scalars": (
        rows(),
        "float32",
        (200_003,),
        (10001,),
        200_003,
        ("row copies", "bucketed"),
        ("direct loads", SORTED),
    ),
    "long rows": (
        rows(),
        "float32",
        (3, 140_001),
        (2,),
        3,
        ("row copies", "bucketed"),
        ("shifted runs", SORTED),
    ),
    "columns": (
        rows(1),
        "float32",
        (301, 520),
        (264,),
        520,
        ("row copies", "by segment"),
        (STAGED, LINES),
    ),
    "last axis": (
        along(1),
        "bfloat16",
        (700, 132),
        (700, 140),
        132,
        ("row copies", "by segment"),
        (STAGED, LINES),
    ),
    "odd last axis": (
        along(1),
        "float32",
        (701, 131),
        (701, 97),
        131,
        ("row copies", "by segment"),
        (STAGED, LINES),
    ),
    "first axis": (
        along(0),
        "float32",
        (130, 2124),
        (70, 2124),
        130,
        ("column strips", "column strip"),
        (STAGED, LINES),
    ),
    "tall tile": (
        along(1),
        "float32",
        (9, 1700, 70),
        (9, 430, 70),
        1700,
        ("row copies", "by segment"),
        (None, LINES),
    ),
    "crops": (
        windows((9, 16, 3), "clip"),
        "float8_e5m2",
        (90, 91, 3),
        (700, 2),
        80,
        ("row copies", "by segment"),
        ("shifted runs", SORTED),
    ),
    "frames": (
        windows((400,), "fill"),
        "float32",
        (150_000,),
        (300, 1),
        150_000,
        ("row copies", "bucketed"),
        ("shifted runs", SORTED),
    ),
    "padded": (
        windows((12, 40), "pad"),
        "float32",
        (60, 70),
        (200, 2),
        60,
        ("row copies", "by segment"),
        ("shifted runs", SORTED),
    ),
    "ring": (
        windows((50, 3), "wrap"),
        "float16",
        (40, 3),
        (500, 1),
        40,
        ("row copies", "by segment"),
        ("shifted runs", SORTED),
    ),
    "bags": (
        jg.gather_sum,
        "bfloat16",
        (900, 200),
        (130, 21),
        900,
        ("bag sums", "bucketed"),
        ("bag sums", SORTED),
    ),
    "long bags": (
        jg.gather_sum,
        "float32",
        (900, 71),
        (3, 1301),
        900,
        ("bag sums", "by segment"),
        ("bag sums", SORTED),
    ),
}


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
