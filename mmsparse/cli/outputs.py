"""The folder that `predict` writes to, in which it replaces nothing but its own work."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mmsparse.datasets.folder.layout import PREDICTIONS_RECORD
from mmsparse.utils.files import append_line

RECORD_VERSION = 1


class Outputs:
    """Keeps a line for each file written: its cloud, and its size and time just afterwards."""

    def __init__(self, folder: Path, clouds: Sequence[Path]) -> None:
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError(f"{folder} is a file; --out takes a folder")
        self.folder, self._record = folder, folder / PREDICTIONS_RECORD
        self._common = os.path.commonpath([os.path.abspath(cloud.parent) for cloud in clouds])
        self._inputs = {os.path.realpath(cloud) for cloud in clouds}
        self._claimed: dict[str, Path] = {}
        lines = self._record.read_text(errors="replace") if self._record.exists() else ""
        self._written = set(lines.splitlines())

    def path_of(self, cloud: Path, suffix: str) -> Path:
        """Clouds from several folders keep those apart here too."""
        below = os.path.relpath(os.path.abspath(cloud.parent), self._common)
        return self.folder / below / f"{cloud.stem}{suffix}"

    def claim(self, cloud: Path, path: Path) -> None:
        """Raises unless `path` may be written for `cloud`."""
        if os.path.realpath(path) in self._inputs:
            raise ValueError(f"{path} would overwrite the input; choose another --out")
        if (other := self._claimed.setdefault(str(path).casefold(), cloud)) != cloud:
            raise ValueError(f"{other} and {cloud} would both give {path}; predict them apart")
        if not self.is_free(cloud, path):
            raise FileExistsError(
                f"{path} is there, and is not an unedited prediction for {cloud}: move it away, "
                "or choose another --out"
            )

    def is_free(self, cloud: Path, path: Path) -> bool:
        return not os.path.lexists(path) or self._line(cloud, path) in self._written

    @contextlib.contextmanager
    def writing(self, cloud: Path, path: Path) -> Iterator[Path]:
        self.claim(cloud, path)  # again, as a long run leaves time to edit
        yield path
        line = self._line(cloud, path)
        self._written.add(line)
        append_line(self._record, line)

    def _line(self, cloud: Path, path: Path) -> str:
        status = path.lstat()
        entry: dict[str, Any] = {"version": RECORD_VERSION, "cloud": os.path.realpath(cloud)}
        entry["file"] = path.relative_to(self.folder).as_posix()
        return json.dumps(entry | {"size": status.st_size, "time": status.st_mtime_ns})
