"""Compiles programs for an H100 on a machine with no GPU. It needs JAX's CUDA plugin."""

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks import h100

OPTIONS = h100.OPTIONS


def devices(count):
    pytest.importorskip("jax_cuda13_plugin")
    return h100.devices(count)


def compile_for(fn, *args, **options):
    devices(1)
    return h100.compile_for(fn, *args, **options)


def needs(present, what):
    """CI installs everything, so there a missing tool is a failure."""
    if not present:
        (pytest.fail if os.environ.get("JAXGATHER_CUDA") == "ON" else pytest.skip)(f"needs {what}")


def run_tool(name, *args):
    """One of NVIDIA's, from its wheels or else from the system."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = [Path(p, "cu13/bin") for p in (nvidia.submodule_search_locations if nvidia else [])]
    path = os.pathsep.join([*map(str, folders), os.environ["PATH"]])
    needs(tool := shutil.which(name, path=path), f"{name}, from NVIDIA's wheels")
    return subprocess.check_output([tool, *args], env=os.environ | {"PATH": path}, text=True)


def machine_code(ptx):
    run_tool("ptxas", "-arch", "sm_90a", ptx, "-o", ptx.with_suffix(".cubin"))
    return run_tool("nvdisasm", ptx.with_suffix(".cubin"))
