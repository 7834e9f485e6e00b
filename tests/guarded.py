"""Runs generated loops on buffers that touch unreadable pages, and on five threads of our own."""

import concurrent.futures
import contextlib
import ctypes
import mmap
from unittest import mock

import jax
import numpy as np
from jax.interpreters import mlir

from jaxgather._backends import llvm

_NEST = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(size, at_end):
    """Bytes of rubbish, just before a page that faults or just after one."""
    inner = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xA5
    for start in (0, mmap.PAGESIZE + inner):
        assert _protect(memory.ctypes.data + start, mmap.PAGESIZE, 0) == 0
    first = mmap.PAGESIZE + (inner - size) * at_end
    return memory[first : first + size]


def _run(code, compiled, types, args, at_end):
    buffers = [fenced(size, at_end) for size in code.sizes]
    for buffer, arg in zip(buffers, args, strict=False):
        buffer[:] = np.ascontiguousarray(arg).reshape(-1).view(np.uint8)
    for given, result in code.in_place:
        buffers[len(args) + result] = buffers[given]
    addresses = np.array([buffer.ctypes.data for buffer in buffers], np.uintp)
    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        for address, count in zip(compiled.addresses, code.tasks, strict=True):
            tasks = range(count)[:: 1 if at_end else -1]
            list(pool.map(_NEST(address), tasks, [addresses.ctypes.data] * count))
    results = zip(buffers[len(args) :], types, strict=True)
    return [x.view(aval.dtype).reshape(aval.shape).copy() for x, aval in results]


def _lower(code, context, *values):
    compiled, types = llvm.Compiled(code.text), context.avals_out

    def run(*args):
        first, second = (_run(code, compiled, types, args, at_end) for at_end in (False, True))
        # The tasks ran in opposite orders, and that must not change a bit.
        assert [x.tobytes() for x in first] == [x.tobytes() for x in second]
        return first

    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in types]
    return mlir.lower_fun(lambda *args: jax.pure_callback(run, shapes, *args))(context, *values)


@contextlib.contextmanager
def guard_pages():
    with mock.patch.object(llvm.Code, "lower", _lower):
        yield
