"""What lowering knows of the program around a job."""

import dataclasses

from jaxgather._dispatch.producers import Producer


@dataclasses.dataclass(frozen=True)
class Surroundings:
    platform: str
    is_exported: bool
    is_auto_sharded: bool
    is_offloaded: bool  # the job or one of its inputs has been moved from the device to the host
    in_loop: bool
    producer: Producer  # of the table
    needs_resharding: bool = False  # running per shard would take a collective that XLA can avoid
