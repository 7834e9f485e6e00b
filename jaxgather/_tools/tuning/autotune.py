"""`autotune`: checks its arguments, consults the cache, searches, and wraps the function."""

import hashlib
import importlib.metadata
import json
import numbers
import os
import platform as machine
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

import jax
import numpy as np

from jaxgather import _compat
from jaxgather._backends.platforms import as_platform, native_backend
from jaxgather._compiler.accelerate import Arguments, Plan, default_plan, with_plan
from jaxgather._tools.tuning import cache as stored
from jaxgather._tools.tuning.search import Choices, Search
from jaxgather._tools.tuning.subject import Subject, plan_with
from jaxgather._tracing.leaves import device_of

P = ParamSpec("P")
R = TypeVar("R")


def autotune(
    fn: Callable[P, R],
    *args: object,
    cache: str | os.PathLike[str] | None = None,
    seconds: float = 60,
) -> Callable[P, R]:
    """`accelerate(fn)`, with its choices settled by timing `fn(*args)` on the device of `args`.

    For about `seconds`, it tries sizes of chunks, and switches groups of call sites between XLA and
    each native kernel. It keeps a change only if that gives the same result and beats the noise.
    Plain `fn` is a candidate too, if it fits the memory. No argument is consumed, even a donated
    one. Arguments of other shapes get the default choices. `cache` is a JSON file in which the
    result is kept, by program, device and versions.
    """
    _check(fn, args, cache, seconds)
    device = device_of(args)
    platform = as_platform(device.platform)
    subject, path = Subject(fn, args, platform), None if cache is None else Path(cache).expanduser()
    about = _about(device, platform)
    key = hashlib.sha256(f"{about} {subject.fingerprint}".encode()).hexdigest()

    entry = _shared_entry(path, key)
    if entry is None:
        name = getattr(fn, "__name__", type(fn).__name__)
        _report(f"timing {name} on {device.device_kind} for up to {seconds:g} s")
        found = Search(subject, seconds, time.perf_counter, _report, _from_first_process).run()
        _report(f"done: {_summary(found)}")
        entry = {"about": f"{name}; {about}", "kernels": None if found is None else dict(found)}
        if path is not None and jax.process_index() == 0:
            stored.write(path, key, entry)

    tuned, shapes = plan_with(platform, entry["kernels"], {}), _shapes((args, {}))

    def plan_for(arguments: Arguments) -> Plan:
        is_as_timed = _shapes(arguments) == shapes and not _compat.is_being_mapped()
        return tuned if is_as_timed else default_plan

    return with_plan(fn, plan_for)


def _check(fn: object, args: tuple[object, ...], cache: object, seconds: object) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {fn!r}")
    if not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise ValueError(f"seconds must be a positive number, got {seconds!r}")
    if cache is not None and (not isinstance(cache, str | os.PathLike) or Path(cache).is_dir()):
        raise ValueError(f"cache must be the path of a JSON file, or None; got {cache!r}")
    is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(args))
    if is_abstract or not _compat.is_eager():
        raise TypeError(
            "autotune runs fn, so args must hold real arrays; call it outside jit, grad and vmap, "
            "and transform the function that it returns"
        )


def _shapes(arguments: Arguments) -> list[tuple[object, ...]]:
    """The shapes and dtypes of the arguments, except for scalars, which `jit` turns into arrays."""
    arrays = (x for x in jax.tree.leaves(arguments) if getattr(x, "shape", ()))
    return [(x.shape, jax.dtypes.canonicalize_dtype(x.dtype, True)) for x in arrays]


def _about(device: jax.Device, platform: str) -> str:
    """All that a timing depends on, apart from the program."""
    versions = (f"{p} {importlib.metadata.version(p)}" for p in ("jaxgather", "jax", "jaxlib"))
    host = f"{machine.machine()} host with {os.cpu_count()} cores"
    return ", ".join([device.device_kind, host, *native_backend(platform).facts(), *versions])


def _shared_entry(path: Path | None, key: str) -> stored.Entry | None:
    """The cache entry as process 0 reads it, since the others may see another file or none."""
    entry, refusal = None, ""
    if path is not None and jax.process_index() == 0:
        try:
            entry = stored.read(path, key)
        except stored.NotOursError as error:
            refusal = str(error)
        except OSError as error:
            refusal = f"cache cannot be read ({error}); pass another path, or None"
    text = np.frombuffer(json.dumps([entry, refusal]).encode(), np.uint8)
    length = int(_compat.from_first_process(np.int32(len(text))))
    entry, refusal = json.loads(_compat.from_first_process(np.resize(text, length)).tobytes())
    if refusal:
        raise ValueError(refusal)
    return entry


def _from_first_process(seconds: float) -> float:
    return float(_compat.from_first_process(np.float32(seconds)))


def _summary(choices: Choices) -> str:
    if choices is None:
        return "plain JAX is the fastest"
    return f"{len(choices)} of the default choices changed" if choices else "the defaults stay"


def _report(line: str) -> None:
    if jax.process_index() == 0:
        print(f"jaxgather.autotune: {line}", file=sys.stderr, flush=True)
