"""The ways to run a call: "xla", "cpu", "emulator" or "cuda", with a variant and a CPU level.

For example "cpu/miniature/baseline" or "emulator/general".
"""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import re
import sys
from unittest import mock

import jax
import numpy as np

from jaxgather._backends import llvm, machine, platforms
from jaxgather._backends.cpu import CpuBackend
from jaxgather._backends.cuda import CudaBackend
from jaxgather._backends.native import NativeBackend
from jaxgather._compiler import cost as prices
from jaxgather._compiler.devices import branches
from jaxgather._compiler.devices.choice import DeviceChoice
from jaxgather._compiler.loops import generate, lookups, schedule
from jaxgather._compiler.rewrite.hoisting import tables
from jaxgather._dispatch import cost, log
from jaxgather._dispatch.choice import Target
from tests import emulator

# Asking JAX would start its backends before conftest.py has configured them.
ON_GPU = os.path.exists("/dev/nvidiactl") and (
    any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13))
    and os.environ.get("JAX_PLATFORMS") != "cpu"
)
CPU = platforms.NATIVE["cpu"].extension
CUDA = ["cuda"] if ON_GPU else ["emulator"] if sys.platform == "linux" else []
MAIN = ["xla", "cpu", *CUDA]
FULL_LEVELS = [level for level in CPU.levels() if level != "avx512"]  # it has only the bag sums
NATIVE = [
    *(f"cpu/{variant}/{level}" for level in FULL_LEVELS for variant in ("default", "miniature")),
    "cpu/general",
    "cpu/segments",
    "cpu/unsorted",
    *(f"{name}/{variant}" for name in CUDA for variant in ("default", "miniature", "general")),
    *(f"{name}/{variant}" for name in CUDA for variant in ("deep", "shared")),
]

# The settings and the preferred kernels of each variant. "miniature" gives small inputs the
# threads, tiles and kernels that are meant for large ones, and "general" gives every input the
# kernels that can run any. "deep" and "shared" prefer the CUDA kernels that are never the default.
MINIATURE_CPU = {
    **{"task_bytes": 32, "tile_bytes": 64, "cached_bytes": 128, "l3_cache_bytes": 512},
    **{"stream_bytes": 256, "share_bytes": 64, "short_row_bytes": 12, "block_rows": 12},
    **{"int32_reach": 50, "range_grain": 1, "strip_width": 3, "undeclared_bytes": 0},
    **{"digit_bits": 2, "hub_rows": 20},
}
VARIANTS = {
    "cpu": {
        "default": ({}, ()),
        "miniature": (MINIATURE_CPU, ("column strips", "sums by column strip")),
        "general": ({"int32_reach": 0}, ("row copies", "sums bucketed by destination")),
        "segments": (MINIATURE_CPU, ("sums by segment", "dot products by segment")),
        "unsorted": (
            MINIATURE_CPU,
            tuple(f"sums by segment, else by {x}" for x in ("tile", "section", "bucket")),
        ),
    },
    "cuda": {
        "default": ({}, ()),
        "miniature": (
            {"tile_bytes": 256, "strip_bytes": 32, "waves": 0, "least_lines": 2},
            (
                "axis staged in shared memory",
                "aligned runs",
                "shifted runs",
                "sums by line in shared memory",
                "sums by segment",
            ),
        ),
        "general": (
            {"offset_bits": 64, "pack_bytes": 0},
            ("direct loads", "sums over sorted rows"),
        ),
        "deep": (
            {},
            (
                "direct loads, eight in flight",
                "sums over sorted rows, sorted only if need be",
                "sums by segment, sorted only if need be",
            ),
        ),
        "shared": (
            {},
            (
                "direct loads, each index once",
                "bag sums, each index once",
                "atomic sums, merged in each warp",
                "sums over sorted rows, with 16-bit keys",
                "sums by segment, with 16-bit keys",
            ),
        ),
    },
}


def native_calls(text):
    """The jaxgather targets in compiled HLO or in StableHLO, such as "gather" or "scatter_add"."""
    return re.findall(r'(?:custom_call @|custom_call_target=")\w*jaxgather_(\w+)_v\d', text)


def lowered_calls(fn, *args):
    return native_calls(jax.jit(fn).lower(*args).as_text())


@dataclasses.dataclass(frozen=True)
class Engine:
    name: str

    @property
    def implementation(self):
        return "xla" if self.name == "xla" else "ffi"

    def compile(self, fn, *args, empty=False, indexes=False):
        """`fn` compiled, after checking that it takes this engine's path.

        With `indexes`, XLA may scatter too: on CUDA it turns offsets into an id for each slot.
        """
        compiled = jax.jit(fn).lower(*args).compile()
        text = compiled.as_text()
        assert empty or bool(native_calls(text)) == (self.name != "xla")
        assert empty or (emulator.PREFIX in text) == (self.name == "emulator")
        if self.name == "cpu" or (self.name != "xla" and not indexes):
            assert not re.search(r" (gather|scatter)\(", text), "a part was left to XLA"
        return compiled

    def run(self, fn, *args, **options):
        return self.compile(fn, *args, **options)(*args)


class EmulatedBackend(CudaBackend):
    """The CUDA back end, for the CPU platform."""

    def for_these_devices(self):
        return self

    def emit(self, call):
        return super().emit(call._replace(target=emulator.PREFIX + call.target))


def _preferring(kind, kernels):
    class Preferring(kind):
        def offer(self, job, inputs):
            offer = super().offer(job, inputs)
            rank = [*kernels, *(candidate.kernel for candidate in offer.candidates)].index
            return offer._replace(candidates=sorted(offer.candidates, key=lambda c: rank(c.kernel)))

    return Preferring


@contextlib.contextmanager
def using(spec, kernels=()):
    """Any of `kernels` that can run a job gets it. They are named as `explain` names them."""
    name, variant, level = (*spec.split("/"), None, None)[:3]
    with contextlib.ExitStack() as stack:
        if name in ("cpu", "emulator"):
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        if level:
            stack.callback(CPU.set_level, CPU.level())
            CPU.set_level(level)
        if name == "emulator" or variant not in (None, "default") or kernels:
            platform = "cuda" if name == "cuda" else "cpu"
            config, preferred = VARIANTS["cpu" if name == "cpu" else "cuda"][variant or "default"]
            kind = {"cpu": CpuBackend, "cuda": CudaBackend, "emulator": EmulatedBackend}[name]
            extension = emulator.load() if name == "emulator" else platforms.NATIVE[name].extension
            backend = _preferring(kind, (*kernels, *preferred))(
                extension, config={**kind().config, **config}
            )
            stack.enter_context(mock.patch.dict(platforms.NATIVE, {platform: backend}))
            stack.enter_context(_fresh_caches())
        yield Engine(name)


@contextlib.contextmanager
def gpu_by_default():
    """Reports a GPU as the default, and runs on the emulator what is not placed on the CPU."""
    real_backend, real_lower = Target.backend.fget, jax.stages.Traced.lower
    emulated = EmulatedBackend(emulator.load())

    def backend(target):
        is_placed = jax.config.jax_default_device is not None or np.size(target.device_groups) > 1
        is_default = target.platform == "cpu" and not (is_placed or target.is_exported)
        return emulated if is_default else real_backend(target)

    def lower(traced, **options):
        is_named = options.get("lowering_platforms") == ("cpu",)
        with using("cpu") if is_named else contextlib.nullcontext():
            return real_lower(traced, **options)

    with (
        mock.patch.object(Target, "backend", property(backend)),
        mock.patch.object(jax.stages.Traced, "lower", lower),
        mock.patch.object(jax, "default_backend", return_value="gpu"),
    ):
        yield


@contextlib.contextmanager
def _fresh_caches():
    """Compiled programs do not know what was patched when they were lowered."""
    jax.clear_caches()
    try:
        yield
    finally:
        jax.clear_caches()


@contextlib.contextmanager
def intercepting(replacement):
    """Has `replacement(emit, call)` make each custom call."""
    emit = NativeBackend.emit

    def intercepted(backend, call):
        return replacement(functools.partial(emit, backend), call)

    with mock.patch.object(NativeBackend, "emit", intercepted), _fresh_caches():
        yield


@contextlib.contextmanager
def at_any_cost():
    """The default is native wherever a kernel can run, so that small tests reach the kernels."""
    with mock.patch.object(cost, "why_xla_is_faster", return_value=None), _fresh_caches():
        yield


@contextlib.contextmanager
def hoisting_at_any_size():
    with (
        mock.patch.multiple(
            tables, LEAST_RATIO=0, FUSED_RATIO=0, LEAST_SLOTS=0, LEAST_SAVED_WORK=1
        ),
        _fresh_caches(),
    ):
        yield


@contextlib.contextmanager
def generating_at_any_cost():
    """Every region gets loops, in several tasks. Yields the log of what is lowered."""
    with (
        mock.patch.multiple(lookups, FEWEST_SLOTS=2, FEWEST_ELEMENTS=2),
        mock.patch.multiple(prices, LEAST_GAIN=0, WAKING_TIME=0, TASK_TIME=0, RESTART_TIME=0),
        mock.patch.object(schedule, "LEAST_TASK_BYTES", 1),
        _fresh_caches(),
        log.recorded() as heard,
    ):
        yield heard


@contextlib.contextmanager
def without_copies_of_tables():
    """Whether a loop's tasks get copies, which take memory, depends on the processor's vectors."""
    with mock.patch.object(schedule, "MOST_COPIES", 1), _fresh_caches():
        yield


@contextlib.contextmanager
def without_generated_loops():
    """A CPU runs what an export or a machine with no llvmlite would."""
    with mock.patch.object(generate, "with_loops", lambda eqns, *_: eqns), _fresh_caches():
        yield


def has_own_code(text):
    """Whether compiled HLO calls a kernel or a generated loop."""
    return bool(native_calls(text)) or f'custom_call_target="{llvm.TARGET}"' in text


def generated_calls(fn, *args):
    return jax.jit(fn).lower(*args).as_text().count(f"custom_call @{llvm.TARGET}")


@contextlib.contextmanager
def planning_for_devices():
    """The CPU runs the plan that a GPU or a TPU would get."""
    joined = branches.joined
    with (
        mock.patch.object(branches, "joined", lambda like, _, plan: joined(like, plan, plan)),
        _fresh_caches(),
    ):
        yield


@contextlib.contextmanager
def planning_for_cpu_only():
    with mock.patch.object(DeviceChoice, "plan", return_value=None), _fresh_caches():
        yield


@contextlib.contextmanager
def without_kernels():
    missing = CpuBackend(problem="a test has taken the kernels away")
    with mock.patch.dict(platforms.NATIVE, cpu=missing), _fresh_caches():
        yield


def planning_for(cores):
    """Plans as on a machine with this many cores, and a thread for each."""
    return mock.patch.multiple(machine, cores=lambda: cores, threads=lambda: cores)


@contextlib.contextmanager
def threads(count):
    CPU.set_threads(count)
    try:
        yield
    finally:
        CPU.set_threads(0)
