"""Gives a primitive its lowering rule, and shows that rule the program around it."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxgather._compat import ops
from jaxgather._compat.optional import optional


@dataclasses.dataclass(frozen=True)
class Equation:
    """An equation that is being lowered, and the program around it."""

    context: mlir.LoweringRuleContext

    @property
    def inputs(self) -> list[ShapedArray]:
        return cast(list[ShapedArray], list(self.context.avals_in))

    @property
    def plain_inputs(self) -> list[ShapedArray]:
        """The input types without weak types and varying axes, which matter only to tracing."""
        return [ShapedArray(x.shape, x.dtype, sharding=x.sharding) for x in self.inputs]

    @property
    def result(self) -> ShapedArray:
        return self.context.avals_out[0]

    @property
    def platforms(self) -> Sequence[str]:
        return self.context.platforms or self.context.module_context.platforms

    @property
    def is_exported(self) -> bool:
        return self.context.module_context.lowering_parameters.for_export

    @property
    def symbols(self) -> ir.SymbolTable:
        return self.context.module_context.symbol_table

    @property
    def memo(self) -> dict[Hashable, Any]:
        """A cache that lasts while this program is lowered."""
        return getattr(self.context.module_context, "cached_primitive_lowerings", {})

    @property
    def manual_axes(self) -> tuple[str, ...]:
        """The mesh axes of the enclosing `shard_map`s."""
        axes = getattr(self.context.module_context.axis_context, "manual_axes", ())
        return tuple(sorted(axes, key=str))

    @property
    def device_count(self) -> int:
        """How many devices the values here are sharded over, not counting manual axes."""
        devices: Any = self.context.module_context.axis_context
        if not hasattr(devices, "mesh"):
            return devices.num_devices
        sizes = devices.mesh.shape.items()
        return math.prod(size for name, size in sizes if name not in self.manual_axes)

    @property
    def device_groups(self) -> np.ndarray:
        """The program's device numbers, with one row for each shard of the manual axes."""
        devices: Any = self.context.module_context.axis_context
        if not hasattr(devices, "mesh"):
            return np.arange(devices.num_devices)[None]
        names, numbers = devices.mesh.axis_names, np.arange(devices.mesh.size)
        manual_first = sorted(range(len(names)), key=lambda n: names[n] not in self.manual_axes)
        numbers = numbers.reshape(devices.mesh.axis_sizes).transpose(manual_first)
        return numbers.reshape(-1, self.device_count)

    def emit(
        self,
        fn: Callable[..., jax.Array | Sequence[jax.Array]],
        values: Sequence[ir.Value],
        inputs: Sequence[ShapedArray],
    ) -> Sequence[ir.Value]:
        """Lowers `fn` in the equation's place, on `values` of the types `inputs`."""
        context = self.context.replace(avals_in=inputs)
        return mlir.lower_fun(fn, multiple_results=len(context.avals_out) > 1)(context, *values)

    def emit_callback(
        self, fn: Callable[..., object], values: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        """Calls `fn` on the host from every device, where `jax.pure_callback` uses only one."""
        results, _, _ = mlir.emit_python_callback(
            self.context,
            fn,
            None,
            list(values),
            self.inputs,
            [self.result],
            has_side_effect=False,
            returns_token=False,
        )
        return cast(Sequence[ir.Value], results)


def set_lowering_rule(primitive: Primitive, rule: Callable[..., Sequence[ir.Value]]) -> None:
    """Has `rule(equation, *values, **params)` lower each equation inline, with no caching.

    JAX would otherwise lower equal equations once, apart from the program, and a rule could not
    see what made its inputs.
    """

    def lower(context: mlir.LoweringRuleContext, *values: ir.Value, **params: object) -> object:
        return rule(Equation(context), *values, **params)

    register: Any = mlir.register_lowering
    is_offered = "cacheable" in inspect.signature(register).parameters
    register(primitive, lower, **({"cacheable": False} if is_offered else {}))


def _rule_of(primitive: Primitive, platform: str) -> Any:
    by_platform = optional("jax._src.interpreters.mlir", "_platform_specific_lowerings") or {}
    common = optional("jax._src.interpreters.mlir", "_lowerings") or {}
    entry = by_platform.get(platform, {}).get(primitive) or common.get(primitive)
    return getattr(entry, "rule", None)


@functools.lru_cache(1024)
def is_foreign(primitive: Primitive) -> bool:
    """Whether it belongs to a library other than JAX and jaxgather."""
    is_ours = getattr(_rule_of(primitive, "cpu"), "__module__", None) == __name__
    return not (is_ours or ops.is_jaxs(primitive))


def function_behind(primitive: Primitive, platform: str) -> Callable[..., Sequence[Any]] | None:
    """The function that JAX traces in place of `primitive`, if its rule came from `lower_fun`."""
    rule = _rule_of(primitive, platform)
    if getattr(rule, "__code__", None) is not mlir.lower_fun(print).__code__:
        return None
    known = inspect.getclosurevars(rule).nonlocals
    fn, has_several = known["fun"], known["multiple_results"]
    return fn if has_several else lambda *args, **params: [fn(*args, **params)]


def jax_partitions() -> bool:
    """Whether JAX itself splits programs over Explicit axes, in place of XLA's partitioner."""
    return bool(getattr(jax.config, "jax_partitioning", False))


def set_partitioning_rule(primitive: Primitive, split: Callable[..., jax.Array]) -> None:
    """Lets `primitive` run under `jax_partitioning`, which needs a rule for each primitive.

    JAX 0.12.1 then calls its lowering rule, which must split the work itself. Later versions first
    replace it by `split(result type, *args, **params)`, which may use `reshard` and `shard_map`.
    """
    at_lowering = optional("jax._src.interpreters.mlir", "shard_map_collective_rules")
    if at_lowering is not None:
        at_lowering[primitive] = lambda *_, **__: None

    def decompose(
        inputs: Sequence[ShapedArray],
        results: Sequence[ShapedArray],
        *args: jax.Array,
        **params: object,
    ) -> jax.Array:
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return primitive.bind(*args, **params)
        body = functools.partial(split, *results, **params)
        return partition(body, multiple_results=False)(inputs, results, *args)

    before_lowering = optional("jax._src.core", "decompose_partition_rules")
    partition = optional("jax._src.interpreters.mlir", "partition_fun")
    if before_lowering is not None and partition is not None:
        before_lowering[primitive] = decompose
