"""What `explain` reports."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas

import jaxgather as jg

TABLE = jax.ShapeDtypeStruct((4000, 512), np.float32)
PICKS = jax.ShapeDtypeStruct((4000, 8), np.int32)
explain = functools.partial(jg.explain, platform="cpu")


def line_of(fn, offset=1):
    return f"test_explain.py:{inspect.getsourcelines(fn)[1] + offset}"


def test_the_kernel_the_source_the_loops_and_the_bytes():
    def router(scores, picks):
        return jg.take_along_axis(scores, picks, 1)

    assert repr(explain(router, TABLE, PICKS)).splitlines() == [
        "1 jaxgather call on cpu",
        "",
        "1. gather float32[4000,512] at int32[4000,8,1] -> float32[4000,8], mode fill",
        "   native: row copies",
        f"   source: {line_of(router)}",
        "   loops:  4000 (operand +512, index +8) x 8 (index +1) x run of 1",
        "   bytes:  250.0 KiB read, 125.0 KiB written",
    ]


def test_what_was_fused_and_the_line_of_each_caller_of_jnp_take():
    def model(table, picks):
        first = jnp.take(table, picks, axis=0).sum(1)
        second = jnp.take(table, picks + 1, axis=0)
        return first, second

    first, second = explain(jg.accelerate(model), TABLE, PICKS).split("\n\n")[1:]
    assert f"source: {line_of(model)}" in first
    assert "fused:  the wrapping of negative indices, a sum" in first
    assert f"source: {line_of(model, 2)}" in second


def test_a_gradient_has_the_line_of_its_lookup():
    def loss(table, picks):
        rows = table[picks]
        return jnp.sin(rows).sum() + rows.max()

    for fn in (jg.accelerate(jax.grad(loss)), jax.grad(jg.accelerate(loss))):
        assert explain(fn, TABLE, PICKS).count(f"source: {line_of(loss)}\n") == 2


def test_what_is_left_alone_and_why():
    def kernel(table, picks, out):
        out[...] = table[...][picks[...]]

    def model(table, picks):
        shape = jax.ShapeDtypeStruct((4000, 8, 512), np.float32)
        inside = pallas.pallas_call(kernel, shape, interpret=True)(table, picks)
        return table.at[picks].max(inside)

    def partly(table, picks):
        return jg.accelerate(model)(table, picks)[picks]

    assert explain(partly, TABLE, PICKS).split("\n\n")[-1].splitlines() == [
        "3 of JAX's gathers and scatters left alone",
        "   gather: accelerate does not enter pallas_call",
        f"      {line_of(kernel)}",
        "   scatter-max: the only scatter with kernels is the one that adds",
        f"      {line_of(model, 3)}",
        "   gather: it is outside accelerate",
        f"      {line_of(partly)}",
    ]


def test_keywords_and_static_arguments():
    def lookup(table, dtype, *, picks, axis):
        return jg.take(table, picks, axis).astype(dtype)

    assert "float32[4000,4000,8]" in explain(lookup, TABLE, np.float16, picks=PICKS, axis=1)


def test_hundreds_of_sites_fit_on_two_screens():
    def model(table, picks):
        return [table[picks[: 1 + layer % 100]] for layer in range(300)]

    report = explain(jg.accelerate(model), TABLE, PICKS)
    assert report.startswith("300 jaxgather calls")
    assert "3 times" in report
    assert "270 smaller calls" in report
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
