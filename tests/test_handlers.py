"""Calls sent straight to the handlers, and calls from many threads."""

import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest

import jaxgather as jg
from jaxgather import _native
from tests import artifacts, emulator, engines, toolchain


def calls_of_every_target():
    seen, call = {}, _native.custom_call

    def note(target, words, results, args, in_place):
        seen[target] = (words, results, [np.zeros(a.shape, a.dtype) for a in args], in_place)
        return call(target, words, results, args, in_place)

    with mock.patch.object(_native, "custom_call", note):
        jax.jit(lambda *a: artifacts.program(*a, "ffi")).lower(artifacts.TABLE, artifacts.PICKS)
    return seen


def send(target, words, results, args, in_place):
    return jax.block_until_ready(
        jax.jit(lambda *a: _native.custom_call(target, words, results, a, in_place))(*args)
    )


def test_malformed_calls_are_errors(native):
    calls = calls_of_every_target()
    assert len(calls) == (4 if native.name == "cpu" else 6)
    for target, (words, results, args, in_place) in calls.items():
        send(target, words, results, args, in_place)

        def changed(position, value, words=words):
            return [*words[:position], value, *words[position + 1 :]]

        smaller = [jax.ShapeDtypeStruct((1,), r.dtype) for r in results]
        for message, call in [
            ("cut short", (words[:-1], results, args, in_place)),
            ("cut short", ([], results, args, in_place)),
            ("component count is 9", (changed(18, 9), results, args, in_place)),
            ("left over", ([*words, 0], results, args, in_place)),
            ("bounds rule is 9", (changed(1, 9), results, args, in_place)),
            ("reaches", (changed(15, 10**6), results, args, in_place)),
            ("loop count is 17", (changed(17, 17), results, args, in_place)),
            ("loop extent is -1", (changed(20, -1), results, args, in_place)),
            ("overflow|reaches", (changed(20, 2**51), results, args, in_place)),
            ("index buffer", (words, results, [args[0].ravel()[:1], *args[1:]], in_place)),
            ("buffer", (words, results, args[1:], False)),
            ("buffer", (words, smaller, args, False)),
            ("number of results", (words, [*results, *results], args, in_place)),
        ]:
            with pytest.raises(jax.errors.JaxRuntimeError, match=f"{target}: .*({message})"):
                send(target, *call)


def test_a_result_that_overlaps_an_argument_is_refused(native):
    """An alias makes XLA do on any platform what its fusions do on a GPU."""
    for target, (words, results, args, _) in calls_of_every_target().items():
        # An index buffer may be larger than the plan needs, and of any type.
        args = [np.zeros(results[0].shape, results[0].dtype), *args[1:]]
        name = emulator.PREFIX + target if native.name == "emulator" else target
        call = jax.ffi.ffi_call(name, results, input_output_aliases={0: 0})
        with pytest.raises(jax.errors.JaxRuntimeError, match="result 0 overlaps argument 0"):
            jax.block_until_ready(call(*args, plan=np.int64(words)))


@pytest.mark.parametrize("attributes", [{}, {"plan": np.zeros(40, np.float32)}, {"plan": "rows"}])
def test_a_plan_that_is_missing_or_of_another_type_is_an_error(cpu, attributes):
    for target, (_, results, args, _) in calls_of_every_target().items():
        call = jax.ffi.ffi_call(target, results)
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?i)attribute|operand"):
            jax.block_until_ready(call(*args, **attributes))


def test_an_operand_that_xla_did_not_alias_is_copied(native):
    call = _native.custom_call
    expected = artifacts.program(artifacts.TABLE, artifacts.PICKS, "xla")[-1]
    with mock.patch.object(_native, "custom_call", lambda *args: call(*args[:-1], False)):
        result = native.run(
            lambda *a: artifacts.program(*a, "ffi")[-1], artifacts.TABLE, artifacts.PICKS
        )
    np.testing.assert_array_equal(np.float32(result), np.float32(expected))


@pytest.mark.parametrize("kernels", [name for name in engines.CUDA if name == "emulator"])
def test_no_corrupt_plan_takes_a_cuda_kernel_outside_its_buffers(kernels):
    rng, refused = np.random.default_rng(0), 0
    with engines.using(kernels):
        for target, (words, results, args, in_place) in calls_of_every_target().items():
            args = [
                np.frombuffer(rng.bytes(a.nbytes), a.dtype).reshape(a.shape)
                if a.dtype == np.int32
                else a
                for a in args
            ]
            for position in range(len(words)):
                broken = list(words)
                broken[position] = int(
                    rng.choice([0, 1, 2, words[position] // 2, words[position] ^ 1])
                )
                try:
                    send(target, broken, results, args, in_place)
                except jax.errors.JaxRuntimeError as error:
                    assert "INVALID_ARGUMENT" in str(error)
                    refused += 1
    assert refused > 50


def hammer():
    table = np.arange(4096 * 64, dtype=np.float32).reshape(4096, 64) % 5

    @jax.jit
    def every_kernel(table, picks):
        rows, backward = jax.vjp(lambda x: jg.take(x, picks, 0, implementation="ffi"), table)
        total = functools.partial(jg.gather_sum, table, picks, implementation="ffi")
        sums, by_weights = jax.vjp(total, np.ones(picks.shape, np.float32))
        return rows, *backward(rows * 0 + 1), sums, *by_weights(sums * 0 + 1)

    def check(seed):
        picks = np.random.default_rng(seed).integers(0, 4096, (2000, 10))
        rows, counts = table[picks], np.bincount(picks.ravel(), minlength=4096)
        expected = rows, counts[:, None], rows.sum(1), rows.sum(2)
        results = jax.device_get(every_kernel(table, picks))
        return all((got == want).all() for got, want in zip(results, expected, strict=True))

    with ThreadPoolExecutor(12) as pool:
        return all(pool.map(check, range(48)))


@pytest.mark.skipif(sys.platform != "linux", reason="sets the CPU affinity")
@pytest.mark.parametrize("cores", [1, 64])
def test_concurrent_calls_neither_deadlock_nor_race(cores):
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    code = f"""
import os, sys
os.sched_setaffinity(0, {allowed})
sys.path.append({str(toolchain.ROOT)!r})
from tests import engines, test_handlers
with engines.threads(4):
    print(test_handlers.hammer())
"""
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.stdout.strip() == "True", done.stderr
