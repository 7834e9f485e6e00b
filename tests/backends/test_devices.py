"""Every GPU either runs the kernels or is left to XLA, with the reason."""

import functools
import re
import subprocess
import sys
import types
from unittest import mock

import jax
import numpy as np
import pytest

import jaxgather as jg
from jaxgather import __main__ as diagnosis
from jaxgather._backends import gpus, platforms, remedies
from jaxgather._backends.cuda import CudaBackend
from jaxgather._backends.gpus import Build, load_problem
from tests import emulator, engines, toolchain

SOURCE, RELEASE = Build("80-real 90", 13020), Build("80-real 90 100-real 120-real", 13020)


@pytest.mark.parametrize(
    ("build", "driver", "capabilities", "problem"),
    [
        (SOURCE, 13000, ["8.0", "8.6", "8.9", "9.0"], None),
        (SOURCE, 13020, ["10.0", "12.0"], None),
        (SOURCE, 14000, ["13.0"], None),
        (RELEASE, 13000, ["10.0", "10.3", "12.0", "12.1"], None),
        (SOURCE, 12080, ["9.0"], "built with CUDA 13.2, and the driver is for 12.8.*CUDACXX="),
        (Build("75-real 80-real 90", 12090), 12020, ["7.5", "8.6", "9.0"], None),
        (Build("75-real 80-real 90", 12090), 13000, ["7.5", "11.0"], None),
        (Build("75-real 80-real 90", 12090), 12020, ["7.0"], "need compute capability 7.5"),
        (SOURCE, 11080, ["9.0"], "need a driver for CUDA 12 or later"),
        (SOURCE, 0, ["9.0"], "need a driver"),
        (SOURCE, 13020, ["9.0", "7.5"], "capability 7.5.*CUDA_VISIBLE_DEVICES.*CUDAARCHS='75;90'"),
        (SOURCE, 13010, ["12.0"], "only PTX, from CUDA 13.2, which a driver for CUDA 13.1"),
        (RELEASE, 13000, ["11.0"], "only PTX"),
        (Build("90-real", 13000), 13000, ["10.0"], "compiled for 90-real"),
        (Build("90", 13000), 13000, ["8.9"], "compiled for 90"),
        (Build("86-real", 13000), 13000, ["8.0"], "compiled for 86-real"),
        (Build("90-virtual", 13020), 13000, ["9.0"], "only PTX"),
        (Build("100a", 13000), 13000, ["10.3"], "compiled for 100a"),
        (Build("100f", 13000), 13000, ["10.3"], None),
        (Build("100f", 13000), 13000, ["12.0"], "compiled for 100f"),
    ],
)
def test_which_gpus_can_load_a_build(build, driver, capabilities, problem):
    found = load_problem(build, driver, capabilities)
    assert found is None if problem is None else re.search(problem, found)


def test_ptx_is_no_use_if_its_compiler_is_turned_off(monkeypatch):
    monkeypatch.setenv("CUDA_DISABLE_PTX_JIT", "1")
    assert load_problem(SOURCE, 13020, ["9.0"]) is None
    assert "CUDA_DISABLE_PTX_JIT" in load_problem(SOURCE, 13020, ["12.0"])


class OldBuild:
    architectures, compiler_version = "90-real", 13000


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        (CudaBackend(problem="it was left out"), "it was left out"),
        (CudaBackend(OldBuild()), "compute capability 8.6"),
    ],
)
def test_gpus_that_cannot_run_the_kernels_get_xla_and_one_warning(backend, reason):
    cards = [types.SimpleNamespace(compute_capability=c) for c in ("9.0", "8.6")]
    table, devices = np.ones((4000, 512), np.float32), jax.devices
    with (
        mock.patch.dict(platforms.NATIVE, cuda=backend),
        mock.patch.object(gpus, "driver_version", return_value=13000),
        mock.patch.object(jax, "devices", lambda name: cards if name == "cuda" else devices(name)),
        pytest.warns(RuntimeWarning, match=reason) as seen,
    ):
        reports = [
            jg.explain(jg.take, table, np.zeros(n, np.int32), 0, platform="cuda")
            for n in (16, 9000)
        ]
    assert len(seen) == 1
    assert all(re.search(f"XLA: .*{reason}", report) for report in reports)


def program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize("has_nvcc", [True, False])
def test_the_command_that_mends_a_mismatch_runs_as_it_is_shown(tmp_path, monkeypatch, has_nvcc):
    (folder := tmp_path / "my tools").mkdir()
    program(folder / "conda", 'echo "conda $*"')
    python = program(folder / "python", 'echo "$JAXGATHER_CUDA $CUDAARCHS $CUDACXX $*"')
    nvcc = program(folder / "nvcc", f"echo release {12 if has_nvcc else 13}.4")
    monkeypatch.setattr(sys, "executable", python)
    monkeypatch.setattr(remedies, "TOOLKITS", tmp_path)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("HOME", str(tmp_path))
    command = load_problem(SOURCE, 12040, ["8.6", "7.5"]).partition("run: ")[2]
    *before, last = subprocess.check_output(command, shell=True, text=True).splitlines()
    compiler = nvcc if has_nvcc else f"{tmp_path}/nvcc12/bin/nvcc"
    assert last.startswith(f"ON 75;86 {compiler} -m pip install --force-reinstall")
    assert last.endswith(str(toolchain.ROOT))
    assert [line.split()[4] for line in before] == [f"{tmp_path}/nvcc12"] * (not has_nvcc)


@pytest.mark.skipif(engines.ON_GPU, reason="JAX finds a GPU here")
def test_a_driver_that_jax_cannot_use_gets_both_commands(monkeypatch, capsys):
    monkeypatch.setattr(gpus, "driver_version", lambda: 12040)
    monkeypatch.setattr(diagnosis, "_may_use_gpus", lambda: True)
    monkeypatch.setitem(platforms.NATIVE, "cuda", CudaBackend(OldBuild()))
    diagnosis.main()
    report = capsys.readouterr().out
    assert re.search(r"JAX finds no GPU; run: .* -m pip install --upgrade 'jax\[cuda12\]'", report)
    assert re.search("built with CUDA 13.0, and the driver is for 12.4; run: .*CUDACXX=", report)


@pytest.mark.skipif("emulator" not in engines.CUDA, reason="the emulator is not in use")
@pytest.mark.kernels
@pytest.mark.slow
@pytest.mark.parametrize("kib", [64, 99])
@pytest.mark.parametrize(
    ("shape", "picks"),
    [((3, 1000, 704), 260), ((70, 22000, 1), 11000), ((2, 11000, 3), 40)],
    ids=["strips", "a long axis", "long columns"],
)
def test_tiles_fit_a_gpu_with_less_shared_memory(kib, shape, picks):
    rng = np.random.default_rng(0)
    table = rng.integers(-4, 5, shape).astype(np.float32)
    indices = rng.integers(0, shape[1], (shape[0], picks, shape[2]), np.int32)

    def both(table, implementation):
        along = functools.partial(jg.take_along_axis, axis=1, implementation=implementation)
        result, backward = jax.vjp(lambda x: along(x, indices), table)
        return backward(result)[0] if picks < 100 else result

    by_name = ["axis staged in shared memory", "sums by line in shared memory"]
    with engines.using("emulator", by_name) as engine, emulator.load().shared_memory(kib):
        result = np.asarray(engine.run(functools.partial(both, implementation="ffi"), table))
    np.testing.assert_array_equal(result, both(table, "xla"))
