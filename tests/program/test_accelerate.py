"""`accelerate` changes which kernels run, and nothing else."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxgather as jg
from tests import engines, settings

X = jnp.arange(24.0).reshape(6, 4)
PICKS = np.int32([5, -1, 0, 0])


@pytest.fixture(autouse=True)
def natively_on_cpu(cpu, at_any_cost):
    pass


def lookup(x, i):
    return jnp.take(x, i, axis=0)


def sharded(x, i):
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    return jax.shard_map(lookup, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))(x, i)


def carry_and_lookup(x, i):
    return x, lookup(x, i[None])


def first_rows(x, i):
    return x[:4]


def constructs():
    """Made anew at each call, because JAX reads its upgrade flags when it wraps a function."""
    with_jvp = jax.custom_jvp(lambda x, i: x[i])
    with_jvp.defjvp(lambda primals, tangents: (with_jvp(*primals), 2 * tangents[0][primals[1]]))
    with_vjp = jax.custom_vjp(lambda x, i: x[i])
    with_vjp.defvjp(lambda x, i: (x[i], i), lambda i, g: (jnp.zeros((6, 4)).at[i].add(3 * g), None))
    return {
        "plain": lookup,
        "jit": jax.jit(lambda x, i: jax.jit(lookup)(x, i) + 1),
        "scan": lambda x, i: lax.scan(carry_and_lookup, x, i)[1],
        "cond": lambda x, i: lax.cond(i[0] > 0, lookup, first_rows, x, i),
        "remat": jax.checkpoint(lambda x, i: lookup(x, i) ** 2),
        "shard_map": sharded,
        "custom_jvp": with_jvp,
        "custom_vjp": with_vjp,
        "along": lambda x, i: jnp.take_along_axis(x, i[None], 0, fill_value=7),
        "at add": lambda x, i: x.at[jnp.tile(i, 2)].add(jnp.tile(x[:4], (2, 1))),
    }


WRAPPED = constructs()


@pytest.mark.parametrize("name", WRAPPED)
def test_values_and_gradients_inside_every_construct(cpu, name):
    assert_native_and_equal(cpu, WRAPPED[name])


@pytest.mark.parametrize("mapped", [False, True], ids=["plain", "under vmap"])
@pytest.mark.parametrize("name", ["scan", "remat", "custom_jvp", "custom_vjp"])
def test_the_constructs_behind_upgrade_flags(cpu, name, mapped):
    flag = f"jax_{name}3"
    if flag not in jax.config.values:
        pytest.skip(f"this JAX has no {flag}")
    with settings.changed(**{flag: True}):
        fn = constructs()[name]
        if mapped:
            fn = lambda x, i, fn=fn: jax.vmap(fn, (0, None))(x[None], i)  # noqa: E731
        if name != "scan":
            assert "call_hi_primitive" in [
                e.primitive.name for e in jax.make_jaxpr(fn)(X, PICKS).eqns
            ]
            assert_native_and_equal(cpu, fn)
        elif not mapped:  # JAX has no other rule for it yet
            assert_array_equal(cpu.run(jg.accelerate(fn), X, PICKS), jax.jit(fn)(X, PICKS))


def assert_native_and_equal(cpu, plain):
    def gradient(fn):
        return jax.grad(lambda x, i: (fn(x, i) ** 2).sum())

    ours = jg.accelerate(plain)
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
    jax.clear_caches()
    with jax.log_compiles():
        ours(X[:, :4], PICKS)
        assert "Compiling" in caplog.text
        caplog.clear()
        ours(other, PICKS)
    assert "Compiling" not in caplog.text


def test_a_changing_scalar_does_not_recompile_a_jitted_function(caplog):
    ours = jg.accelerate(jax.jit(lambda x, i, rate: x[i] * rate))
    ours(X, PICKS, 0.5)
    with jax.log_compiles():
        result = ours(X, PICKS, 0.25)
    assert not [record for record in caplog.records if "Compiling" in record.message]
    assert_array_equal(result, X[PICKS] / 4)


def test_changing_an_argument_in_place_is_refused():
    with pytest.raises(ValueError, match="in place"):
        jg.accelerate(lambda state: state.update(x=state["x"] + 1))({"x": X})


def test_the_size_of_a_named_axis_is_read_at_each_trace():
    mean = jax.jit(jax.vmap(jg.accelerate(lambda x: lax.pmean(x, "b")), axis_name="b"))
    assert [mean(jnp.ones(n))[0] for n in (8, 2)] == [1, 1]


def test_no_trace_outlives_those_of_jax():
    class Model:
        def __call__(self, x):
            return x[PICKS][0, 0] * self.scale

    model = Model()
    fast = jg.accelerate(model)
    for model.scale, call in enumerate([fast, fast, jax.jit(fast), jax.jit(lambda x: fast(x))]):
        assert call(X) == 20 * model.scale
    inner = jg.accelerate(jax.jit(model))
    inner(X)
    model.scale = 7
    jax.clear_caches()
    assert inner(X) == 140


def test_a_pallas_kernel_is_left_whole():
    from jax.experimental import pallas

    def kernel(x, i, out):
        out[...] = jnp.take_along_axis(x[...], i[...], axis=0)

    def model(x, i):
        return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x, i)[i[:, 0]]

    args = np.ones((8, 128), np.float32), np.zeros((8, 128), np.int32)
    traced = jax.jit(jg.accelerate(model)).trace(*args)
    assert str(traced.jaxpr).count("jaxgather_gather") == 1
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_a_reducer_is_left_whole():
    def total(x):
        return lax.reduce(x, 0.0, lambda a, b: jnp.take(jnp.stack([a, b]), 0) + b, (0,))

    assert "jaxgather" not in str(jax.make_jaxpr(jg.accelerate(total))(X))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, m: x[m],
        lambda x, m: x[~m & (np.arange(6) > 1)],
        lambda x, m: x[jnp.logical_not(m)],
        lambda x, m: jnp.compress(m, x, 0),
        lambda x, m: jg.index(x, m),
        lambda x, m: x[: m.sum()],
        lambda x, m: m[jnp.argmax(x, 0)],
    ],
)
def test_a_numpy_mask_as_an_argument(fn):
    fast = jg.accelerate(fn)
    for mask in (np.arange(6) % 2 == 0, np.arange(6) > 3, jnp.arange(6) > 1):
        assert_array_equal(fast(X, mask), fn(X, mask))


def test_keywords_keep_their_order():
    assert jg.accelerate(lambda **named: "".join(named))(b=X, a=X) == "ba"


def test_a_custom_derivative_may_close_over_an_argument(cpu):
    def loss(x, i):
        rows = jax.custom_vjp(lambda x: x[i])
        rows.defvjp(lambda x: (x[i], None), lambda _, g: (jnp.zeros((6, 4)).at[i].add(3 * g),))
        return rows(x).sum()

    assert_array_equal(cpu.run(jax.grad(jg.accelerate(loss)), X, PICKS), jax.grad(loss)(X, PICKS))


@pytest.mark.skipif(not hasattr(jax.custom_vjp, "defvjp_with_accums"), reason="this JAX lacks it")
def test_a_backward_rule_that_adds_in_place_keeps_its_accumulator():
    kinds, rows = [], jax.custom_vjp(lambda x: x[PICKS])
    rows.defvjp_with_accums(
        lambda x: (x[PICKS], None), lambda _, g, total: kinds.append(type(total))
    )
    for fn in (rows, jg.accelerate(rows)):
        result, backward = jax.vjp(fn, X)
        backward.with_refs(jax.new_ref(X * 0))(result)
    assert kinds[0] is kinds[1]


def test_numpy_integers_keep_their_high_bits():
    def hashed(x, ids):
        return x[ids % 5]

    ids = np.int64([2**32 + 1, 3])
    assert_array_equal(jg.accelerate(hashed)(X, ids), hashed(X, ids))


@jax.tree_util.register_static
class Static(types.SimpleNamespace):
    __hash__ = object.__hash__


@pytest.mark.parametrize(
    "hide",
    [
        lambda y: types.SimpleNamespace(deep=[{"rows": y}]),
        lambda y: (1, lambda: y),
        lambda y: functools.partial(jnp.add, y),
        lambda y: Static(rows=y),
        lambda y: np.array([{"rows": y}]),
    ],
)
def test_an_array_hidden_in_a_result_is_an_error(hide):
    with pytest.raises(TypeError, match=r"returned an array inside .* pytree"):
        jg.accelerate(lambda x: hide(x[PICKS]))(X)


def test_opaque_results_without_new_arrays_pass():
    def outer(x):
        box = types.SimpleNamespace(x=x, fn=lookup, concrete=X)
        rows, same = jg.accelerate(lambda box: (box.x[PICKS], box))(box)
        assert same is box
        return rows

    assert_array_equal(jax.jit(outer)(X), X[PICKS])
    rows, backward = jg.accelerate(lambda x: jax.vjp(lambda x: WRAPPED["custom_vjp"](x, PICKS), x))(
        X
    )
    assert backward(rows)[0].sum() == 3 * rows.sum()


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


def test_with_no_function_it_is_a_decorator():
    @jg.accelerate(chunk_bytes=1 << 20)
    def energy(h, i):
        return jnp.tanh((h[i] * h[i[::-1]]) @ h[:64]).sum()

    args = jnp.ones((1000, 64)), jnp.arange(100_000) % 1000
    assert energy.__name__ == "energy"
    assert "over chunks" in jg.explain(energy, *args, platform="cpu")
    with pytest.raises(ValueError, match="chunk_bytes"):
        jg.accelerate(chunk_bytes=0)


def test_a_jitted_function_keeps_its_methods(cpu):
    def pooled(table, picks, axis):
        return table[picks].sum(axis).sum()

    args = jnp.ones((4000, 512)), jnp.zeros((4000, 8), int), 1
    fast = jg.accelerate(jax.jit(pooled, static_argnums=2))
    assert engines.has_own_code(fast.trace(*args).lower().compile().as_text())
    assert fast.lower(*args).compile()(*args[:2]) == fast(*args) == pooled(*args)
    assert (fast.eval_shape(*args).shape, fast.__name__) == ((), "pooled")
    assert not hasattr(jax.grad(fast), "lower")
    assert jax.jit(jax.grad(fast), static_argnums=2).lower(*args).out_info.shape == (4000, 512)

    assert jg.accelerate(fast).lower(*args).out_info.shape == ()
    scale = [1]
    scaled = jg.accelerate(jax.jit(lambda x: x * scale[0]))
    for scale[0] in (1, 2):
        scaled.clear_cache()
        assert scaled(1) == jax.jit(lambda x: scaled(x))(1) == scale[0]

    class Model:
        doubled = jg.accelerate(jax.jit(lambda self, x: 2 * x, static_argnums=0))

    assert Model().doubled(jnp.ones(())) == 2


@pytest.mark.parametrize("width", [3, 512])
def test_nested_calls_keep_their_names_for_profiles(cpu, width):
    @jax.jit
    def encoder(table, picks):
        return table[picks].sum(1)

    args = jnp.ones((4000, width)), jnp.zeros((40_000, 8), int)
    with settings.changed(jax_traceback_in_locations_limit=10):
        text = jax.jit(jg.accelerate(lambda *a: encoder(*a) + 1)).lower(*args).compile().as_text()
    assert re.search(r'custom_call_target="jaxgather.*op_name="[^"]*/jit\(encoder\)/', text)
