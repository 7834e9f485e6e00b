"""A GPU or a TPU gets no rewrite that does harm there, and keeps those that save."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse

import jaxgather as jg
from benchmarks import compiled
from benchmarks.h100 import work_of
from jaxgather._backends import machine
from jaxgather._backends.lax_forms import BLOCK
from jaxgather._compiler.devices import choice
from jaxgather._compiler.devices.load import Load
from jaxgather._compiler.rewrite.hoisting import distinct
from jaxgather._core.job import LONG_SUM
from jaxgather._dispatch import running
from tests import engines, h100, programs, spellings
from tests.spellings import assert_close

WIDTH = 32


def gate(w, t, z, x):
    return jnp.tanh(t[z]) * x


def layer(w, t, z, x):
    return jnp.tanh(t[z] @ w + x)


def gradient(fn, by):
    return jax.grad(lambda *args: (fn(*args) ** 2).sum(), by)


def unchanged(fn):
    return fn


def in_a_scan(fn):
    return lambda w, t, z, x: lax.scan(lambda x, _: (fn(w, t, z, x), None), x, length=3)[0]


def by_graph(fn):
    return lambda w, t, z, x: jax.ops.segment_sum(fn(w, t, z, x).sum(1), z, 4096).mean()


def with_own_rule(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(
        lambda *args: (fn(*args), args),
        lambda args, g: (*jax.vjp(lambda w: fn(w, *args[1:]), args[0])[1](g), None, None, None),
    )
    return wrapped


USES = {
    "values": lambda change, fn: change(fn),
    "weights inside": lambda change, fn: change(gradient(fn, 0)),
    "weights outside": lambda change, fn: gradient(change(fn), 0),
    "table inside": lambda change, fn: change(gradient(fn, (0, 1))),
    "table outside": lambda change, fn: gradient(change(fn), (0, 1)),
    "both sides": lambda change, fn: change(gradient(change(fn), 0)),
    "twice": lambda change, fn: gradient(gradient(change(fn), 3), 0),
    "around a scan": lambda change, fn: gradient(change(in_a_scan(fn)), 0),
    "in a scan": lambda change, fn: gradient(in_a_scan(change(fn)), 0),
    "input outside": lambda change, fn: gradient(change(fn), 3),
    "summed by graph": lambda change, fn: jax.grad(change(by_graph(fn))),
    "own rule": lambda change, fn: gradient(change(with_own_rule(fn)), 0),
}


def types(rows, slots):
    shapes = (WIDTH, WIDTH), (rows, WIDTH), (slots,), (slots, WIDTH)
    return [jax.ShapeDtypeStruct(x, np.int32 if len(x) == 1 else np.float32) for x in shapes]


def on_an_h100(around, fn, *args):
    return [work_of(h100.compile_for(around(c, fn), *args)) for c in (jg.accelerate, unchanged)]


@pytest.mark.toolchain
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("fn", "rows"), [(gate, 4), (layer, 8), (layer, 1000), (layer, 50_000)])
def test_an_h100_gets_nothing_worse_for_any_table(monkeypatch, fn, rows, use):
    if use == "in a scan":
        ours, plain = on_an_h100(USES[use], fn, *types(rows, 2**21))
        assert set(compiled.added(ours, plain)) <= {"traffic", "memory"}  # if traced for a CPU too
        monkeypatch.setattr(machine, "default_platform", lambda: "gpu")
    # A longer sum for the table is made in blocks, as the next test shows.
    slots = min(2**21, rows * LONG_SUM) if use.startswith("table") else 2**21
    assert compiled.added(*on_an_h100(USES[use], fn, *types(rows, slots))) == []


@pytest.mark.toolchain
@pytest.mark.parametrize("use", ["table inside", "table outside"])
def test_an_h100_makes_a_very_long_sum_in_blocks_at_no_cost(use):
    ours, plain = on_an_h100(USES[use], gate, *types(4, 2**21))
    assert compiled.added(ours, plain) == [] and ours.contention == plain.contention / BLOCK


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("rows", "use"),
    [(8, "values"), (50_000, "values"), (50_000, "table outside"), (50_000, "input outside")],
)
def test_an_h100_still_multiplies_once_for_each_row(rows, use):
    ours, plain = on_an_h100(USES[use], layer, *types(rows, 2**21))
    assert ours.traffic < 0.7 * plain.traffic
    assert ours.temporary_bytes < 0.7 * plain.temporary_bytes


@pytest.mark.toolchain
@pytest.mark.parametrize("rows", [8, 50_000])
def test_an_h100_gets_no_scatter_from_a_transpose(rows):
    def transposed(change, _):
        return lambda w, t, z, x: jax.linear_transpose(change(lambda w: t[z] @ w), w)(x)

    assert compiled.added(*on_an_h100(transposed, None, *types(rows, 2**21))) == []


@pytest.mark.toolchain
def test_a_product_that_is_opened_on_an_h100_excuses_no_other_rewrite():
    def fn(w, t, z, x):
        places, narrow = jnp.stack([z[:64], z[64:128]], 1), x[:64, 0].astype(jnp.bfloat16)
        return layer(w, t, z, x) + (sparse.BCOO((narrow, places), shape=(64, 64)) @ narrow).sum()

    assert "contended atomics" not in compiled.added(
        *on_an_h100(USES["weights inside"], fn, *types(8, 2**21))
    )


@pytest.mark.toolchain
@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
def test_an_h100_keeps_jaxs_own_sparse_products(kind):
    rows, count = 2**20, 2**24

    def product(data, columns, others, x):
        indices = (jnp.stack([others, columns], 1),) if kind is sparse.BCOO else (columns, others)
        return kind((data, *indices), shape=(rows, rows)) @ x

    sizes = count, count, count if kind is sparse.BCOO else rows + 1, rows
    args = map(
        jax.ShapeDtypeStruct, [(n,) for n in sizes], ["float32", "int32", "int32", "float32"]
    )
    ours, plain = on_an_h100(USES["values"], product, *args)
    assert ours == plain


def test_the_comparison_finds_each_way_to_be_worse():
    plain = compiled.Work(0, 0, 0, 0, 10**9, 10**8, 0)
    worse = compiled.Work(1, 1, 10**6, 1, 11 * 10**8, 11 * 10**7, 0)
    assert (len(compiled.added(worse, plain)), compiled.added(plain, worse)) == (5, [])


@pytest.mark.toolchain
def test_what_an_h100_would_do_is_read_from_its_program():
    def fn(x, i):
        return lax.fori_loop(0, 10, lambda _, total: total.at[i].add(x), jnp.zeros(4)), x.sort()

    work = work_of(h100.compile_for(fn, jnp.zeros(2**16), jnp.zeros(2**16, int)))
    assert work[:4] == (1, 1, 2**14, 1)
    assert 10 * 2 * 4 * 2**16 < work.traffic < 14 * 2 * 4 * 2**16


@pytest.mark.parametrize("platforms", [["tpu"], ["cuda"], ["rocm"]])
@pytest.mark.parametrize(("fn", "use"), [(gate, "values"), (layer, "weights outside")])
def test_an_export_for_a_device_has_no_scatter_that_the_original_lacks(platforms, fn, use):
    def scatters(platforms):
        jitted = jax.jit(USES[use](jg.accelerate, fn))
        text = jax.export.export(jitted, platforms=platforms)(*types(8, 2**21)).mlir_module()
        return len(re.findall(r"stablehlo\.scatter", text))

    assert scatters(platforms) == 0 < scatters(["cpu"])


def arrays(rows, slots):
    rng = np.random.default_rng(0)
    w, t, _, x = (np.float32(rng.standard_normal(each.shape)) / 4 for each in types(rows, slots))
    t[1] = np.nan  # which no slot reads
    return w, t, rng.choice([0, *range(2, rows), -1, rows + 5, -rows - 5], slots).astype("i4"), x


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("rows", [8, 500])
def test_the_plan_for_devices_gives_the_same_values(rows, use):
    args = arrays(rows, 2**16)
    with engines.planning_for_devices():
        ours = jax.jit(USES[use](jg.accelerate, layer))(*args)
    assert_close(ours, jax.jit(USES[use](unchanged, layer))(*args))


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_device_counts_the_slots_of_a_tiny_table_with_no_scatter(is_mapped):
    fn, args = layer, arrays(8, 2**17)
    if is_mapped:
        fn = jax.vmap(layer, (None, 0, 0, 0))
        args = args[0], *(np.stack([x, x * 2 if x.ndim > 1 else x[::-1]]) for x in args[1:])
    report = jg.explain(jg.accelerate(fn), *args, platform="cuda")
    assert "dot_general, once for each row" in report
    assert "scatter_add" not in report
    with engines.planning_for_devices():
        assert_close(jax.jit(jg.accelerate(fn))(*args), fn(*map(jnp.asarray, args)))


def test_explain_says_that_a_device_is_spared_a_rewrite():
    fn = jg.accelerate(gate)
    reports = [jg.explain(fn, *types(4, 2**21), platform=name) for name in ("cpu", "tpu")]
    assert ["planned apart for a GPU or a TPU" in report for report in reports] == [False, True]


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_an_eager_call_gets_the_plan_of_the_default_device(monkeypatch, platform):
    monkeypatch.setattr(machine, "default_platform", lambda: platform)
    inner, args = jax.jit(lambda *a: gate(*a)), arrays(4, 2**16)
    with mock.patch.object(running, "chosen", wraps=running.chosen) as chosen:
        assert_close(jg.accelerate(lambda *a: inner(*a))(*args), inner(*args))
    is_hoisted = any(call.args[1].notes.is_fused for call in chosen.call_args_list)
    assert is_hoisted == (platform == "cpu")


def test_a_result_that_is_not_perturbed_keeps_its_zero_tangent():
    _, t, z, x = args = arrays(8, 2**16)

    def root(change):
        both = change(lambda w: (layer(w, jnp.asarray(t), z, x), jnp.zeros(3)))
        return jax.jit(lambda w: jax.jvp(lambda w: jnp.sqrt(both(w)[1]), (w,), (w,))[1])(args[0])

    np.testing.assert_array_equal(root(jg.accelerate), root(unchanged))


@pytest.mark.parametrize("where", ["around", "rule", "jitted rule"])
def test_a_gradient_passes_through_a_rule_that_gives_values_and_tangents(where):
    w, *others = arrays(8, 2**16)

    def fn(w):
        return layer(w, *map(jnp.asarray, others))

    def rule(primals, tangents):
        return jax.jvp(fn, primals, tangents)

    custom, fast = jax.custom_jvp(fn), jg.accelerate(rule)
    custom.defjvp({"around": rule, "rule": fast, "jitted rule": jax.jit(fast)}[where])
    ours = jg.accelerate(custom) if where == "around" else custom
    assert_close(*(jax.jit(gradient(each, 0))(w) for each in (ours, fn)))


@pytest.mark.parametrize("use", USES)
def test_a_cpu_pays_nothing_for_the_other_plan(cpu, use):
    def memory():
        fn = jax.jit(USES[use](jg.accelerate, lambda *args: layer(*args)))
        return fn.lower(*types(8, 2**18)).compile().memory_analysis().temp_size_in_bytes

    with_both = memory()
    with engines.planning_for_cpu_only():
        assert with_both <= 1.01 * memory()


@pytest.mark.parametrize("has_ref", [False, True])
def test_a_users_own_branch_for_the_cpu_stays_on_the_cpu(has_ref):
    def fn(*args):
        x = jax.new_ref(gate(*args))[...] if has_ref else gate(*args)
        return lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos)

    traced = jax.jit(jg.accelerate(fn)).trace(*types(8, 2**16))
    texts = [traced.lower(lowering_platforms=(x,)).as_text() for x in ("cpu", "cuda")]
    assert [re.findall(r"stablehlo\.(sine|cosine)", x) for x in texts] == [["sine"], ["cosine"]]


@pytest.mark.toolchain
@pytest.mark.parametrize("use", ["grad inside", "grad outside"])
@pytest.mark.parametrize(
    "name", ["layer norm", "cosine", "two tables", "segment_max", "subtract", "two readers"]
)
def test_an_h100_is_spared_the_rewrites_that_only_a_cpu_gains_by(name, use):
    args = spellings.arguments(2**14, 2**18, 64)
    assert compiled.added(*on_an_h100(spellings.USES[use], spellings.ALL[name], *args)) == []


@pytest.mark.slow
@pytest.mark.parametrize("use", programs.USES)
@pytest.mark.parametrize("is_bold", [False, True])
def test_random_programs_keep_their_values_under_the_plans_for_devices(at_any_cost, is_bold, use):
    first = 500 + 10 * list(programs.USES).index(use) + 5 * is_bold
    with (
        engines.hoisting_at_any_size(),
        engines.planning_for_devices(),
        mock.patch.object(Load, "is_no_worse_than", return_value=is_bold),
        mock.patch.object(distinct, "CROWDED", 0),
        mock.patch.object(choice, "CROWDED", 0),
    ):
        traced = [programs.check(seed, use, jg.accelerate) for seed in range(first, first + 5)]
    assert any("branches_platforms" in str(each.jaxpr) for each in traced)
