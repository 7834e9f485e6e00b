"""`accelerate` keeps a program's meaning, fuses where that gains, and otherwise steps aside."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgather as jg
from benchmarks import measure, program_sweep
from benchmarks import programs as benchmark
from tests import engines, h100, programs, spellings

TABLE = jax.ShapeDtypeStruct((40000, 64), np.float32)
BAGS, WEIGHTS = (jax.ShapeDtypeStruct((4096, 32), dtype) for dtype in (np.int32, np.float32))
ROWS_BYTES = 4096 * 32 * 64 * 4


@pytest.mark.parametrize("use", programs.USES)
def test_random_programs_keep_their_values_and_types(cpu, at_any_cost, use):
    first = 20 * list(programs.USES).index(use)
    seeds = range(first, first + (20 if use == "values" else 12))  # values reach fewer kernels
    with engines.hoisting_at_any_size():
        traced = [programs.check(seed, use, jg.accelerate) for seed in seeds]
    calls = {name for each in traced for name in engines.native_calls(each.lower().as_text())}
    assert {"reduce", "scatter_add"} <= calls or {"dot", "scatter_add"} <= calls


@pytest.mark.slow
@pytest.mark.parametrize("use", programs.USES)
def test_random_programs_that_are_rewritten_and_then_given_to_xla(cpu, use):
    """As on a platform where the kernels lose, or in an export."""
    with engines.at_any_cost(), engines.hoisting_at_any_size(), engines.without_kernels():
        first = 20 * list(programs.USES).index(use)
        traced = [programs.check(seed, use, jg.accelerate) for seed in range(first, first + 6)]
        assert any("summed=True" in str(each.jaxpr) for each in traced)
        assert not any(engines.native_calls(each.lower().as_text()) for each in traced)


@pytest.mark.slow
@pytest.mark.parametrize("use", programs.USES)
def test_large_random_programs_under_the_real_cost_rule(cpu, use):
    """The rule gives most programs to XLA, so after six the draws go on until a kernel has run."""
    first = 100 + 20 * list(programs.USES).index(use)
    calls = []
    for count, seed in enumerate(range(first, first + 10), 1):
        traced = programs.check(seed, use, jg.accelerate, programs.LARGE)
        calls += engines.native_calls(traced.lower().as_text())
        if calls and count >= 6:
            break
    assert calls


def temporary_bytes(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def gradient(fn, by=0):
    return jax.grad(lambda *args: (fn(*args).astype(np.float32) ** 2).sum(), by)


SPELLINGS = {
    "sum": lambda t, i, w: (t[i] * w[..., None]).sum(1),
    "mean": lambda t, i, w: (w[:, :, None] * jnp.take(t, i, axis=0)).mean(-2),
    "einsum": lambda t, i, w: jnp.einsum("bk,bkd->bd", w, t[i]),
    "matmul": jax.vmap(lambda t, i, w: w @ t[i], (None, 0, 0)),
    "reshape": lambda t, i, w: (t[i.ravel()].reshape(*i.shape, -1) * w[..., None]).sum(1),
    "direct call": lambda t, i, w: (jg.take(t, i, axis=0) * w[..., None]).sum(1),
}


@pytest.mark.parametrize("use", ["values", "grad inside", "grad outside"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_rows_of_bags_are_never_stored(cpu, spelling, use):
    plain, args = SPELLINGS[spelling], (TABLE, BAGS, WEIGHTS)
    ours = {
        "values": jg.accelerate(plain),
        "grad inside": jg.accelerate(gradient(plain, (0, 2))),
        "grad outside": gradient(jg.accelerate(plain), (0, 2)),
    }[use]
    expected = {"reduce"} if use == "values" else {"reduce", "dot", "scatter_add"}
    if spelling == "reshape":
        assert engines.generated_calls(ours, *args)
    else:
        assert set(engines.lowered_calls(ours, *args)) == expected
    with engines.without_copies_of_tables():
        assert temporary_bytes(ours, *args) < ROWS_BYTES / 4


GRAPHS = {
    "messages": lambda t, i, j, w: jax.ops.segment_sum(t[i] * w[:, None], j, len(t)),
    "at": lambda t, i, j, w: t.at[j].add(jnp.take(t, i, axis=0)),
    "heads": lambda t, i, j, w: jax.ops.segment_sum(
        t.reshape(-1, 2, 32)[i] * jnp.stack([w, -w], 1)[..., None], j, len(t)
    ),
    "vmap": lambda t, i, j, w: jax.vmap(lambda h: jax.ops.segment_sum(h[i], j, 99))(
        t.reshape(2, -1, 64)
    ),
    "scores": lambda t, i, j, w: (t[i] * t[j]).sum(-1) * w,
    "einsum": lambda t, i, j, w: jnp.einsum("ed,ed->e", jnp.take(t, i, 0), t[j]),
}


@pytest.mark.parametrize("use", ["values", "grad inside", "grad outside"])
@pytest.mark.parametrize("spelling", GRAPHS)
def test_the_rows_of_edges_are_never_stored(cpu, spelling, use):
    edges, weights = (jax.ShapeDtypeStruct((2**20,), dtype) for dtype in (np.int32, np.float32))
    plain, args = GRAPHS[spelling], (TABLE, edges, edges, weights)
    ours = {
        "values": jg.accelerate(plain),
        "grad inside": jg.accelerate(gradient(plain, (0, 3))),
        "grad outside": gradient(jg.accelerate(plain), (0, 3)),
    }[use]
    assert engines.lowered_calls(ours, *args)
    assert temporary_bytes(ours, *args) < 2**20 * 64 * 4 / 3


def test_rows_that_are_needed_anyway_are_gathered_once(cpu):
    def fn(t, i):
        return (rows := t[i]), rows.sum(1)

    assert engines.lowered_calls(jg.accelerate(fn), TABLE, BAGS) == ["gather"]


@pytest.mark.parametrize("outside", [False, True], ids=["grad inside", "grad outside"])
def test_the_gradients_of_one_table_share_its_memory(cpu, outside):
    def model(t, i):
        return sum(jnp.sin(t[i[k::8, :4]]).sum(k % 2) for k in (0, 2, 4, 6))

    ours = gradient(jg.accelerate(model)) if outside else jg.accelerate(gradient(model))
    assert temporary_bytes(ours, TABLE, BAGS) < TABLE.size * 4 / 2


def test_a_few_narrow_updates_to_an_argument_stay_as_jax_makes_them(cpu):
    def update(table, i):
        return table.at[i].add(1)

    table, few, many = jnp.zeros(40000, np.float16), np.zeros(3000, int), np.zeros(6000, int)
    assert jax.jit(jg.accelerate(update))(table, few)[0] == update(table, few)[0] == 2048
    assert temporary_bytes(jg.accelerate(update), table, few) < table.nbytes
    assert jax.jit(jg.accelerate(update))(table, many)[0] == 6000
    assert jax.jit(jg.accelerate(lambda t, i: update(t * 2, i)))(table, few)[0] == 3000


def test_a_table_is_not_made_for_a_few_rows_of_jnp_take(cpu):
    def lookup(t, i):
        return jnp.take(t, i[:64], axis=0)

    assert engines.lowered_calls(jg.accelerate(lookup), TABLE, BAGS) == ["gather"]
    for scaled in (
        jg.accelerate(lambda t, i: lookup(t * 2, i)),
        lambda t, i: jg.accelerate(lambda t, i: t[i[:64]])(t * 2, i),
    ):
        assert engines.lowered_calls(scaled, TABLE, BAGS) == []


def operations(fn, *args):
    return measure.operations(jax.jit(fn).lower(*args).compile())


@pytest.mark.parametrize(
    "fn",
    [
        lambda t, i: t[i][:, -1],
        lambda t, i: jnp.tanh(t[i % 8, i % 64]),
        lambda t, i: lax.fori_loop(0, 99, lambda _, k: i[k, 0], i[:6, 0]),
        lambda t, i: t[i[:2, :2]].sum(1),
    ],
)
@engines.without_generated_loops()
def test_where_no_kernel_gains_xla_compiles_the_same_program(cpu, fn):
    assert operations(jg.accelerate(fn), TABLE, BAGS) == operations(fn, TABLE, BAGS)


SMALL = (
    "weighted 1248 to 78",
    "messages 912x3",
    "interpolation 704x8",
    "springs 112x32",
    "bags 672x8",
)


@pytest.mark.parametrize("name", SMALL)
def test_small_programs_with_loops_and_gradients_compile_as_in_plain_jax(cpu, name):
    (work,) = (x for x in program_sweep.workloads(1, 0) if x.name.startswith(name))
    with jax.enable_x64(work.x64):
        args = work.inputs()
        assert operations(work.ours, *args) == operations(work.plain[0], *args)


def programs_of(scale):
    groups = benchmark.groups(scale)
    works = {f"{name}: {work.name}": work for name in ("traps", "direct") for work in groups[name]}
    return pytest.mark.parametrize("work", works.values(), ids=works)


@programs_of(1)
def test_no_trap_gets_a_custom_call_in_a_loop_or_more_memory(cpu, work):
    args = jax.eval_shape(work.inputs)
    if "loop" in work.name or "scan" in work.name:
        assert engines.lowered_calls(work.ours, *args) == []
    assert temporary_bytes(work.ours, *args) <= 1.05 * temporary_bytes(work.plain[0], *args) + 2**20


@programs_of(16)
@pytest.mark.toolchain
def test_no_trap_needs_more_memory_on_an_h100(work):
    args = jax.eval_shape(work.inputs)
    ours, plain = (h100.compile_for(fn, *args) for fn in (work.ours, work.plain[0]))
    allowed = plain.memory_analysis().temp_size_in_bytes + 1024  # for a few scalars
    if work.name == "int8 scatter_add":  # a direct call sorts, to avoid compare-and-swap
        allowed += args[2].size / 2
    assert ours.memory_analysis().temp_size_in_bytes <= allowed


@pytest.mark.toolchain
@pytest.mark.parametrize("spelling", ["messages", "at", "scores"])
def test_on_an_h100_graphs_are_left_to_xla_with_no_sort(spelling):
    def compiled(fn, dtype):
        edges, weights = (jax.ShapeDtypeStruct((2**20,), t) for t in (np.int32, dtype))
        return h100.compile_for(fn, jax.ShapeDtypeStruct(TABLE.shape, dtype), edges, edges, weights)

    plain = gradient(GRAPHS[spelling])
    ours, theirs = (compiled(fn, np.float32) for fn in (jg.accelerate(plain), plain))
    assert engines.native_calls(ours.as_text()) == []
    assert ours.memory_analysis().temp_size_in_bytes <= theirs.memory_analysis().temp_size_in_bytes
    narrow = compiled(jg.accelerate(GRAPHS[spelling]), jnp.bfloat16)
    assert (engines.native_calls(narrow.as_text()), " sort(" in narrow.as_text()) == ([], False)
    assert bool(re.search(r"f32\S+ scatter\(", narrow.as_text())) == (spelling != "scores")


@pytest.mark.toolchain
def test_on_an_h100_a_lookup_is_native_only_if_its_rows_are_stored_anyway():
    def normalised(t, i):
        return jax.nn.standardize(t[i])

    fused = h100.compile_for(jg.accelerate(normalised), TABLE, BAGS)
    assert engines.native_calls(fused.as_text()) == []
    stored = h100.compile_for(jg.accelerate(lambda t, i: t[i]), TABLE, BAGS)
    assert engines.native_calls(stored.as_text()) == ["gather"]
    assert stored.memory_analysis().temp_size_in_bytes == 0


def cross_entropy(logits, labels):
    picked = jnp.take_along_axis(logits, labels[:, None], 1)
    return (jax.nn.logsumexp(logits, 1) - picked[:, 0]).mean()


def propagation(h, edges):
    return lax.fori_loop(0, 9, lambda _, h: jax.ops.segment_sum(h[edges], edges[::-1], len(h)), h)


def spreading(h, edges):
    return jax.ops.segment_sum(jnp.sqrt(edges)[:, None] * h[0], edges, len(h))


def sum_of_rows(h, edges):
    return jax.ops.segment_sum(h, edges, 100)


@pytest.mark.parametrize(
    ("fn", "shape", "slots"),
    [
        (jax.grad(cross_entropy), (8192, 1000), 8192),
        (propagation, (1024, 8), 4096),
        (propagation, (1024, 16), 8192),
        (propagation, (64, 64), 512),
        (spreading, (64, 16), 1000),
        (sum_of_rows, (3000, 64), 3000),
    ],
)
def test_a_gain_with_no_clear_margin_is_not_taken(cpu, fn, shape, slots):
    args = jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct((slots,), np.int32)
    assert operations(jg.accelerate(fn), *args) == operations(fn, *args)


@pytest.mark.parametrize(("rows", "is_native"), [(20_000, False), (4_000_000, True)])
def test_tiny_rows_are_spread_natively_only_into_a_large_table(cpu, rows, is_native):
    args = jax.ShapeDtypeStruct((rows, 2), np.float32), jax.ShapeDtypeStruct((9**7,), np.int32)
    report = jg.explain(jg.accelerate(spreading), *args)
    assert bool(re.search(r"native: .*\n.*\n.*the spreading", report)) == is_native


@pytest.mark.parametrize("use", ["values", "grad inside", "grad outside"])
def test_a_sorted_sparse_product_copies_no_index(cpu, use):
    rng, size = np.random.default_rng(0), 5000
    rows = np.sort(rng.integers(-1, size + 1, 20 * size, np.int32))
    columns = rng.integers(-size - 9, size + 9, len(rows), np.int32)
    p = {"x": rng.normal(size=size).astype("f"), "data": rng.normal(size=len(rows)).astype("f")}

    def product(p, rows, columns):
        return jax.ops.segment_sum(p["data"] * p["x"][columns], rows, size, True)

    ours, plain = (spellings.USES[use](x, product) for x in (jg.accelerate, lambda f: f))
    spellings.assert_close(jax.jit(ours)(p, rows, columns), jax.jit(plain)(p, rows, columns), 1e-4)
    assert "reduce" in engines.lowered_calls(ours, p, rows, columns)
    assert use != "values" or temporary_bytes(ours, p, rows, columns) < rows.nbytes
