"""Each piece of `_compat` still does what we take it to do, on the installed JAX."""

import ctypes
import sys
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxgather import _backends, _compat
from tests import toolchain


def test_the_versions_that_merge_slices_wrongly(cpu):
    def twice(x, outer, inner):
        return lax.dynamic_slice(lax.dynamic_slice(x, (outer,), (4,)), (inner,), (1,))

    is_wrong = jax.jit(twice)(jnp.arange(8), 7, 0) != 4
    assert is_wrong == _compat.MERGES_SLICES_WRONGLY


def test_dynamic_slices():
    item = jax.ds(1, 2, 3)
    assert isinstance(item, _compat.DynamicSlice)
    assert (item.start, item.size, item.stride) == (1, 2, 3)
    expected = [5] if _compat.reads_static_ds_as_slice() else [4, 5]
    assert jnp.arange(6)[jax.ds(5, 2)].tolist() == expected


def test_a_tracer_knows_its_trace():
    def outer(x):
        jax.make_jaxpr(lambda y: seen.extend(map(_compat.is_of_current_trace, (x, y))))(1)

    seen = []
    jax.make_jaxpr(outer)(1)
    assert seen == [False, True]


@pytest.mark.toolchain
@pytest.mark.parametrize("minor", [0, 999], ids=["too old", "too new"])
def test_an_extension_that_xla_would_refuse_is_not_registered(minor):
    flags = ["-fPIC", "-isystem", jax.ffi.include_dir(), f"-DCLAIMED_MINOR={minor}"]
    library = toolchain.build("versioned", [("tests/versioned_handler.cc", flags)], ["-shared"])
    capsule = jax.ffi.pycapsule(ctypes.CDLL(str(library)).handler)
    module = types.SimpleNamespace(handlers=lambda: {"versioned": capsule})
    with mock.patch.dict(sys.modules, {"jaxgather._versioned": module}):
        backend = _backends.load("versioned", "cpu")
    assert backend.module is None
    assert f"API version (0.{minor})" in backend.problem
    assert "reinstall jaxgather" in backend.problem


def test_a_traced_function_takes_another_jaxpr():
    one = np.float32(1)
    traced, other = jax.jit(jnp.sin).trace(one), jax.jit(jnp.negative).trace(one)
    assert _compat.with_jaxpr(traced, other.jaxpr)(one) == -1
    assert traced(one) == jnp.sin(one)
