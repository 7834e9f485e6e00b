"""What a rewrite may change, clause by clause, at sizes on both sides of the cost rule."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ops import segment_sum
from numpy.testing import assert_allclose, assert_array_equal

import jaxgather as jg
from tests import engines, h100

BF16, F8 = jnp.bfloat16, jnp.float8_e4m3fn
NODES, WIDTH = 500, 32
SIZES = pytest.mark.parametrize("edges", [5, 50_000])


def graph(edges):
    rng = np.random.default_rng(0)
    h, w = (np.float32(rng.integers(-2, 3, shape)) for shape in ((NODES, WIDTH), (edges, 1)))
    return h, w, *rng.integers(0, NODES, (2, edges), np.int32)


def accelerated(fn, *args):
    return jax.jit(jg.accelerate(fn))(*args)


def test_updates_that_are_cast_to_float8_stay_quantised():
    def fn(x, i):
        return jnp.zeros(3, F8).at[i].add(x.astype(F8)).astype(np.float32)

    assert_array_equal(accelerated(fn, np.float32([1.06, 300, 17]), np.arange(3)), [1, 288, 16])


@pytest.mark.parametrize("dtype", [F8, np.float16])
def test_the_gradient_of_each_slot_is_quantised_and_not_their_sum(dtype):
    def loss(h, s):
        return (jnp.sin(h[s]).astype(dtype).astype(np.float32) * 256).sum()

    h, s = np.zeros((4, WIDTH), np.float32), np.arange(8000) % 4
    assert_array_equal(jax.jit(jax.grad(jg.accelerate(loss)))(h, s), 256 * 2000)


CAST_TABLES = {
    "sum": lambda t, i: t.astype(BF16)[i].astype(np.float32).sum(1),
    "rows": lambda t, i: t.astype(BF16)[i[:, 0]].astype(np.float32) * 4,
    "weights": lambda t, i: (jnp.ones_like(t)[i] * t[:4, :1].astype(BF16).astype("f")).sum(1),
    "updates": lambda t, i: (
        jnp.zeros((1, WIDTH), BF16).at[i[0] * 0].add(t[:4].astype(BF16)).astype("f")
    ),
    "gather_sum": lambda t, i: jg.gather_sum(t.astype(BF16), i, jnp.ones(4)),
    "gather_reduce": lambda t, i: jg.gather_reduce(
        t.astype(BF16), i[0], jnp.ones(4), offsets=np.int32([0, 4])
    ),
}


@pytest.mark.parametrize("bags", [1, 4000])
@pytest.mark.parametrize("name", CAST_TABLES)
def test_each_value_is_cast_before_it_is_summed(name, bags):
    table, picks = np.full((20_000, WIDTH), 1.003, np.float32), np.ones((bags, 4), np.int32)
    assert_array_equal(accelerated(CAST_TABLES[name], table, picks), 4)


@pytest.mark.toolchain
@pytest.mark.parametrize("name", CAST_TABLES)
def test_xla_keeps_those_casts_on_an_h100(name):
    table, picks = np.ones((20_000, WIDTH), np.float32), np.ones((4000, 4), np.int32)
    text = h100.compile_for(jg.accelerate(CAST_TABLES[name]), table, picks).as_text()
    # In plain JAX too, XLA drops the weights' cast, which a cast back follows at once.
    assert re.search(r"= bf16\[\S+ convert\(", text) or name == "weights"


def test_a_sum_of_rows_does_not_cast_the_whole_table(cpu):
    table, picks = jnp.ones((20_000, WIDTH)), jnp.int32([[3, -1, 20_000, 5]] * 500)
    lowered = jax.jit(jg.accelerate(CAST_TABLES["gather_sum"])).lower(table, picks)
    assert "20000x32xbf16" not in lowered.as_text()
    assert_array_equal(lowered.compile()(table, picks), 3)


@SIZES
def test_a_difference_is_taken_before_it_is_summed(edges):
    def fn(h, s, r):
        return segment_sum(h[s] + (-h)[r], r % 20, 20)

    h, _, s, r = graph(edges)
    h = 10_000 + h / 3
    assert_allclose(accelerated(fn, h, s, r), fn(h, s, r), atol=0.01)


@SIZES
def test_a_product_of_float16_overflows_as_in_jax(cpu, edges):
    def fn(h, w, s):
        return (h[s.reshape(-1, 5)] * w.reshape(-1, 5, 1)).astype(np.float32).sum(1)

    h, w, s, _ = graph(edges)
    args = np.float16(h * 200), np.float16(w * 200), s
    expected = jax.jit(fn)(*args)
    assert np.isinf(expected).any()
    assert_array_equal(accelerated(fn, *args), expected)


def in_heads(x):
    return x.reshape(len(x), 2, -1)


def in_bags(x):
    return x.reshape(-1, 5, x.shape[-1])


def zero_filled(h, i):
    return h.at[i].get(mode="fill", fill_value=0)


# Slot 1 is masked, slot 2 has a sender out of range, and slot 3 a receiver.
ZERO_PRODUCTS = {
    "masked rows": lambda h, w, s, r, m: segment_sum(jnp.where(m, h[s], 0) * w, r, NODES),
    "masked products": lambda h, w, s, r, m: segment_sum(jnp.where(m, h[s] * w, 0), r, NODES),
    "rows of zeros": lambda h, w, s, r, m: segment_sum(zero_filled(h, s) * w, r, NODES),
    "rows of NaN": lambda h, w, s, r, m: segment_sum(jnp.take(h, s, 0) * w, r, NODES),
    "a mask as a factor": lambda h, w, s, r, m: segment_sum(h[s] * m * w, r, NODES),
    "scores times a mask": lambda h, w, s, r, m: (h[s] * h[r] * m).sum(-1),
    "heads": lambda h, w, s, r, m: segment_sum(
        zero_filled(in_heads(h), s) * jnp.stack([w, jnp.ones_like(w)], 1), r, NODES
    ),
    "elements": lambda h, w, s, r, m: segment_sum(
        jnp.where(m, h[s], 0) * jnp.where(jnp.arange(WIDTH) == 3, w, 1), r, NODES
    ),
    "masked bags": lambda h, w, s, r, m: in_bags(jnp.where(m, h[s], 0) * w).sum(1),
    "masked products in bags": lambda h, w, s, r, m: jnp.where(
        in_bags(m), h[s.reshape(-1, 5)] * in_bags(w), 0
    ).sum(1),
    "scores": lambda h, w, s, r, m: (zero_filled(h, s) * jnp.where(m, h[r], 0)).sum(-1) * w[:, 0],
    "masked scores": lambda h, w, s, r, m: jnp.where(m, h[s] * h[r], 0).sum(-1),
}


def with_gradients(fn):
    def run(h, w, *rest):
        result, backward = jax.vjp(lambda h, w: fn(h, w, *rest), h, w)
        return result, *backward(jnp.ones_like(result))

    return run


def spoiled(edges):
    """The arguments, once for each place that may hold something that is not finite."""
    h, w, s, r = graph(edges)
    s[2], r[3], mask = NODES, NODES, np.arange(edges)[:, None] != 1
    for slot in (1, 2, 3):
        yield h, np.where(np.arange(edges)[:, None] == slot, np.float32(np.nan), w), s, r, mask
        for row in (s[slot], r[slot]):
            yield jnp.asarray(h).at[row, 5].set(np.inf, mode="clip"), w, s, r, mask


@SIZES
@pytest.mark.parametrize("name", ZERO_PRODUCTS)
def test_zero_times_infinity_is_nan_at_every_size(cpu, name, edges):
    fn = ZERO_PRODUCTS[name]
    plain = jax.jit(with_gradients(fn))
    for ours in (jg.accelerate(with_gradients(fn)), with_gradients(jg.accelerate(fn))):
        compiled = jax.jit(ours).lower(*next(spoiled(edges))).compile()
        assert engines.has_own_code(compiled.as_text()) or edges == 5
        for args in spoiled(edges):
            jax.tree.map(assert_array_equal, compiled(*args), plain(*args))


# Each looks up NaN where `i` is out of range.
PRODUCTS_WITH_BOOLEANS = {
    "bags": lambda t, i: (jnp.take(t[:, 0], i) * (i < NODES)).sum(1),
    "segments": lambda t, i: segment_sum((i < NODES) * jnp.take(t[:, 0], i), i[:, 0] % 9, 9),
    "reshaped": lambda t, i: (
        jnp.take(t[:, 0], i) * (i.ravel() < NODES).astype(t.dtype).reshape(i.shape)
    ).sum(1),
    "rows": lambda t, i: (jnp.take(t, i, 0) * (i[..., None] + jnp.arange(WIDTH) < NODES)).sum(1),
    "poles": lambda t, i: (1 / (x := t[i % NODES, 0]) * (x != 0)).sum(1),
}


@SIZES
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", PRODUCTS_WITH_BOOLEANS)
def test_a_product_with_booleans_of_its_own_shape_selects(cpu, name, dtype, edges):
    fn, picks = PRODUCTS_WITH_BOOLEANS[name], np.random.default_rng(0).integers(0, 600, (edges, 8))
    args = graph(edges)[0].astype(dtype), np.int32(picks)
    compiled = jax.jit(jg.accelerate(fn)).lower(*args).compile()
    assert engines.has_own_code(compiled.as_text()) or edges == 5
    expected = jax.jit(fn)(*args)
    assert np.isfinite(expected).all()
    assert_array_equal(compiled(*args), expected)


def test_booleans_that_a_scan_recomputes_select_as_under_checkpoint(cpu):
    def in_steps(step):
        return lambda t, i: jax.lax.map(lambda j: step(t, j), i).sum()

    def step(table, picks):
        return table[picks].max(1).sum()

    table = np.ones((4, 8), np.float32)
    table[0, 0] = np.nan
    args = table, np.tile(np.int32([0, 1]), (2, 100_000, 1))
    ours = jax.jit(jax.grad(jg.accelerate(in_steps(step))))(*args)
    assert_array_equal(ours, jax.jit(jax.grad(in_steps(jax.checkpoint(step))))(*args))


@pytest.mark.parametrize("name", ["masked rows", "heads", "masked products in bags", "scores"])
def test_on_each_back_end_too(engine, at_any_cost, name):
    fn = ZERO_PRODUCTS[name]
    ours, plain = jax.jit(with_gradients(jg.accelerate(fn))), jax.jit(with_gradients(fn))
    with engines.without_kernels() if engine.name == "xla" else engines.using(engine.name):
        for args in spoiled(10):
            jax.tree.map(assert_array_equal, ours(*args), plain(*args))


@pytest.mark.parametrize("table", [jax.P(), jax.P("y"), jax.P(None, "y")], ids=str)
@pytest.mark.parametrize("name", ["masked rows", "rows of zeros", "scores"])
def test_on_a_mesh_too(cpu, at_any_cost, name, table):
    kinds = (jax.sharding.AxisType.Auto,) * 2
    mesh, fn = (
        jax.make_mesh((2, 2), ("x", "y"), kinds, devices=jax.devices("cpu")),
        ZERO_PRODUCTS[name],
    )

    @jax.jit
    def sharded(h, *slots):
        h, *slots = jax.lax.with_sharding_constraint(
            (h, *slots), tuple(jax.NamedSharding(mesh, p) for p in (table, *[jax.P("x")] * 4))
        )
        return with_gradients(jg.accelerate(fn))(h, *slots)

    for args in spoiled(1001):
        jax.tree.map(assert_array_equal, sharded(*args), jax.jit(with_gradients(fn))(*args))
