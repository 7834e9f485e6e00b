"""Gives a primitive its rules for derivatives, `vmap`, dead code, `checkify` and eager calls."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import jax
from jax.extend import core
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, batching, partial_eval
from jax.interpreters.ad import UndefinedPrimal, Zero

from jaxgather._compat.optional import optional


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
        """The gradient so far, or None for zeros. Valid only if there is no ref."""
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
        """The `history` of the last `write`, or None if something else has been added since."""
        value, history = getattr(self._held, "jaxgather_written", (None, None))
        return history if value is not None and value is self._held.val else None


def set_derivative_rules(
    primitive: Primitive,
    jvp: Callable[..., object],
    transpose: Callable[..., Sequence[object]],
) -> None:
    """`transpose(cotangent, args, totals, **params)` returns a cotangent for each argument.

    Where `totals` has a `Total` for an argument, it may add into that and return None instead.
    """
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = lambda cotangent, *args, **params: transpose(
        cotangent, args, [None] * len(args), **params
    )
    rules, any_kind, *summing = (
        optional("jax._src.interpreters.ad", name)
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
        _: object, unknown: Sequence[bool], are_instantiated: Sequence[bool], eqn: core.JaxprEqn
    ) -> Any:
        are_late = results_depending_on(eqn.params["jaxpr"], unknown)
        saved = [x for x, flag in zip(eqn.invars, are_instantiated, strict=True) if not flag]
        early = restricted(eqn, [not flag for flag in are_late])[1]
        return early, eqn, are_late, [True] * len(are_late), saved

    # From JAX 0.12, the rule gets another argument between `kept` and the equation.
    partial_eval.dce_rules[call] = lambda kept, *rest: restricted(rest[-1], kept)
    partial_eval.custom_partial_eval_rules[call] = split_by_tracing
    partial_eval.partial_eval_jaxpr_custom_rules[call] = split_for_remat


def with_only_results(body: Jaxpr, kept: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """`body` pruned to the `kept` results, and for each input whether it is still needed."""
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


def vmap_like(
    axis: Any, fn: Callable[..., Any], in_axes: Sequence[int | None], out_axes: object
) -> Callable[..., Any]:
    """Maps `fn` with the same axis as the `vmap` that a batching rule was called for."""
    return jax.vmap(
        fn,
        in_axes,
        out_axes,
        axis_name=axis.name,
        axis_size=axis.size,
        spmd_axis_name=axis.spmd_name,
    )


def set_checkify_rule(primitive: Primitive, checks: Callable[..., object]) -> None:
    """Has `checkify` report the errors of `checks(result, *args, **params)` for `primitive`."""
    rules, check, error_type = (
        optional("jax._src.checkify", name) for name in ("error_checks", "checkify_jaxpr", "Error")
    )

    def rule(*given: object, **params: object) -> tuple[object, object]:
        context = [] if isinstance(given[0], error_type) else [given[0]]  # new in JAX 0.11
        error, enabled, *args = given[len(context) :]
        result = primitive.bind(*args, **params)
        # The `jit` hides the checks' constants, on which checkify's rule for `remat` would fail.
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

    own = optional("jax.interpreters.xla", "apply_primitive")
    primitive.def_impl(run if own is None else functools.partial(own, primitive))
