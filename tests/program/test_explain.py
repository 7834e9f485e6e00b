"""What `explain` reports."""

import functools
import inspect
import pickle
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import pallas, sparse

import jaxgather as jg
from jaxgather._tracing import wording
from tests import engines

TABLE = jax.ShapeDtypeStruct((4000, 512), np.float32)
PICKS = jax.ShapeDtypeStruct((4000, 8), np.int32)
explain = functools.partial(jg.explain, platform="cpu")


def line_of(fn, offset=1):
    return f"tests/program/test_explain.py:{inspect.getsourcelines(fn)[1] + offset}"


def test_the_kernel_the_source_the_loops_and_the_bytes():
    def router(scores, picks):
        return jg.take_along_axis(scores, picks, 1)

    assert repr(explain(router, TABLE, PICKS)).splitlines()[5:] == [
        "1 jaxgather call on cpu",
        "",
        "1. gather float32[4000,512] at int32[4000,8,1] -> float32[4000,8], mode fill",
        "   native: row copies",
        f"   source: {line_of(router)}",
        "   loops:  4000 (operand +512, index +8) x 8 (index +1) x run of 1",
        "   bytes:  at most 250.0 KiB read, 125.0 KiB written",
    ]


def test_what_was_fused_and_the_line_of_each_caller_of_jnp_take():
    def model(table, picks):
        first = jnp.take(table, picks, axis=0).sum(1)
        second = jnp.take(table, picks + 1, axis=0)
        return first, second

    first, second = explain(jg.accelerate(model), TABLE, PICKS).split("\n\n")[2:4]
    assert f"source: {line_of(model)}" in first
    assert "fused:  the wrapping of negative indices, a sum" in first
    assert f"source: {line_of(model, 2)}" in second


def test_a_gradient_has_the_line_of_its_lookup():
    def loss(table, picks):
        rows = table[picks]
        return jnp.sin(rows.cumsum(1)).sum()

    for fn in (jg.accelerate(jax.grad(loss)), jax.grad(jg.accelerate(loss))):
        assert explain(fn, TABLE, PICKS).count(f"source: {line_of(loss)}\n") == 2


@engines.without_generated_loops()
def test_what_is_left_alone_and_why():
    def kernel(table, picks, out):
        out[...] = table[...][picks[...]]

    def model(table, picks):
        shape = jax.ShapeDtypeStruct((4000, 8, 512), np.float32)
        inside = pallas.pallas_call(kernel, shape, interpret=True)(table, picks)
        return table.at[picks].max(inside)

    def partly(table, picks):
        return jg.accelerate(model)(table, picks)[picks]

    assert section(explain(partly, TABLE, PICKS), "left alone") == [
        "3 of JAX's gathers and scatters left alone",
        "   gather: accelerate does not enter pallas_call",
        f"      {line_of(kernel)}",
        "   scatter-max: a kernel takes it only together with a lookup of its updates",
        f"      {line_of(model, 3)}",
        "   gather: it is outside accelerate",
        f"      {line_of(partly)}",
    ]


def section(report, heading):
    (found,) = (part for part in report.split("\n\n")[1:] if heading in part.splitlines()[0])
    return found.splitlines()


@engines.without_generated_loops()
def test_what_stood_in_the_way_of_each_fusion():
    def model(table, picks):
        first, second = table[picks[:, 0]], table[picks[:, 1]]
        mixed = jnp.hypot(first, second).cumsum(0)
        pooled = jax.ops.segment_max(jax.nn.relu(mixed), picks[:, 2], 9)
        filled = jnp.take(table, picks, 0, fill_value=2)
        return pooled, filled.sum(1), table[picks].sum(1), table[picks[:, 3]]

    lines = section(explain(jg.accelerate(model), TABLE, PICKS), "not fused")
    assert lines[0] == "5 not fused, so that XLA may store a row for each slot"
    assert lines[1:3] == [
        f"   gather: the rows go to reduce_sum at {line_of(model, 5)}, where the fill value is "
        "neither zero nor NaN",
        f"      {line_of(model, 4)}",
    ]
    assert lines[3].startswith("   gather: the rows go to ")
    assert lines[3].endswith(line_of(model, 2))
    assert lines[4:] == [
        f"      {line_of(model)}(x2)",
        f"   scatter-max: the updates come from relu at {line_of(model, 3)}",
        f"      {line_of(model, 3)}",
        "   gather: the rows are a result",
        f"      {line_of(model, 5)}",
    ]


def test_the_constructs_that_were_not_entered():
    def model(table, picks):
        rows = jax.lax.composite(lambda t, i: t[i], "test.lookup")(table, picks)
        return rows, sparse.BCOO((table[:, 0], picks[:, :2]), shape=(9, 9)).todense()

    assert section(explain(jg.accelerate(model), TABLE, PICKS), "not entered") == [
        "2 constructs not entered",
        "   composite: it is not known to be safe, or to gain",
        f"      {line_of(model)}",
        "   bcoo_todense: it is not known to be safe, or to gain",
        f"      {line_of(model, 2)}",
    ]


def test_keywords_and_static_arguments():
    def lookup(table, dtype, *, picks, axis):
        return jg.take(table, picks, axis).astype(dtype)

    assert "float32[4000,4000,8]" in explain(lookup, TABLE, np.float16, picks=PICKS, axis=1)


def test_hundreds_of_sites_fit_on_two_screens():
    def model(table, picks):
        return [table[picks[: 1 + layer % 100]] for layer in range(300)]

    report = explain(jg.accelerate(model), TABLE, PICKS)
    assert "300 jaxgather calls" in report
    assert "3 times" in report
    assert "282 smaller calls" in report
    assert len(report.splitlines()) < 90


def test_it_repeats_itself_for_a_function_that_is_compiled_already():
    jitted = jax.jit(jg.take_along_axis)
    jitted(np.zeros(TABLE.shape, np.float32), np.zeros(PICKS.shape, np.int32))
    reports = [explain(jitted, TABLE, PICKS) for _ in range(2)]
    assert reports[0] == reports[1]
    assert "native:" in reports[0]


def test_other_platforms_go_to_xla():
    report = jg.explain(jg.take, TABLE, PICKS, platform="tpu")
    assert "XLA:    there are kernels for CPU and CUDA only" in report
    with pytest.raises(NotImplementedError, match="CPU and CUDA only"):
        jg.explain(jg.take, TABLE, PICKS, implementation="ffi", platform="tpu")


def verdict(report):
    lines = report.split("\n\n")[0].splitlines()
    assert len(lines) <= 10
    return lines


def pooled(table, picks):
    return table[picks].sum(1)


@pytest.mark.parametrize(
    "around",
    [lambda f: f, jax.jit, lambda f: jax.grad(lambda *a: (jax.jit(f)(*a) ** 2).sum())],
    ids=["alone", "jit", "grad of jit"],
)
def test_the_memory_is_xlas_own(around):
    fast = around(jg.accelerate(pooled))
    compiled = (jax.jit(x).lower(TABLE, PICKS).compile() for x in (around(pooled), fast))
    before, after = (x.memory_analysis().temp_size_in_bytes for x in compiled)
    assert after < before / 2
    sizes = f"{wording.size(before)} in plain JAX, {wording.size(after)} with jaxgather"
    assert f"Temporary memory, as XLA compiled it: {sizes}." in verdict(explain(fast, TABLE, PICKS))
    assert engines.lowered_calls(fast, TABLE, PICKS)  # no cache has kept the plain program


def test_for_another_machine_sizes_are_estimates():
    lines = verdict(jg.explain(jg.accelerate(pooled), TABLE, PICKS, platform="tpu"))
    assert "It cannot be compiled here for tpu, so any sizes below are estimates." in lines


def test_the_remedy_for_a_program_that_is_not_accelerated():
    lines = verdict(explain(pooled, TABLE, PICKS))
    assert lines[0].startswith("jaxgather changes nothing")
    assert f"undone is gather at {line_of(pooled)} (16,384,000 elements): it is out" in lines[2]
    assert lines[3] == "Remedy: put jaxgather.accelerate around the function."


def test_work_in_a_loop_counts_for_each_step():
    def model(table, picks):
        once = table[picks].sum(1)
        often = jax.lax.scan(lambda i, _: (i + 1, table[i].sum(1)), picks[:1000], length=50)[1]
        return once, often

    first, second = verdict(explain(jg.accelerate(model), TABLE, PICKS))[1:3]
    assert f"at {line_of(model, 2)} (4,096,000 elements, up to 50 times)" in first
    assert f"at {line_of(model)} (16,384,000 elements)" in second


@engines.without_generated_loops()
def test_the_verdict_stays_short_and_says_what_else_takes_the_time():
    def model(table, picks):
        rows = table[picks].sum(1)
        rows += jnp.take(table, picks + 1, 0).sum(1)
        rows += jnp.take(table, picks + 2, 0).sum(1)
        rows += jnp.take(table, picks + 3, 0).sum(1)
        rows += jnp.take(table, picks + 4, 0).sum(1)
        return rows @ table.T @ rows, jnp.argsort(picks.ravel(), stable=False)

    lines = verdict(explain(jg.accelerate(model), TABLE, PICKS))
    assert lines[0] == "jaxgather makes 5 changes to this program on cpu. The largest 4:"
    assert "of the work is products" in lines[6]
    assert "ask for a stable sort" in lines[7]


def test_a_line_of_a_library_names_its_package():
    report = explain(
        optax.losses.softmax_cross_entropy_with_integer_labels, TABLE, PICKS.update(shape=(4000,))
    )
    assert re.search(r" at optax/losses/\w+\.py:\d+", report)


def test_timing_runs_both_programs_and_consumes_nothing(monkeypatch):
    monkeypatch.setattr(sys.modules[jg.explain.__module__], "TIMING_SECONDS", 0)
    table, picks = jnp.ones((4000, 64)), np.zeros(PICKS.shape, np.int32)
    step = jax.jit(jg.accelerate(pooled), donate_argnums=0)
    report = explain(step, table, picks=picks)
    assert re.fullmatch(
        r"on \w+, plain JAX [\d.]+ ms, with jaxgather [\d.]+ ms: [\d.]+x", report.timed()
    )
    assert not table.is_deleted()
    assert [engines.has_own_code(x.lowered().compile().as_text()) for x in report._programs] == [
        False,
        True,
    ]
    assert pickle.loads(pickle.dumps(report)) == report
    with pytest.raises(TypeError, match="real arrays"):
        explain(step, TABLE, PICKS).timed()


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_what_we_added_is_not_left_undone(platform):
    def loss(w, h, s, r):
        return (jax.ops.segment_sum(jnp.tanh(h[s] @ w), r, len(h)) ** 2).sum()

    w, h = (TABLE.update(shape=(n, 64)) for n in (64, 10_000))
    ends = [PICKS.update(shape=(200_000,))] * 2
    report = jg.explain(jg.accelerate(jax.grad(loss)), w, h, *ends, platform=platform)
    assert "once for each row" in report
    assert "undone" not in report


def test_a_sort_is_one_change():
    report = explain(jg.accelerate(jnp.argsort), TABLE.update(shape=(500_000,)))
    assert report.startswith("jaxgather makes 1 change")


def test_what_has_a_kernel_or_is_never_read_is_not_left_undone():
    picks = PICKS.update(shape=(100_000,))
    assert "undone" not in explain(jg.accelerate(lambda t, i: t[i]), TABLE, picks)
    assert "undone" not in explain(lambda t, i: (t[i], t + 1)[1], TABLE, picks)


def test_a_sort_outside_accelerate():
    assert verdict(explain(jnp.argsort, PICKS.update(shape=(9999,))))[-2].startswith("Remedy: put")


def test_what_cannot_be_compiled_is_still_explained():
    mesh = jax.sharding.AbstractMesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    sharded = PICKS.update(sharding=jax.NamedSharding(mesh, jax.P("x")))
    for picks in (sharded, PICKS.update(shape=jax.export.symbolic_shape("n, 8"))):
        assert "cannot be compiled here" in explain(jg.accelerate(pooled), TABLE, picks)
