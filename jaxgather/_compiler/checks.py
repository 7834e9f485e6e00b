"""Makes `checkify` check a program as the user wrote it, and not as we rewrote it.

`checkify` walks a program after it was traced, so a rewrite cannot know whether it will be checked.
The equations that a rewrite removed are therefore kept in a primitive of ours, and run only under
`checkify`. They come before their replacements. Those are checked too, since a gradient contains
only the replacements.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Container, Sequence

import jax
from jax.extend.core import JaxprEqn, Primitive, Var

from jaxgather import _compat
from jaxgather._compat import ShapedArray
from jaxgather._tracing.binding import run_equations

_ORIGINAL = Primitive("jaxgather_original")
_ORIGINAL.multiple_results = True  # it has no results, so JAX drops it before lowering


@dataclasses.dataclass(frozen=True, eq=False)
class _Original:
    run: Callable[..., None]

    def __repr__(self) -> str:
        return "for checkify"


def is_original(eqn: JaxprEqn) -> bool:
    return eqn.primitive is _ORIGINAL


def with_originals(
    rewritten: Sequence[JaxprEqn], original: Sequence[JaxprEqn], unmade: Container[Var] = ()
) -> list[JaxprEqn]:
    """`rewritten`, plus the removed equations of `original`, for `checkify`, in their old order.

    Both lists must have the same effects. `unmade` are the variables of `rewritten` that will never
    be computed as arrays.
    """
    makers = {var: eqn for eqn in rewritten for var in eqn.outvars if var not in unmade}

    def survives(eqn: JaxprEqn) -> bool:
        new = next((makers[var] for var in eqn.outvars if var in makers), None)
        return bool(eqn.effects) or (
            new is not None and new.primitive is eqn.primitive and _reads_the_same(new, eqn)
        )

    groups = _groups({n: eqn for n, eqn in enumerate(original) if not survives(eqn)}, makers)
    positions = {var: n for n, eqn in enumerate(original) for var in eqn.outvars}
    effects = (n for n, eqn in enumerate(original) if eqn.effects)
    eqns: list[JaxprEqn] = []
    helpers: list[JaxprEqn] = []  # new equations, kept with the next one from `original`
    for eqn in rewritten:
        known = (
            [next(effects)]
            if eqn.effects
            else [positions[v] for v in eqn.outvars if v in positions]
        )
        helpers.append(eqn)
        if known:
            while groups and groups[0][0] <= known[0]:
                eqns += _for_checkify(groups.popleft()[1])
            eqns += helpers
            helpers = []
    return [*eqns, *helpers, *(held for _, group in groups for held in _for_checkify(group))]


def _reads_the_same(new: JaxprEqn, old: JaxprEqn) -> bool:
    return list(map(id, new.invars)) == list(map(id, old.invars))


def _groups(
    removed: dict[int, JaxprEqn], existing: Container[Var]
) -> collections.deque[tuple[int, list[JaxprEqn]]]:
    """Groups the removed equations that are connected by values which no longer exist.

    Each group comes with the position of its last equation, and they are sorted by that.
    """
    makers = {var: n for n, eqn in removed.items() for var in eqn.outvars if var not in existing}
    later = {n: n for n in removed}  # union-find; the root is the last member of a group

    def last(n: int) -> int:
        while later[n] != n:
            later[n] = later[later[n]]
            n = later[n]
        return n

    for n, eqn in removed.items():
        for atom in eqn.invars:
            if isinstance(atom, Var) and atom in makers:
                later[last(makers[atom])] = n
    groups = collections.defaultdict(list)
    for n, eqn in removed.items():
        groups[last(n)].append(eqn)
    return collections.deque(sorted(groups.items(), key=lambda pair: pair[0]))


def _for_checkify(eqns: list[JaxprEqn]) -> list[JaxprEqn]:
    """Wraps `eqns` in one equation that only `checkify` runs."""
    made = {var for eqn in eqns for var in eqn.outvars}
    read = (atom for eqn in eqns for atom in eqn.invars if isinstance(atom, Var))
    inputs = [var for var in dict.fromkeys(read) if var not in made]
    if not all(type(var.aval) is ShapedArray for var in inputs):
        return []  # a type from `hijax` would need rules of its own
    params = {"original": _Original(functools.partial(_run, eqns, inputs))}
    return [eqns[0].replace(primitive=_ORIGINAL, invars=[*inputs], outvars=[], params=params)]


def _run(eqns: Sequence[JaxprEqn], inputs: Sequence[Var], *args: jax.Array) -> None:
    run_equations(eqns, dict(zip(inputs, args, strict=True)))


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
