"""`accelerate` changes which kernels run, and nothing else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxgather as jg
from tests import engines

X = jnp.arange(24.0).reshape(6, 4)
PICKS = np.int32([5, -1, 0, 0])


@pytest.fixture(autouse=True)
def on_cpu(cpu):
    pass


def lookup(x, i):
    return jnp.take(x, i, axis=0)


@jax.custom_jvp
def with_jvp(x, i):
    return x[i]


with_jvp.defjvp(lambda primals, tangents: (with_jvp(*primals), 2 * tangents[0][primals[1]]))


@jax.custom_vjp
def with_vjp(x, i):
    return x[i]


with_vjp.defvjp(lambda x, i: (x[i], i), lambda i, g: (jnp.zeros((6, 4)).at[i].add(3 * g), None))


def sharded(x, i):
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    return jax.shard_map(lookup, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))(x, i)


WRAPPED = {
    "plain": lookup,
    "jit": jax.jit(lambda x, i: jax.jit(lookup)(x, i) + 1),
    "scan": lambda x, i: lax.scan(lambda c, j: (c, lookup(c, j[None])), x, i)[1],
    "cond": lambda x, i: lax.cond(i[0] > 0, lookup, lambda x, i: x[:4], x, i),
    "remat": jax.checkpoint(lambda x, i: lookup(x, i) ** 2),
    "shard_map": sharded,
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "along": lambda x, i: jnp.take_along_axis(x, i[None], 0, fill_value=7),
    "at add": lambda x, i: x.at[jnp.tile(i, 2)].add(jnp.tile(x[:4], (2, 1))),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_values_and_gradients_inside_every_construct(cpu, name):
    def gradient(fn):
        return jax.grad(lambda x, i: (fn(x, i) ** 2).sum())

    plain, ours = WRAPPED[name], jg.accelerate(WRAPPED[name])
    assert_array_equal(cpu.run(ours, X, PICKS), plain(X, PICKS))
    assert_array_equal(ours(X, PICKS), plain(X, PICKS))
    expected = gradient(plain)(X, PICKS)
    for fn in (gradient(ours), jg.accelerate(gradient(plain))):
        assert_array_equal(cpu.run(fn, X, PICKS), expected)
        assert_array_equal(fn(X, PICKS), expected)


def test_while_loop_and_vmap(cpu):
    def settle(x, i):
        return lax.while_loop(lambda y: y[0, 0] < 20, lambda y: y[i] + 5, x[:4])

    batch = np.stack([PICKS % 4, PICKS % 3])
    ours, plain = (jax.vmap(fn, (None, 0)) for fn in (jg.accelerate(settle), settle))
    assert_array_equal(cpu.run(ours, X, batch), plain(X, batch))


def test_pytrees_keywords_and_static_arguments():
    @jg.accelerate
    def model(params, *, picks, count, how="sum", scale=1.0):
        """Its documentation."""
        rows = params["table"][picks][:count] * scale
        return {"value": getattr(rows, how)(), "how": how, "nothing": None}

    assert model.__doc__ == "Its documentation."
    assert model({"table": X}, picks=PICKS, count=1) == {"value": 86, "how": "sum", "nothing": None}
    assert model({"table": X}, picks=PICKS, count=3, how="min")["value"] == 0
    signs = [
        np.signbit(model({"table": X}, picks=PICKS, count=1, how="max", scale=z)["value"])
        for z in (0.0, -0.0)
    ]
    assert signs == [False, True]


@pytest.mark.parametrize("name", ["plain", "jit", "scan", "cond", "custom_vjp"])
def test_repeated_calls_do_not_compile(name, caplog):
    ours, other = jg.accelerate(WRAPPED[name]), X + 1
    with jax.log_compiles():
        ours(X[:, :4], PICKS)
        assert caplog.records
        caplog.clear()
        ours(other, PICKS)
    assert not caplog.records


def test_a_changing_scalar_does_not_recompile_a_jitted_function(caplog):
    ours = jg.accelerate(jax.jit(lambda x, i, rate: x[i] * rate))
    ours(X, PICKS, 0.5)
    with jax.log_compiles():
        result = ours(X, PICKS, 0.25)
    assert not [record for record in caplog.records if "Compiling" in record.message]
    assert_array_equal(result, X[PICKS] / 4)


def test_the_never_slower_choice_sees_through_jnp_take():
    table = jax.ShapeDtypeStruct((4000, 512), np.float32)
    assert engines.lowered_calls(jg.accelerate(lookup), table, PICKS) == ["gather"]
    assert engines.lowered_calls(jg.accelerate(lambda x, i: lookup(x * 2, i)), table, PICKS) == []


def test_changing_an_argument_in_place_is_refused():
    with pytest.raises(ValueError, match="in place"):
        jg.accelerate(lambda state: state.update(x=state["x"] + 1))({"x": X})


def test_a_flax_model_trained_with_optax():
    linen, optax = pytest.importorskip("flax.linen"), pytest.importorskip("optax")
    model = linen.Sequential([linen.Embed(50, 16), linen.LayerNorm(), linen.Dense(50)])
    tokens, optimiser = np.random.default_rng(0).integers(0, 50, (4, 9)), optax.adam(1e-2)

    def loss(params, tokens):
        logits = model.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def step(state, tokens):
        value, gradient = jax.value_and_grad(loss)(state[0], tokens)
        updates, moments = optimiser.update(gradient, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    params = model.init(jax.random.key(0), tokens)
    train = functools.partial(lax.scan, step, (params, optimiser.init(params)))
    batches = np.stack([tokens] * 5)
    assert {"gather", "scatter_add"} <= set(engines.lowered_calls(jg.accelerate(train), batches))
    assert_allclose(jg.accelerate(train)(batches)[1], train(batches)[1], rtol=1e-5)
