"""Compiles programs for an H100 on a machine with no GPU. It needs JAX's CUDA plugin."""

import functools
from pathlib import Path

import jax
import pytest
from jax.experimental import topologies


@functools.cache
def devices(count):
    pytest.importorskip("jax_cuda13_plugin")
    description = Path(__file__).with_name("h100.txtpb").read_text()
    return topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    ).devices


# CUB asks a real device how much scratch memory its sort needs.
OPTIONS = {"xla_gpu_enable_cub_radix_sort": False}


def compile_for(fn, *args, flags=None, **jit_options):
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices(1), "x"), jax.P())
    there = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    return jax.jit(fn, **jit_options).lower(*there).compile(OPTIONS | (flags or {}))
