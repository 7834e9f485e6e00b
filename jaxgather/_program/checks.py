"""Has `checkify` check a program as the user wrote it, and not as we rewrote it.

`checkify` walks a program after it was traced, so a rewrite cannot know that it will. Two
primitives serve it. One holds the original equations, which run only under `checkify`. The other
hides an operation of ours that it would object to.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive, Var

from jaxgather import _compat
from jaxgather._compat import ShapedArray, Zero
from jaxgather._core.primitives import varying_alike
from jaxgather._program.graph import bind_equation, live

# --- The original equations ---

_ORIGINAL = Primitive("jaxgather_original")
_ORIGINAL.multiple_results = True  # there are none, so JAX drops it before lowering


@dataclasses.dataclass(frozen=True, eq=False)
class _Original:
    run: Callable[..., None]

    def __repr__(self) -> str:
        return "for checkify"


def is_original(eqn: JaxprEqn) -> bool:
    return eqn.primitive is _ORIGINAL


def with_originals(rewritten: Sequence[JaxprEqn], original: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """`rewritten`, whose checks are now preceded by those of `original`.

    An equation with an effect must run only once. Both lists have the same ones, so the originals
    go between them.
    """
    stretches, eqns = _stretches(original), []
    eqns += next(stretches)
    for eqn in rewritten:
        eqns += [eqn, *next(stretches)] if eqn.effects else [eqn]
    return eqns


def _stretches(original: Sequence[JaxprEqn]) -> Iterator[list[JaxprEqn]]:
    """An equation, or none, for what comes before the first effect and after each."""
    ends = [n for n, eqn in enumerate(original) if eqn.effects]
    for last_effect, end in itertools.pairwise([-1, *ends, len(original)]):
        own = original[last_effect + 1 : end]
        earlier = [eqn for eqn in original[: last_effect + 1] if not eqn.effects]
        eqns = [*live(earlier, [atom for eqn in own for atom in eqn.invars]), *own]
        made = {var for eqn in eqns for var in eqn.outvars}
        read = (atom for eqn in eqns for atom in eqn.invars if isinstance(atom, Var))
        inputs = [var for var in dict.fromkeys(read) if var not in made]
        if not own or not all(type(var.aval) is ShapedArray for var in inputs):
            yield []
            continue
        params = {"original": _Original(functools.partial(_run, eqns, inputs))}
        yield [own[0].replace(primitive=_ORIGINAL, invars=[*inputs], outvars=[], params=params)]


def _run(eqns: Sequence[JaxprEqn], inputs: Sequence[Var], *args: jax.Array) -> None:
    values: dict[Var, Any] = dict(zip(inputs, args, strict=True))
    for eqn in eqns:
        operands = [values[atom] if isinstance(atom, Var) else atom.val for atom in eqn.invars]
        values.update(zip(eqn.outvars, bind_equation(eqn, operands), strict=True))


def _batch_original(
    _: _compat.MappedAxis,
    args: Sequence[jax.Array],
    dims: Sequence[int | None],
    original: _Original,
) -> tuple[list[jax.Array], list[None]]:
    if any(dim is not None for dim in dims):
        original = _Original(jax.vmap(original.run, tuple(dims)))
    return _ORIGINAL.bind(*args, original=original), []


_ORIGINAL.def_impl(lambda *_, original: [])
_ORIGINAL.def_abstract_eval(lambda *_, original: [])
_compat.set_lowering_rule(_ORIGINAL, lambda *_, original: [])
_compat.set_batching_rule(_ORIGINAL, _batch_original)
_compat.set_derivative_rules(
    _ORIGINAL,
    lambda primals, _, original: (_ORIGINAL.bind(*primals, original=original), []),
    lambda _, args, __, original: [None] * len(args),
)
_compat.set_checkify_rule(_ORIGINAL, lambda _, *args, original: original.run(*args))

# --- Operations of our own ---

_UNCHECKED = Primitive("jaxgather_unchecked")

Update = Callable[..., jax.Array]


def unchecked(update: Update, *arrays: jax.Array) -> jax.Array:
    """`update(*arrays)`, which has the type of the first, where `checkify` does not look."""
    return _UNCHECKED.bind(*varying_alike(arrays), update=update)


_mapped = functools.cache(jax.vmap)  # so that eager calls find their compiled program


def _batch_unchecked(
    mapped: _compat.MappedAxis,
    args: Sequence[jax.Array],
    dims: Sequence[int | None],
    update: Update,
) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return unchecked(update, *args), None
    stacks = (_compat.mapped_axis_first(x, dim, mapped) for x, dim in zip(args, dims, strict=True))
    return unchecked(_mapped(update), *stacks), 0


def _jvp_unchecked(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | Zero], update: Update
) -> tuple[jax.Array, jax.Array]:
    return jax.jvp(update, tuple(primals), tuple(map(_compat.instantiate_zeros, tangents)))


def _lower_unchecked(equation: _compat.Equation, *values: Any, update: Update) -> Any:
    return equation.emit(update, values, equation.plain_inputs)


_compat.compile_when_eager(_UNCHECKED)
_UNCHECKED.def_abstract_eval(lambda first, *_, update: first.update(weak_type=False))
_compat.set_lowering_rule(_UNCHECKED, _lower_unchecked)
_compat.set_partitioning_rule(_UNCHECKED, lambda _, *arrays, update: update(*arrays))
_compat.set_batching_rule(_UNCHECKED, _batch_unchecked)
_compat.set_derivative_rules(_UNCHECKED, _jvp_unchecked)
