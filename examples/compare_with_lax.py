"""The same gathers through `lax.gather` and `jaxgather.gather`: equality and timings."""

import functools
import statistics
import timeit

import jax
import numpy as np
from jax import lax

import jaxgather

rng = np.random.default_rng(0)
Numbers = lax.GatherDimensionNumbers

# Operand shape, index shape and bound, dimension numbers, slice sizes.
GATHERS = {
    "rows of a table": (
        (2_000_000, 16),
        (200_000, 1),
        2_000_000,
        Numbers((1,), (0,), (0,)),
        (1, 16),
    ),
    "16x16 patches": ((2048, 2048), (8192, 2), 2048, Numbers((1, 2), (), (0, 1)), (16, 16)),
    "along the last axis": (
        (2048, 1024),
        (2048, 1024, 1),
        1024,
        Numbers((), (1,), (1,), (0,), (0,)),
        (1, 1),
    ),
}


def milliseconds(fn: jax.stages.Wrapped, *args: jax.Array) -> float:
    times = timeit.repeat(lambda: fn(*args).block_until_ready(), number=1, repeat=30)
    return 1e3 * statistics.median(times)


print(f"On {jax.devices()[0].device_kind}, JAX {jax.__version__}")
for name, (shape, index_shape, bound, numbers, sizes) in GATHERS.items():
    operand = jax.device_put(rng.random(shape, np.float32))
    indices = jax.device_put(rng.integers(0, bound, index_shape, np.int32))
    theirs, ours = (
        jax.jit(
            functools.partial(gather, dimension_numbers=numbers, slice_sizes=sizes, mode="clip")
        )
        for gather in (lax.gather, jaxgather.gather)
    )
    equal = np.array_equal(ours(operand, indices), theirs(operand, indices))
    before, after = milliseconds(theirs, operand, indices), milliseconds(ours, operand, indices)
    print(
        f"{name:20} equal: {equal}   lax {before:6.2f} ms"
        f"   jaxgather {after:6.2f} ms   {before / after:.1f}x"
    )
    assert equal
