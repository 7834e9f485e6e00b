"""`sparse_update`: its steps, what they cost in the compiled program, and on several devices."""

import functools
import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from numpy.testing import assert_allclose, assert_array_equal

import jaxgather as jg
from jaxgather._sparse import in_place
from tests import engines, h100

optax = pytest.importorskip("optax")

ROWS, HUGE = 64, 1_000_003
RNG = np.random.default_rng(0)
PARAMS = {"table": RNG.normal(size=(ROWS, 4)).astype("f"), "w": RNG.normal(size=4).astype("f")}
BATCHES = RNG.integers(0, 50, (4, 8, 3), np.int32)


def loss(params, picks):
    return (jnp.tanh(params["table"][picks].mean(1) @ params["w"]) ** 2).sum()


def step(optimizer, loss, carry, picks):
    value, grads = jg.value_and_sparse_grad(loss)(carry[0], picks)
    return jg.sparse_update(optimizer, grads, carry[1], carry[0]), value


def dense_step(optimizer, loss, carry, picks):
    value, grads = jax.value_and_grad(loss)(carry[0], picks)
    updates, state = optimizer.update(grads, carry[1], carry[0])
    return (optax.apply_updates(carry[0], updates), state), value


def trained(step, optimizer, params=PARAMS):
    each = functools.partial(step, optimizer, loss)
    return jax.jit(lambda p: lax.scan(each, (p, optimizer.init(p)), BATCHES))(params)


def assert_close(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-4, atol=1e-5), got, expected)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(optax.linear_schedule(0.5, 0.1, 3)),
        optax.adagrad(0.3),
        optax.chain(optax.clip_by_global_norm(0.1), optax.adagrad(0.3)),
        optax.multi_transform(
            {"rows": optax.adagrad(0.3), "other": optax.adamw(0.1)}, {"table": "rows", "w": "other"}
        ),
    ],
    ids=["sgd", "adagrad", "clipped", "two optimizers"],
)
def test_exact_optimizers_equal_the_dense_steps(optimizer):
    assert_close(trained(step, optimizer), trained(dense_step, optimizer))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(0.1),
        optax.chain(optax.clip_by_global_norm(0.1), optax.adagrad(0.3)),
        optax.chain(optax.add_noise(0.1, 0.5, 0), optax.sgd(0.1, 0.9)),
    ],
    ids=["adamw", "clipped", "noisy"],
)
def test_many_rows_are_changed_by_blocks(monkeypatch, optimizer):
    expected = trained(step, optimizer)
    monkeypatch.setattr(in_place, "FRESH_BYTES", 0)
    monkeypatch.setattr(in_place, "BLOCK_BYTES", 7 * 16)
    one = jax.make_jaxpr(functools.partial(step, optimizer, loss))
    assert "f32[7,4]" in str(one((PARAMS, optimizer.init(PARAMS)), BATCHES[0]))
    got = trained(step, optimizer)
    assert_close((got[0][0], got[1]), (expected[0][0], expected[1]))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_blocks_keep_temporary_memory_near_the_gradient_s(cpu, dtype):
    optimizer, picks = optax.adam(0.1), np.zeros((8192, 8), np.int32)
    params = {"table": jax.ShapeDtypeStruct((HUGE, 128), dtype), "w": np.ones(128, "f")}
    one = jax.jit(functools.partial(step, optimizer, loss), donate_argnums=0)
    compiled = one.lower((params, jax.eval_shape(optimizer.init, params)), picks).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * picks.size * 128 * 4


def test_adam_is_lazy():
    params = {name: array.copy() for name, array in PARAMS.items()}
    first, second = ({n: np.zeros_like(a) for n, a in PARAMS.items()} for _ in range(2))
    gradient = jax.jit(jax.grad(loss))
    for count, picks in enumerate(BATCHES, 1):
        for name, g in jax.device_get(gradient(params, picks)).items():
            at = np.unique(picks) if name == "table" else slice(None)
            first[name][at] = 0.9 * first[name][at] + 0.1 * g[at]
            second[name][at] = 0.999 * second[name][at] + 0.001 * g[at] ** 2
            spread = np.sqrt(second[name][at] / (1 - 0.999**count)) + 1e-8
            params[name][at] -= 0.1 * first[name][at] / (1 - 0.9**count) / spread
    (got, (state, _)), _ = trained(step, optax.adam(0.1))
    assert_close((got, state.mu, state.nu), (params, first, second))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_dropped_and_masked_indices_touch_no_row(dtype):
    def loss(table, picks):
        return jg.gather_sum(table, picks, mask=picks != 5).astype(np.float32).sum()

    table, optimizer = jnp.asarray(PARAMS["table"], dtype), optax.adamw(0.1, weight_decay=0.5)
    picks = np.array([[3, 5, ROWS], [-ROWS - 1, 3, 2**31 - 1]], np.int32)
    ours, plain = (
        jax.jit(functools.partial(each, optimizer, loss))((table, optimizer.init(table)), picks)[0][
            0
        ]
        for each in (step, dense_step)
    )
    assert_array_equal(np.flatnonzero((ours != table).any(1)), [3])
    assert_allclose(np.float32(ours[3]), np.float32(plain[3]), rtol=1e-2)


def flax_loss(params, picks):
    linen = pytest.importorskip("flax.linen")
    embed = linen.Embed(HUGE, 4, dtype=jnp.bfloat16).bind(
        {"params": {"embedding": params["table"]}}
    )

    def recur(state, tokens):
        return jnp.tanh(state * params["w"] + embed(tokens)), None

    return lax.scan(recur, embed(picks[:, 0]).astype(np.float32), picks.T)[0].sum()


LOSSES = {
    "bags": loss,
    "linear": lambda p, i: p["table"][i].sum() + p["table"][i[0, 0]] @ p["w"],
    "remat": jax.checkpoint(loss),
    "scores": lambda p, i: jnp.tanh(jg.gather_dot(p["table"], i, p["table"], i[::-1])).sum(),
    "maxima": lambda p, i: (jg.gather_reduce(p["table"], i, reduce="max") @ p["w"]).sum(),
    "flax": flax_loss,
}


def table_sized(text):
    """The operations whose result is as long as the table, outside fusions and inside."""
    found = re.findall(rf"= \(?\w+\[(?:1,)?{HUGE},[^=]*? ([\w-]+)\(", text)
    return set(found) - {"parameter", "get-tuple-element", "tuple", "bitcast", "while", "call"}


@pytest.mark.parametrize("platform", ["cpu", "h100"])
@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, np.float32) for name in LOSSES), ("bags", jnp.bfloat16)]
)
def test_nothing_in_a_step_has_the_size_of_the_table(cpu, platform, name, dtype):
    optimizer = optax.adam(0.1)
    params = {"table": jax.ShapeDtypeStruct((HUGE, 4), dtype), "w": PARAMS["w"]}
    args = (params, jax.eval_shape(optimizer.init, params)), np.zeros((256, 8), np.int32)
    one = functools.partial(step, optimizer, LOSSES[name])
    if platform == "h100":
        compiled = h100.compile_for(one, *args, donate_argnums=0)
    else:
        compiled = jax.jit(one, donate_argnums=0).lower(*args).compile()
    assert "scatter_add" in engines.native_calls(compiled.as_text())
    assert table_sized(compiled.as_text()) <= {"scatter", "fusion", "custom-call", "convert"}
    assert compiled.memory_analysis().temp_size_in_bytes < HUGE


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_rows_are_written_with_plain_stores_on_an_h100(dtype):
    optimizer = optax.adam(0.1)
    params = {"table": jax.ShapeDtypeStruct((2**22, 128), dtype), "w": np.ones(128, "f")}
    args = (params, jax.eval_shape(optimizer.init, params)), np.zeros((256, 8), np.int32)
    compiled = h100.compile_for(functools.partial(step, optimizer, loss), *args, donate_argnums=0)
    writes = re.findall(r"= \S*\[4194304,128\]\S* scatter\(.*", compiled.as_text())
    assert len(writes) == 3
    assert all("unique_indices=true" in write for write in writes)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_any_value_can_be_kept_or_replaced(dtype):
    table = jnp.asarray([[-np.inf, 1, np.nan, -0.0], [np.inf, -np.inf, 2, 3], [np.nan] * 4], dtype)
    rows = jg.SparseRows(np.int32([0, 1, 3]), jnp.ones((3, 4), dtype).at[2].set(0), (3, 4))
    remembers = optax.GradientTransformation(lambda p: p, lambda g, *_: (-g, g))
    new, state = jax.jit(functools.partial(jg.sparse_update, remembers))(rows, table, table)
    assert_array_equal(np.float32(new), np.float32(table - rows.todense()))
    assert_array_equal(np.float32(state), [[1] * 4, [1] * 4, [np.nan] * 4])


@pytest.mark.parametrize("nested", [False, True])
def test_a_long_scan_needs_memory_only_for_the_table(cpu, nested):
    def in_scan(p, i):
        return lax.map(lambda x: (loss if x.ndim == 2 else in_scan)(p, x), i).sum()

    params = {"table": np.resize(PARAMS["table"], (4000, 16)), "w": np.ones(16, "f")}
    picks = RNG.integers(0, 3000, (20, 10, 512, 8) if nested else (200, 512, 8), np.int32)
    picks[picks == 7] = 8
    ours, plain = (
        jax.jit(f(in_scan)).lower(params, picks).compile()
        for f in (jg.value_and_sparse_grad, jax.value_and_grad)
    )
    scratch, plain_scratch = (c.memory_analysis().temp_size_in_bytes for c in (ours, plain))
    assert scratch < plain_scratch + 6 * params["table"].nbytes
    rows = ours(params, picks)[1]["table"]
    assert_array_equal(rows.indices[rows.indices < 4000], np.unique(picks))
    assert_allclose(rows.todense(), plain(params, picks)[1]["table"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint, jg.accelerate])
def test_eager_steps_compile_once_and_keep_no_array(wrap):
    def in_scan(p, i):
        return lax.map(lambda k: jax.nn.relu(p["table"][k] @ p["w"]).sum(), i).sum()

    optimizer, compiled = optax.adam(0.1), []
    one = functools.partial(step, optimizer, wrap(in_scan))
    carry = jax.device_put((PARAMS, optimizer.init(PARAMS)))
    carry = one(one(carry, BATCHES[0])[0], BATCHES[0])[0]
    live = len(jax.live_arrays())

    def listen(name, *_, **__):
        compiled.extend([name] * ("backend_compile" in name))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for picks in BATCHES:
            before, carry = carry, one(carry, picks)[0]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert compiled == []
    assert_close(carry, jax.jit(one)(before, picks)[0])
    del before
    gc.collect()
    assert len(jax.live_arrays()) <= live


def test_an_eager_call_sees_a_closure_that_has_changed():
    settings = {}
    gradient = jg.value_and_sparse_grad(
        lambda t: settings["fn"](t[BATCHES[0]] * settings["by"]).sum()
    )
    for settings["fn"], settings["by"] in [
        (jnp.sin, 2.0),
        (jnp.sin, 3.0),
        (jax.nn.relu, 3.0),
        (jax.nn.softplus, 3.0),
        (jnp.sin, np.ones(4)),
        (jnp.sin, np.arange(4)),
    ]:
        expected = jax.grad(gradient.__wrapped__)(jnp.asarray(PARAMS["table"]))
        assert_close(gradient(PARAMS["table"])[1].todense(), expected)


def test_a_bag_s_rows_are_not_stored(cpu):
    def in_scan(p, i):
        return lax.map(functools.partial(loss, p), i.reshape(2, -1, 64)).sum()

    params = {"table": jax.ShapeDtypeStruct((500, 128), np.float32), "w": np.ones(128, "f")}
    picks = np.zeros((256, 64), np.int32)
    for each in (loss, in_scan):
        compiled = jax.jit(jg.value_and_sparse_grad(each)).lower(params, picks).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < picks.size * 128 * 4 / 4


def sharded_loss(params, picks):
    table, spec = params["table"], jax.typeof(picks).sharding.spec
    rows = table.at[picks].get(out_sharding=P(*spec, None)) if any(spec) else table[picks]
    return (jnp.tanh((rows.mean(1) * params["w"]).sum(-1)) ** 2).sum()


def mapped_loss(params, picks):
    return lax.psum(loss(params, picks), "x")


OPTIMIZER = optax.adagrad(0.3)
STEPS = {
    "auto": (AxisType.Auto, P(), functools.partial(step, OPTIMIZER, loss)),
    "explicit": (AxisType.Explicit, P(), functools.partial(step, OPTIMIZER, sharded_loss)),
    "explicit rows": (AxisType.Explicit, P("x"), functools.partial(step, OPTIMIZER, sharded_loss)),
    "auto rows": (AxisType.Auto, P("x"), functools.partial(step, OPTIMIZER, loss)),
    "shard_map around": (
        AxisType.Auto,
        P(),
        jax.shard_map(
            functools.partial(step, OPTIMIZER, mapped_loss), in_specs=(P(), P("x")), out_specs=P()
        ),
    ),
    "shard_map inside": (
        AxisType.Explicit,
        P(),
        functools.partial(
            step, OPTIMIZER, jax.shard_map(mapped_loss, in_specs=(P(), P("x")), out_specs=P())
        ),
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_devices_exchange_rows_and_never_a_table(name):
    kind, table_spec, sharded_step = STEPS[name]
    params = {"table": np.resize(PARAMS["table"], (40_028, 4)), "w": PARAMS["w"]}
    carry, picks = (params, OPTIMIZER.init(params)), RNG.integers(0, 40_028, (64, 3), np.int32)
    expected = jax.jit(functools.partial(dense_step, OPTIMIZER, loss))(carry, picks)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))):
        carry = jax.tree.map(lambda x: jax.device_put(x, table_spec if x.ndim == 2 else P()), carry)
        args = carry, jax.device_put(picks, P("x"))
        compiled = jax.jit(sharded_step, donate_argnums=0).lower(*args).compile()
        got = compiled(*args)
    assert_close(jax.device_get(got), expected)
    assert got[0][0]["table"].sharding.is_equivalent_to(args[0][0]["table"].sharding, 2)
    text = compiled.as_text()
    exchanged = re.findall(r"= (.*) (?:all-\w+|reduce-scatter|collective-permute)\(", text)
    assert exchanged
    assert not re.search("40028|10007", "".join(exchanged))
    assert "scatter_add" in engines.native_calls(text)
    assert compiled.memory_analysis().temp_size_in_bytes < 10_007 * 16


@pytest.mark.parametrize("width", [4, 128])
def test_state_that_cannot_be_cut_by_rows(width):
    params, optimizer = (
        {"table": jnp.ones((200, width)), "w": jnp.ones(width)},
        optax.adafactor(0.1),
    )
    with pytest.raises(ValueError, match=r"state.*\['table'\].* cannot be cut by rows"):
        jax.eval_shape(
            functools.partial(step, optimizer, loss), (params, optimizer.init(params)), BATCHES[0]
        )


def test_gradients_and_state_that_do_not_match():
    optimizer = optax.adam(0.1)
    state, (_, grads) = optimizer.init(PARAMS), jg.value_and_sparse_grad(loss)(PARAMS, BATCHES[0])
    update = functools.partial(jg.sparse_update, optimizer)
    with pytest.raises(ValueError, match="grads must have the structure of params"):
        update(grads["table"], state, PARAMS)
    with pytest.raises(ValueError, match=r"grads\['table'\] has shape \(64, 4\), but params"):
        update(grads, state, PARAMS | {"table": PARAMS["table"][1:]})
    with pytest.raises(ValueError, match="pass this optimizer's own state"):
        update(grads, OPTIMIZER.init(PARAMS), PARAMS)
    with pytest.raises(TypeError, match="optimizer must have init and update"):
        jg.sparse_update(optax.adam, grads, state, PARAMS)
