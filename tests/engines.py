"""The ways to run a call: "xla", "cpu", "emulator" or "cuda", with a tuning and a CPU level.

For example "cpu/miniature/baseline" or "emulator/general".
"""

import contextlib
import dataclasses
import importlib.util
import os
import re
import sys
from unittest import mock

import jax

from jaxgather import _backends, _encoding, _native
from tests import emulator

# Asking JAX would start its backends before conftest.py has configured them.
ON_GPU = os.path.exists("/dev/nvidiactl") and (
    importlib.util.find_spec("jax_cuda13_plugin") is not None
    and os.environ.get("JAX_PLATFORMS") != "cpu"
)
CPU = _backends.BACKENDS["cpu"].module
CUDA = ["cuda"] if ON_GPU else ["emulator"] if sys.platform == "linux" else []
MAIN = ["xla", "cpu", *CUDA]
NATIVE = [
    *(f"cpu/{tuning}/{level}" for level in CPU.levels() for tuning in ("default", "miniature")),
    "cpu/general",
    *(f"{name}/{tuning}" for name in CUDA for tuning in ("default", "miniature", "general")),
]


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

    def compile(self, fn, *args, empty=False):
        """`fn` compiled, after checking that it takes this engine's path."""
        compiled = jax.jit(fn).lower(*args).compile()
        text = compiled.as_text()
        assert empty or bool(native_calls(text)) == (self.name != "xla")
        assert empty or (emulator.PREFIX in text) == (self.name == "emulator")
        if self.name != "xla":
            assert not re.search(r" (gather|scatter)\(", text), "a part was left to XLA"
        return compiled

    def run(self, fn, *args, empty=False):
        return self.compile(fn, *args, empty=empty)(*args)


@contextlib.contextmanager
def using(spec):
    name, tuning, level = (*spec.split("/"), None, None)[:3]
    patched = name == "emulator" or tuning not in (None, "default")
    with contextlib.ExitStack() as stack:
        if patched:
            # Compiled programs do not know what was patched when they were lowered.
            jax.clear_caches()
            stack.callback(jax.clear_caches)
        if name in ("cpu", "emulator"):
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        stack.enter_context(mock.patch.object(_encoding, "tuning", tuning or "default"))
        if level:
            stack.callback(CPU.set_level, CPU.level())
            CPU.set_level(level)
        if name == "emulator":
            backend, call = _backends.Backend("cuda", emulator.load()), _native.custom_call
            stack.enter_context(mock.patch.dict(_backends.BACKENDS, cpu=backend))
            stack.enter_context(
                mock.patch.object(
                    _native, "custom_call", lambda name, *rest: call(emulator.PREFIX + name, *rest)
                )
            )
        yield Engine(name)


@contextlib.contextmanager
def threads(count):
    CPU.set_threads(count)
    try:
        yield
    finally:
        CPU.set_threads(0)
