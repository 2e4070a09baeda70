"""The record that `predict` keeps in its output folder: a line of JSON for each file written."""

import hashlib
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from mmsparse.utils.files import append_line

PREDICTIONS_RECORD = ".mmsparse-predictions.json"
VERSION = 1
_TELLING_SIZE = 64  # bytes; a file of no boxes is the same whoever wrote it


class PredictionRecord:
    """Tells the unedited predictions under `folder` from the user's own files."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / PREDICTIONS_RECORD
        self._entries: dict[Path, list[dict[str, Any]]] = {}  # replaced ones too, oldest first
        self._by_size: dict[int, list[dict[str, Any]]] = defaultdict(list)
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            try:
                entry = json.loads(line)
                self._by_size[entry["size"]].append(entry)
                self._entries.setdefault(folder / entry["file"], []).append(entry)
            except (KeyError, TypeError, ValueError):  # cut short by a kill
                continue

    def files(self) -> list[Path]:
        """All that were ever written, whether or not they are still there."""
        return list(self._entries)

    def add(
        self,
        cloud: Path,
        path: Path,
        job: str | None = None,
        written: Path | None = None,
        unsure: float | None = None,
    ) -> None:
        """Notes that `path` has been made for `cloud`, or that `written` is about to become it."""
        status = (written or path).lstat()
        entry = {
            "version": VERSION,
            "cloud": os.path.realpath(cloud),
            "file": path.relative_to(self._folder).as_posix(),
            "size": status.st_size,
            "time": status.st_mtime_ns,
            "sha256": file_digest(written or path),
            "job": job,
            "unsure": unsure,
        }
        self._entries.setdefault(path, []).append(entry)
        append_line(self._path, json.dumps(entry))

    def cloud_of(self, path: Path) -> str | None:
        """The real path of the cloud that `path` is an unedited prediction for, if it is one."""
        return self._entry_of(path).get("cloud")

    def job_of(self, path: Path) -> str | None:
        """The job that `path` is an unedited prediction of. Old records name none."""
        return self._entry_of(path).get("job")

    def unsure_of(self, path: Path) -> float | None:
        """How unsure the model was of the unedited prediction `path`, if that was noted."""
        return self._entry_of(path).get("unsure")

    def _entry_of(self, path: Path) -> dict[str, Any]:
        """It need not be the last: a kill may come between the entry and its file."""
        if path not in self._entries or not path.is_file():
            return {}
        status = path.lstat()
        alike = [entry for entry in self._entries[path][::-1] if entry["size"] == status.st_size]
        same = [entry for entry in alike if entry.get("time") == status.st_mtime_ns]
        if alike and not same:  # a copy of the folder has other times
            digest = file_digest(path)
            same = [entry for entry in alike if entry.get("sha256") == digest]
        return same[0] if same else {}

    def knows_contents(self, path: Path) -> bool:
        """Whether `path` is a prediction from an earlier run, renamed or copied but unedited."""
        status = path.stat()
        alike = self._by_size.get(status.st_size, []) if status.st_size > _TELLING_SIZE else []
        # True labels that were there first may equal a perfect prediction.
        earlier = [entry for entry in alike if entry.get("time", 0) <= status.st_mtime_ns]
        if any(entry.get("time") == status.st_mtime_ns for entry in earlier):
            return True  # old records have no digests
        return bool(earlier) and file_digest(path) in {entry.get("sha256") for entry in earlier}


def file_digest(path: Path) -> str:
    """The SHA-256 of a file, in hexadecimal."""
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
