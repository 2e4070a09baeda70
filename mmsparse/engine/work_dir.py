"""A run's folder: its checkpoints, config and logs."""

import contextlib
import errno
import logging
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from pprint import pformat
from typing import Any

from mmengine.logging import MMLogger

from mmsparse.engine.checkpoint import save_checkpoint
from mmsparse.utils.files import StrPath, atomic_write

LATEST = "latest.pth"
RECORD_VERSION = 1  # of scalars.jsonl and metrics.json


class WorkDir:
    """A context manager that keeps other runs out of the folder."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).expanduser()

    def __enter__(self) -> "WorkDir":
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file, and cannot be the work folder")
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = open(self.path / ".lock", "w")
        try:
            # Unlike flock's, this lock is not inherited by workers, which outlive a killed run.
            os.lockf(self._lock.fileno(), os.F_TLOCK, 0)
        except OSError as error:  # some network file systems have no locks
            if error.errno in (errno.EACCES, errno.EAGAIN):
                self._lock.close()
                raise OSError(f"another run is using {self.path}") from None
        for partial in self.path.glob(".step_*.partial"):
            partial.unlink()
        # The newest logger is the one that metrics write to.
        self.logger = MMLogger.get_instance(
            f"mmsparse-{uuid.uuid4().hex}",
            logger_name="mmsparse",
            log_file=str(self.path / "train.log"),
            file_mode="a",
        )
        return self

    def __exit__(self, *error: object) -> None:
        for handler in list(self.logger.handlers):
            if isinstance(handler, logging.FileHandler):
                self.logger.removeHandler(handler)
                handler.close()
        self._lock.close()

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.path.iterdir() if re.fullmatch(r"step_\d+\.pth", path.name)]
        latest = self.path / LATEST
        if not found and latest.exists():  # copied here by itself
            return [latest]
        return sorted(found, key=lambda path: int(path.stem.removeprefix("step_")))

    def save(self, contents: Mapping[str, Any], keep: int) -> Path:
        path = self.path / f"step_{contents['step']:06}.pth"
        save_checkpoint(path, contents)
        link = self.path / f".{LATEST}"
        with contextlib.suppress(OSError):  # not every file system has links
            link.unlink(missing_ok=True)
            link.symlink_to(path.name)
            link.replace(self.path / LATEST)
        for old in self.checkpoints()[:-keep]:
            old.unlink()
        return path

    def write_config(self, source: Mapping[str, Any]) -> None:
        """Writes config.py, which repeats the run with no overrides."""
        lines = [f"{key} = {pformat(value, sort_dicts=False)}\n" for key, value in source.items()]
        with atomic_write(self.path / "config.py") as file:
            # Only text holds a double brace, and mmengine would substitute it.
            file.write("".join(lines).replace("{{", r"\x7b\x7b").encode())
