"""Every kind of scatter changes a table in place, also where XLA would convert all of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxgather as jg
from jaxgather._backends.cpu_costs import is_widened
from tests import engines, guarded

ROWS = 5000
RNG = np.random.default_rng(0)

pytestmark = pytest.mark.usefixtures("cpu")


def numbers(dtype, *shape):
    """Their products are exact, so it does not matter when they are rounded."""
    values = np.float32([0.5, -1, 2, 1, -0.0, 0, np.inf, np.nan])
    return jnp.asarray(RNG.choice(values, shape, p=[0.24] * 4 + [0.01] * 4)).astype(dtype)


@pytest.mark.parametrize("row", [(), (3,), (40,)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", ["set", "min", "max", "multiply"])
def test_a_few_updates_of_16_bits(kind, dtype, row):
    def fn(table, at, updates):
        return getattr(table.at[at], kind)(updates)

    at = np.concatenate([RNG.integers(-ROWS - 9, ROWS + 9, 300), [7] * 40])
    args = numbers(dtype, ROWS, *row), at, numbers(dtype, len(at), *row)
    with engines.generating_at_any_cost(), guarded.guard_pages():
        assert "generated loops\n" in jg.explain(jg.accelerate(fn), *args)  # with no scratch
        got = np.float32(jax.jit(jg.accelerate(fn))(*args))
    expected = np.float32(jax.jit(fn)(*args))
    assert_array_equal(got, expected)
    assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


def test_a_product_of_16_bits_is_rounded_to_the_nearest():
    def fn(table, at, factors):
        return table.at[at].multiply(factors)

    for dtype in ("bfloat16", "float16"):
        table, factors = (jnp.asarray(RNG.normal(size=n), dtype) for n in (ROWS, 2000))
        args = table, RNG.permutation(ROWS)[:2000], factors
        with engines.generating_at_any_cost():
            assert engines.generated_calls(jg.accelerate(fn), *args)
            assert_array_equal(jax.jit(jg.accelerate(fn))(*args), fn(*args))


def moved(table, at, rows):
    return lax.fori_loop(0, 3, lambda n, t: t.at[at + n].set(t[at[::-1]]), table)


WRITES = {
    "rows": lambda table, at, rows: table.at[at].set(rows),
    "one row": lambda table, at, rows: table.at[at[0]].set(rows[0]),
    "a window": lambda table, at, rows: lax.dynamic_update_slice(table, rows, (at[0], at[1])),
    "a row of each sequence": lambda table, at, rows: jax.vmap(
        lambda own, n, row: lax.dynamic_update_index_in_dim(own, row, n, 0)
    )(table, at[0] + jnp.arange(ROWS), table[:, 0]),
    "rows that are read first, in a loop": moved,
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("name", WRITES)
def test_a_donated_table_is_not_copied(name, dtype):
    fn, rows = WRITES[name], jnp.full((4, 256), 3, dtype)
    args = jnp.asarray(RNG.integers(0, 3, (ROWS, 256)), dtype), jnp.array([9, 4999, 9, 70]), rows
    expected = jax.jit(fn)(*args)
    compiled = jax.jit(jg.accelerate(fn), donate_argnums=0).lower(*args).compile()
    assert engines.has_own_code(compiled.as_text()) or not is_widened(rows.dtype)
    assert compiled.memory_analysis().temp_size_in_bytes < args[0].nbytes / 4
    assert_array_equal(np.float32(compiled(*args)), np.float32(expected))


def test_a_softmax_of_long_stored_rows():
    def fn(x, ids):
        powers = jnp.exp(x - jax.ops.segment_max(x, ids, 100)[ids])
        return powers / jax.ops.segment_sum(powers, ids, 100)[ids]

    args = RNG.normal(size=(30_000, 64)).astype(np.float32), RNG.integers(0, 100, 30_000)
    assert engines.generated_calls(jg.accelerate(fn), *args)
    assert_allclose(jax.jit(jg.accelerate(fn))(*args), fn(*args), 1e-4)


def test_windows_too_large_to_unroll_with_a_sum_over_a_short_batch():
    def fn(image, x):
        def taps(x):
            cells = jnp.floor(x)[..., None] + jnp.arange(9)
            return cells.astype(int), jax.scipy.special.erf(jnp.tanh(jnp.exp(x[..., None] - cells)))

        (i, u), (j, v) = taps(x[0]), taps(x[1])
        return ((image[i[..., None], j[..., None, :]] * v[..., None, :]).sum(-1) * u).sum(-1).sum(0)

    args = RNG.random((64, 64), np.float32), 50 * RNG.random((2, 8, 3000), np.float32)
    assert engines.generated_calls(jg.accelerate(fn), *args)
    assert_allclose(jax.jit(jg.accelerate(fn))(*args), fn(*args), 1e-4)


def test_scalar_indices_under_a_vmap_outside_get_loops():
    def one(table, x):
        cell = x.astype(int)
        return sum(table[cell + k, cell - k] * jnp.sin(x - k) for k in range(4))

    args = jnp.asarray(RNG.random((99, 99))), 90 * RNG.random(100_000, np.float32)
    ours = jax.vmap(jg.accelerate(one), (None, 0))
    assert engines.generated_calls(ours, *args)
    assert_allclose(jax.jit(ours)(*args), jax.vmap(one, (None, 0))(*args), 1e-4, 1e-5)
