"""A `scan` or a `shard_map` as a body with inputs and results, which can be changed and traced."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxgather import _compat
from jaxgather._compat import ops
from jaxgather._compiler.chunks import primitive
from jaxgather._compiler.chunks.budget import Options
from jaxgather._compiler.graph import Graph, program_of
from jaxgather._tracing import constructs
from jaxgather._tracing.constructs import scan_like
from jaxgather._tracing.inlining import inlined
from jaxgather._tracing.sites import Atom, type_of

_SHARED, _CARRIED, _STACKED = "shared", "carried", "stacked"
Body = Callable[[Sequence[jax.Array]], list[jax.Array]]


class Passed(NamedTuple):
    """A value, and how it crosses into the body or out of it."""

    atom: Atom
    way: Hashable

    @property
    def is_carried(self) -> bool:
        return self.way is _CARRIED


@dataclasses.dataclass
class Pass(abc.ABC):
    eqn: JaxprEqn
    inputs: dict[Var, Passed]  # by the body's own variable
    eqns: list[JaxprEqn]
    results: list[Passed]
    runs: int  # how often the body runs on one device

    @abc.abstractmethod
    def way_of_saved(self, var: Var) -> Hashable:
        """How to pass `var` out of the body, to the same iteration or device of another pass."""

    @abc.abstractmethod
    def _run(self, body: Body, args: Sequence[jax.Array]) -> list[jax.Array]: ...

    def traced(self, graph: Graph, options: Options) -> tuple[list[JaxprEqn], list[Atom]]:
        """Traces the pass back into equations, with a body that may run in chunks."""
        results = [result.atom for result in self.results]
        # Prune dead code, including any results of an inner scan that nothing reads any more.
        program, _ = _compat.with_only_results(
            program_of(self.eqns, results), [True] * len(results)
        )
        self.inputs = {k: x for k, x in self.inputs.items() if k in program.invars or x.is_carried}

        def body(arrays: Sequence[jax.Array]) -> list[jax.Array]:
            values = dict(zip(self.inputs, arrays, strict=True))
            return primitive.bind(program, [values[var] for var in program.invars], options)

        args = [passed.atom for passed in self.inputs.values()]
        return graph.trace(self.eqn, lambda *arrays: self._run(body, arrays), args)


class _Scan(Pass):
    def way_of_saved(self, var: Var) -> Hashable:
        return _STACKED

    def _run(self, body: Body, args: Sequence[jax.Array]) -> list[jax.Array]:
        ways = [passed.way for passed in self.inputs.values()]

        def given(way: Hashable) -> list[jax.Array]:
            return primitive.chosen(args, [own is way for own in ways])

        def step(carry: list[jax.Array], xs: list[jax.Array]) -> Any:
            sources = {_SHARED: iter(given(_SHARED)), _CARRIED: iter(carry), _STACKED: iter(xs)}
            made = body([next(sources[str(way)]) for way in ways])
            return made[: len(carry)], made[len(carry) :]

        last, ys = scan_like(self.eqn, step, given(_CARRIED), given(_STACKED))
        return [*last, *ys]


class _OnNewAxis(NamedTuple):
    """Stacks the devices' values on a new first axis, as a value may have no axis to join along."""

    spec: jax.P


class _ShardMap(Pass):
    def way_of_saved(self, var: Var) -> Hashable:
        params = self.eqn.params
        axes = _compat.manual_axes_of(params)
        varying = axes & type_of(var).manual_axis_type.varying if params["check_vma"] else axes
        return _OnNewAxis(
            jax.P(tuple(x for x in params["mesh"].axis_names if x in varying) or None)
        )

    def _run(self, body: Body, args: Sequence[jax.Array]) -> list[jax.Array]:
        params = self.eqn.params
        ins, outs = ([x.way for x in side] for side in (self.inputs.values(), self.results))

        def each(*arrays: jax.Array) -> list[jax.Array]:
            pairs = zip(arrays, ins, strict=True)
            made = body([x[0] if isinstance(way, _OnNewAxis) else x for x, way in pairs])
            pairs = zip(made, outs, strict=True)
            return [x[None] if isinstance(way, _OnNewAxis) else x for x, way in pairs]

        return jax.shard_map(
            each,
            mesh=params["mesh"],
            in_specs=tuple(getattr(way, "spec", way) for way in ins),
            out_specs=[getattr(way, "spec", way) for way in outs],
            axis_names=_compat.manual_axes_of(params),
            check_vma=params["check_vma"],
        )(*args)


def body_of(eqn: JaxprEqn) -> Jaxpr | None:
    """The body of `eqn` if it can be a `Pass`, and otherwise None."""
    is_shard_map = eqn.primitive is ops.shard_map and _compat.is_pure_and_plain(eqn)
    if not (is_shard_map or constructs.is_plain_scan(eqn)):
        return None
    body = constructs.open_jaxpr(eqn.params["jaxpr"])
    return None if body.constvars else body


def pass_of(eqn: JaxprEqn) -> Pass:
    body, params = constructs.open_jaxpr(eqn.params["jaxpr"]), eqn.params
    kind: type[Pass]
    if eqn.primitive is ops.shard_map:
        kind, runs, ins, outs = _ShardMap, 1, params["in_specs"], params["out_specs"]
    else:
        shared, carried = constructs.first_carry(eqn), constructs.carry_count(eqn)
        kind, runs = _Scan, params["length"]
        ins = [_SHARED] * shared + [_CARRIED] * carried + [_STACKED] * len(eqn.invars)
        outs = [_CARRIED] * carried + [_STACKED] * len(eqn.outvars)
    eqns, results = inlined(body)
    inputs = dict(zip(body.invars, map(Passed, eqn.invars, ins), strict=True))
    return kind(eqn, inputs, eqns, list(map(Passed, results, outs)), runs)
