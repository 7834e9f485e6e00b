"""Everything that jaxgather needs of JAX and cannot get from `jax` or `jax.extend`.

The first part is what any primitive needs. The rest is optional: it is looked up when it is used,
and if JAX drops a piece, only that feature or some speed is lost, and a test of it fails.
"""

import contextlib
import copy
import dataclasses
import enum
import functools
import importlib
import inspect
import json
import logging
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeGuard, cast

import jax
import jaxlib.version
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.extend import core
from jax.extend.core import Jaxpr, Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.interpreters.ad import UndefinedPrimal, Zero, instantiate_zeros

__all__ = ["ClosedJaxpr", "ShapedArray", "Tracer", "UndefinedPrimal", "Zero", "instantiate_zeros"]

# The parameters of an equation. Each primitive has its own.
Params = Mapping[str, Any]


# --- Defining a primitive ---


class MappedAxis(Protocol):
    """What a batching rule is told about its `vmap`."""

    size: int
    explicit_mesh_axis: tuple[str, ...] | None


class Total:
    """The gradient that JAX has summed so far for one value, in an array or in a ref."""

    def __init__(self, accumulator: Any) -> None:
        self._held = accumulator

    @property
    def ref(self) -> jax.Ref | None:
        return self._held.inst().ref if hasattr(self._held, "ref") else None

    @property
    def array(self) -> jax.Array | None:
        """If there is no ref. None stands for zeros."""
        return None if isinstance(self._held.val, Zero) else self._held.val

    def write(self, array: jax.Array, history: object) -> None:
        self._held.val, self._held.jaxgather_written = array, (array, history)

    def replace(self, array: jax.Array) -> None:
        if self.ref is None:
            self._held.val = array
        else:
            self.ref[...] = array

    @property
    def history(self) -> Any:
        """What the last `write` was given, unless something else has been added since."""
        value, history = getattr(self._held, "jaxgather_written", (None, None))
        return history if value is not None and value is self._held.val else None


def set_derivative_rules(
    primitive: Primitive,
    jvp: Callable[..., object],
    transpose: Callable[..., Sequence[object]],
) -> None:
    """`transpose(cotangent, args, totals, **params)` returns a cotangent for each argument.

    If it is given a `Total` for one, it may add into that and return None.
    """
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = lambda cotangent, *args, **params: transpose(
        cotangent, args, [None] * len(args), **params
    )
    rules, any_kind, *summing = (
        _optional("jax._src.interpreters.ad", name)
        for name in ("fancy_transposes", "GradAccum", "ValAccum", "RefAccum")
    )

    def accumulate(cotangent: object, *args: Any, **params: object) -> None:
        plain = [UndefinedPrimal(x.aval) if isinstance(x, any_kind) else x for x in args]
        totals = [Total(x) if type(x) in summing else None for x in args]
        for x, term in zip(args, transpose(cotangent, plain, totals, **params), strict=True):
            if term is not None:
                x.accum(term)

    if rules is not None and any_kind is not None:
        rules[primitive] = accumulate


def set_batching_rule(primitive: Primitive, rule: Callable[..., object]) -> None:
    """`rule(mapped axis, args, dims, **params)` returns the result and its mapped dimension."""
    batching.fancy_primitive_batchers[primitive] = rule


def set_pruning_rules(
    call: Primitive,
    restricted: Callable[[core.JaxprEqn, Sequence[bool]], tuple[list[bool], core.JaxprEqn | None]],
) -> None:
    """Lets JAX drop some results of a call, or compute them sooner than the others.

    `restricted(eqn, kept)` gives the inputs that those results need, and an equation for them.
    """

    def split_by_tracing(trace: Any, *args: Any, **params: Any) -> list[Any]:
        body = params["jaxpr"]
        are_late = results_depending_on(body, [not x.is_known() for x in args])
        if all(are_late) or all(x.is_known() for x in args):
            return trace.default_process_primitive(call, args, params)
        parts = []
        for kept in ([not flag for flag in are_late], are_late):
            part, used = with_only_results(body, kept)
            own = [x for x, flag in zip(args, used, strict=True) if flag]
            made = any(kept) and trace.default_process_primitive(
                call, own, params | {"jaxpr": part}
            )
            parts.append(iter(made or ()))
        return [next(parts[flag]) for flag in are_late]

    def split_for_remat(
        _: object, unknown: Sequence[bool], are_there: Sequence[bool], eqn: core.JaxprEqn
    ) -> Any:
        are_late = results_depending_on(eqn.params["jaxpr"], unknown)
        saved = [x for x, flag in zip(eqn.invars, are_there, strict=True) if not flag]
        early = restricted(eqn, [not flag for flag in are_late])[1]
        return early, eqn, are_late, [True] * len(are_late), saved

    # From JAX 0.12, another argument comes between the two.
    partial_eval.dce_rules[call] = lambda kept, *rest: restricted(rest[-1], kept)
    partial_eval.custom_partial_eval_rules[call] = split_by_tracing
    partial_eval.partial_eval_jaxpr_custom_rules[call] = split_for_remat


def with_only_results(body: Jaxpr, kept: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """And with only the inputs that they need, which are flagged."""
    return partial_eval.dce_jaxpr(body, list(kept))


def dependents(body: Jaxpr, flags: Sequence[bool]) -> set[core.Var]:
    """The variables that depend on the inputs that are flagged."""
    found = {var for var, flag in zip(body.invars, flags, strict=True) if flag}
    for eqn in body.eqns:
        if any(isinstance(atom, core.Var) and atom in found for atom in eqn.invars):
            found.update(eqn.outvars)
    return found


def results_depending_on(body: Jaxpr, flags: Sequence[bool]) -> list[bool]:
    found = dependents(body, flags)
    return [isinstance(atom, core.Var) and atom in found for atom in body.outvars]


def is_pure_and_plain(eqn: core.JaxprEqn) -> bool:
    """Whether it has no effect but to name a mesh's axis, and nothing that `hijax` must expand."""
    is_high = eqn.primitive.is_high(*(atom.aval for atom in eqn.invars), **eqn.params)
    return not is_high and all(type(x).__name__ == "NamedAxisEffect" for x in eqn.effects)


def vmap_like(
    axis: Any, fn: Callable[..., Any], in_axes: Sequence[int | None]
) -> Callable[..., Any]:
    """The `vmap` that a batching rule was called for."""
    return jax.vmap(
        fn, in_axes, axis_name=axis.name, axis_size=axis.size, spmd_axis_name=axis.spmd_name
    )


def is_mapped_here(value: object) -> bool:
    """Whether it differs between the members of the innermost `vmap`."""
    is_own = isinstance(value, Tracer) and is_of_current_trace(value)
    return is_own and getattr(value, "batch_dim", None) is not None


def set_checkify_rule(primitive: Primitive, checks: Callable[..., object]) -> None:
    """For the primitive, `checkify` reports what it finds in `checks(result, *args, **params)`."""
    rules, check, error_type = (
        _optional("jax._src.checkify", name) for name in ("error_checks", "checkify_jaxpr", "Error")
    )

    def rule(*given: object, **params: object) -> tuple[object, object]:
        context = [] if isinstance(given[0], error_type) else [given[0]]  # new in JAX 0.11
        error, enabled, *args = given[len(context) :]
        result = primitive.bind(*args, **params)
        # The `jit` keeps the checks' constants to itself. JAX's rule for `remat` fails on any.
        program = jax.make_jaxpr(
            lambda: jax.jit(functools.partial(checks, **params))(result, *args)
        )()
        return check(*context, program, enabled, error)[0], result

    if rules is not None:
        rules[primitive] = rule


def mapped_axis_first(array: jax.Array, dim: int | None, axis: MappedAxis) -> jax.Array:
    """Moves the mapped dimension to the front, or broadcasts along a new one."""
    return batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis)


def compile_when_eager(primitive: Primitive) -> None:
    """Makes the primitive, when bound outside `jit`, run as a program of its own."""

    @functools.cache
    def program(params: tuple[tuple[str, Hashable], ...]) -> Callable[..., jax.Array]:
        return jax.jit(functools.partial(primitive.bind, **dict(params)))

    def run(*args: jax.Array, **params: Hashable) -> jax.Array:
        with jax.disable_jit(False):
            return program(tuple(params.items()))(*args)

    own = _optional("jax.interpreters.xla", "apply_primitive")
    primitive.def_impl(run if own is None else functools.partial(own, primitive))


@dataclasses.dataclass(frozen=True)
class Equation:
    """An equation that is being lowered, and the program around it."""

    context: mlir.LoweringRuleContext

    @property
    def inputs(self) -> list[ShapedArray]:
        return cast(list[ShapedArray], list(self.context.avals_in))

    @property
    def plain_inputs(self) -> list[ShapedArray]:
        """Without weak types and a `shard_map`'s varying axes, which matter only to tracing."""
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
        """It lasts while this program is lowered."""
        return getattr(self.context.module_context, "cached_primitive_lowerings", {})

    @property
    def manual_axes(self) -> tuple[str, ...]:
        """The mesh axes of the enclosing `shard_map`s."""
        axes = getattr(self.context.module_context.axis_context, "manual_axes", ())
        return tuple(sorted(axes, key=str))

    @property
    def device_count(self) -> int:
        """How many devices share the values here, so not counting manual axes."""
        devices: Any = self.context.module_context.axis_context
        if not hasattr(devices, "mesh"):
            return devices.num_devices
        sizes = devices.mesh.shape.items()
        return math.prod(size for name, size in sizes if name not in self.manual_axes)

    @property
    def device_groups(self) -> np.ndarray:
        """The numbers of all the program's devices, with a row for those that share the values."""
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
    """`rule(equation, *values, **params)` is called for each equation, where it stands.

    JAX would otherwise lower equal equations once, apart from the program, and a rule could not
    see what made its inputs.
    """

    def lower(context: mlir.LoweringRuleContext, *values: ir.Value, **params: object) -> object:
        return rule(Equation(context), *values, **params)

    register: Any = mlir.register_lowering
    is_offered = "cacheable" in inspect.signature(register).parameters
    register(primitive, lower, **({"cacheable": False} if is_offered else {}))


def _optional(module: str, name: str) -> Any:
    """Something that JAX may lack, or None."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


# --- Tracing ---

if TYPE_CHECKING:
    from jax.extend.core import ClosedJaxpr
else:
    # Newer versions have one class for both, and this name only as an alias.
    ClosedJaxpr = _optional("jax.extend.core", "ClosedJaxpr") or Jaxpr

# From JAX 0.11, `jit(inline=True)` waits until lowering, where a function cannot see its caller.
INLINE_WHILE_TRACING: bool = getattr(_optional("jax", "Inline"), "JAX_EARLY", True)


def without_constants(program: ClosedJaxpr) -> ClosedJaxpr:
    """The same program, which takes its constants as its first arguments."""
    body: Any = program if isinstance(program, Jaxpr) else program.jaxpr
    if body is program:
        return cast(Any, body).with_consts(())
    inputs, unnamed = [*body.constvars, *body.invars], body.debug_info._replace(arg_names=None)
    return ClosedJaxpr(body.replace(constvars=[], invars=inputs, debug_info=unnamed), ())


def key_array_raising(refuse: Callable[..., object]) -> Callable[[Any], object]:
    """A function that gives a concrete array of PRNG keys `refuse` for the methods that it lacks.

    JAX's own error for those says only that the method is abstract.
    """
    homes = (
        _optional(module, "PRNGKeyArray") for module in ("jax._src.random.prng", "jax._src.prng")
    )
    base: Any = next(filter(None, homes), None)
    tables = [
        _optional("jax._src.core", "pytype_aval_mappings"),
        _optional("jax._src.interpreters.pxla", "shard_arg_handlers"),
        _optional("jax._src.interpreters.mlir", "_constant_handlers"),
    ]
    accept = _optional("jax._src.dtypes", "register_canonicalize_value_handler")
    dispatched = _optional("jax._src.tree_util", "dispatch_registry")
    if None in (base, accept, dispatched) or not all(base in (table or ()) for table in tables):
        return lambda keys: keys
    lacking = ("astype", "sum", "mean", "max", "min", "std", "var", "clip", "conj", "dot", "round")
    members = dict.fromkeys((*lacking, "any", "all", "prod", "tolist", "__array__"), refuse)
    raising = type(
        "Indices", (base,), {**members, "real": property(refuse), "imag": property(refuse)}
    )
    for table in tables:
        table[raising] = table[base]
    accept(raising, None)
    dispatched.register_node(
        raising,
        lambda keys: ((keys._base_array,), keys._impl),
        lambda impl, data: base(impl, *data),
    )
    return lambda keys: raising(keys._impl, keys._base_array) if type(keys) is base else keys


def is_of_current_trace(tracer: Tracer) -> bool:
    return tracer._trace is core.find_top_trace(())


def are_of_one_trace(a: jax.Array, b: jax.Array) -> bool:
    """Also if both are concrete."""
    return getattr(a, "_trace", None) is getattr(b, "_trace", None)


def _open_traces(kind: str) -> Iterator[Any]:
    trace = core.find_top_trace(())
    while trace is not None:
        if type(trace).__name__ == kind:
            yield trace
        trace = getattr(trace, "parent_trace", None)


def is_being_compiled() -> bool:
    """Whether operations are being staged, by `jit` or the like, and not run one by one."""
    return any(True for _ in _open_traces("DynamicJaxprTrace"))


def is_being_mapped() -> bool:
    """Whether a `vmap` will batch the operations that are bound now."""
    return any(True for _ in _open_traces("BatchTrace"))


def mapped_size() -> int:
    """How many times larger those `vmap`s will make them, as far as that is known."""
    sizes = (trace.axis_data.size for trace in _open_traces("BatchTrace"))
    return math.prod(size for size in sizes if isinstance(size, int) and size)


def is_eager() -> bool:
    """Whether no transformation at all is active."""
    return type(core.find_top_trace(())).__name__ == "EvalTrace"


def tracking_varying_axes(tracks: bool) -> contextlib.AbstractContextManager[None]:
    """If it `tracks`, operations are traced as in a `shard_map` with `check_vma`."""
    setting = _optional("jax._src.config", "_check_vma")
    return setting(True) if tracks and setting is not None else contextlib.nullcontext()


def jitted_like(
    jitted: object, wrap: Callable[[Callable[..., object]], Callable[..., object]]
) -> Callable[..., Any] | None:
    """For `jax.jit(f, **options)`, `jax.jit(wrap(f), **options)`. For anything else, None."""
    make = _optional("jax._src.pjit", "_cpp_pjit")
    options = getattr(jitted, "_jit_info", None)
    if make is None or options is None or type(jitted).__name__ != "PjitFunction":
        return None
    return make(wrap(cast(Any, jitted)._fun), options)


class DynamicSlice(Protocol):
    """What `jax.ds` returns."""

    start: int | jax.Array
    size: int | jax.Array
    stride: int


def is_dynamic_slice(item: object) -> TypeGuard[DynamicSlice]:
    return hasattr(jax, "ds") and isinstance(item, type(jax.ds(0, 1)))


@functools.cache
def reads_static_ds_as_slice() -> bool:
    """Whether `x[jax.ds(1, 2)]` means `x[1:3]`, and so is cut short where `x` ends."""
    pair = jax.ShapeDtypeStruct((2,), np.int32)
    return jax.eval_shape(lambda x: x[jax.ds(1, 2)], pair).shape == (1,)


# --- The insides of JAX's constructs ---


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


# The constructs in which our primitives can run, by the name of their primitive, and the parameters
# that hold their programs.
CONSTRUCTS: dict[str, dict[str, Holder]] = {
    "jit": {"jaxpr": Holder.JAXPR},
    "call": {"call_jaxpr": Holder.JAXPR},
    "closed_call": {"call_jaxpr": Holder.JAXPR},
    "eval_jaxpr": {"call_jaxpr": Holder.JAXPR, "jaxpr": Holder.JAXPR},
    "scan": {"jaxpr": Holder.JAXPR},
    "while": {"cond_jaxpr": Holder.JAXPR, "body_jaxpr": Holder.JAXPR},
    "cond": {"branches": Holder.JAXPRS},
    "remat2": {"jaxpr": Holder.JAXPR},
    "shard_map": {"jaxpr": Holder.JAXPR},
    "custom_jvp_call": {"call_jaxpr": Holder.JAXPR, "jvp_jaxpr_fun": Holder.JAXPR_THUNK},
    "custom_vjp_call": {
        "call_jaxpr": Holder.JAXPR,
        "fwd_jaxpr_thunk": Holder.JAXPR_THUNK,
        "bwd": Holder.BACKWARD_RULE,
    },
    "remat_opt": {"fwd_jaxpr": Holder.JAXPR},
    "custom_vmap_call": {"call": Holder.JAXPR},
    "linear_call": {"callee": Holder.JAXPR},
    "call_hi_primitive": {"_prim": Holder.HIJAX},
    "custom_linear_solve": {"jaxprs": Holder.JAXPRS},
    "linear_solve": {"static": Holder.JAXPRS},  # Lineax's, whose operators hold their programs
}


def programs_held(eqn: core.JaxprEqn) -> dict[str, Holder]:
    """The parameters that may be entered. Equinox wraps a primitive of its own kind to map it."""
    name, params = eqn.primitive.name, eqn.params
    while name == "vprim" and "prim" in params:
        name, params = params["prim"].name, dict(params["params"])
    is_mapped_solve = name == "linear_solve" and params is not eqn.params
    return {"params": Holder.JAXPRS} if is_mapped_solve else CONSTRUCTS.get(eqn.primitive.name, {})


# The primitives of `jax.experimental.sparse` that JAX lowers to gathers and scatters.
EXPANSIONS = {
    *("bcoo_dot_general", "bcoo_dot_general_sampled", "bcoo_extract", "bcsr_dot_general"),
    *("coo_matvec", "coo_matmat", "csr_matvec", "csr_matmat"),
}


def expansion_of(name: str) -> Callable[..., jax.Array] | None:
    """JAX's own function for one of `EXPANSIONS`. It takes the equation's parameters."""
    return _optional(f"jax.experimental.sparse.{name.partition('_')[0]}", f"_{name}_impl")


def uses_cusparse(name: str) -> bool:
    """Whether JAX may give one of `EXPANSIONS` to a library on GPUs."""
    if name.endswith("dot_general"):
        return bool(getattr(jax.config, "jax_bcoo_cusparse_lowering", True))
    return not name.startswith("bc")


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
    """`fn` in the wrapper in which an equation holds a derivative rule, or else `original`."""
    wrap = _optional("jax.extend.linear_util", "wrap_init")
    return original if wrap is None else wrap(fn, debug_info=original.debug_info)


def takes_accumulators(backward: object) -> bool:
    """Whether the `bwd` parameter of a `custom_vjp` adds into its caller's gradients in place."""
    return hasattr(getattr(backward, "f", None), "call_with_accums")


@dataclasses.dataclass(frozen=True)
class Hijax:
    """The object that an equation holds in place of parameters, under JAX's upgrade flags."""

    held: object

    @property
    def name(self) -> str:
        """Empty unless it is one of JAX's own."""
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


# --- Lowering ---

# Before 0.12.1, XLA merges a dynamic slice of a dynamic slice and forgets to clamp their starts.
MERGES_SLICES_WRONGLY = jaxlib.version.__version_info__ < (0, 12, 1)

# Before 0.11.2, XLA:CPU converts a whole table of bfloat16 to scatter into it.
WIDENS_BFLOAT16 = jaxlib.version.__version_info__ < (0, 11, 2)

# Before 0.12.1, XLA:CPU drops optimization barriers before it decides what to update in place.
FORGETS_BARRIERS = jaxlib.version.__version_info__ < (0, 12, 1)


def is_offloaded() -> bool:
    """Whether the equation being lowered is inside `compute_on("device_host")` or the like."""
    setting = _optional("jax._src.config", "compute_on_context_manager")
    return setting is not None and setting.value in ("device_host", "tpu_sparsecore")


def jax_partitions() -> bool:
    """Whether JAX itself splits programs over Explicit axes, in place of XLA's partitioner."""
    return bool(getattr(jax.config, "jax_partitioning", False))


def set_partitioning_rule(primitive: Primitive, split: Callable[..., jax.Array]) -> None:
    """Lets `primitive` run under `jax_partitioning`, which needs a rule for each primitive.

    JAX 0.12.1 then calls its lowering rule, which must split the work itself. Later versions first
    replace it by `split(result type, *args, **params)`, which may use `reshard` and `shard_map`.
    """
    at_lowering = _optional("jax._src.interpreters.mlir", "shard_map_collective_rules")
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

    before_lowering = _optional("jax._src.core", "decompose_partition_rules")
    partition = _optional("jax._src.interpreters.mlir", "partition_fun")
    if before_lowering is not None and partition is not None:
        before_lowering[primitive] = decompose


def from_first_process(value: np.ndarray | np.generic) -> np.ndarray:
    """Every process must call this, with a value of the same shape."""
    if jax.process_count() == 1:
        return np.asarray(value)
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.broadcast_one_to_all(value), value.dtype)


def in_any_process(holds: bool) -> bool:
    """Every process must call this."""
    if jax.process_count() == 1:
        return holds
    from jax.experimental import multihost_utils

    return bool(multihost_utils.process_allgather(np.bool_(holds)).any())


def first_of_any_process(key: str, text: str) -> str:
    """The first `text` that any process gave for `key`. It waits for no other process."""
    client = getattr(_optional("jax._src.distributed", "global_state"), "client", None)
    if client is None:
        return text
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # the key is taken
        client.key_value_set(key, text)
    return client.blocking_key_value_get(key, 60_000)


# --- XLA's partitioner ---

# A *tiling* says how XLA has split an array. It holds device numbers, and has an axis for each of
# the array's, and a last one for the devices that hold copies of one tile.
Tiling = np.ndarray


class ShardProgram(NamedTuple):
    """What each device runs in place of a custom call, and how it needs the arrays to be split."""

    lowered: jax.stages.Lowered
    arguments: Sequence[Tiling]
    result: Tiling


# Takes a call's key, and the tilings of its arguments and of its result.
Partitioner = Callable[[str, Sequence[Tiling], Tiling], ShardProgram | None]

_SPLIT_TARGET = "jaxgather_split"


def uses_shardy() -> bool:
    return bool(getattr(jax.config, "jax_use_shardy_partitioner", True))


def register_partitioner(partitioner: Partitioner) -> bool:
    """Has XLA ask it about each call of `emit_split_call`. False if this JAX has no such hook."""
    register = _optional("jaxlib.xla_client", "register_custom_call_partitioner")
    for_plugins = _optional("jax._src.xla_bridge", "register_plugin_callbacks")
    if register is None or for_plugins is None:
        return False
    hooks = functools.partial(
        register,
        name=_SPLIT_TARGET,
        partition=functools.partial(_partition, partitioner),
        # Only GSPMD asks these two, as it may for a program that holds an old export.
        prop_user_sharding=lambda sharding, *_: sharding,
        infer_sharding_from_operands=lambda _, shardings, *__: shardings[-1],
    )
    try:
        hooks()
    except TypeError:
        return False
    for_plugins(hooks)
    return True


def emit_split_call(key: str, devices: int, values: Sequence[ir.Value]) -> Sequence[ir.Value]:
    """A call that is its last argument, unless the partitioner gives a program for it.

    Shardings spread only between that argument and the result, just as if there were no call.
    """
    types = [ir.RankedTensorType(value.type) for value in values]
    sizes = [size for each in types for size in each.shape]
    names = [chr(ord("i") + n) if n < 18 else f"z_{n - 17}" for n in range(len(sizes))]
    unused = iter(names)
    axes = [f"[{', '.join(next(unused) for _ in each.shape)}]" for each in types]
    factors = ", ".join(f"{name}={size}" for name, size in zip(names, sizes, strict=True))
    rule = f"#sdy.op_sharding_rule<({', '.join(axes)})->({axes[-1]}) {{{factors}}}, custom>"
    config = {"key": key, "devices": devices, "types": [str(t.element_type) for t in types]}
    attributes = {
        "call_target_name": ir.StringAttr.get(_SPLIT_TARGET),
        "backend_config": ir.StringAttr.get(json.dumps(config)),
        "api_version": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 2),
        "sdy.sharding_rule": ir.Attribute.parse(rule),
    }
    call = ir.Operation.create("stablehlo.custom_call", types[-1:], list(values), attributes)
    return list(call.results)


def _partition(
    partitioner: Partitioner, shapes: Any, shardings: Any, _: object, result: Any, text: bytes
) -> tuple[bytes, list[object], object]:
    """XLA aborts on a program of the wrong type, so any failure leaves the call to XLA."""
    config = json.loads(text)

    def tile_types(splits: Sequence[Any]) -> list[str]:
        tiles = (
            split.tile(shape).dimensions() for split, shape in zip(splits, shapes, strict=True)
        )
        pairs = zip(tiles, config["types"], strict=True)
        return [f"tensor<{'x'.join([*map(str, tile), name])}>" for tile, name in pairs]

    try:
        ranks = [len(shape.dimensions()) for shape in shapes]
        tilings = [_tiling(*pair, config["devices"]) for pair in zip(shardings, ranks, strict=True)]
        program = partitioner(config["key"], tilings, _tiling(result, ranks[-1], config["devices"]))
        if program is not None:
            wanted, made = list(map(_sharding, program.arguments)), _sharding(program.result)
            module: Any = program.lowered.compiler_ir()
            found = cast(Any, ir.SymbolTable(module.operation)["main"]).type
            expected = [*tile_types(wanted), tile_types([*wanted[:-1], made])[-1]]
            if list(map(str, [*found.inputs, *found.results])) != expected:
                raise TypeError(f"a shard's program has the type {found}, and not {expected}")
            return mlir.module_to_bytecode(module), wanted, made
    except Exception:
        # A warning could be set to raise.
        logging.getLogger("jaxgather").exception("Could not split a call, so XLA will run it.")
    kept = [*shardings[:-1], result]
    types = tile_types(kept)
    arguments = ", ".join(f"%arg{n}: {each}" for n, each in enumerate(types))
    body = f"return %arg{len(types) - 1} : {types[-1]}"
    return f"func.func @main({arguments}) -> {types[-1]} {{ {body} }}".encode(), kept, result


def _tiling(sharding: Any, rank: int, devices: int) -> Tiling:
    if sharding.is_replicated():
        return np.arange(devices).reshape(*[1] * rank, devices)
    tiles = sharding.tile_assignment_dimensions()[:rank]
    return np.reshape(sharding.tile_assignment_devices(), (*tiles, devices // math.prod(tiles)))


def _sharding(tiling: Tiling) -> object:
    client = importlib.import_module("jaxlib.xla_client")
    copies = tiling.shape[-1]
    if copies == tiling.size:
        return client.HloSharding.replicate()
    proto = client.OpSharding()
    proto.type, proto.replicate_on_last_tile_dim = client.OpSharding.Type.OTHER, copies > 1
    proto.tile_assignment_dimensions = tiling.shape if copies > 1 else tiling.shape[:-1]
    proto.tile_assignment_devices = tiling.ravel().tolist()
    return client.HloSharding.from_proto(proto)


# --- Custom calls ---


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


def allow_in_exports(targets: Iterable[str]) -> None:
    """Tells `jax.export` that later releases will still run these custom calls.

    Users would otherwise have to name each target, and their lists would break at each new one.
    """
    stable = _optional("jax._src.export._export", "_CUSTOM_CALL_TARGETS_GUARANTEED_STABLE")
    if isinstance(stable, set):
        stable.update(targets)
