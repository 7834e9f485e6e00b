"""Whether the user has asked for the same bits on every run of a GPU."""

import os

from jaxgather import _compat
from jaxgather._core.job import Job

# For users who pass XLA's flag as a compiler option, where lowering cannot see it.
SWITCH = "JAXGATHER_DETERMINISTIC"

FLAGS = frozenset({"xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops"})


def is_asked_for() -> bool:
    is_switched_on = os.environ.get(SWITCH, "").strip("\"'").lower() in ("true", "1")
    return is_switched_on or not FLAGS.isdisjoint(_compat.true_xla_flags())


def applies_to(job: Job) -> bool:
    """Whether determinism is asked for, and XLA would sum the job's floats with a scatter."""
    access = job.access
    is_scatter = access.may_collide if job.output == "table" else access.segments is not None
    return job.adds_floats and is_scatter and is_asked_for()
