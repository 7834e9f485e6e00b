"""However a program is spelled, it keeps its results and stores no row for each edge."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.ops import segment_max, segment_sum
from numpy.testing import assert_array_equal

import jaxgather as jg
from tests import engines, h100, spellings
from tests.spellings import HOISTED, assert_close, clipped_gradient, summed, with_gradients

NODES, EDGES, WIDTH = 200, 8000, 64
ROWS_BYTES = EDGES * WIDTH * 4
ARGS = spellings.arguments(NODES, EDGES, WIDTH)

pytestmark = pytest.mark.usefixtures("cpu")


def compiled(fn, *args):
    return jax.jit(fn).lower(*(args or ARGS)).compile()


def awkward(is_wild):
    """Also with ties, with rows that no edge reads and are not finite, and out of range."""
    p, s, r = ARGS
    yield ARGS
    yield p | {name: p[name].round() for name in "hg"}, s, r
    yield (
        p
        | {
            "h": np.concatenate(
                [np.float32([[np.nan], [np.inf], [0]]) + p["h"][:3] * 0, p["h"][3:]]
            )
        },
        s,
        r,
    )
    if is_wild:
        wild = np.int32([NODES, -1, -NODES - 5, NODES + 9])
        yield p, np.concatenate([wild, s[4:]]), np.concatenate([r[:-4], wild])


@pytest.mark.parametrize("use", spellings.USES)
@pytest.mark.parametrize("name", spellings.ALL)
def test_no_row_is_stored(name, use):
    fn, around = spellings.ALL[name], spellings.USES[use]
    ours, plain = compiled(around(jg.accelerate, fn)), compiled(around(lambda f: f, fn))
    # JAX 0.10.2 is wrong about clipped winners, and loses a NaN in a long minimum.
    is_jax_right = jax.__version_info__ >= (0, 12) or name not in ("at min", "min of a padded bag")
    for args in awkward(is_jax_right):
        assert_close(ours(*args), plain(*args))
    assert engines.has_own_code(ours.as_text())
    if is_jax_right or (name, use) != ("at min", "grad inside"):
        assert ours.memory_analysis().temp_size_in_bytes < ROWS_BYTES / 2


def flops(program):
    return program.cost_analysis()["flops"]


@pytest.mark.parametrize("use", spellings.USES)
@pytest.mark.parametrize("name", ["mlp", "behind the sum", "blocks", "bilinear"])
def test_an_export_saves_that_arithmetic_with_no_kernel(name, use):
    around, programs = spellings.USES[use], []
    for change in (jg.accelerate, lambda f: f):
        exported = jax.export.export(
            jax.jit(around(change, HOISTED[name])), platforms=["cpu", "tpu"]
        )
        programs.append(compiled(exported(*ARGS).call))
    assert not engines.native_calls(programs[0].as_text())
    assert_close(programs[0](*ARGS), programs[1](*ARGS))
    assert flops(programs[0]) < flops(programs[1]) / (1.5 if name == "blocks" else 3)


@pytest.mark.toolchain
@pytest.mark.parametrize("use", spellings.USES)
@pytest.mark.parametrize("name", ["mlp", "behind the sum", "max of a layer"])
def test_so_does_an_h100_and_it_needs_less_memory(name, use):
    args, around = spellings.arguments(4096, 2**17, 128), spellings.USES[use]
    programs = [around(change, spellings.ALL[name]) for change in (jg.accelerate, lambda f: f)]
    # With no card, XLA counts the arithmetic of a program only before it compiles it.
    ours, plain = (
        flops(jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",))) for fn in programs
    )
    assert ours < plain / 3
    ours, plain = (h100.compile_for(fn, *args).memory_analysis() for fn in programs)
    assert ours.temp_size_in_bytes < plain.temp_size_in_bytes


@pytest.mark.parametrize(
    "fn",
    [
        lambda p, s, r: jnp.tanh(p["h"][s[:300]] @ p["w"]),
        lambda p, s, r: jnp.tanh(p["h"][s.reshape(100, -1)])[:, -1],
        lambda p, s, r: jnp.exp(p["h"][s, 0]),
        lambda p, s, r: p["h"][s] * 2 + p["a"],
    ],
    ids=["few slots", "few are read", "scalars", "cheap"],
)
def test_nothing_is_hoisted_where_that_would_not_gain(fn):
    assert "once for each row" not in jg.explain(jg.accelerate(fn), *ARGS)


def test_a_row_that_no_slot_reads_spoils_no_gradient_and_no_check():
    def fn(p, s, r):
        return summed(p, jnp.log(p["h"][s] * p["a"] ** 2) @ p["w"], r)

    p, s, r = ARGS
    args = p | {"h": (np.abs(p["h"]) + 1) * np.isin(np.arange(NODES), s)[:, None]}, s, r
    assert "log, once for each row" in str(
        jax.jit(jg.accelerate(lambda p, s, r: jnp.log(p["h"][s]))).trace(*args).jaxpr
    )
    ours = jax.jit(with_gradients(jg.accelerate(fn)))(*args)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(ours))
    assert_close(ours, with_gradients(fn)(*args))
    checked = jax.jit(checkify.checkify(jg.accelerate(fn), checkify.nan_checks))
    assert checked(*args)[0].get() is None


def test_an_infinite_gradient_of_the_first_slot_stays_infinite():
    def fn(h):
        return segment_sum(jnp.sqrt(h[s]), r, NODES).sum()

    p, s, r = ARGS
    h = np.where(np.arange(NODES)[:, None] == s[0], 0, np.abs(p["h"]))
    assert_close(jax.jit(jax.grad(jg.accelerate(fn)))(h), jax.grad(fn)(h))


def test_the_fill_value_passes_through_the_function():
    def fn(p, s, _):
        return jnp.cos(jnp.take(p["h"], s + 50, 0, fill_value=2) @ p["w"])

    for use in ("grad inside", "grad outside"):
        assert_close(
            jax.jit(spellings.USES[use](jg.accelerate, fn))(*ARGS), with_gradients(fn)(*ARGS)
        )


def test_the_tangent_of_a_fill_of_nan_is_zero():
    def tangent(fn, p, s, r):
        return jax.jvp(lambda h: fn(h, s + 50, r), [p["h"]], [p["g"]])

    for fn in (
        lambda h, s, r: segment_sum(jnp.take(h, s, 0), r, NODES),
        lambda h, s, _: jnp.take(h, s.reshape(-1, 8), 0).sum(1),
    ):
        ours = compiled(functools.partial(tangent, jg.accelerate(fn)))
        assert engines.has_own_code(ours.as_text())
        assert_close(ours(*ARGS), tangent(fn, *ARGS))


@jax.custom_jvp
def centred_tangent(x):
    return jnp.tanh(x)


centred_tangent.defjvp(lambda x, t: (jnp.tanh(x[0]), t[0] - t[0].mean(0)))


@pytest.mark.parametrize(
    "between",
    [
        clipped_gradient,
        centred_tangent,
        lambda x: x - x.mean(0),
        lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape),
        lambda x: x * jnp.arange(len(x))[:, None] / len(x),
    ],
)
def test_what_depends_on_more_than_the_row_stays_with_the_slots(between):
    def fn(p, s, r):
        return summed(p, jnp.tanh(between(p["h"][s]) @ p["w"]), r)

    assert_close(jax.jit(with_gradients(jg.accelerate(fn)))(*ARGS), with_gradients(fn)(*ARGS))


@pytest.mark.parametrize(
    "fn",
    [
        lambda h, a, s, r: ((h[s] - h[r]) * a).sum(-1),
        lambda h, a, s, r: (h[s] * a - h[r] * a).sum(-1),
        lambda h, a, s, r: (h[s] * a + (-h)[r] * a).sum(-1),
        lambda h, a, s, r: (h[s] + h[r] * -1) @ a,
        lambda h, a, s, r: segment_sum(
            (h[s] * (s[:, None] > 0)) @ jnp.diag(a) + (a - 2**23), r % 4, 4
        ),
        lambda h, a, s, r: segment_sum(h[s] * a + h[r] * -a, r % 4, 4),
    ],
)
def test_a_difference_of_rows_is_not_taken_apart(fn):
    p, s, r = ARGS
    args = p["h"].round() + 2**23, np.ones(WIDTH, np.float32), s, r
    assert_array_equal(jax.jit(jg.accelerate(fn))(*args), fn(*args))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64])
@pytest.mark.parametrize("name", ["mlp", "blocks", "segment_max", "max of a bag"])
def test_other_types(x64, name, dtype):
    p, s, r = ARGS
    fn, args = spellings.ALL[name], (jax.tree.map(lambda x: x.astype(dtype), p), s, np.int64(r))
    exact = with_gradients(fn)(jax.tree.map(np.float64, args[0]), s, r)
    for use in ("grad inside", "grad outside"):
        ours = compiled(spellings.USES[use](jg.accelerate, fn), *args)
        assert engines.has_own_code(ours.as_text())
        assert_close(ours(*args), exact, 1e-12 if dtype == np.float64 else 5e-2)


@pytest.mark.parametrize(
    "variant", ["cpu/miniature/baseline", "cpu/segments", "cpu/default/baseline", "xla"]
)
@pytest.mark.parametrize("width", [2, 13, 72])
def test_ties_share_the_gradient_on_each_path(at_any_cost, variant, width):
    def fn(p, s, r):
        return segment_max(p["h"][s], r, 40) + jnp.asarray(p["g"]).at[r].min(p["h"][s])

    p, s, r = spellings.arguments(40, 2100, width)
    p = {"h": p["h"].round(), "g": p["g"].round() - 2}
    with engines.without_kernels() if variant == "xla" else engines.using(variant):
        for use in ("grad inside", "grad outside"):
            traced = jax.jit(spellings.USES[use](jg.accelerate, fn)).trace(p, s, r)
            assert "match=count" in str(traced.jaxpr)
            ours = traced.lower().compile()
            assert bool(engines.native_calls(ours.as_text())) == (variant != "xla")
            for ids in (r, np.sort(r), np.where(r > 9, 20, r)):
                assert_close(ours(p, s, ids), with_gradients(fn)(p, s, ids))


@pytest.mark.parametrize("name", ["segment_max", "at max", "max of a bag"])
def test_a_nan_and_an_infinite_cotangent_in_a_maximum(at_any_cost, name):
    def pulled_back(fn, p, s, r):
        result, backward = jax.vjp(lambda p: fn(p, s, r), p)
        return result, backward(jnp.ones_like(result).at[5, 1].set(np.inf))

    p, s, r = spellings.arguments(12, 48, 4)
    p["h"][4, 0], p["h"][5:, 2], fn = np.nan, -np.inf, spellings.ALL[name]
    expected = jax.jit(functools.partial(pulled_back, fn))(p, s, r)
    with engines.hoisting_at_any_size():
        inside = jg.accelerate(functools.partial(pulled_back, fn))
        for ours in (inside, functools.partial(pulled_back, jg.accelerate(fn))):
            assert "match=" in str(jax.jit(ours).trace(p, s, r).jaxpr)
            assert_close(jax.jit(ours)(p, s, r), expected)


@pytest.mark.parametrize("name", ["mlp", "max of a bag", "segment_max"])
def test_a_gradient_stays_sparse_around_accelerate(name):
    def loss(h, p, s, r):
        return jnp.nan_to_num(spellings.ALL[name](p | {"h": h}, s, r), neginf=0).sum()

    args = ARGS[0]["h"], *ARGS
    _, rows = jax.jit(jg.value_and_sparse_grad(jg.accelerate(loss)))(*args)
    assert set(np.asarray(rows.indices)) - {NODES} == set(ARGS[1])
    assert_close(rows.todense(), jax.grad(loss)(*args))


@pytest.mark.parametrize("name", ["mlp", "max of a layer", "scores of heads"])
@pytest.mark.parametrize("kind", ["auto", "manual"])
def test_on_a_mesh(kind, name):
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    p, s, r = spellings.arguments(40, 24_000, 64)
    p, fn = {k: x for k, x in p.items() if k != "e"}, spellings.ALL[name]
    s, r = jax.device_put((s, r), jax.NamedSharding(mesh, jax.P("x")))
    if kind == "manual":
        specs = {"in_specs": (jax.P(), jax.P("x"), jax.P("x")), "out_specs": jax.P("x")}
        fn = jax.shard_map(fn, mesh=mesh, **specs)
    for use in ("grad inside", "grad outside"):
        ours = compiled(spellings.USES[use](jg.accelerate, fn), p, s, r)
        assert engines.has_own_code(ours.as_text())
        assert_close(ours(p, s, r), jax.jit(with_gradients(fn))(p, s, r))


def test_a_hoisted_linear_map_can_be_transposed():
    p, s, r = ARGS

    def transposed(fn):
        return jax.linear_transpose(lambda h: fn(p | {"h": h, "a": 0}, s, r), p["h"])(p["g"])

    def fn(p, s, r):
        return summed(p, jnp.concatenate([p["h"][s], p["h"][r]], 1) @ p["wide"], r)

    assert_close(jax.jit(lambda: transposed(jg.accelerate(fn)))(), transposed(fn))


def test_equal_layers_are_traced_once_and_the_plan_grows_linearly(monkeypatch):
    from jaxgather._compiler.rewrite import draft

    def planned(depth):
        def model(p, s, r):
            for _ in range(depth):
                p = p | {"h": spellings.ALL["scores of heads"](p, s, r).reshape(NODES, -1)}
            return p["h"]

        traces.clear()
        return len(jax.jit(jg.accelerate(with_gradients(model))).trace(*ARGS).jaxpr.eqns), len(
            traces
        )

    traces, trace = [], draft.traced_at
    monkeypatch.setattr(draft, "traced_at", lambda *args: traces.append(args) or trace(*args))
    (few, first), (many, second) = planned(3), planned(12)
    assert first == second
    assert many < 4.5 * few


def test_a_long_chain_on_each_row_needs_no_deep_recursion():
    def fn(p, s, r):
        rows = p["h"][s]
        for _ in range(400):
            rows = lax.neg(rows) * p["a"] ** 0
        return summed(p, jnp.tanh(rows), r)

    assert jax.eval_shape(jax.jit(jg.accelerate(with_gradients(fn))), *ARGS)[0].shape == (
        NODES,
        WIDTH,
    )
