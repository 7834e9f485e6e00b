"""The gradient of a lookup of 16 bits in a loop is not rounded at each step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jaxgather as jg
from tests import engines

STEPS = 3000  # added in turn, ones stop at 256 in bfloat16 and at 2048 in float16


def looped(step):
    return lambda t, i: lax.scan(lambda total, j: (total + step(t, j), None), 0.0, i)[0]


def lookup(table, picks):
    return table[picks].astype(np.float32).sum()


LOSSES = {
    "directly": looped(lookup),
    "nested": looped(looped(lookup)),
    "remat": looped(jax.checkpoint(lookup)),
    "remat around": jax.checkpoint(looped(lookup)),
    "cond": looped(lambda t, j: lax.cond(j.sum() > 0, lookup, lambda *_: 0.0, t, j)),
    "scalar": looped(lambda t, j: lookup(t, j[0, 0])),
    "fori_loop": lambda t, i: lax.fori_loop(0, STEPS, lambda n, x: x + lookup(t, i[n, 0, 0]), 0.0),
    "cast first": looped(lambda t, j: lookup(t.astype(np.float32), j)),
    "also read whole": looped(
        lambda t, j: lookup(t, j) + (t * jnp.arange(9)[:, None].astype(t.dtype) * 0).sum()
    ),
    "sliced first": looped(lambda t, j: lookup(t[:7], j)),
    "direct call": looped(jax.checkpoint(lambda t, j: jg.take(t, j, 0).astype(np.float32).sum())),
}
ORDERS = {
    "inside": lambda loss: jg.accelerate(jax.grad(loss)),
    "outside": lambda loss: jax.grad(jg.accelerate(loss)),
}


def check(gradient, dtype, compiled=jax.jit, placed=lambda table: table):
    table, picks = jnp.ones((9, 4), dtype), np.tile(np.int32([[5], [2]]), (STEPS, 1, 1))
    found = compiled(gradient)(placed(table), picks)
    assert found.dtype == table.dtype
    assert np.asarray(found)[5].tolist() == jnp.full(4, STEPS, dtype).tolist()
    assert not np.asarray(found)[0].any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", LOSSES)
def test_however_the_lookup_is_held(name, order, dtype):
    check(ORDERS[order](LOSSES[name]), dtype)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", ["nested", "cond", "scalar"])
def test_on_a_device_too(name, order):
    with engines.planning_for_devices():
        check(ORDERS[order](LOSSES[name]), "bfloat16")


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", ["directly", "nested"])
def test_with_no_jit(name, order):
    check(ORDERS[order](LOSSES[name]), "bfloat16", lambda fn: fn)


@pytest.mark.parametrize("order", ORDERS)
def test_on_a_mesh(order):
    kind, devices = jax.sharding.AxisType.Explicit, jax.devices("cpu")[:2]
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,), devices=devices)):
        columns = functools.partial(jax.reshard, out_shardings=jax.P(None, "x"))
        check(ORDERS[order](LOSSES["directly"]), "bfloat16", placed=columns)

        @jax.shard_map(in_specs=(jax.P(), jax.P("x")), out_specs=jax.P())
        def split(table, picks):
            first = lax.pcast(0.0, "x", to="varying")
            total = lax.scan(lambda total, j: (total + lookup(table, j), None), first, picks)[0]
            return lax.psum(total, "x")

        check(ORDERS[order](lambda t, i: split(t, jax.reshard(i, jax.P("x")))), "bfloat16")


def test_under_checkify():
    checked = checkify.checkify(jax.grad(LOSSES["directly"]), checkify.index_checks)
    check(jg.accelerate(lambda t, i: checked(t, i)[1]), "bfloat16")


def with_effect(where, effect):
    @jax.custom_vjp
    def backward(x):
        return x

    backward.defvjp(lambda x: (x, None), lambda _, g: (effect(g), (g,))[1])

    def forward(table, picks):
        effect(picks)
        return lookup(table, picks)

    def into_a_ref(table, picks):
        total = jax.new_ref(0.0)
        lax.scan(lambda _, j: (jax.ref.addupdate(total, (), forward(table, j)), None), None, picks)
        return total[...]

    return {
        "forward": looped(forward),
        "remat": looped(jax.checkpoint(forward)),
        "backward": looped(lambda t, j: backward(lookup(t, j))),
        "into a ref": into_a_ref,
    }[where]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("where", ["forward", "remat", "backward", "into a ref"])
def test_with_a_callback_at_each_step(where, order):
    calls = []
    loss = with_effect(where, functools.partial(jax.debug.callback, calls.append))
    check(ORDERS[order](loss), "bfloat16")
    jax.effects_barrier()
    assert len(calls) == STEPS * (2 if where == "remat" else 1)


def test_a_loop_with_a_callback_keeps_its_second_derivative_and_its_memory():
    def step(table, picks):
        jax.debug.callback(lambda _: None, picks)
        return (table[picks].astype(np.float32) ** 3).sum()

    def curvature(loss):
        return jax.jit(jax.grad(lambda t, i: jax.grad(loss)(t, i).astype(np.float32).sum()))

    args = jnp.ones((900, 64), jnp.bfloat16), np.int32([[5], [2], [5]])
    plain, ours = looped(step), jg.accelerate(looped(step))
    assert curvature(ours)(*args)[:6, 0].tolist() == [0, 0, 6, 0, 0, 12]
    before, after = (jax.jit(f).lower(*args).compile().memory_analysis() for f in (plain, ours))
    assert after.temp_size_in_bytes <= before.temp_size_in_bytes


def test_a_table_keeps_its_gradient_around_a_gradient_by_something_else():
    def loss(scale, table, picks):
        def step(table, picks):
            jax.debug.callback(lambda _: None, picks)
            return scale * lookup(table, picks)

        return looped(step)(table, picks)

    found = jax.jit(jax.grad(jax.grad(jg.accelerate(loss)), 1))(
        1.0, jnp.ones((9, 4), jnp.bfloat16), np.int32([[5], [2], [5]])
    )
    assert found[:6, 0].tolist() == [0, 0, 1, 0, 0, 2]


def test_a_programs_own_running_sum_is_rounded_as_it_was_written():
    def fn(table, picks):
        return lax.scan(lambda x, i: (x + table[i], None), table, picks)[0]

    args = jnp.ones((9, 4), jnp.bfloat16), np.zeros((STEPS, 9), np.int32)
    assert jax.jit(jg.accelerate(fn))(*args).tolist() == fn(*args).tolist()
