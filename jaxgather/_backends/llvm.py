"""Compiles generated loops with llvmlite, which is imported only once there is a loop.

A call carries its LLVM text. XLA hands that back when it loads the executable, so the call also
runs from the persistent cache and in another process.
"""

import ctypes
import functools
import platform
import re
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgather._backends.platforms import cpu_extension

TARGET = "jaxgather_loops"

_ONE_ARGUMENT = (
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "cbrt", "erf", "sin", "cos", "tan"),
    *("asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_TWO_ARGUMENTS = "pow", "atan2", "hypot"


class Code(NamedTuple):
    text: str
    tasks: tuple[int, ...]  # of each nest
    sizes: tuple[int, ...]  # the bytes of each input, and then of each result
    in_place: tuple[tuple[int, int], ...]  # the inputs that become results, as in `ffi_call`

    def __repr__(self) -> str:
        return f"Code({len(self.tasks)} nests)"

    def lower(self, context: Any, *values: Any) -> Sequence[Any]:
        rule = jax.ffi.ffi_lowering(TARGET, operand_output_aliases=dict(self.in_place))
        tasks, sizes = (np.array(x, np.int64) for x in (self.tasks, self.sizes))
        return rule(context, *values, code=self.text, tasks=tasks, sizes=sizes)


class Processor(NamedTuple):
    """What the loops are made for."""

    vector_bytes: int = 16
    letter: str = ""  # for these vectors in the names of glibc's vector functions
    problem: str = ""  # why it cannot run loops

    @property
    def functions(self) -> dict[str, str]:
        """The symbol of each function, such as `sinf`, that the C library has for these vectors."""
        return _functions(self)


def processor() -> Processor:
    """It follows the kernels' instruction set, and so `JAXGATHER_CPU_LEVEL`."""
    if (extension := cpu_extension()) is None:
        return Processor(problem="the CPU extension is not loaded; see python -m jaxgather")
    if platform.machine() in ("aarch64", "arm64"):
        return Processor(16, "n")
    levels = {"avx512": Processor(64, "e"), "avx2": Processor(32, "d")}
    return levels.get(extension.level(), Processor(problem="loops need AVX2 or Arm's Neon"))


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libmvec.so.1")
    except OSError:
        return None


@functools.cache
def _functions(processor: Processor) -> dict[str, str]:
    found = {}
    for name in (*_ONE_ARGUMENT, *_TWO_ARGUMENTS):
        for own, size in ((name, 8), (f"{name}f", 4)):
            lanes, arguments = processor.vector_bytes // size, "vv"[: 1 + (name in _TWO_ARGUMENTS)]
            found[own] = f"_ZGV{processor.letter}N{lanes}{arguments}_{own}"
    return {name: symbol for name, symbol in found.items() if hasattr(_library(), symbol)}


@functools.cache
def why_missing() -> str | None:
    """Why llvmlite cannot run code here, or None if it can."""
    try:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.check_jit_execution()
    except (ImportError, OSError, RuntimeError) as error:
        return f"llvmlite cannot be loaded ({error}); reinstall it"
    return None


class Compiled:
    """Machine code, which lives as long as an executable holds this object."""

    def __init__(self, text: str) -> None:
        if problem := why_missing():
            raise RuntimeError(problem)
        import llvmlite.binding as llvm

        # LLVM ends the process if it cannot link a function, so look for each of them first.
        for symbol in re.findall(r"^declare .* @(\w+)", text, re.MULTILINE):
            if symbol not in processor().functions.values():
                raise RuntimeError(f"this machine lacks {symbol}; compile the program here")
            address = ctypes.cast(getattr(_library(), symbol), ctypes.c_void_p)
            llvm.add_symbol(symbol, address.value)
        machine = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=2, jit=True
        )
        module = llvm.parse_assembly(text, llvm.create_context())
        module.verify()
        # The text is already vectorised, with equal work merged and moved out of the loops.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        names = re.findall(r"^define void @(\w+)", text, re.MULTILINE)
        self.addresses = list(map(self._engine.get_function_address, names))


alive: weakref.WeakValueDictionary[str, Compiled] = weakref.WeakValueDictionary()  # by the text
_lock = threading.Lock()


def _compiled(text: str) -> Compiled:
    with _lock:
        if (found := alive.get(text)) is None:
            found = alive[text] = Compiled(text)
        return found


def register() -> None:
    if extension := cpu_extension():
        jax.ffi.register_ffi_target(TARGET, extension.loop_handlers(_compiled), "cpu")
