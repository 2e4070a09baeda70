"""Writing files safely, and listing them."""

import fcntl
import os
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]

_NAME_KEPT = 50  # characters of a file's name in that of its partial file
_watchers: dict[Path, Callable[[Path], None]] = {}


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Opens a binary file that replaces `path` only once the block has finished.

    After an error, a kill or a full disk, `path` holds what it held before. Missing parent
    folders are made. A failed write is an OSError that names `path`.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not tempfile: its files ignore the umask, and nobody else could read the result.
    partial = path.with_name(f".{path.name[:_NAME_KEPT]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with blamed_on(path, partial):
            with open(partial, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if watcher := _watchers.get(path):
                watcher(partial)
            os.replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def before_replacing(path: Path, watcher: Callable[[Path], None]) -> Iterator[None]:
    """Within the block, `atomic_write` shows `watcher` the file that is about to become `path`."""
    _watchers[path] = watcher
    try:
        yield
    finally:
        del _watchers[path]


def append_line(path: Path, line: str) -> None:
    """Starts on a new line, even if a kill or a full disk left half of one."""
    with blamed_on(path), open(path, "a+b") as file:
        # Over NFS, appends from two machines can collide. Some file systems have no locks.
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        torn = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * torn + line.encode() + b"\n")


@contextmanager
def blamed_on(path: Path, opened: Path | None = None) -> Iterator[None]:
    """The system's error for a failed write names no file."""
    try:
        yield
    except OSError as error:
        if error.filename not in (None, os.fspath(opened or path)):
            raise
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error


def remove_partial_files(folder: Path, pattern: str, idle: float = 0) -> None:
    """Deletes what killed writers of `pattern` left, if untouched for `idle` seconds."""
    for partial in folder.glob(f".{pattern}.????????.partial"):
        with suppress(OSError):
            if not idle or time.time() - partial.stat().st_mtime > idle:
                partial.unlink()


def remove_partial_files_of(paths: Collection[Path]) -> None:
    """Deletes what killed writers of `paths` left, with one listing of each folder."""
    starts = {path.with_name(f".{path.name[:_NAME_KEPT]}") for path in paths}
    for folder in {path.parent for path in paths}:
        for partial in folder.glob(".*.????????.partial"):
            if partial.with_name(partial.name.rsplit(".", 2)[0]) in starts:
                partial.unlink(missing_ok=True)


def list_stems(folder: Path, suffix: str) -> set[str]:
    """Names of the `suffix` files in `folder`, if it exists, without hidden ones such as `._x`."""
    return {path.stem for path in folder.glob(f"*{suffix}") if not path.name.startswith(".")}
