"""What lowering did to a program's regions, for `explain` and `autotune` to hear of."""

import contextlib
import contextvars
from collections.abc import Iterator

_heard: contextvars.ContextVar[list[object] | None] = contextvars.ContextVar("heard", default=None)


def announce(event: object) -> None:
    if (heard := _heard.get()) is not None:
        heard.append(event)


@contextlib.contextmanager
def recorded() -> Iterator[list[object]]:
    heard: list[object] = []
    token = _heard.set(heard)
    try:
        yield heard
    finally:
        _heard.reset(token)
