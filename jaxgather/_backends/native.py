"""What the CPU and CUDA back ends share: a job as a custom call into a compiled extension."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxgather._backends import encoding, gates, segments
from jaxgather._backends.base import Backend, Candidate, Offer
from jaxgather._backends.costs import Costs
from jaxgather._backends.encoding import Attributes
from jaxgather._backends.plan import make_plan
from jaxgather._core.dtypes import bit_width, widened
from jaxgather._core.inputs import Inputs, Typed
from jaxgather._core.job import Job
from jaxgather._core.reducers import PRODUCT


class Extension(Protocol):
    """What `ffi/module.h` defines."""

    def handlers(self) -> dict[str, object]:
        """A capsule for each target."""

    def candidates(self, target: str, attributes: Attributes) -> list[dict[str, Any]]:
        """The fields of each `Candidate`."""


class CustomCall(NamedTuple):
    target: str
    attributes: Attributes  # apart from the roles
    arguments: Sequence[tuple[str, jax.Array]]  # each with its role
    results: Mapping[str, jax.ShapeDtypeStruct]  # by role

    @property
    def all_attributes(self) -> Attributes:
        arguments = " ".join(role for role, _ in self.arguments)
        return self.attributes | {"arguments": arguments, "results": " ".join(self.results)}


@dataclasses.dataclass(frozen=True, eq=False)
class NativeBackend(Backend):
    """The kernels for one platform, or the reason that it has none."""

    extension: Extension | None = None
    problem: str = ""
    config: Mapping[str, int] = dataclasses.field(default_factory=dict)  # overrides the defaults

    # Whether it can still run a job that the program offloads to the host.
    runs_on_host: ClassVar[bool] = False
    # Whether XLA's scatter on this platform can be given hints that may be false.
    false_hints_are_harmless: ClassVar[bool] = True
    # The types that XLA's all-reduce on this platform sends as float32.
    widened_in_collectives: ClassVar[tuple[np.dtype, ...]] = ()

    @property
    def costs(self) -> Costs:
        raise NotImplementedError("a platform with no kernels has no costs")

    def for_any_host(self) -> Self:
        """This back end, with no setting that depends on the machine that Python runs on."""
        return self

    def for_these_devices(self) -> Self:
        """This back end, or one with a problem if it cannot run on JAX's devices."""
        return self

    def must_repeat(self, job: Job) -> bool:
        """Whether only a kernel of ours may run the job, since its bits must be repeatable."""
        return False

    def facts(self) -> list[str]:
        """What `python -m jaxgather` prints about this back end."""
        return []

    def offer(self, job: Job, inputs: Inputs[Typed]) -> Offer:
        if self.extension is None:
            return Offer(obstacle=self.problem)
        if not job.access.is_static:
            return Offer(obstacle="its shapes are symbolic")
        inputs = inputs.without_gates
        plan = make_plan(job, inputs)
        if obstacle := _type_obstacle(job, inputs) or encoding.size_obstacle(job, plan, inputs):
            return Offer(obstacle=obstacle)
        attributes = encoding.encode(job, inputs, plan) | _config_attributes(self.config)
        attributes |= {"arguments": " ".join(inputs.roles), "results": _RESULT_ROLES[job.output]}
        found = self.extension.candidates(encoding.TARGETS[job.name], attributes)
        return Offer(tuple(Candidate(**fields) for fields in found))

    def suits_loop(self, job: Job) -> bool:
        """Whether a loop that is generated for the job alone should beat the kernels."""
        return False

    def run(self, job: Job, inputs: Inputs[jax.Array], candidate: Candidate) -> jax.Array:
        return gates.run_gated(job, inputs, lambda arrays: self.call(job, arrays, candidate))

    def run_compact(
        self, job: Job, inputs: Inputs[jax.Array], candidate: Candidate
    ) -> tuple[jax.Array, jax.Array]:
        sums, distinct, *_ = self.emit(custom_call_for(job, inputs, candidate))
        return distinct, sums

    def call(self, job: Job, inputs: Inputs[jax.Array], candidate: Candidate) -> jax.Array:
        return self.emit(custom_call_for(job, inputs, candidate))[0]

    def emit(self, call: CustomCall) -> Sequence[jax.Array]:
        """Binds the custom call. A scatter's base is aliased to its first result."""
        aliases = {n: 0 for n, (role, _) in enumerate(call.arguments) if role == "base"}
        attributes = {
            name: value if isinstance(value, str) else np.asarray(value, np.int64)[()]
            for name, value in call.all_attributes.items()
        }
        ffi_call = jax.ffi.ffi_call(
            call.target, list(call.results.values()), input_output_aliases=aliases
        )
        return ffi_call(*(array for _, array in call.arguments), **attributes)


SEGMENT_SUMS = "sums by segment"  # both platforms have a kernel of this name

_RESULT_ROLES = {"dense": "dense", "table": "table", "weights": "products"}


def custom_call_for(job: Job, inputs: Inputs[jax.Array], candidate: Candidate) -> CustomCall:
    if inputs.weights is not None:
        weights = widened(inputs.weights, encoding.kernel_sum_dtype(job, inputs))
        inputs = inputs.replace(weights=weights)
    if inputs.segment_ids is not None:
        inputs = inputs.replace(segment_ids=segments.ids_of(job, inputs))
    if job.output == "weights":
        # The kernel takes complex rows as real ones, whose dot product is Re(a * conj(b)).
        inputs = inputs.replace(dense=jnp.conj(inputs["dense"]))
    attributes = encoding.encode(job, inputs, make_plan(job, inputs))
    attributes |= {"kernel": candidate.kernel, **_config_attributes(candidate.config)}
    results = {_RESULT_ROLES[job.output]: jax.ShapeDtypeStruct(job.shape, job.dtype)}
    if job.capacity:
        results["distinct"] = jax.ShapeDtypeStruct((job.capacity,), np.int32)
    if candidate.workspace_bytes:
        results["workspace"] = jax.ShapeDtypeStruct((candidate.workspace_bytes,), np.uint8)
    return CustomCall(encoding.TARGETS[job.name], attributes, list(inputs.items()), results)


def _config_attributes(config: Mapping[str, int]) -> Attributes:
    return {f"config_{name}": value for name, value in config.items()}


def _type_obstacle(job: Job, inputs: Inputs[Typed]) -> str | None:
    for dtype in (job.dtype_of("table", inputs), job.dtype_of("dense", inputs)):
        if bit_width(dtype) < 8:
            return f"{dtype} is narrower than a byte"
        if not job.only_copies and not encoding.can_add(dtype):
            return f"the kernels do not add {dtype}"
        if job.access.reducer == PRODUCT and dtype.kind == "c":
            return "the kernels do not multiply complex numbers"
    return None
