"""Times one workload: every contender on the same inputs, taking turns."""

import ctypes
import dataclasses
import functools
import os
import platform
import random
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import jaxgather as jg
from benchmarks import candidates
from benchmarks.workloads import F32, Workload, torch, values

Call = Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Options:
    seconds: float  # for each contender
    with_copy: bool = False
    with_ffi: bool = True  # the native kernel, if the default leaves the call to XLA
    with_deterministic: bool = False  # XLA's repeatable GPU scatter
    with_candidates: bool = False  # every kernel that can run the workload
    tune_for: float | None = None  # a program's plain form, after these seconds of `autotune`


def staged(work: Workload, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, or its gradient as a function of a cotangent and the inputs."""
    if not work.gradient_by:
        return fn

    def backward(cotangent: jax.Array, *args: jax.Array) -> Any:
        def of(*chosen: jax.Array) -> jax.Array:
            given = dict(zip(work.gradient_by, chosen, strict=True))
            return fn(*(given.get(i, arg) for i, arg in enumerate(args)))

        return jax.vjp(of, *(args[i] for i in work.gradient_by))[1](cotangent)

    return backward


def _compiled(work: Workload, fn: Callable[..., Any], args: Any, **options: Any) -> Any:
    # A new function each time, so that JAX lowers it again.
    jitted = jax.jit(lambda *args: staged(work, fn)(*args), donate_argnums=(0,) * work.carries)
    if not work.is_deterministic:
        return jitted.lower(*args).compile(options or None)
    with mock.patch.dict(os.environ, JAXGATHER_DETERMINISTIC="1"):
        return jitted.lower(*args).compile(options | {"xla_gpu_deterministic_ops": True})


def operations(compiled: Any) -> list[tuple[str, str]]:
    """The shape and the kind of each operation that does any work, in no particular order."""
    text = compiled.as_text()
    found = re.findall(r"= (\w+\[[\d,]*\])\S* ([\w-]+)\(", text)
    found += re.findall(r'(custom_call_target)="(\w+)"', text)
    return sorted(operation for operation in found if operation[1] != "bitcast")


def _as_call(work: Workload, compiled: Callable[..., Any], args: Any) -> Call:
    if not work.carries:
        return functools.partial(compiled, *args)
    carry = jax.tree.map(jnp.copy, args[0])

    def call() -> Any:
        nonlocal carry
        carry = compiled(carry, *args[1:])
        return carry

    return call


def _tensor(array: jax.Array) -> Any:
    tensor = torch.from_dlpack(array).clone()
    return tensor.long() if tensor.dtype == torch.int32 else tensor


def _in_pytorch(work: Workload, args: Any) -> Call:
    tensors = jax.tree.map(_tensor, args)
    if work.pytorch_setup:
        return work.pytorch_setup(*tensors)
    if not work.gradient_by:
        return functools.partial(work.pytorch, *tensors)
    cotangent, *tensors = tensors
    by = [tensors[i].requires_grad_() for i in work.gradient_by]
    result = work.pytorch(*tensors)
    return lambda: torch.autograd.grad(result, by, cotangent, retain_graph=True)[0]


def _seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()
    if torch and isinstance(result, torch.Tensor):
        if result.is_cuda:
            torch.cuda.synchronize()
    else:
        jax.block_until_ready(result)
    return (time.perf_counter() - start) / repeats


def race(contenders: dict[str, Call], seconds: float) -> dict[str, float]:
    """Median times. PyTorch runs in blocks of its own, because its idle threads spin. That keeps
    its caches warm, so it is set against "alone": ours, in blocks too.
    """
    if "torch" in contenders:
        contenders = {**contenders, "alone": contenders["ours"]}
    repeats = {}
    for name, call in contenders.items():
        _seconds(call, 1)
        # On a GPU, queue enough calls to hide the wait for the last.
        queued = int(3e-3 / _seconds(call, 1)) if jax.default_backend() != "cpu" else 1
        repeats[name] = min(max(queued, 1), 20)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    apart = [name for name in ("torch", "alone") if name in contenders]
    teams = [[name for name in contenders if name not in apart], *([name] for name in apart)]
    for team in teams * 3:
        time.sleep(0.03 if jax.default_backend() == "cpu" else 0)
        deadline, first = time.perf_counter() + seconds * len(team) / 3, True
        while first or time.perf_counter() < deadline:
            first = False
            for name in random.sample(team, len(team)):
                _seconds(contenders[name], 1)  # untimed, so that each starts from its own caches
                samples[name].append(_seconds(contenders[name], repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def _check(work: Workload, args: Any, results: list[Any]) -> None:
    """Against plain JAX in float32, which does not round the sums of smaller floats early."""

    def widened(a: jax.Array) -> jax.Array:
        return a.astype(F32) if jnp.issubdtype(a.dtype, jnp.floating) and a.itemsize < 4 else a

    def is_close(got: jax.Array, want: jax.Array) -> jax.Array:
        if not jnp.issubdtype(got.dtype, jnp.floating):
            return (got == want).all()
        tolerance = max(2 * float(jnp.finfo(got.dtype).eps), 1e-3)
        overflows = jnp.abs(want) > float(jnp.finfo(got.dtype).max)
        got = got.astype(F32)
        is_near = jnp.abs(got - want) <= tolerance * jnp.nanmax(jnp.abs(want))
        return (is_near | overflows | (jnp.isnan(got) & jnp.isnan(want))).all()

    @jax.jit
    def verdicts(args: Any, results: list[Any]) -> list[jax.Array]:
        expected = staged(work, work.plain[0])(*jax.tree.map(widened, args))
        return [
            is_close(got, want)
            for result in results
            for got, want in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True)
        ]

    if not all(verdicts(args, results)):
        raise SystemExit(f"{work.name}: wrong result")


def least_bytes(work: Workload, inputs: Any) -> int:
    """Each input read once, or as much of the table as is gathered, and the result written once."""
    gathered = jax.eval_shape(work.plain[0], *inputs)
    dense, table = gathered.size * gathered.dtype.itemsize, inputs[0].nbytes
    return (
        dense
        + (table if work.gradient_by else min(table, dense))
        + sum(a.nbytes for a in inputs[1:])
    )


def _scratch_bytes(call: Call) -> int | None:
    """How far the process's memory peaks above the result. Needs the CPU, Linux and glibc."""
    if jax.default_backend() != "cpu" or platform.libc_ver()[0] != "glibc":
        return None

    def resident(field: str) -> int:
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])

    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again unseen
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:
        return None
    before = resident("VmRSS")
    results = jax.tree.leaves(jax.block_until_ready(call()))
    return max(resident("VmHWM") - before - sum(result.nbytes for result in results), 0)


def _measure_eagerly(work: Workload, args: Any, seconds: float) -> dict[str, Any]:
    ours, plain = (functools.partial(fn, *args) for fn in (work.ours, work.plain[0]))
    if not jnp.array_equal(ours(), plain()):
        raise SystemExit(f"{work.name}: wrong result")
    times = race({"ours": ours, "jax": plain}, seconds)
    return {"name": work.name, "native": False, "seconds": times}  # all are too small for a kernel


def measure(work: Workload, options: Options) -> dict[str, Any]:
    with jax.enable_x64(work.x64):
        return _measure(work, options)


def _measure(work: Workload, options: Options) -> dict[str, Any]:
    args = inputs = work.inputs()
    if work.is_eager:
        return _measure_eagerly(work, args, options.seconds)
    if work.gradient_by:
        result = jax.eval_shape(work.plain[0], *inputs)
        args = (values(result.shape, result.dtype), *inputs)
    compiled = {f"jax{k}": _compiled(work, fn, args) for k, fn in enumerate(work.plain)}
    compiled["ours"] = _compiled(work, work.ours, args)
    compiled |= {name: _compiled(work, fn, args) for name, fn in work.rivals.items()}
    native = 'custom_call_target="jaxgather' in compiled["ours"].as_text()
    if options.with_ffi and not native and not work.is_program:
        compiled["ffi"] = _compiled(work, functools.partial(work.ours, implementation="ffi"), args)
    if options.tune_for and work.is_program and not work.carries:
        tuned = jg.autotune(work.plain[0], *args, seconds=options.tune_for)
        compiled["tuned"] = _compiled(work, tuned, args)
    kernels = {}
    if options.with_candidates:
        kernels = candidates.by_kernel(functools.partial(_compiled, work, work.ours, args))
    compiled |= kernels
    contenders = {name: _as_call(work, each, args) for name, each in compiled.items()}
    _check(work, args, [call() for name, call in contenders.items() if "jax" not in name])
    if options.with_deterministic:
        repeatable = _compiled(work, work.plain[0], args, xla_gpu_deterministic_ops=True)
        if " while(" not in repeatable.as_text():  # a launch for each index would take minutes
            contenders["deterministic"] = functools.partial(repeatable, *args)
    if torch and (work.pytorch or work.pytorch_setup):
        try:
            (call := _in_pytorch(work, args))()
            contenders["torch"] = call
        except NotImplementedError:  # PyTorch lacks some gradients in bfloat16
            pass
    moved = None if work.is_program else least_bytes(work, inputs)
    if moved and options.with_copy:
        contenders["copy"] = functools.partial(
            jax.jit(jnp.invert), jnp.arange(moved // 8, dtype=jnp.int32)
        )

    times = race(contenders, options.seconds)
    times["jax"] = min(times.pop(f"jax{k}") for k in range(len(work.plain)))
    row = {"name": work.name, "native": native, "seconds": times}
    if kernels:
        row["candidates"] = {name: times.pop(name) for name in kernels}
    if work.is_program and operations(compiled["ours"]) == operations(compiled["jax0"]):
        row["is_unchanged"] = True
    if work.is_program:
        row["temporary_bytes"] = [
            compiled[name].memory_analysis().temp_size_in_bytes for name in ("ours", "jax0")
        ]
    # Returning memory to the system would spoil a warm run.
    is_warm = "MALLOC_TRIM_THRESHOLD_" in os.environ
    return row | {"scratch_bytes": None if is_warm else _scratch_bytes(contenders["ours"])}
