"""What can be seen of the CUDA kernels with no GPU: their machine code, and programs compiled for
an H100."""

import functools
import os
import re

import jax
import numpy as np
import pytest

import jaxgather as jg
from benchmarks import measure, workloads
from jaxgather._backends import platforms
from tests import engines, h100

CUDA = platforms.NATIVE["cuda"]


@pytest.fixture(autouse=True)
def extension():
    h100.needs(CUDA.extension, f"the CUDA extension: {CUDA.problem}")


@functools.cache
def dump(*options):
    return h100.run_tool("cuobjdump", *options, CUDA.extension.__file__)


def machine_code(kernel):
    parts = re.split(r"Function : (\S+)", dump("-sass", "-arch", "sm_90"))
    found = [
        code for name, code in zip(parts[1::2], parts[2::2], strict=True) if re.search(kernel, name)
    ]
    assert found
    return found


@pytest.mark.toolchain
@pytest.mark.kernels
def test_the_extension_holds_the_code_that_it_declares():
    declared = CUDA.extension.architectures.split()
    for listing, absent in (("-lelf", "-virtual"), ("-lptx", "-real")):
        expected = {name.split("-")[0] for name in declared if not name.endswith(absent)}
        assert set(re.findall(r"sm_(\w+)", dump(listing))) == expected
    assert "CUDAARCHS" in os.environ or {"75-real", "80-real", "90"} <= set(declared)


def resources(*options):
    pattern = r"Function (\S+_kernel\S+):\s+REG:(\d+) STACK:(\d+) \S+ LOCAL:(\d+)"
    return [
        (name, *map(int, sizes))
        for name, *sizes in re.findall(pattern, dump("-res-usage", *options))
    ]


@pytest.mark.toolchain
@pytest.mark.kernels
def test_nothing_spills():
    assert len(resources()) > 80  # only to show that the listing was read
    assert [name for name, _, stack, local in resources() if stack or local] == []


@pytest.mark.toolchain
@pytest.mark.kernels
@pytest.mark.parametrize(
    ("kernel", "most"),
    [
        ("runs_kernel", 48),
        ("direct_kernel.*Li4EjEE", 48),
        ("direct_kernel.*Li8EjEE|located_kernel", 80),
        ("atomic_kernel.*jEE", 64),
        ("team_bags_kernel", 128),
        ("staged_kernel", 64),
        ("keys_kernelIj", 48),
        ("lines_kernel.*(Iff|Float16)", 64),
        ("sorted_kernel", 104),
        ("sum_kernel.*ELi[248]EjEE", 104),
        ("dot_kernel.*Lb0E", 80),
        ("dot_kernel.*Lb1E", 128),
        ("segments_kernel", 128),
    ],
)
def test_registers_leave_room_for_resident_threads(kernel, most):
    """Memory is kept busy by many threads, and a multiprocessor has 65536 registers for them."""
    used = [count for name, count, *_ in resources("-arch", "sm_90") if re.search(kernel, name)]
    assert 0 < max(used) <= most


@pytest.mark.toolchain
@pytest.mark.kernels
@pytest.mark.parametrize(
    ("kernel", "load", "in_flight"),
    [
        ("aligned_runs_kernel", "128", 4),
        ("shifted_runs_kernel", "128", 4),
        ("staged_kernel", "128", 4),
        ("direct_kernelI5uint4", "128", 4),
        ("direct_kernelIt", "U16", 4),
        ("direct_kernelI5uint4Li8E|located_kernelI5uint4", "128", 8),
        (r"team_bags_kernel.*ELi[248]E", "128", 8),
        (r"sorted_kernel.*ELi[248]E", "128", 4),
        (r"(sum|dot)_kernel.*ELi[248]E", "128", 4),
        (r"segments_kernel.*ELi([248]|16)E", "128", 4),
        ("lines_kernel.*BFloat16", "U16", 8),
    ],
)
def test_wide_loads_are_in_flight_together(kernel, load, in_flight):
    for code in machine_code(kernel):
        between_stores = re.split(r"\b(?:STG|STS|BAR)\b", code)
        assert (
            max(len(re.findall(rf"LDG\.E\.{load}", part)) for part in between_stores) >= in_flight
        )
        assert "runs" not in kernel or re.search(r"STG\.E\S*\.128", code)


def test_lowering_for_cuda_gives_our_call():
    traced = jax.jit(jg.take_along_axis).trace(np.ones((4000, 5)), np.ones((4000, 5), np.int32))
    assert engines.native_calls(traced.lower(lowering_platforms=("cuda",)).as_text()) == ["gather"]


@pytest.mark.toolchain
@pytest.mark.parametrize("group", workloads.groups(16))
def test_every_benchmark_workload_compiles_for_an_h100(group):
    for work in workloads.groups(16)[group]:
        args = jax.eval_shape(work.inputs)
        args = (jax.eval_shape(work.plain[0], *args), *args) if work.gradient_by else args
        fn = measure.staged(work, functools.partial(work.ours, implementation="ffi"))
        text = h100.compile_for(fn, *args).as_text()
        assert engines.native_calls(text), work.name
        assert group == "model" or " copy(" not in text, work.name
