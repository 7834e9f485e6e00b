"""Where JAX's control flow, custom derivatives and sparse primitives keep their programs."""

import contextlib
import copy
import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
from jax.extend import core

from jaxgather._compat import ops
from jaxgather._compat.optional import optional

# The parameters of an equation. Each primitive has its own.
Params = Mapping[str, Any]


def is_pure(eqn: core.JaxprEqn) -> bool:
    """Whether it has no effect but to name a mesh's axis."""
    return all(type(x).__name__ == "NamedAxisEffect" for x in eqn.effects)


def is_pure_and_plain(eqn: core.JaxprEqn) -> bool:
    """Whether it is pure, and has nothing that `hijax` must expand."""
    is_high = eqn.primitive.is_high(*(atom.aval for atom in eqn.invars), **eqn.params)
    return not is_high and is_pure(eqn)


class Holder(enum.Enum):
    """How a parameter of an equation holds an inner program."""

    JAXPR = enum.auto()
    JAXPRS = enum.auto()  # anywhere in nested tuples
    TRACED = enum.auto()  # a `jax.stages.Traced`
    RULE = enum.auto()  # a Python function
    RULES = enum.auto()
    BACKWARD_RULE = enum.auto()  # a `Wrapped` function
    JAXPR_THUNK = enum.auto()  # a `Wrapped` function whose first result is a jaxpr
    HIJAX = enum.auto()


# The constructs in which our primitives can run, and the parameters that hold their programs.
CONSTRUCTS: dict[core.Primitive, dict[str, Holder]] = {
    ops.jit: {"jaxpr": Holder.JAXPR},
    ops.call: {"call_jaxpr": Holder.JAXPR},
    ops.closed_call: {"call_jaxpr": Holder.JAXPR},
    ops.eval_jaxpr: {"call_jaxpr": Holder.JAXPR, "jaxpr": Holder.JAXPR},
    ops.scan: {"jaxpr": Holder.JAXPR},
    ops.while_: {"cond_jaxpr": Holder.JAXPR, "body_jaxpr": Holder.JAXPR},
    ops.cond: {"branches": Holder.JAXPRS},
    ops.remat2: {"jaxpr": Holder.JAXPR},
    ops.shard_map: {"jaxpr": Holder.JAXPR},
    ops.custom_jvp_call: {"call_jaxpr": Holder.JAXPR, "jvp_jaxpr_fun": Holder.JAXPR_THUNK},
    ops.custom_vjp_call: {
        "call_jaxpr": Holder.JAXPR,
        "fwd_jaxpr_thunk": Holder.JAXPR_THUNK,
        "bwd": Holder.BACKWARD_RULE,
    },
    ops.remat_opt: {"fwd_jaxpr": Holder.JAXPR},
    ops.custom_vmap_call: {"call": Holder.JAXPR},
    ops.linear_call: {"callee": Holder.JAXPR},
    ops.call_hi_primitive: {"_prim": Holder.HIJAX},
    ops.custom_linear_solve: {"jaxprs": Holder.JAXPRS},
}


def programs_held(eqn: core.JaxprEqn) -> dict[str, Holder]:
    """The parameters of `eqn` that hold inner programs in which our primitives can run.

    Lineax's solve holds them in its operator. Under `vmap`, Equinox wraps it in a `vprim`.
    """
    op, params = eqn.primitive, eqn.params
    while ops.is_defined_in("equinox.internal._primitive", op) and "prim" in params:
        op, params = params["prim"], dict(params["params"])
    if ops.is_defined_in("lineax._solve", op):
        return {"static" if op is eqn.primitive else "params": Holder.JAXPRS}
    return CONSTRUCTS.get(eqn.primitive, {})


def is_pallas_call(op: core.Primitive) -> bool:
    return ops.is_defined_in("jax._src.pallas.pallas_call", op)


# The primitives of `jax.experimental.sparse` that JAX lowers to gathers and scatters.
EXPANSIONS = {
    *("bcoo_dot_general", "bcoo_dot_general_sampled", "bcoo_extract", "bcsr_dot_general"),
    *("coo_matvec", "coo_matmat", "csr_matvec", "csr_matmat"),
}


def _sparse_module(op: core.Primitive) -> str:
    return f"jax.experimental.sparse.{op.name.partition('_')[0]}"


def is_sparse_operation(op: core.Primitive) -> bool:
    return ops.is_defined_in(_sparse_module(op), op)


def can_expand(op: core.Primitive) -> bool:
    return op.name in EXPANSIONS and is_sparse_operation(op)


def is_bcsr_product(op: core.Primitive) -> bool:
    return op.name == "bcsr_dot_general" and is_sparse_operation(op)


def expansion_of(op: core.Primitive) -> Callable[..., jax.Array] | None:
    """JAX's own function for one of `EXPANSIONS`. It takes the equation's parameters."""
    return optional(_sparse_module(op), f"_{op.name}_impl") if can_expand(op) else None


def index_function_of(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
    """JAX's own function for a `searchsorted` or a `nonzero`, each one equation from 0.12 on."""
    if eqn.primitive is not ops.call_hi_primitive:
        return None
    held = eqn.params["_prim"]
    return held.expand if Hijax(held).name in ("SearchSorted", "Nonzero") else None


def uses_cusparse(op: core.Primitive) -> bool:
    """Whether JAX may give one of `EXPANSIONS` to a library on GPUs."""
    if op.name.endswith("dot_general"):
        return bool(getattr(jax.config, "jax_bcoo_cusparse_lowering", True))
    return not op.name.startswith("bc")


# What the same constructs become under jax_scan3, jax_remat3, jax_custom_jvp3 and jax_custom_vjp3.
HIJAX_CONSTRUCTS: dict[str, dict[str, Holder]] = {
    "Scan3": {"jaxpr": Holder.JAXPR},
    "RematTraced": {"jaxpr": Holder.JAXPR},
    "CustomJVPTraced": {"traced": Holder.TRACED, "jvp_rule": Holder.RULE, "jvp_fun": Holder.RULE},
    "CustomVJPTraced": {
        "traced": Holder.TRACED,
        "fwd": Holder.RULE,
        "bwd": Holder.RULE,
        "remat_rules": Holder.RULES,
    },
    "OptRemat": {"orig": Holder.HIJAX, "traced_fwd": Holder.TRACED},
    "VmapOf": {"prim": Holder.HIJAX},
}


class Wrapped(Protocol):
    """A Python function, as an equation holds it."""

    debug_info: object

    def call_wrapped(self, *args: object) -> Any: ...


def wrapped_like(original: Wrapped, fn: Callable[..., object]) -> Wrapped:
    """Wraps `fn` as equations hold derivative rules. Returns `original` if this JAX cannot."""
    wrap = optional("jax.extend.linear_util", "wrap_init")
    return original if wrap is None else wrap(fn, debug_info=original.debug_info)


def is_jaxs_own_rule(rule: object, depth: int = 8) -> bool:
    """Whether every function behind a derivative rule is JAX's.

    The rule's `debug_info` would not do: for `defjvps` it names JAX's wrapper around the user's.
    """
    parts: list[object] = []
    if isinstance(rule, tuple):
        parts = [*rule]
    elif isinstance(rule, functools.partial):
        parts = [rule.func, *rule.args]
    elif hasattr(rule, "call_wrapped"):
        parts = [getattr(rule, "f", None)]
    elif callable(rule):
        if (getattr(rule, "__module__", None) or "").partition(".")[0] not in ("jax", "jaxlib"):
            return False
        for cell in getattr(rule, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # the cell is empty
                parts.append(cell.cell_contents)
    return not depth or all(is_jaxs_own_rule(part, depth - 1) for part in parts)


def takes_accumulators(backward: object) -> bool:
    """Whether the `bwd` parameter of a `custom_vjp` adds into its caller's gradients in place."""
    return hasattr(getattr(backward, "f", None), "call_with_accums")


@dataclasses.dataclass(frozen=True)
class Hijax:
    """The object that an equation holds in place of parameters, under JAX's upgrade flags."""

    held: object

    @property
    def name(self) -> str:
        """The name of the object's class, or "" if that class is not JAX's own."""
        kind = type(self.held)
        return kind.__name__ if kind.__module__.startswith("jax.") else ""

    @property
    def params(self) -> Params:
        return getattr(self.held, "params", {})

    def with_params(self, params: Params) -> object:
        changed = copy.copy(self.held)
        vars(changed).update(params, params=params)
        return changed


def with_jaxpr(traced: jax.stages.Traced, jaxpr: object) -> jax.stages.Traced:
    """`traced` with another jaxpr of the same type."""
    changed = copy.copy(traced)
    changed._params = {**traced._params, "jaxpr": jaxpr}
    for cached in ("_lojax", "_closure_converted"):
        if hasattr(changed, cached):
            setattr(changed, cached, None)
    return changed


def manual_axes_of(shard_map: Params) -> frozenset[str]:
    """The mesh axes that a `shard_map` with these parameters makes manual."""
    return shard_map["newly_manual_axes"]
