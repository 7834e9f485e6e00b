"""Compiles programs for an H100 with no GPU, and reads what they would do. Needs JAX's CUDA plugin.

Nothing is timed. The figures are XLA's own decisions: its kernels, and the buffers between them.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

# Each would ask a real device: CUB for its sort's scratch memory, and the others to time products.
OPTIONS = {
    "xla_gpu_enable_cub_radix_sort": False,
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
}

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^  (?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(, .*)?$", re.MULTILINE)
_ARRAY = re.compile(r"\b([a-z]+)(\d*)\w*\[([\d,]*)\]")
_CONTROL = "while", "conditional", "call", "async-start"
_VIEWS = "parameter", "constant", "bitcast", "tuple", "get-tuple-element"
_FREE = *_VIEWS, "async-done", "fusion-done"
_LOOKUPS = "gather", "dynamic-slice"
_IN_PLACE = {"scatter": -1, "dynamic-update-slice": 1}  # with the position of the updates


@functools.cache
def devices(count: int) -> list[jax.Device]:
    description = Path(__file__).with_name("h100.txtpb").read_text()
    return topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    ).devices


def compile_for(
    fn: Callable[..., Any], *args: Any, flags: Mapping[str, Any] | None = None, **jit_options: Any
) -> jax.stages.Compiled:
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices(1), "x"), jax.P())
    there = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    return jax.jit(fn, **jit_options).lower(*there).compile({**OPTIONS, **(flags or {})})


class Work(NamedTuple):
    """What a compiled program does. A loop counts once for each step, where XLA knows how many."""

    scatters: int
    unordered_sums: int  # scatters that add floats atomically
    # The most atomic updates that one scatter makes for each element of its table. Those must wait
    # for each other, however the indices are spread.
    contention: float
    sorts: int
    traffic: int  # in bytes, if each kernel reads its operands and writes its results once
    temporary_bytes: int
    native_calls: int


class _Instruction(NamedTuple):
    name: str
    kind: str
    result: str  # its type
    operands: list[str]  # their types
    inputs: list[str]  # and their names
    attributes: str

    @property
    def called(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.attributes.partition("metadata=")[0])


def work_of(compiled: jax.stages.Compiled) -> Work:
    text = compiled.as_text()
    computations = {name: _instructions(body) for _, name, body in _COMPUTATION.findall(text)}
    (entry,) = (name for is_entry, name, _ in _COMPUTATION.findall(text) if is_entry)

    def kernels(name: str, steps: int) -> Iterator[tuple[_Instruction, int]]:
        for each in computations.get(name, ()):
            if each.kind in _CONTROL:
                count = re.search(r'known_trip_count":\{"n":"(\d+)', each.attributes)
                for inner in each.called:
                    yield from kernels(inner, steps * int(count[1] if count else 1))
            elif each.kind not in _FREE:
                yield each, steps

    def fused(each: _Instruction) -> list[_Instruction]:
        return computations[each.called[0]] if each.kind.startswith("fusion") else [each]

    launched = list(kernels(entry, 1))
    operations = [each for kernel, _ in launched for each in fused(kernel)]
    scatters = [each for each in operations if each.kind == "scatter"]
    combiners = [{x.kind for x in computations[each.called[0]]} - {*_FREE} for each in scatters]
    atomic = [
        (each, combiner)
        for each, combiner in zip(scatters, combiners, strict=True)
        if combiner and "unique_indices=true" not in each.attributes
    ]
    return Work(
        len(scatters),
        sum(bool(kinds & {"add", "subtract"}) and x.result[0] in "bfc" for x, kinds in atomic),
        max((_size(x.operands[-1]) / _size(x.operands[0]) for x, _ in atomic), default=0),
        sum(each.kind == "sort" for each in operations),
        sum(steps * _moved(each, fused(each)) for each, steps in launched),
        compiled.memory_analysis().temp_size_in_bytes,
        text.count('custom_call_target="jaxgather'),
    )


def _instructions(body: str) -> list[_Instruction]:
    found: dict[str, _Instruction] = {}
    for name, result, kind, operands, rest in _INSTRUCTION.findall(body):
        inputs = re.findall(r"%([\w.-]+)", operands)
        types = [found[each].result for each in inputs]
        found[name] = _Instruction(name, kind, result, types, inputs, rest)
    return list(found.values())


def _moved(kernel: _Instruction, body: list[_Instruction]) -> int:
    """The bytes of its operands and results, less what it leaves of those that it indexes."""
    result = _bytes(body[-1].result)
    total = result + sum(map(_bytes, kernel.operands))
    for each in body:
        if each.kind in _IN_PLACE and _bytes(each.result) == result:
            updates = each.operands[_IN_PLACE[each.kind]]
            total -= 2 * max(_bytes(each.result) - _bytes(updates), 0)
        if each.kind == "parameter":
            readers = [x for x in body if each.name in x.inputs]
            if all(x.kind in _LOOKUPS and x.inputs[0] == each.name for x in readers):
                total -= max(_bytes(each.result) - sum(_bytes(x.result) for x in readers), 0)
    return max(total, 0)


def _size(array: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", array[array.index("[") : array.index("]")])))


def _bytes(types: str) -> int:
    arrays = _ARRAY.findall(types)
    return sum(_size(f"[{shape}]") * int(bits or 8) // 8 for _, bits, shape in arrays)
