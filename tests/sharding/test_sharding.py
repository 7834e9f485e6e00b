"""On four CPU devices: the same values as on one, and no collective that plain JAX does without."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from numpy.testing import assert_array_equal

import jaxgather as jg
from tests import engines, processes, reference, settings

pytestmark = pytest.mark.usefixtures("at_any_cost")

RNG = np.random.default_rng(0)
TABLE = RNG.integers(-4, 5, (16, 8)).astype(np.float32)
PICKS = RNG.integers(0, 8, (16, 4), np.int32)
ROWS = lax.GatherDimensionNumbers((2,), (0,), (0,))

# Ours and plain JAX, on a [16, 8] operand and [16, 4] indices.
CALLS = {
    "take": (lambda x, i, **k: jg.take(x, i, 0, **k), lambda x, i: jnp.take(x, i, 0)),
    "gather": (lambda x, i, **k: jg.gather(x, i[..., None], ROWS, (1, 8), **k), lambda x, i: x[i]),
    "index": (lambda x, i, **k: jg.index(x, i, **k), lambda x, i: x[i]),
    "gather_windows": (
        lambda x, i, **k: jg.gather_windows(x, i[..., None], (1, 8), **k)[:, :, 0],
        lambda x, i: x[i],
    ),
    "gather_sum": (
        lambda x, i, **k: jg.gather_sum(x, i[:, None], i[:, None] * 1.0, **k),
        lambda x, i: (x[i] * i[..., None]).sum(1, keepdims=True),
    ),
    "take_along_axis": (jg.take_along_axis, jnp.take_along_axis),
    "gather_elements": (functools.partial(jg.gather_elements, axis=1), jnp.take_along_axis),
    "scatter_add": (
        lambda x, i, **k: jg.scatter_add(
            x, i[..., None], jnp.ones(8) * i[..., None], lax.ScatterDimensionNumbers(*ROWS), **k
        ),
        lambda x, i: x.at[i].add(jnp.ones(8) * i[..., None]),
    ),
}

LAYOUTS = {
    "data": (P(), P("x")),
    "columns": (P(None, "y"), P("x")),
    "rows": (P("y"), P("x")),
    "rows and indices": (P("x"), P("x")),
    "columns and indices": (P(None, "x"), P("x")),
    "last index axis": (P(), P("x", "y")),
}


@pytest.fixture(autouse=True)
def on_cpu(cpu):
    pass


def mesh_of(*kinds):
    return jax.make_mesh((2, 2), ("x", "y"), kinds * (2 // len(kinds)), devices=jax.devices("cpu"))


def put(mesh, arrays, specs):
    return [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)]


def collectives(compiled):
    names = r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return collections.Counter(re.findall(names, compiled.as_text()))


def with_gradient(call):
    def both(x, i):
        result, backward = jax.vjp(lambda x: call(x, i), x)
        return result, *backward(result)

    return both


def compiled_and_right(fn, args, plain):
    compiled = jax.jit(fn).lower(*args).compile()
    for got, expected in zip(compiled(*args), plain, strict=True):
        assert_array_equal(got, expected)
    return compiled


OFFSETS = np.int32([1, 3, 3, 11, 15])
RAGGED = {
    "ids": lambda x, i, **k: jg.gather_reduce(
        x, i, i * 1.0, segment_ids=i // 2, num_segments=4, **k
    ),
    "offsets": lambda x, i, **k: jg.gather_reduce(x, i, offsets=OFFSETS, **k),
    "mean": lambda x, i, **k: jg.gather_reduce(x, i + 9, offsets=OFFSETS[:3], reduce="mean", **k),
    "max": lambda x, i, **k: jg.gather_reduce(x, i, offsets=OFFSETS, reduce="max", **k),
    "dots": lambda x, i, **k: jg.gather_dot(x, i, x, i // 2, **k),
    "segment_sum": lambda x, i, **k: jg.segment_sum(x, i, 8, **k),
}


@pytest.mark.parametrize(
    ("layout", "implementation"), [("data", None), ("columns", "ffi"), ("rows", "ffi")]
)
@pytest.mark.parametrize("name", RAGGED)
def test_ragged_calls_under_explicit_axes(name, layout, implementation):
    expected = with_gradient(functools.partial(RAGGED[name], implementation="xla"))(
        TABLE, PICKS[:, 0]
    )
    fn = with_gradient(functools.partial(RAGGED[name], implementation=implementation))
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        compiled = compiled_and_right(
            fn, put(mesh, (TABLE, PICKS[:, 0]), LAYOUTS[layout]), expected
        )
    if implementation or layout == "data":
        assert engines.native_calls(compiled.as_text())
    if layout == "data" and name not in ("max", "segment_sum"):
        assert set(collectives(compiled)) <= {"all-reduce"}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int32, np.uint8])
@pytest.mark.parametrize("layout", ["data", "rows"])
@pytest.mark.parametrize("reduce", ["max", "min"])
def test_the_shards_of_an_extreme_are_combined_by_an_all_reduce(reduce, layout, dtype):
    def fn(x, i, implementation="ffi"):
        segments = {"segment_ids": i // 3 * 2, "num_segments": 13}
        return jg.gather_reduce(x, i, reduce=reduce, **segments, implementation=implementation)

    table, picks = jnp.asarray(TABLE % 11 - 7).astype(dtype), PICKS[:, 0]
    if jnp.issubdtype(dtype, jnp.floating):
        table = table.at[picks[0], :3].set(np.array([np.nan, np.inf, -np.inf], dtype))
    expected = fn(table, picks, "xla")
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        args = put(mesh, (table, picks), LAYOUTS[layout])
        compiled = jax.jit(fn).lower(*args).compile()
        np.testing.assert_array_equal(np.float32(compiled(*args)), np.float32(expected))
    assert engines.native_calls(compiled.as_text())
    assert layout == "rows" or set(collectives(compiled)) == {"all-reduce"}


@pytest.mark.parametrize("name", RAGGED)
def test_ragged_calls_inside_shard_map(name):
    def per_shard(x, i):
        return RAGGED[name](x, i[0], implementation="ffi")[None]

    plain = jax.vmap(functools.partial(RAGGED[name], implementation="xla"), (None, 0))
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        fn = jax.shard_map(per_shard, in_specs=(P(), P("x")), out_specs=P("x"))
        args = put(mesh, (TABLE, PICKS.T[:2]), (P(), P("x")))
        got = jax.jit(with_gradient(fn))(*args)
    for a, b in zip(got, with_gradient(plain)(TABLE, PICKS.T[:2]), strict=True):
        assert_array_equal(a, b)


def test_the_planner_rewrites_inside_shard_map():
    def bags(x, i):
        return x[i].sum(1)

    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        fn = jg.accelerate(jax.shard_map(bags, in_specs=(P(), P("x")), out_specs=P("x")))
        args = put(mesh, (TABLE, PICKS), (P(), P("x")))
        assert engines.lowered_calls(fn, *args) == ["reduce"]
        compiled_and_right(with_gradient(fn), args, with_gradient(bags)(*map(np.asarray, args)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_no_collective_is_added(name, layout):
    ours, plain = CALLS[name]
    expected, mesh = with_gradient(plain)(TABLE, PICKS), mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        args = put(mesh, (TABLE, PICKS), LAYOUTS[layout])
        compiled = compiled_and_right(with_gradient(ours), args, expected)
        spec = jax.typeof(ours(*args)).sharding.spec
        plain = jax.sharding.auto_axes(plain, out_sharding=spec)
        theirs = jax.jit(with_gradient(plain)).lower(*args).compile()
    native = bool(engines.native_calls(compiled.as_text()))
    assert native or layout != "data"
    if not layout.endswith("and indices"):
        assert not collectives(compiled) - collectives(theirs)
    elif native:
        # Indices are gathered to the shards of the axis that they share. The table never is.
        assert not re.search(r"f32\[16,8\]\S* all-gather", compiled.as_text())
        assert collectives(compiled)["all-reduce"] <= 1
    else:
        assert set(collectives(compiled)) <= set(collectives(theirs))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CALLS)
def test_ffi_runs_under_any_explicit_layout(name, layout):
    ours, plain = CALLS[name]
    mesh = mesh_of(AxisType.Explicit)
    args, both = (
        put(mesh, (TABLE, PICKS), LAYOUTS[layout]),
        with_gradient(functools.partial(ours, implementation="ffi")),
    )
    expected = with_gradient(plain)(TABLE, PICKS)
    with jax.set_mesh(mesh):
        assert engines.native_calls(compiled_and_right(both, args, expected).as_text())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64", "bool", "int8"])
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_table_sharded_by_rows_keeps_its_bits_and_its_place(dtype, implementation):
    table = np.where(TABLE == 0, -0.0, TABLE).astype(jnp.dtype(dtype))
    picks, mesh = PICKS * 5 - 18, mesh_of(AxisType.Explicit)
    take = functools.partial(jg.take, axis=0, implementation=implementation)
    args = put(mesh, (table, picks, picks != 2), (P(("x", "y")), P("x"), P("x")))
    expected = take(table, picks, mask=picks != 2)
    with jax.set_mesh(mesh):
        compiled = (
            jax.jit(lambda x, i, m: take(x, i, mask=m, out_sharding=P("x"))).lower(*args).compile()
        )
    result = compiled(*args)
    reference.assert_same_bits(result, expected)
    assert result.sharding.is_equivalent_to(NamedSharding(mesh, P("x")), 3)
    assert collectives(compiled)["all-reduce"] == 1
    assert not re.search(r"\[16,8\]\S* all-gather", compiled.as_text())


def test_vmap_over_a_sharded_axis():
    mesh = mesh_of(AxisType.Explicit)
    args = put(mesh, (TABLE, PICKS), (P("x"), P("x")))
    expected = with_gradient(jnp.take_along_axis)(TABLE, PICKS)
    for take in (jg.take, functools.partial(jg.take, out_sharding=P())):
        with jax.set_mesh(mesh):
            compiled = compiled_and_right(with_gradient(jax.vmap(take)), args, expected)
        assert engines.native_calls(compiled.as_text())
        assert not collectives(compiled)


def test_a_reduced_table_gets_an_unreduced_gradient():
    mesh = mesh_of(AxisType.Explicit)
    table, picks = put(mesh, (TABLE, PICKS), LAYOUTS["data"])
    with jax.set_mesh(mesh):
        table = jax.reshard(table, P(None, None, reduced={"x"}))
        gradient = jax.jit(jax.grad(lambda x, i: jg.take(x, i, 0).sum()))(table, picks)
        assert jax.typeof(gradient).sharding.spec.unreduced == {"x"}
        assert_array_equal(
            jax.reshard(gradient, P())[:, 0], np.bincount(PICKS.ravel(), minlength=16)
        )


def test_explicit_axes_need_no_mesh_context():
    mesh = mesh_of(AxisType.Explicit)
    (picks,) = put(mesh, [PICKS], [P("x")])
    result = jg.take(TABLE, picks, 0, implementation="ffi")
    assert_array_equal(result, TABLE[PICKS])
    assert result.sharding.is_equivalent_to(NamedSharding(mesh, P("x")), 3)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    "name", ["take", "gather", "index", "gather_windows", "gather_sum", "scatter_add"]
)
def test_shard_map_with_a_replicated_table(name, check_vma):
    mesh, both = mesh_of(AxisType.Auto), P(("x", "y"))
    ours, plain = (
        with_gradient(
            jax.shard_map(f, mesh=mesh, in_specs=(P(), both), out_specs=both, check_vma=check_vma)
        )
        for f in CALLS[name]
    )
    args = put(mesh, (TABLE, PICKS), (P(), both))
    compiled = compiled_and_right(ours, args, jax.jit(plain)(*args))
    assert engines.native_calls(compiled.as_text())
    assert collectives(compiled) == collectives(jax.jit(plain).lower(*args).compile())


def test_pmap():
    mapped = jax.pmap(
        with_gradient(functools.partial(jg.take, axis=0, implementation="ffi")),
        in_axes=(None, 0),
        backend="cpu",
    )
    rows, gradients = mapped(TABLE, PICKS.reshape(4, 4, 4))
    expected = with_gradient(CALLS["take"][1])(TABLE, PICKS)
    assert_array_equal(np.reshape(np.asarray(rows), (16, 4, 8)), expected[0])
    assert_array_equal(np.asarray(gradients).sum(0), expected[1])


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto, "shard_map"])
def test_raise_fails_on_every_device(kind):
    mesh = mesh_of(AxisType.Auto if kind == "shard_map" else kind)
    take = functools.partial(jg.take, axis=0, mode="raise")
    if kind == "shard_map":
        take = jax.shard_map(take, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    total, bad, expected = jax.jit(lambda x, i: take(x, i).sum()), PICKS.copy(), TABLE[PICKS].sum()
    bad[13, 1] = 99
    with jax.set_mesh(mesh):
        assert total(*put(mesh, (TABLE, PICKS), LAYOUTS["data"])) == expected
        with pytest.raises(jax.errors.JaxRuntimeError, match="index 99 at position"):
            total(*put(mesh, (TABLE, bad), LAYOUTS["data"])).block_until_ready()


WORKER = """
import numpy as np, jaxgather as jg
mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.KIND,))
table, picks = np.arange(32.0).reshape(8, 4), np.int32([7, 0, 0, 5])
def put(a):
    return jax.make_array_from_callback(a.shape, jax.NamedSharding(mesh, jax.P("x")), a.__getitem__)
def loss(x, i):
    return jg.take(x, i, 0, implementation="ffi").sum()
with jax.set_mesh(mesh):
    both = jax.jit(jax.value_and_grad(loss), out_shardings=(jax.P(), jax.P("x")))
    total, gradient = both(put(table), put(picks))
    assert "jaxgather_scatter_add_v2" in both.lower(put(table), put(picks)).compile().as_text()
assert total == table[picks].sum()
(shard,) = gradient.addressable_shards
assert (np.asarray(shard.data)[:, 0] == np.bincount(picks)[shard.index[0]]).all()
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_two_processes(kind):
    processes.run_two(WORKER.replace("KIND", kind))


@pytest.mark.skipif("jax_partitioning" not in jax.config.values, reason="this JAX lacks the flag")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["take", "take_along_axis", "gather_sum", "scatter_add"])
def test_when_jax_partitions_the_program_itself(name, layout):
    (ours, plain), mesh = CALLS[name], mesh_of(AxisType.Explicit)
    expected = with_gradient(plain)(TABLE, PICKS)
    with jax.set_mesh(mesh), settings.changed(jax_partitioning=True):
        args = put(mesh, (TABLE, PICKS), LAYOUTS[layout])
        assert engines.native_calls(
            compiled_and_right(with_gradient(ours), args, expected).as_text()
        )
        assert_array_equal(ours(*args, implementation="xla"), expected[0])
        if name == "take":
            assert_array_equal(jax.jit(functools.partial(ours, mode="raise"))(*args), expected[0])
            assert ours(args[0], jnp.zeros(0, int)).shape == (0, 8)
