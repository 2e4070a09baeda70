"""The pieces of a frame, cached on disk where reading them again would be slow.

A cache file is an `.npz` for each piece and then one that indexes them, end to end. A zip file is
read from its end, so the whole opens as the index. One archive would have its whole directory
parsed for every block.
"""

import contextlib
import hashlib
import io
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mmsparse.datasets.cache import cache_dir, fingerprint, read_cache, write_cache
from mmsparse.datasets.folder.layout import Frame
from mmsparse.datasets.folder.reading import Piece, Reader
from mmsparse.io.box_json import UnknownAngleUnit
from mmsparse.utils.columns import within_range

FORMAT_VERSION = 4


class Census(NamedTuple):
    sizes: np.ndarray  # (B,) points in each piece
    values: np.ndarray  # (V,) the labels that occur
    counts: np.ndarray  # (B, V) of points or boxes
    digest: np.ndarray  # () text that is the same for the same points
    origins: np.ndarray  # (B, 3) of the pieces


class PieceStore:
    def __init__(self, reader: Reader, frame: Frame) -> None:
        self.reader, self.frame = reader, frame
        self.files = reader.files(frame)
        # The state of the files is kept out of the name, so that a rebuild replaces the old file.
        digest = hashlib.sha256(repr((reader, frame.cloud.resolve())).encode())
        self._path = cache_dir() / f"cloud-{digest.hexdigest()[:24]}.npz"
        self._state: str | None = None  # of the files, while the cache is in use
        self._offsets = np.zeros(0, np.int64)  # of the pieces in the cache
        self._census: Census | None = None
        self._held: list[Piece] | None = None  # where the cache cannot be written

    def census(self) -> Census:
        """Checks the files, and brings the cache up to date."""
        if self._census is None:
            self._census = self._stored_census() or self._build()[0]
        return self._census

    def piece(self, index: int) -> Piece:
        try:
            census = self.census()
        except UnknownAngleUnit as error:  # never after a check, which has taken the census
            warnings.warn(f"yaws are NaN, as they are unknown: {error}", stacklevel=1)
            piece = replace(self.reader, yaw_unit="degrees").pieces(self.frame)[0][index]
            piece.boxes[:, 6] = np.nan
            return piece
        if self._held is not None:
            return Piece(*(array.copy() for array in self._held[index]))
        if self._state is None:
            return self.reader.pieces(self.frame)[0][index]
        with contextlib.suppress(Exception), open(self._path, "rb") as file:  # as in `read_cache`
            start, end = self._offsets[index : index + 2].tolist()
            file.seek(start)
            stored = np.load(io.BytesIO(file.read(end - start)), allow_pickle=False)
            if stored["state"] == self._state:
                return Piece(*(stored[name] for name in Piece._fields))
        rebuilt, pieces = self._build()
        if len(rebuilt.sizes) != len(census.sizes):
            raise ValueError(f"{self.frame.cloud} changed while it was in use; start again")
        return Piece(*(array.copy() for array in pieces[index]))

    def surroundings(self, index: int, own: Piece) -> Iterator[tuple[int, Piece]]:
        """The other blocks' numbers and their parts within `block_overlap` of the block `own`.

        Those are measured from its origin.
        """
        encoding, origins = self.reader.encoding, self.census().origins
        assert encoding.block_size and encoding.block_overlap
        low = own.points[:, :2].min(0) - encoding.block_overlap
        high = own.points[:, :2].max(0) + encoding.block_overlap
        reach = encoding.block_size + encoding.block_overlap
        for number in np.flatnonzero(np.abs(origins - own.origin)[:, :2].max(1) < reach).tolist():
            if number != index:
                other = self.piece(number)
                other.points[:, :3] += other.origin - own.origin
                near = within_range(other.points, [*low, *high])
                yield number, own._replace(points=other.points[near], values=other.values[near])

    def _stored_census(self) -> Census | None:
        state = fingerprint(self.files)
        stored = read_cache(self._path, FORMAT_VERSION, state, ("offsets", *Census._fields))
        if stored is None:
            return None
        self._state, self._offsets = state, stored[0]
        return Census(*stored[1:])

    def _build(self) -> tuple[Census, list[Piece]]:
        state = fingerprint(self.files)  # first, so that a change during the reading shows later
        pieces, digest = self.reader.pieces(self.frame)
        census, self._state = _count(pieces, digest), None
        if self._is_slow():
            try:
                self._write(pieces, census, state)
            except OSError as error:
                self._held = pieces
                warnings.warn(
                    f"cannot cache clouds in {self._path.parent} ({error.strerror}), so they stay "
                    "in memory; set MMSPARSE_CACHE to another folder",
                    stacklevel=1,
                )
        return census, pieces

    def _write(self, pieces: list[Piece], census: Census, state: str) -> None:
        with write_cache(self._path) as file:
            sizes = [file.write(_archive(state=state, **piece._asdict())) for piece in pieces]
            offsets = np.cumsum([0, *sizes])
            header = {"format_version": FORMAT_VERSION, "state": state, "offsets": offsets}
            file.write(_archive(**header, **census._asdict()))
        self._state, self._offsets = state, offsets

    def _is_slow(self) -> bool:
        suffix = self.frame.cloud.suffix.lower()
        if self.reader.encoding.block_size is None and suffix in (".pcd", ".ply"):
            with open(self.frame.cloud, "rb") as file:
                return b"ascii" in file.read(2048)
        return bool(self.reader.encoding.block_size) or suffix not in (".bin", ".npy", ".las")


def _archive(**arrays: Any) -> bytes:
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def _count(pieces: list[Piece], digest: str) -> Census:
    found = [np.unique(piece.values, return_counts=True) for piece in pieces]
    values = np.unique(np.concatenate([own for own, _ in found])) if found else np.zeros(0, int)
    counts = np.zeros((len(pieces), len(values)), np.int64)
    for row, (own, times) in zip(counts, found, strict=True):
        row[np.searchsorted(values, own)] = times
    sizes = np.array([len(piece.points) for piece in pieces], np.int64)
    origins = np.array([piece.origin for piece in pieces]).reshape(-1, 3)
    return Census(sizes, values, counts, np.array(digest), origins)
