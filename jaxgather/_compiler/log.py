"""Lets `explain` and `autotune` record which regions lowering has chunked or unrolled."""

import contextlib
import contextvars
from collections.abc import Iterator

_events: contextvars.ContextVar[list[object] | None] = contextvars.ContextVar(
    "events", default=None
)


def announce(event: object) -> None:
    if (events := _events.get()) is not None:
        events.append(event)


@contextlib.contextmanager
def recorded() -> Iterator[list[object]]:
    events: list[object] = []
    token = _events.set(events)
    try:
        yield events
    finally:
        _events.reset(token)
