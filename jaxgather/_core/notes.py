"""What is known of the program around a job. It decides how the job runs, never what it computes.

`accelerate` writes these notes from the whole program. Lowering fills in what is missing.
"""

import dataclasses
import enum
from fractions import Fraction

from jax import lax

from jaxgather._core.access import Output
from jaxgather._core.inputs import Inputs

# An input's *producer* names the operation that XLA could fuse into the job, or is one of these.
STORED = "memory"
UNSEEN = "an enclosing function"


class Checked(enum.Flag):
    """What `checkify` looks at in a job."""

    INDICES = enum.auto()
    MASKED_INDICES = enum.auto()  # masked slots too, as JAX checks a lookup inside a `where`
    PRODUCTS = enum.auto()
    SUMS = enum.auto()


class Reader(enum.Flag):
    """The kinds of operation that read a value. XLA fuses some of them with what made it."""

    MEMORY = enum.auto()  # it must be stored: a result of the program, or a loop's or sort's input
    MATRIX_PRODUCT = enum.auto()
    REDUCTION = enum.auto()  # of floats or of many terms, or a scatter's updates
    ADDITION = enum.auto()  # of two arrays of the same shape
    ELEMENTWISE = enum.auto()  # and anything else that may fuse
    PART = enum.auto()  # a slice or a sparse gather, which needs only some elements


@dataclasses.dataclass(frozen=True)
class Notes:
    is_planned: bool = False  # by `accelerate`, or derived from a job that was
    producers: Inputs[str] | None = None
    readers: Reader | None = None  # of the result
    is_constant: bool = False  # its inputs are known when the program is compiled
    # Something besides gathers reads the table, so the job's gradient will be added to another.
    table_is_shared: bool = False
    # The job replaces a JAX scatter that rounds after each addition, so XLA may still do that.
    may_round_early: bool = False
    is_fused: bool = False  # `accelerate` made it, so that no row need be stored for each slot
    bounds_memory: bool = False  # `chunk_bytes` was given, so a kernel may not take more than XLA
    is_in_loop: bool = False  # it is expanded for a generated loop, which keeps long sums accurate
    was_addition: bool = False  # its base is an array that the program added to its result
    fused: tuple[str, ...] = ()  # what `accelerate` folded into the job, in the words of `explain`
    why_unfused: str = ""  # why a gather was not fused with the reduction that reads it
    # If the sum was written as a `dot_general`, its precision. XLA then gets it back as one.
    contraction: tuple[lax.PrecisionLike] | None = None
    # Set on the gather of a max's or a min's winners, which has an index for each element: how many
    # rows the reduction looked up for each such index. That bounds the length of a sparse gradient.
    lookups_per_pick: Fraction | None = None
    checked: Checked = ~Checked.MASKED_INDICES
    device_count: int = 1  # the devices over which XLA's partitioner may shard the job
    # From `autotune`: a platform, and the kernel to run there.
    tuned: tuple[str, str] | None = None

    def __repr__(self) -> str:
        return f"Notes({', '.join(self.fused)})"  # it is printed in every jaxpr

    def of_transpose(self, made: Output) -> "Notes":
        """The notes of the job that computes the cotangent of the input `made`."""
        readers = None
        if made == "table" and self.table_is_shared:
            readers = Reader.ADDITION
        elif made == "dense" and self.producers and self.producers.dense not in (STORED, UNSEEN):
            readers = Reader.ELEMENTWISE  # the transpose of what made the updates
        return Notes(
            self.is_planned,
            readers=readers,
            is_fused=self.is_fused,
            bounds_memory=self.bounds_memory,
            fused=self.fused,
            contraction=self.contraction,
            lookups_per_pick=self.lookups_per_pick,
            checked=self.checked,
        )
