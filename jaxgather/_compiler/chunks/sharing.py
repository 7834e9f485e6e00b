"""Lets the equal loops of a model's layers share one trace, and so one lowering."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var

from jaxgather import _compat
from jaxgather._compiler.chunks.loop import run_loop
from jaxgather._compiler.chunks.sizing import SizedLoop
from jaxgather._compiler.flow import CHUNK_LOOP
from jaxgather._compiler.graph import program_of
from jaxgather._compiler.signatures import structure_of
from jaxgather._dispatch import log
from jaxgather._tracing.binding import bind_equation


def binder(eqns: Sequence[JaxprEqn]) -> Callable[[JaxprEqn, list[Any]], Sequence[jax.Array]]:
    """A function that binds any of `eqns`, also if it stands for a loop."""
    groups = collections.defaultdict(list)
    for eqn in eqns:
        if eqn.primitive is CHUNK_LOOP and log.current() is None:
            groups[_key_of(eqn)].append(eqn)
    shared = {}
    for group in (x for x in groups.values() if len(x) > 1):
        run = functools.partial(_run, group[0], _common_sources(group))
        shared.update(
            dict.fromkeys(map(id, group), jax.jit(run, inline=_compat.INLINE_WHILE_TRACING))
        )

    def bind(eqn: JaxprEqn, operands: list[Any]) -> Sequence[jax.Array]:
        if eqn.primitive is not CHUNK_LOOP:
            return bind_equation(eqn, operands)
        if id(eqn) not in shared:
            return _run(eqn, [x.source_info for x in _sized(eqn).loop.eqns], *operands)
        traceback, names = eqn.source_info.traceback, eqn.source_info.name_stack
        with source_info_util.user_context(traceback, name_stack=names):
            return shared[id(eqn)](*operands)

    return bind


def _sized(loop: JaxprEqn) -> SizedLoop:
    return loop.params["loop"]


def _run(
    loop: JaxprEqn, sources: Sequence[source_info_util.SourceInfo], *arrays: jax.Array
) -> list[jax.Array]:
    whole = dict(zip(cast(list[Var], loop.invars), arrays, strict=True))
    return run_loop(_sized(loop), sources, whole)


def _key_of(loop: JaxprEqn) -> Hashable:
    sized = _sized(loop)
    body = program_of(sized.loop.eqns, loop.outvars, cast(list[Var], loop.invars))
    awaited = tuple(var is sized.awaited for var in body.invars)
    return (
        structure_of(body),
        awaited,
        sized.region.count,
        sized.length,
        *map(sized.region.link, body.eqns),
    )


def _common_sources(loops: Sequence[JaxprEqn]) -> list[source_info_util.SourceInfo]:
    """For each equation of the body, the first loop's source line, and the names that all share.

    A profile then shows a layer's own name on its loop, and no other layer's inside it.
    """
    sources = []
    for first, *others in zip(*(_sized(loop).loop.eqns for loop in loops), strict=True):
        names, stacks = first.source_info.name_stack, {x.source_info.name_stack for x in others}
        common = tuple(x for x in names.stack if all(x in other.stack for other in stacks))
        sources.append(
            first.source_info.replace(name_stack=dataclasses.replace(names, stack=common))
        )
    return sources
