"""Auto mesh axes: native on each shard, with no more traffic than plain JAX."""

import functools
import itertools
import os
import random
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.sharding import AxisType
from numpy.testing import assert_allclose, assert_array_equal

import jaxgather as jg
from jaxgather import _compat
from jaxgather._sharding import automatic
from jaxgather._sharding.tilings import Grid
from tests import engines, layouts, processes, reference, settings
from tests.sharding.test_sharding import (
    CALLS,
    LAYOUTS,
    PICKS,
    RAGGED,
    TABLE,
    compiled_and_right,
    mesh_of,
    put,
    with_gradient,
)

pytestmark = pytest.mark.usefixtures("cpu")
anywhere = pytest.mark.usefixtures("at_any_cost")

TAKE, PLAIN_TAKE = map(with_gradient, CALLS["take"])


def calls_on(fn, layout="data", mesh=None, arrays=(TABLE, PICKS), plain=PLAIN_TAKE):
    expected = plain(*arrays)
    with jax.set_mesh(mesh := mesh or mesh_of(AxisType.Auto)):
        compiled = compiled_and_right(fn, put(mesh, arrays, LAYOUTS[layout]), expected)
    return engines.native_calls(compiled.as_text())


@anywhere
@pytest.mark.parametrize("layout", ["data", "columns", "rows"])
@pytest.mark.parametrize("name", CALLS)
def test_every_function_and_its_gradient(name, layout):
    ours, plain = map(with_gradient, CALLS[name])
    found = calls_on(ours, layout, plain=plain)
    # Along an axis, the table is paired with the indices, and they must be split alike.
    assert found or (layout != "data" and name in ("take_along_axis", "gather_elements"))
    assert layout != "data" or "scatter_add" in found


@anywhere
@pytest.mark.parametrize(("layout", "implementation"), [("data", None), ("rows", "ffi")])
@pytest.mark.parametrize("name", RAGGED)
def test_ragged_calls(name, layout, implementation):
    ours, plain = (
        with_gradient(functools.partial(RAGGED[name], implementation=each))
        for each in (implementation, "xla")
    )
    assert calls_on(ours, layout, arrays=(TABLE, PICKS[:, 0]), plain=plain)


@anywhere
@pytest.mark.parametrize("platform", ["cpu", "h100"])
@pytest.mark.parametrize("first", [0, 12, 24])
def test_random_layouts_send_no_more_than_plain_jax(platform, first):
    are_native = (
        layouts.check(layouts.draw(random.Random(seed)), platform)
        for seed in range(first, first + 12)
    )
    least = list(itertools.islice(are_native, 12 if platform == "cpu" else 4))
    assert any(least) or any(are_native)


def test_ffi_runs_under_any_layout():
    for seed in range(100, 112):
        assert layouts.check(layouts.draw(random.Random(seed)), implementation="ffi")


@anywhere
@pytest.mark.parametrize("name", ["bags", "scatter"])
@pytest.mark.parametrize("table", [P(), P("y"), P(None, "y")], ids=str)
def test_sizes_that_the_mesh_does_not_divide(name, table):
    assert layouts.check(layouts.Case(name, (2, 2), ((17, 9), (11, 5)), (table, P("x")), True))


def unevenly(fn, spec, *arrays):
    """`fn` of arrays that are split as `spec`, with sizes that the mesh need not divide."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"))

    def placed(*arrays):
        return fn(*lax.with_sharding_constraint(arrays, jax.NamedSharding(mesh, spec)))

    return jax.jit(placed)(*arrays)


@pytest.mark.parametrize("implementation", [None, "ffi", "xla"])
def test_offsets_that_are_computed_from_sharded_lengths(implementation):
    def sizes(lengths):
        offsets = jnp.cumulative_sum(lengths, include_initial=True)
        picks = jnp.zeros(180, np.int32)
        return jg.gather_reduce(jnp.ones(5), picks, offsets=offsets, implementation=implementation)

    assert_array_equal(unevenly(sizes, P("x"), np.int32([68, 50, 40, 22])), [68, 50, 40, 22])


def sparse_step(table, picks):
    optimizer = optax.sgd(1.0)
    rows = jg.value_and_sparse_grad(lambda t: (t[picks] + 1).sum())(table)[1]
    return rows.todense(), jg.sparse_update(optimizer, rows, optimizer.init(table), table)[0]


def reducing(reduce, by):
    def fn(t, i, w, **options):
        segments = {
            "bags": {},
            "ids": {"segment_ids": i // 2, "num_segments": 7},
            "offsets": {"offsets": jnp.sort(i)[:7] + 1},
        }[by]
        return jg.gather_reduce(t, i, w + 5, reduce=reduce, **segments, **options)

    return fn


# XLA's padding holds zeros or what is computed from them, so each adds something to its weights.
UNEVEN = {
    **{
        f"{reduce} by {by}": reducing(reduce, by)
        for reduce in ("sum", "mean", "max", "min")
        for by in ("bags", "ids", "offsets")
    },
    "segment_sum": lambda t, i, w, **k: jg.segment_sum(w + 5, i, 13, **k),
    "long segment_sum": lambda t, i, w, **k: jg.segment_sum(
        jnp.repeat(w + 5, 7 * 1024), jnp.repeat(i, 7 * 1024), 13, **k
    ),
    "take": lambda t, i, w, **k: jg.take(t, i, 0, **k) + 1,
    "windows": lambda t, i, w, **k: jg.gather_windows(t, i[:, None], (2, 3), mode="edge", **k) + 1,
    "gather_dot": lambda t, i, w, **k: jg.gather_dot(t, i, t + 1, i // 2, **k) + 1,
    "accelerated": lambda t, i, w, **_: jg.accelerate(lambda: t.at[i].add(w[:, None] + 5))(),
    "sparse step": lambda t, i, w, **k: sum(sparse_step(lax.stop_gradient(t), i)),
}


@pytest.mark.parametrize("implementation", [None, "ffi"])
@pytest.mark.parametrize("name", UNEVEN)
def test_no_padding_reaches_a_result(name, implementation):
    def fn(t, i, w):
        call = functools.partial(UNEVEN[name], implementation=implementation)
        result, backward = jax.vjp(lambda t, w: call(t, i, w), t, w)
        return result, *backward(result % 3 + 1)

    rng = np.random.default_rng(0)
    table, weights = (np.float32(rng.integers(-3, 4, shape)) for shape in ((13, 3), 11))
    picks = rng.integers(1, 13, 11, np.int32)
    expected = jax.jit(fn)(table, picks, weights)
    by_slot = unevenly(functools.partial(fn, table), P("x"), picks, weights)
    for found in (by_slot, unevenly(fn, P("y"), table, picks, weights)):
        jax.tree.map(functools.partial(assert_allclose, rtol=1e-5, atol=1e-5), found, expected)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("name", ["max by ids", "min by offsets"])
def test_nor_does_that_of_columns(name, width):
    def fn(t, i, w):
        return jax.value_and_grad(lambda t: (UNEVEN[name](t, i[:, 0], w[:, 0]) ** 2).sum())(t)

    rng = np.random.default_rng(0)
    args = np.float32(rng.integers(1, 9, (13, width))), rng.integers(0, 13, (9, 2)), np.ones((9, 2))
    for spec in (P(None, "x"), P("y", "x")):
        jax.tree.map(assert_array_equal, unevenly(fn, spec, *args), jax.jit(fn)(*args))


@pytest.mark.parametrize("spec", [P(None, "x"), P("y", "x"), P(None, ("x", "y"))], ids=str)
def test_an_axis_of_size_one_that_is_sharded(spec):
    data, ids = np.ones((40_000, 1, 32), np.float32), np.arange(40_000) % 50
    sums = unevenly(lambda x: jg.segment_sum(x, ids, 50, implementation="ffi"), spec, data)
    assert_array_equal(sums, 800)


@anywhere
@pytest.mark.parametrize("layout", ["data", "columns", "rows"])
def test_auto_axes_beside_explicit_ones(layout):
    found = calls_on(TAKE, layout, mesh_of(AxisType.Explicit, AxisType.Auto))
    assert found == ["gather", "scatter_add"]


@anywhere
@pytest.mark.parametrize("layout", ["data", "columns", "rows", "last index axis"])
@pytest.mark.parametrize("manual", ["x", "y"])
def test_auto_axes_inside_shard_map(layout, manual):
    specs = {"in_specs": (P(), P(manual)), "out_specs": P(manual), "axis_names": {manual}}
    found = calls_on(with_gradient(jax.shard_map(CALLS["take"][0], **specs)), layout)
    assert found == ["gather", "scatter_add"]


@anywhere
def test_what_accelerate_emits_in_a_loop():
    def bags(x, i):
        return lax.map(lambda part: x[part].sum(1), jnp.stack([i, i // 2]))

    fn = with_gradient(bags)
    assert set(calls_on(jg.accelerate(fn), plain=fn)) == {"reduce", "scatter_add"}


@anywhere
def test_a_gradient_in_bfloat16_is_rounded_once():
    mesh = mesh_of(AxisType.Auto)
    table, picks = put(
        mesh, (jnp.ones((4, 8), jnp.bfloat16), np.zeros(1028, np.int32)), LAYOUTS["data"]
    )
    gradient = jax.jit(jax.grad(lambda x, i: jg.take(x, i, 0).sum()))(table, picks)
    assert gradient[0, 0] == jnp.bfloat16(1028)


def explained(count, spec=P(("x", "y"))):  # noqa: B008
    mesh = mesh_of(AxisType.Auto)
    args = put(mesh, (np.ones((5000, 64), "f"), np.zeros(count, np.int32)), (P(), spec))
    return jg.explain(lambda x, i: jg.take(x, i, 0), *args)


def test_the_size_rule_applies_to_the_shard():
    assert "native: row copies\n" in explained(1200, P())
    assert re.search(r"int32\[300,1\].*\n +XLA: +by estimate, it is too small", explained(1200))
    assert re.search(r"1 jaxgather call(.|\n)*int32\[1200,1\].*\n +native", explained(4800))
    assert "test_auto_sharding.py" in explained(4800)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda: mock.patch.dict(os.environ, JAXGATHER_AUTO_SHARDING="0"), "AUTO_SHARDING is 0"),
        (lambda: mock.patch.object(automatic, "_is_registered", bool), "no hook"),
        (lambda: mock.patch.object(_compat, "uses_shardy", bool), "only with the Shardy"),
    ],
    ids=["switch", "hook", "partitioner"],
)
@anywhere
def test_without_the_partitioner_xla_runs_it(change, reason):
    with change():
        assert not calls_on(TAKE)
        assert reason in explained(4800)
        with pytest.raises(NotImplementedError, match=f"{reason}.*shard_map"):
            calls_on(functools.partial(CALLS["take"][0], implementation="ffi"))


@anywhere
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_gspmd_is_noticed():
    if "jax_use_shardy_partitioner" not in jax.config.values:
        pytest.skip("this JAX has only Shardy")
    with settings.changed(jax_use_shardy_partitioner=False):
        assert not calls_on(TAKE)


def test_a_missing_hook_is_noticed(monkeypatch):
    monkeypatch.delattr("jaxlib.xla_client.register_custom_call_partitioner")
    assert not _compat.register_partitioner(lambda *_: None)


@anywhere
@pytest.mark.parametrize(
    "fault", [lambda *_: 1 / 0, lambda *_: jnp.zeros(3)], ids=["error", "wrong shape"]
)
def test_a_fault_in_the_callback_is_an_error(monkeypatch, fault):
    monkeypatch.setattr(automatic, "run_shard", fault)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"SHARDING=0|a shard's program has the"):
        calls_on(TAKE)


@anywhere
def test_an_interrupt_in_the_callback_ends_only_the_compilation(monkeypatch):
    monkeypatch.setattr(automatic, "run_shard", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(jax.errors.JaxRuntimeError, match="KeyboardInterrupt"):
        calls_on(TAKE)


@anywhere
@pytest.mark.parametrize("axes", [("x", "y"), ("y", "x")])
def test_a_table_and_a_batch_on_the_same_axes_take_a_reduce_scatter(axes):
    table = np.resize(np.where(TABLE == 0, -0.0, TABLE), (400, 8))
    picks, take = PICKS * 70 - 30, jax.jit(lambda x, i: jg.take(x, i, 0, mask=i != 40))
    args = put(mesh_of(AxisType.Auto), (table, picks), (P(axes), P(axes)))
    text = take.lower(*args).compile().as_text()
    assert engines.native_calls(text)
    assert "reduce-scatter(" in text
    reference.assert_same_bits(take(*args), take(table, picks))


@anywhere
def test_a_program_that_was_lowered_elsewhere_still_runs():
    args = put(mesh_of(AxisType.Auto), (TABLE, PICKS), LAYOUTS["data"])
    lowered = jax.jit(TAKE).lower(*args)
    with mock.patch.dict(automatic._CALLS, clear=True):
        compiled = lowered.compile()
    assert not engines.native_calls(compiled.as_text())
    assert_array_equal(compiled(*args)[0], TABLE[PICKS])


@anywhere
def test_an_export_holds_no_split_call():
    args = put(mesh_of(AxisType.Auto), (TABLE, PICKS), LAYOUTS["data"])
    exported = jax.export.export(jax.jit(TAKE))(*args)
    assert "@jaxgather" not in exported.mlir_module()
    assert_array_equal(exported.call(*args)[0], TABLE[PICKS])
    with pytest.raises(NotImplementedError, match="an export cannot hold"):
        jax.export.export(jax.jit(functools.partial(jg.take, implementation="ffi")))(*args)


CACHED = """
import sys, jax, numpy as np, jaxgather as jg
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
picks = jax.ShapeDtypeStruct((8192, 8), np.int32, sharding=jax.NamedSharding(mesh, jax.P("x")))
step = jg.accelerate(jax.grad(lambda t, i: (t[i].sum(1) ** 2).sum()))
text = jax.jit(step).lower(np.ones((999, 64), "f"), picks).compile().as_text()
print("jaxgather_reduce_v2" in text, events.count("cache_hits"), events.count("cache_misses"),
      text.split("config_cached_bytes = ")[1].split()[0])
"""


@pytest.mark.slow
def test_the_persistent_cache_hits_in_a_new_process(tmp_path):
    printed = [
        processes.python("-c", CACHED, tmp_path, JAX_PLATFORMS="cpu", JAXGATHER_CACHE_KIB=kib)
        for kib in ("512,32768", "512,32768", "2048,8192")
    ]
    assert printed == ["True 0 1 524288\n", "True 1 0 524288\n", "True 0 1 2097152\n"]


def test_a_mesh_is_worked_out_from_tilings():
    draw, mesh = random.Random(0), Grid({"a": 2, "b": 3, "c": 4}, {"a": 12, "b": 4, "c": 1})
    for _ in range(50):
        orders = [draw.sample("abc", 3) for _ in range(2)]
        tilings = [mesh.tiling([tuple(o[:1]), tuple(o[1 : draw.randint(1, 3)])]) for o in orders]
        grid = Grid.of(tilings)
        for tiling in tilings:
            assert_array_equal(grid.tiling(grid.spec(tiling)), tiling)
    assert Grid.of([np.array([[0], [3], [1], [2]])]) is None
    assert Grid.of([np.arange(6).reshape(2, 3), np.arange(6).reshape(3, 2)]) is None
