"""A database of a ROS 2 bag, of which SQLite gives what is whole."""

import os
import shutil
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from pathlib import Path

from mmsparse.io.ros.storage import Channel, Message, channel_of

_JOURNALS = ("-wal", "-journal")


class SqliteFile:
    """`scratch` gives a folder for a copy, as mending a database writes to it."""

    def __init__(self, path: Path, scratch: Callable[[], Path]) -> None:
        self.path, self._uri = path, f"{path.absolute().as_uri()}?immutable=1"
        with open(path, "rb") as file:
            header = file.read(32)
        page = int.from_bytes(header[16:18], "big")
        page, size = 1 << 16 if page == 1 else page, path.stat().st_size
        journals = [Path(f"{path}{suffix}") for suffix in _JOURNALS]
        journals = [journal for journal in journals if journal.exists() and journal.stat().st_size]
        self.cut_short = bool(journals) or size < page * int.from_bytes(header[28:], "big")
        if journals or size % page:
            folder = scratch()
            for source in (path, *journals):
                shutil.copyfile(source, folder / source.name)
            os.truncate(folder / path.name, size - size % page)  # or zeros would fill the page up
            self._uri = (folder / path.name).as_uri()
        with self._open() as database:
            topics = database.execute("SELECT id, name, type, serialization_format FROM topics")
            self._channels = {key: channel_of(*details) for key, *details in topics}
            self.counts: dict[Channel, int] = Counter(row[2] for row in self._rows(database))

    def messages(self, channels: Collection[Channel]) -> Iterator[Message]:
        with self._open() as database:
            wanted = sorted(row for row in self._rows(database) if row[2] in channels)
            for logged, key, channel in wanted:
                yield Message(channel, logged, _data(database, key))

    def _open(self) -> closing[sqlite3.Connection]:
        database = sqlite3.connect(self._uri, uri=True, check_same_thread=False)
        database.execute("PRAGMA writable_schema=ON")  # opens a file that lacks its last pages
        return closing(database)

    def _rows(self, database: sqlite3.Connection) -> Iterator[tuple[int, int, Channel]]:
        """The time, key and channel of each whole message."""
        query = "SELECT timestamp, id, topic_id FROM messages WHERE id > ? ORDER BY id LIMIT 1"
        key = -1
        try:
            while row := database.execute(query, (key,)).fetchone():
                logged, key, topic = row
                if self.cut_short:
                    _data(database, key)
                yield logged, key, self._channels[topic]
        except sqlite3.DatabaseError:
            if not self.cut_short:
                raise


def _data(database: sqlite3.Connection, key: int) -> bytes:
    return database.execute("SELECT data FROM messages WHERE id = ?", (key,)).fetchone()[0]
