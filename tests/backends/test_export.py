"""`jax.export`: portable by default, native on request, and stored programs keep running."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib.mlir.dialects import stablehlo
from numpy.testing import assert_array_equal

import jaxgather as jg
from tests import artifacts, emulator, engines
from tests.artifacts import PICKS, TABLE


def assert_runs_the_program(exported, name):
    expected = artifacts.PROGRAMS[name](TABLE, PICKS, "xla")
    for got, want in zip(exported.call(TABLE, PICKS), expected, strict=True):
        assert_array_equal(np.float32(got), np.float32(want))


def stored(platform, name):
    return export.deserialize(bytearray(artifacts.path_of(platform, name).read_bytes()))


@pytest.mark.parametrize("name", ["v2", "v2_ragged", "v2_sparse"])
def test_the_default_runs_anywhere(name):
    program = jax.jit(functools.partial(artifacts.PROGRAMS[name], implementation=None))
    exported = export.export(program, platforms=["cpu", "cuda", "tpu"])(TABLE, PICKS)
    assert not engines.native_calls(exported.mlir_module())
    assert_runs_the_program(export.deserialize(exported.serialize()), name)


@pytest.mark.parametrize("name", ["v2", "v2_ragged"])
def test_native_calls_are_exported_on_request(cpu, name):
    exported = artifacts.export("cpu", name)
    assert "jaxgather_gather_v2" in exported.mlir_module()
    assert_runs_the_program(exported, name)


def test_an_export_that_allows_only_the_first_targets_still_works(cpu):
    allowed = [export.DisabledSafetyCheck.custom_call("jaxgather_gather_v1")]
    lookup = jax.jit(functools.partial(jg.take, implementation="ffi"))
    exported = export.export(lookup, disabled_checks=allowed)(np.arange(4), np.array([2]))
    assert engines.native_calls(exported.mlir_module()) == ["gather"]
    assert exported.call(np.arange(4), np.array([2])) == 2


def test_the_stored_programs_hold_every_target():
    texts = [stored(name, v).mlir_module() for name in ("cpu", "cuda") for v in artifacts.PROGRAMS]
    assert set(re.findall(r"@(jaxgather_\w+)", "".join(texts))) == set(engines.CPU.handlers())


@pytest.mark.parametrize(
    ("platform", "name", "expected"),
    [
        ("cuda", "v2_tuned", artifacts.TUNED_KERNELS),
        ("cpu", "v2_unsorted", artifacts.UNSORTED_KERNELS),
    ],
)
def test_a_stored_program_holds_the_rarer_kernels(platform, name, expected):
    assert tuple(re.findall('kernel = "(.*?)"', stored(platform, name).mlir_module())) == expected


@pytest.mark.parametrize("name", artifacts.PROGRAMS)
def test_the_stored_cpu_program_runs(cpu, name):
    assert_runs_the_program(stored("cpu", name), name)


@pytest.mark.parametrize("name", artifacts.PROGRAMS)
@pytest.mark.parametrize("kernels", engines.CUDA)
def test_the_stored_cuda_program_runs(kernels, name):
    exported = stored("cuda", name)
    with engines.using(kernels):
        if kernels == "emulator":
            text = exported.mlir_module().replace(
                "custom_call @jaxgather_", f"custom_call @{emulator.PREFIX}jaxgather_"
            )
            with mlir.make_ir_context():
                module = stablehlo.serialize_portable_artifact(
                    ir.Module.parse(text), stablehlo.get_current_version()
                )
            exported = dataclasses.replace(
                exported, platforms=("cpu",), mlir_module_serialized=module
            )
        assert_runs_the_program(exported, name)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: jg.take(x, i, 0, mask=i > 0),
        lambda x, i: jg.take(x, i, 1, mode="wrap"),
        jg.take_along_axis,
        lambda x, i: jg.gather_elements(x, i, 1),
        lambda x, i: jg.gather_windows(x, i[:, :1], (2, 3), mode="edge"),
        lambda x, i: jg.index(x, (i, i[0]), mode="fill", fill_value=0),
        lambda x, i: jg.index(x, (slice(None), i)),
        lambda x, i: jg.gather_sum(x, i, i * 0.5),
        lambda x, i: jg.gather_reduce(x, i, reduce="max"),
        lambda x, i: jg.gather_reduce(x, i[:, 0], segment_ids=i[:, 0], num_segments=x.shape[1]),
        lambda x, i: jg.gather_reduce(
            x, i[:, 0], offsets=jnp.sort(jnp.append(i[0], 0)), reduce="mean"
        ),
        lambda x, i: jg.gather_dot(x, i, x, i[0]),
        lambda x, i: jg.segment_sum(x, i[:, 0], x.shape[0]),
        lambda x, i: jax.vmap(jg.take)(x, i),
        lambda x, i: jg.gather(
            x, i[..., None], jg.GatherDimensionNumbers((2,), (0,), (0,)), (1, x.shape[1])
        ),
    ],
)
def test_symbolic_shapes(call):
    def both(x, i):
        result, backward = jax.vjp(lambda x: call(x, i), x)
        return result, *backward(result * 0 + 1)

    b, n, k = export.symbolic_shape("b, n, k")
    exported = export.export(jax.jit(both))(
        jax.ShapeDtypeStruct((b, n), np.float32), jax.ShapeDtypeStruct((b, k), np.int32)
    )
    for rows, columns, picks in ((5, 12, 4), (1, 12, 4), (5, 1, 1)):
        args = np.float32(TABLE[:rows, :columns]), PICKS[:rows, :picks] % 9 - 2
        for got, expected in zip(exported.call(*args), both(*args), strict=True):
            assert_array_equal(got, expected)
