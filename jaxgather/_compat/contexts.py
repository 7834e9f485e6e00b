"""The settings that JAX records with each equation, and those that XLA has read."""

import contextlib
import functools
from typing import Any

from jax.extend import backend, core

from jaxgather._compat.optional import optional


def _placement() -> Any:
    return optional("jax._src.config", "compute_on_context_manager")


def is_offloaded() -> bool:
    """Whether the equation being lowered is inside `compute_on("device_host")` or the like."""
    return getattr(_placement(), "value", None) in ("device_host", "tpu_sparsecore")


def without_attributes(context: Any) -> Any:
    """An equation's `context`, less the metadata and placement that XLA gets as attributes."""
    settings = (_placement(), optional("jax._src.config", "xla_metadata_context_manager"))
    with context.manager, contextlib.ExitStack() as stack:
        for setting in filter(None, settings):
            stack.callback(setting.set_local, setting.swap_local(None))
        return type(context)()


@functools.lru_cache(64)
def has_attributes(context: Any) -> bool:
    """Whether an equation's `context` has metadata or a placement."""
    with context.manager:
        return bool(context.xla_metadata or getattr(_placement(), "value", None))


def must_stay_a_call(call: core.JaxprEqn, body: core.Jaxpr) -> bool:
    """Whether XLA is told something about `call` that the equations of its body do not carry."""
    if getattr(call.params.get("inline"), "value", None) in ("xla_early", "xla_late"):
        return True
    if _is_on_a_stream(call.ctx):  # which JAX marks as not inlineable
        return True
    metadata = call.ctx.xla_metadata or {}
    if str(metadata.get("inlineable", True)).lower() != "true":
        return True
    carried = (eqn.ctx.xla_metadata or {} for eqn in body.eqns)
    return bool(metadata) and not all(metadata.items() <= own.items() for own in carried)


@functools.lru_cache(64)
def _is_on_a_stream(context: Any) -> bool:
    with context.manager:
        return str(getattr(_placement(), "value", None)).startswith("gpu_stream")


@functools.cache
def true_xla_flags() -> frozenset[str]:
    """The names of the flags that XLA took to be true when it read `XLA_FLAGS`, as it does once."""
    options = backend.get_compile_options(1, 1)  # it must outlive its parts, which do not hold it
    text = repr(options.executable_build_options.debug_options)
    fields = (line.partition(": ") for line in text.splitlines())
    return frozenset(name for name, _, value in fields if value == "true")
