"""Plans a whole program for every platform, since tracing cannot know where it will run."""

import dataclasses

from jax.extend.core import Jaxpr

from jaxgather._backends import machine
from jaxgather._compat import Transformations, ops
from jaxgather._compiler.devices import branches
from jaxgather._compiler.devices.choice import DeviceChoice
from jaxgather._compiler.flow import Boundary
from jaxgather._compiler.planner import Caution, PlanCache, Planner
from jaxgather._tracing.constructs import AnyJaxpr, nested_eqns
from jaxgather._tracing.inlining import CHUNKABLE
from jaxgather._tracing.memo import planning


@dataclasses.dataclass(frozen=True, eq=False)
class Plans:
    settings: Planner
    on_cpu: bool | None = None  # where the program runs, if that is known
    around: Transformations = Transformations()  # noqa: RUF009 (immutable)

    _cache: PlanCache = dataclasses.field(default_factory=PlanCache)
    _planners: dict[tuple[Caution, bool], Planner] = dataclasses.field(default_factory=dict)

    def planned(self, jaxpr: AnyJaxpr, boundary: Boundary | None) -> AnyJaxpr:
        """The rewritten `jaxpr`. With no `boundary`, its equations will run eagerly, one by one."""
        if boundary is None:
            return self.planner(Caution.NONE).planned(jaxpr, None)
        return self._cache.planned(jaxpr, boundary, lambda body: self._plan(body, boundary))

    def planner(self, caution: Caution, avoids_repeats: bool = False) -> Planner:
        if (key := (caution, avoids_repeats)) not in self._planners:
            judge = self.settings.judge
            is_judged = judge is not None and (judge.platform == "cpu") == (caution is Caution.NONE)
            self._planners[key] = dataclasses.replace(
                self.settings,
                options=self.settings.options._replace(avoids_repeats=avoids_repeats),
                caution=caution,
                judge=judge if is_judged else None,
                plan_apart=self.planned,
            )
        return self._planners[key]

    @planning()
    def _plan(self, jaxpr: Jaxpr, boundary: Boundary) -> Jaxpr:
        on_cpu, is_repeated = self.on_cpu, self.around.scan or self.around.derivatives > 1
        # A `scan` may stack the residuals of both plans, for which a device has no room.
        spares_device = is_repeated and machine.default_platform() != "cpu"
        if on_cpu is None and (spares_device or not branches.can_join(jaxpr)):
            on_cpu = machine.default_platform() == "cpu"
        original = branches.with_branches_taken(jaxpr, on_cpu=True)
        cpu_plan = self.planner(Caution.NONE).planned(original, boundary)
        if on_cpu:
            return cpu_plan
        # XLA cannot always merge what a gradient repeats for chunks; see `chunks/derivatives.py`.
        used = {eqn.primitive for eqn in nested_eqns(cpu_plan)}
        cannot_merge = is_repeated or ops.scan in used
        repeats = cannot_merge and CHUNKABLE in used and not self.settings.options.bounds_memory
        is_timed_on_device = self.settings.judge and self.settings.judge.platform != "cpu"
        device_plan = DeviceChoice(
            branches.with_branches_taken(jaxpr, on_cpu=False),
            cpu_plan,
            lambda caution, program: self.planner(caution, cannot_merge).planned(program, boundary),
            may_share=original is jaxpr and not repeats and not is_timed_on_device,
            # A program with no known boundary is a derivative's rule, or a solver's operator.
            may_be_transposed=self.around.transpose or boundary == Boundary.unknown(jaxpr),
            derivatives=self.around.derivatives,
        ).plan()
        if device_plan is None:
            return cpu_plan
        return device_plan if on_cpu is False else branches.joined(jaxpr, cpu_plan, device_plan)
