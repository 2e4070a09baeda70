"""Progress with time left, for terminals and for logs."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

QUIET_SECONDS = 1.0  # shorter work prints nothing
TERMINAL_INTERVAL = 0.2
LOG_INTERVAL = 10.0
_muted = ContextVar("muted", default=False)


def format_duration(seconds: float) -> str:
    """`m:ss`, or `h:mm:ss` from an hour up."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


@contextmanager
def muted() -> Iterator[None]:
    """For a step of work that is tracked as a whole: what begins in the block reports nothing."""
    before = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(before)


def track(items: Collection[T], label: str) -> Iterator[T]:
    """Yields `items`, which need a length, and reports the count and time left on stderr.

    A terminal gets one line that is redrawn; a log gets a line every ten seconds.
    """
    if _muted.get():
        yield from items
        return
    total, terminal = len(items), sys.stderr.isatty()
    start = monotonic()
    due, shown = start + QUIET_SECONDS, False

    def show(text: str) -> None:
        line = f"{label}: {text}"
        sys.stderr.write(f"\r{line}\x1b[K" if terminal else f"{line}\n")
        sys.stderr.flush()

    try:
        for done, item in enumerate(items, 1):
            yield item
            now = monotonic()
            if now >= due and done < total:
                show(f"{done}/{total}, {format_duration((now - start) * (total / done - 1))} left")
                due, shown = now + (TERMINAL_INTERVAL if terminal else LOG_INTERVAL), True
        if shown:
            show(f"{total}/{total} in {format_duration(monotonic() - start)}")
    finally:
        if shown and terminal:
            sys.stderr.write("\n")
