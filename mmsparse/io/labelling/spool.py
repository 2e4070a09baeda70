"""Writing JSON whose long lists and tables are gathered on disk."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

from mmsparse.utils.files import atomic_write


class Spool:
    """A list with `brackets` of "[]", or a table with "{}". It can be written once."""

    def __init__(self, brackets: str) -> None:
        self._brackets, self.count = brackets.encode(), 0
        self._file: BinaryIO | None = None

    def append(self, value: Any, key: str | None = None) -> None:
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        prefix = "" if key is None else f"{json.dumps(key)}: "
        text = f"{',' if self.count else ''}\n{prefix}{json.dumps(value, allow_nan=False)}"
        self._file.write(text.encode())
        self.count += 1

    def move_to(self, file: BinaryIO) -> None:
        file.write(self._brackets[:1])
        if self._file:
            with self._file:
                self._file.seek(0)
                shutil.copyfileobj(self._file, file)
        file.write(self._brackets[1:])


def write_json(path: Path, value: Any) -> None:
    """`value` may be a `Spool`, or a table that has some as its values."""
    with atomic_write(path) as file:
        _dump(value, file)


def _dump(value: Any, file: BinaryIO) -> None:
    if isinstance(value, Spool):
        value.move_to(file)
    elif isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            file.write(f"{',' if index else '{'}\n{json.dumps(key)}: ".encode())
            _dump(item, file)
        file.write(b"}")
    else:
        file.write(json.dumps(value, indent=1, allow_nan=False).encode())
