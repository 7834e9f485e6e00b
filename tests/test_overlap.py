"""No kernel writes memory that it is still reading, however XLA places the buffers."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jaxgather as jg
from jaxgather._backends import cuda
from tests import engines, h100

SIZE = 96
CACHE = (np.arange(4 * SIZE * SIZE) % 11 - 5).astype(jnp.bfloat16).reshape(4, SIZE, SIZE)
PICKS = np.random.default_rng(0).integers(0, SIZE, (SIZE, SIZE), np.int32)
ROWS = lax.ScatterDimensionNumbers((1,), (0,), (0,))


def transposed(call):
    return lambda x, i, **k: jax.linear_transpose(lambda t: call(t, i, **k), x)(x)[0]


def rows(x, i, **options):
    return jg.take(x, i[0], axis=0, **options)


def dots(x, i, **options):
    total = functools.partial(jg.gather_sum, x, i, **options)
    return jax.linear_transpose(total, x.astype(np.float32))(x.astype(np.float32))[0]


def plain_or_accelerated(fn):
    return lambda x, i, implementation: (fn if implementation == "xla" else jg.accelerate(fn))(x, i)


# From a square to a square, through each target.
CALLS = {
    "rows": rows,
    "along an axis": jg.take_along_axis,
    "sums": lambda x, i, **k: jg.gather_sum(x, i[:, :3], **k),
    "dot products": dots,
    "gradient of rows": transposed(rows),
    "gradient along an axis": transposed(jg.take_along_axis),
    "added to itself": lambda x, i, **k: jg.scatter_add(x, i[:, :1], x, ROWS, **k),
    "accelerated": plain_or_accelerated(lambda x, i: x[i[0]]),
}


def each_layer(call, x, i):
    return lax.fori_loop(0, 4, lambda n, x: x.at[n].set(call(x[n], i)), x)


def shifted(call, x, i):
    flat = x.reshape(-1, SIZE)
    return lax.dynamic_update_slice(flat, call(flat[:SIZE], i), (SIZE // 2, 0)).reshape(x.shape)


PLACES = {
    "one layer": lambda call, x, i: x.at[1].set(call(x[1], i)),
    "a traced layer": lambda call, x, i: x.at[i[0, 0] % 4].set(call(x[i[0, 0] % 4], i)),
    "each layer": each_layer,
    "half over itself": shifted,
}


def program(place, call, implementation):
    return functools.partial(
        PLACES[place], functools.partial(CALLS[call], implementation=implementation)
    )


def cache_for(call):
    return CACHE.astype(np.float32) if call == "dot products" else CACHE


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kernels", ["cpu", *(name for name in engines.CUDA if name == "cuda")])
def test_a_result_stored_over_its_own_input(at_any_cost, kernels, place, call):
    cache = cache_for(call)
    with engines.using(kernels):
        compiled = (
            jax.jit(program(place, call, "ffi"), donate_argnums=0).lower(cache, PICKS).compile()
        )
        assert engines.native_calls(compiled.as_text())
        expected = jax.jit(program(place, call, "xla"))(cache, PICKS)
        assert_array_equal(np.float32(compiled(jnp.array(cache), PICKS)), np.float32(expected))


def fusions_that_write_in_place(compiled):
    """Those that hold one of our calls and store its result into one of their own inputs."""
    return [
        part
        for part in compiled.as_text().split("\n\n")
        if part.lstrip().startswith("%dynamic-slice-fusion")
        and engines.native_calls(part)
        and re.search(r" dynamic-update-slice\(", part)
    ]


@pytest.mark.toolchain
@pytest.mark.parametrize("call", CALLS)
def test_xla_gives_each_result_its_own_buffer_on_an_h100(call, at_any_cost):
    for place in PLACES:
        fn = program(place, call, "ffi")
        compiled = h100.compile_for(fn, cache_for(call), PICKS, donate_argnums=0)
        assert engines.native_calls(compiled.as_text())
        assert fusions_that_write_in_place(compiled) == []


@pytest.mark.toolchain
@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="older XLA makes no such fusion")
def test_without_the_barrier_xla_would_overlap_them_on_an_h100():
    with mock.patch.object(cuda, "in_own_buffer", lambda result: result):
        jax.clear_caches()
        fn = program("one layer", "rows", "ffi")
        compiled = h100.compile_for(fn, CACHE, PICKS, donate_argnums=0)
    jax.clear_caches()
    assert fusions_that_write_in_place(compiled)


@pytest.mark.parametrize(
    "add",
    [
        lambda add, x: add(x, x[:, :1], x),
        lambda add, x: add(x, x[:4, :1], x[4:]),
        lambda add, x: add(x.reshape(8, 1, 1)[:, 0], x, x),
    ],
    ids=["whole", "slices", "indices"],
)
def test_a_donated_table_that_is_its_own_updates_and_indices(native, add):
    def run(implementation, x):
        options = {"dimension_numbers": ROWS, "implementation": implementation}
        return add(functools.partial(jg.scatter_add, **options), x)

    table = np.int32([3, 0, 5, 5, 7, 1, 2, 4])[:, None]
    in_place = jax.jit(functools.partial(run, "ffi"), donate_argnums=0)
    assert_array_equal(in_place(jnp.array(table)), run("xla", table))
