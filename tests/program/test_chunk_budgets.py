"""When work runs in chunks: on each platform, on a mesh, in an export, and as the user asks."""

import functools
import math
import re
import types

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxgather as jg
from jaxgather._backends import machine
from jaxgather._compiler.chunks import budget
from tests import edge_work, engines, h100
from tests.edge_work import ALL, messages
from tests.program.chunked import (
    ARGS,
    EDGES,
    NODES,
    ROWS_BYTES,
    WIDTH,
    abstract,
    chunked,
    compiled,
    loops,
    plain,
    scratch,
    unchanged,
)
from tests.spellings import USES, assert_close, summed

pytestmark = pytest.mark.usefixtures("cpu", "without_generated_loops")


def collectives(program):
    return sorted(re.findall(r" = (\S+) (all-\w+|collective-permute)\(", program.as_text()))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_on_a_mesh_it_chunks_each_shard_or_steps_aside(kind, use):
    types = jax.sharding.AxisType
    mesh = jax.make_mesh((4,), ("x",), (types.Auto,), devices=jax.devices("cpu"))
    p, s, r = edge_work.arguments(NODES, 4 * 3001, WIDTH)
    del p["e"]

    def layers(p, s, r, total=unchanged):
        h = p["h"] + total(summed(p, messages(p, s, r), r)) / 99
        return total(summed(p, messages(p, s, r, h), r))

    fn = layers
    if kind == "manual":
        specs = {"in_specs": (jax.P(), jax.P("x"), jax.P("x")), "out_specs": jax.P()}
        fn = jax.shard_map(lambda *x: layers(*x, lambda y: lax.psum(y, "x")), mesh=mesh, **specs)
    elif kind == "explicit":
        mesh = jax.make_mesh((4,), ("x",), (types.Explicit,), devices=jax.devices("cpu"))
        fn = jax.sharding.auto_axes(layers, out_sharding=jax.P())
    args = p, *jax.device_put((s, r), jax.NamedSharding(mesh, jax.P("x")))
    with jax.set_mesh(mesh):
        ours, whole = (compiled(USES[use](x, fn), *args) for x in (chunked, jg.accelerate))
        assert_close(ours(*args), whole(*args))
    assert collectives(ours) == collectives(whole)
    assert (scratch(ours) < scratch(whole) / 4) == (kind == "manual")
    assert scratch(ours) <= 1.1 * scratch(whole)


def test_a_gradient_inside_shard_map_is_chunked_across_its_collectives():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    p, s, r = edge_work.arguments(NODES, 4 * 3001, WIDTH)
    del p["e"]

    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(jax.P(), *[jax.P("x")] * 2), out_specs=jax.P()
    )
    @jax.grad
    def step(p, s, r):
        key = jax.random.fold_in(jax.random.key(0), lax.axis_index("x"))
        h = p["h"] + lax.psum(edge_work.dropped_out(p, s, r, key), "x") / 99
        return (lax.psum(summed(p, messages(p, s, r, h), r), "x") ** 2).sum()

    ours, theirs = (compiled(x(step), p, s, r) for x in (chunked, unchanged))
    assert_close(ours(p, s, r), theirs(p, s, r))
    assert scratch(ours) < scratch(theirs) / 4


@pytest.mark.parametrize("use", USES)
def test_an_export_has_loops_and_no_kernel(use):
    fn = jax.jit(USES[use](chunked, ALL["two layers"]))
    exported = jax.export.export(fn, platforms=["cpu", "cuda", "tpu"])(*ARGS)
    program = compiled(jax.export.deserialize(exported.serialize()).call)
    assert not engines.native_calls(program.as_text())
    assert_close(program(*ARGS), plain("two layers", use)(*ARGS))
    assert scratch(program) < ROWS_BYTES


@pytest.mark.parametrize("use", USES)
def test_each_platform_has_its_own_default(use):
    def chunks(edges, platform, **options):
        fn = USES[use](functools.partial(jg.accelerate, **options), ALL["mlp"])
        return bool(loops(fn, *abstract(edges), platform=platform))

    medium = 2_000_000 * max(1, budget.budget_for(budget.Options(), "cpu").chunk_bytes // 2**25)
    assert [chunks(n, "cpu") for n in (4000, medium)] == [False, True]
    assert not chunks(medium, "cpu", chunk_bytes=math.inf)
    assert not chunks(medium, "cpu", chunk_bytes=2**40)
    assert [chunks(n, "tpu") for n in (2_000_000, 200_000_000)] == [False, True]
    assert chunks(2_000_000, "tpu", chunk_bytes=2**26)


@pytest.mark.parametrize(
    ("stats", "card", "chunk_mib"),
    [
        ({"bytes_limit": 0}, 16 << 30, 512),
        (None, 8 << 30, 256),
        ({"bytes_limit": 4 << 30}, 80 << 30, 128),
        ({"bytes_limit": 1000}, 80 << 30, 64),
        (None, 80 << 30, None),
        ({"bytes_limit": 0}, 0, None),
    ],
)
def test_chunks_follow_the_memory_of_the_card(monkeypatch, stats, card, chunk_mib):
    gpu = types.SimpleNamespace(memory_stats=lambda: stats, device_memory_bytes_limit=card)
    monkeypatch.setattr(machine, "local_devices", lambda name: [gpu] * (name == "cuda"))

    def steps(**options):
        fn = jg.accelerate(lambda *args: ALL["mlp"](*args), **options)
        return loops(fn, *abstract(40_000_000), platform="cuda")

    assert steps() == (steps(chunk_bytes=chunk_mib << 20) if chunk_mib else [])
    assert bool(steps()) == bool(chunk_mib)


@pytest.mark.toolchain
def test_an_h100_tells_its_size():
    assert 75 << 30 < h100.devices(1)[0].device_memory_bytes_limit < 80 << 30


def test_an_export_for_several_platforms_keeps_the_default_of_each():
    fn, args = jax.jit(jg.accelerate(ALL["mlp"])), abstract(2_000_000)
    texts = [
        jax.export.export(fn, platforms=x)(*args).mlir_module()
        for x in (["cpu"], ["tpu"], ["tpu", "cpu"])
    ]
    assert [text.count("stablehlo.while") for text in texts] == [1, 0, 1]


def test_a_cpu_does_not_repeat_work_that_takes_longer_than_storing(monkeypatch):
    monkeypatch.setattr(budget, "memory_of_device", lambda _: 2**40)
    args = jax.eval_shape(unchanged, edge_work.arguments(500, 200_000, 512))
    for use in ("grad inside", "grad outside"):
        assert not loops(USES[use](jg.accelerate, ALL["edge state"]), *args)


@pytest.mark.parametrize("classes", [100, 1000])
@pytest.mark.parametrize("derivative", [jax.grad, jax.value_and_grad])
def test_a_cpu_does_not_chunk_what_xla_makes_in_its_result(monkeypatch, derivative, classes):
    monkeypatch.setattr(budget, "memory_of_device", lambda _: 2**40)

    def cross_entropy(logits, labels):
        picked = jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]
        return (jax.nn.logsumexp(logits, 1) - picked).mean()

    args = jax.ShapeDtypeStruct((2**19, classes), jnp.float32), jnp.zeros(2**19, jnp.int32)
    assert not loops(jg.accelerate(derivative(cross_entropy)), *args)


@pytest.mark.parametrize(("nodes", "is_chunked"), [(20_000, True), (2_000_000, False)])
def test_a_cpu_chunks_scalars_only_if_their_tables_stay_cached(plan_for, nodes, is_chunked):
    plan_for(2)

    def scores(h, senders, receivers):
        return jax.ops.segment_sum(jnp.tanh(h[senders] * h[receivers]), receivers, len(h))

    edges = jax.ShapeDtypeStruct((16_000_000,), jnp.int32)
    assert bool(loops(jg.accelerate(scores), jnp.zeros(nodes), edges, edges)) == is_chunked


def test_more_threads_get_larger_chunks(plan_for):
    def steps(threads):
        plan_for(threads)
        return loops(jg.accelerate(ALL["gates"]), *abstract(8_000_000))[0]

    assert 25 < steps(2) / steps(64) < 40


def test_explain_shows_each_loop():
    report = jg.explain(chunked(jax.grad(lambda *x: (ALL["mlp"](*x) ** 2).sum())), *ARGS)
    shown = report[report.index("2 loops over chunks") :].split("\n\n")[0]
    assert re.match(
        rf".* axis of {EDGES}: an estimated [\d.]+ KiB of values in place of [\d.]+ MiB", shown
    )
    first, second = re.split(r"\n   \d\. \d+ chunks of \d+, with [\d.]+ KiB each", shown)[1:]
    assert "sums:   scatter_add at tests/spellings.py" in first
    assert "again" not in first
    assert re.search(r"again: .*dot_general at tests/edge_work.py", second, re.DOTALL)


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (0, ValueError),
        (-5.0, ValueError),
        (math.nan, ValueError),
        ("1 MiB", TypeError),
        (True, TypeError),
    ],
)
def test_chunk_bytes_must_be_positive(value, error):
    with pytest.raises(error, match=r"chunk_bytes must be a positive number.*math\.inf"):
        jg.accelerate(messages, chunk_bytes=value)


@pytest.mark.toolchain
@pytest.mark.parametrize("use", ["grad inside", "grad outside"])
@pytest.mark.parametrize("name", ["mlp", "radial filters", "gates"])
def test_an_h100_needs_a_tenth_of_the_memory_and_is_left_alone_by_default(name, use):
    def for_h100(change):
        fn, args = USES[use](change, ALL[name]), abstract(4_000_037, 16_000)
        return h100.compile_for(fn, *args)

    def given(chunk_bytes):
        return for_h100(functools.partial(jg.accelerate, chunk_bytes=chunk_bytes))

    assert scratch(given(64 << 20)) < scratch(for_h100(unchanged)) / 10
    default, whole = given(None), given(math.inf)
    assert " while(" not in default.as_text() or " while(" in whole.as_text()
    assert scratch(default) <= 1.05 * scratch(whole)
    assert default.as_text().count("gemm") <= whole.as_text().count("gemm")
