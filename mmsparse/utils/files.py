"""Writing files safely, and the folder for derived ones."""

import hashlib
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import platformdirs

StrPath = str | os.PathLike[str]


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Opens a binary file that replaces `path` only once the block has finished.

    After an error, a kill or a full disk, `path` holds what it held before. Missing parent
    folders are made.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not tempfile: its files ignore the umask, and nobody else could read the result.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def cache_dir() -> Path:
    """`$MMSPARSE_CACHE`, or else the user's cache folder. It may not exist yet."""
    chosen = os.environ.get("MMSPARSE_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("mmsparse")


def fingerprint(paths: Iterable[StrPath]) -> str:
    """A digest that changes when any of the files is renamed, resized or written to."""
    digest = hashlib.sha256()
    for path in paths:
        stat = os.stat(path)
        # ctime as well: `cp -p` and `tar` put an old mtime on new contents.
        state = (os.path.abspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        digest.update(repr(state).encode())
    return digest.hexdigest()


def list_stems(folder: Path, suffix: str) -> set[str]:
    """Names of the `suffix` files in `folder`, if it exists, without hidden ones such as `._x`."""
    return {path.stem for path in folder.glob(f"*{suffix}") if not path.name.startswith(".")}
