"""Chooses the plan for devices: the boldest one that is no worse there than the original.

A gradient turns each hoisted lookup into atomic additions, which the original may not need. So
where hoisting is possible, the choice is made again when the program is differentiated.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Jaxpr

from jaxgather import _compat
from jaxgather._backends import determinism
from jaxgather._backends.cuda_costs import CROWDED
from jaxgather._compiler.chunks.primitive import chosen, merged
from jaxgather._compiler.devices.branches import as_function, with_branches_taken
from jaxgather._compiler.devices.load import Load, load_of
from jaxgather._compiler.graph import on_arguments, traced_at
from jaxgather._compiler.planner import Caution, suits_devices
from jaxgather._compiler.rewrite.hoisting.distinct import slots_per_row
from jaxgather._compiler.rewrite.rules import libraries
from jaxgather._tracing.binding import run_program
from jaxgather._tracing.constructs import nested_eqns
from jaxgather._tracing.sites import site_of


class DeviceChoice:
    def __init__(
        self,
        original: Jaxpr,
        cpu_plan: Jaxpr,
        plan_with: Callable[[Caution, Jaxpr], Jaxpr],
        *,
        may_share: bool,
        may_be_transposed: bool,
        derivatives: int,
    ) -> None:
        """`may_share` says whether `cpu_plan` can run on a device at all.

        `derivatives` counts those that are known to be taken of the program.
        """
        self._may_be_transposed = may_be_transposed
        # A transpose or a second derivative turns lookups into scatters without calling `_jvp`.
        self._cannot_choose_again = may_be_transposed or derivatives > 1
        # Differentiating two plans triples the time of tracing, so an equal one is then shared.
        self._shares_if_equal = derivatives > 0
        # A copy, since the plan holds this object, and must not keep its key in the cache alive.
        self._original = original.replace()
        self._cpu_plan, self._plan_with = cpu_plan, plan_with
        sites = filter(None, map(site_of, nested_eqns(with_branches_taken(cpu_plan, on_cpu=False))))
        fused = [x.job for x in sites if x.job.notes.is_fused or x.job.notes.was_addition]
        crowding = max(map(slots_per_row, fused), default=0)
        self._fuses, self._hoists, self._is_crowded = bool(fused), crowding > 0, crowding > CROWDED
        library = [x for x in nested_eqns(original) if _compat.can_expand(x.primitive)]
        self._may_share = may_share and not library and all(map(suits_devices, fused))
        self._must_expand = any(map(libraries.is_expanded_on_devices, library))

    def plan(self) -> Jaxpr | None:
        """The plan, or None if the CPU's serves."""
        if self._may_share and not self._fuses:
            return None
        plain = self._plain_load(())
        plan = self._best(plain, ())
        # Hoisting cannot make a gradient unrepeatable that is so already.
        if plan is self._cpu_plan and (not self._hoists or plain.is_any_gradient_unordered):
            return None
        # JAX must separate a rule's values from its tangents, and cannot inside a `custom_jvp`.
        return self._choosing_again(plan) if self._hoists and not self._may_be_transposed else plan

    def _plain_load(self, are_perturbed: Sequence[bool]) -> Load:
        """What to beat. A product that is opened to keep a promise counts as it will then run."""
        program = self._least_plan() if self._must_expand else self._original
        return load_of(with_branches_taken(program, on_cpu=False), are_perturbed)

    def _least_plan(self) -> Jaxpr:
        caution = Caution.NO_HOISTS if self._must_expand else Caution.NO_RULES
        return self._plan_with(caution, self._original)

    def _best(self, plain: Load, are_perturbed: Sequence[bool]) -> Jaxpr:
        for plan in self._candidates(plain, any(are_perturbed) or self._may_be_transposed):
            load = load_of(with_branches_taken(plan, on_cpu=False), are_perturbed)
            may_be_equal = self._shares_if_equal and plan is self._cpu_plan and not self._hoists
            if load.is_no_worse_than(plain, must_save=not may_be_equal):
                return plan
        return self._least_plan()

    def _candidates(self, plain: Load, is_differentiated: bool) -> Iterator[Jaxpr]:
        """The plans from the boldest down, without those that cannot differ from an earlier one."""
        may_scatter = plain.is_unordered or determinism.is_asked_for()
        may_add_unseen = is_differentiated and self._cannot_choose_again
        hoists = self._hoists and (may_scatter or not may_add_unseen)
        shares = self._may_share and not self._is_crowded and hoists == self._hoists
        if shares:
            yield self._cpu_plan
        if hoists and self._is_crowded and not is_differentiated:
            yield self._plan_with(Caution.NO_EXTREMES, self._original)
        if hoists and not shares:
            yield self._plan_with(Caution.NO_CROWDED_HOISTS, self._original)
        if self._hoists or not shares:
            yield self._plan_with(Caution.NO_HOISTS, self._original)

    def _choosing_again(self, plan: Jaxpr) -> Jaxpr:
        """`plan`, with a derivative that is that of the best plan for the perturbed inputs."""
        run = jax.custom_jvp(lambda *args: run_program(as_function(plan), args))
        run.defjvp(self._jvp, symbolic_zeros=True)
        first, inputs = self._original.eqns[0], [*plan.constvars, *plan.invars]
        at = first.replace(ctx=_compat.without_attributes(first.ctx))
        eqns, results = on_arguments(traced_at(at, run, inputs), inputs)
        return plan.replace(eqns=eqns, outvars=results, debug_info=plan.debug_info)

    def _jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        flags = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
        plan = as_function(self._best(self._plain_load(flags), flags))
        fixed, have_tangents = chosen(primals, [not flag for flag in flags]), list[bool]()

        def run(*perturbed: jax.Array) -> list[jax.Array]:
            results = run_program(plan, merged(flags, perturbed, fixed))
            have_tangents.extend(map(_compat.is_traced_here, results))
            return results

        results, made = jax.jvp(run, chosen(primals, flags), chosen(tangents, flags))
        # An array of zeros would become NaN where the caller's derivative is infinite.
        return results, [
            tangent if has else zero_from_primal(result, symbolic_zeros=True)
            for result, tangent, has in zip(results, made, have_tangents, strict=True)
        ]
