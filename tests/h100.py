"""Compiles programs for an H100 on a machine with no GPU. It needs JAX's CUDA plugin."""

import functools
from pathlib import Path

import jax
import pytest
from jax.experimental import topologies


@functools.cache
def _sharding():
    description = Path(__file__).with_name("h100.txtpb").read_text()
    (device,) = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology="1x1x1"
    ).devices
    return jax.NamedSharding(jax.sharding.Mesh([device], "x"), jax.P())


def compile_for(fn, *args, flags=None, **jit_options):
    pytest.importorskip("jax_cuda13_plugin")
    there = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=_sharding()), args
    )
    # CUB asks a real device how much scratch memory its sort needs.
    options = {"xla_gpu_enable_cub_radix_sort": False, **(flags or {})}
    return jax.jit(fn, **jit_options).lower(*there).compile(options)
