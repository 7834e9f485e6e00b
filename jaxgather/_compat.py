"""What jaxgather needs of JAX and cannot get from its public API.

`tests/test_compat.py` has a test for each piece, which fails when JAX changes it.
"""

import copy
import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jaxlib.version
import numpy as np
from jax.extend.core import Primitive, find_top_trace


def _optional(module: str, name: str) -> Any:
    """Something that only some versions of JAX have, or None."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


# Before 0.12.1, XLA merges a dynamic slice of a dynamic slice and forgets to clamp their starts.
MERGES_SLICES_WRONGLY = jaxlib.version.__version_info__ < (0, 12, 1)

DynamicSlice: Any = type(jax.ds(0, 1))


@functools.cache
def reads_static_ds_as_slice() -> bool:
    """Whether `x[jax.ds(1, 2)]` means `x[1:3]`, and so is cut short where `x` ends."""
    pair = jax.ShapeDtypeStruct((2,), np.int32)
    return jax.eval_shape(lambda x: x[jax.ds(1, 2)], pair).shape == (1,)


def is_of_current_trace(tracer: Any) -> bool:
    return tracer._trace is find_top_trace(())


def ffi_refusal(name: str, handler: object) -> str | None:
    """Why XLA would refuse to register `handler`, found by registering it under a spare name.

    `jax.ffi.register_ffi_target` waits until a backend starts, and a refusal then stops JAX itself.
    """
    register = _optional("jaxlib._jax", "register_custom_call_target")
    try:
        if register is not None:
            register(f"{name}.probe", handler, "Host", api_version=1)
    except jax.errors.JaxRuntimeError as error:
        return str(error)
    return None


def is_offloaded() -> bool:
    """Whether the equation being lowered is inside `compute_on("device_host")` or the like."""
    setting = _optional("jax._src.config", "compute_on_context_manager")
    return setting is not None and setting.value in ("device_host", "tpu_sparsecore")


def jax_partitions() -> bool:
    """Whether JAX itself splits programs over Explicit axes, in place of XLA's partitioner."""
    return bool(getattr(jax.config, "jax_partitioning", False))


def register_partitioning(primitive: Primitive, split: Callable[..., jax.Array]) -> None:
    """Lets `primitive` run under `jax_partitioning`, which needs a rule for each primitive.

    JAX 0.12.1 then calls its lowering rule, which must split the work itself. Later versions first
    replace it by `split(result type, *args, **params)`, which may use `reshard` and `shard_map`.
    """
    at_lowering = _optional("jax._src.interpreters.mlir", "shard_map_collective_rules")
    if at_lowering is not None:
        at_lowering[primitive] = lambda *_, **__: None

    def decompose(in_avals: Any, out_avals: Any, *args: Any, **params: Any) -> Any:
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return primitive.bind(*args, **params)
        body = functools.partial(split, *out_avals, **params)
        return partition(body, multiple_results=False)(in_avals, out_avals, *args)

    before_lowering = _optional("jax._src.core", "decompose_partition_rules")
    partition = _optional("jax._src.interpreters.mlir", "partition_fun")
    if before_lowering is not None and partition is not None:
        before_lowering[primitive] = decompose


def takes_accumulators(backward: Any) -> bool:
    """Whether the `bwd` parameter of a `custom_vjp` adds into its caller's gradients in place."""
    return hasattr(backward.f, "call_with_accums")


@dataclasses.dataclass(frozen=True)
class Hijax:
    """The object that an equation holds in place of parameters, under JAX's upgrade flags."""

    held: Any

    @property
    def name(self) -> str:
        """Empty unless it is one of JAX's own."""
        kind = type(self.held)
        return kind.__name__ if kind.__module__.startswith("jax.") else ""

    @property
    def params(self) -> dict[str, Any]:
        return self.held.params

    def with_params(self, params: dict[str, Any]) -> Any:
        changed = copy.copy(self.held)
        vars(changed).update(params, params=params)
        return changed


def with_jaxpr(traced: Any, jaxpr: Any) -> jax.stages.Traced:
    """`traced` with another jaxpr of the same type."""
    changed = copy.copy(traced)
    changed._params = {**traced._params, "jaxpr": jaxpr}
    for cached in ("_lojax", "_closure_converted"):
        if hasattr(changed, cached):
            setattr(changed, cached, None)
    return changed
