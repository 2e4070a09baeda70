"""The limits that every reader keeps, and its refusal of a file that is past them or damaged."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MAX_POINTS = 50_000_000
MAX_FILE_BYTES = 8 << 30
MAX_EXPORT_BYTES = 512 << 20  # of one file with the boxes of many clouds
MAX_COLUMNS = 4096
MAX_COORDINATE = 1e12


def check_file(path: Path, limit: int | None = MAX_FILE_BYTES) -> int:
    """The size of a file that may be read."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path}: not a file")
    if limit is not None and status.st_size > limit:
        raise ValueError(f"{path}: {status.st_size:,} bytes; the limit is {limit >> 20:,} MiB")
    return status.st_size


def check_claim(path: Path, points: int, point_bytes: int, available: int | None = None) -> None:
    """Refuses the count in a header before any memory is set aside for it."""
    if not 0 <= points <= MAX_POINTS:
        raise ValueError(f"{path}: claims {points:,} points; the limit is {MAX_POINTS:,}")
    needed = points * point_bytes
    if needed > MAX_FILE_BYTES:
        raise ValueError(
            f"{path}: claims {needed:,} bytes; the limit is {MAX_FILE_BYTES >> 30} GiB"
        )
    if available is not None:
        check_room(path, points, point_bytes, available)


def check_room(path: Path, points: int, point_bytes: int, available: int) -> None:
    """Refuses a count of points that the file has no room for."""
    if (needed := points * point_bytes) > available:
        raise ValueError(
            f"{path}: truncated: its {points:,} points need {needed:,} bytes, and it has "
            f"{max(available, 0):,}"
        )


@contextmanager
def blaming(path: Path, kind: str) -> Iterator[None]:
    """Turns whatever a library raises over a bad file into a ValueError that names the file."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, GeneratorExit, ImportError, PermissionError):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        if isinstance(error, ValueError) and str(error).startswith(str(path)):
            raise
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise ValueError(f"{path}: truncated, damaged or not {kind} ({cause})") from error
