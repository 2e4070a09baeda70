"""Arrays that are derived from a dataset's files once, and kept in the user's cache folder."""

import hashlib
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mmsparse.utils.files import cache_dir, fingerprint, write_cache

Arrays = TypeVar("Arrays", bound=tuple)


def cached_arrays(
    kind: type[Arrays],  # a named tuple of arrays
    prefix: str,
    version: int,
    identity: object,  # whose repr says which data this is
    files: Iterable[Path],
    build: Callable[[], Arrays],
) -> Arrays:
    """Reads the cached arrays, or builds them if those are absent, damaged or out of date."""
    # The state of the files is kept out of the name, so that a rebuild replaces the old file.
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()
    path, state = cache_dir() / f"{prefix}-{digest[:16]}.npz", fingerprint(files)
    arrays: Any = _read(kind, path, version, state)
    if arrays is None:
        arrays = build()
        try:
            with write_cache(path) as file:
                np.savez(file, format_version=version, state=state, **arrays._asdict())
        except OSError as error:
            warnings.warn(
                f"cannot write the cache {path} ({error.strerror}), so every run will build it; "
                "set MMSPARSE_CACHE to another folder",
                stacklevel=3,
            )
    return arrays


def _read(kind: Any, path: Path, version: int, state: str) -> Any:
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as stored:
            if stored["format_version"] == version and stored["state"] == state:
                return kind(*(stored[field] for field in kind._fields))
    except Exception:  # zipfile and numpy report damage in many ways, and the cure is the same
        pass
    return None
