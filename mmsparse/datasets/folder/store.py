"""The pieces of a frame, cached on disk where reading them again would be slow."""

import hashlib
import warnings
import zipfile
from typing import NamedTuple

import numpy as np

from mmsparse.datasets.folder.layout import Frame
from mmsparse.datasets.folder.reading import Piece, Reader
from mmsparse.utils.files import atomic_write, cache_dir, fingerprint

FORMAT_VERSION = 1
_DAMAGE = OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile


class Census(NamedTuple):
    sizes: np.ndarray  # (B,) points in each piece
    values: np.ndarray  # (V,) the labels that occur
    counts: np.ndarray  # (B, V) of points or boxes


class PieceStore:
    def __init__(self, reader: Reader, frame: Frame) -> None:
        self.reader, self.frame = reader, frame
        self.files = [frame.cloud, *reader.label_files(frame)]
        # The state of the files is kept out of the name, so that a rebuild replaces the old file.
        digest = hashlib.sha256(repr((reader, [f.resolve() for f in self.files])).encode())
        self._path = cache_dir() / f"cloud-{digest.hexdigest()[:24]}.npz"
        self._state: str | None = None  # of the files, while the cache is in use
        self._census: Census | None = None
        self._held: list[Piece] | None = None  # where the cache cannot be written

    def census(self) -> Census:
        """Checks the files, and brings the cache up to date."""
        if self._census is None:
            self._census = self._stored_census() or self._build()[0]
        return self._census

    def piece(self, index: int) -> Piece:
        census = self.census()
        if self._held is not None:
            return Piece(*(array.copy() for array in self._held[index]))
        if self._state is None:
            return self.reader.pieces(self.frame)[index]
        try:
            with open(self._path, "rb") as file, np.load(file, allow_pickle=False) as stored:
                if stored["state"] == self._state:
                    return Piece(*(stored[f"{index}.{name}"] for name in Piece._fields))
        except _DAMAGE:
            pass
        rebuilt, pieces = self._build()
        if len(rebuilt.sizes) != len(census.sizes):
            raise ValueError(f"{self.frame.cloud} changed while it was in use; start again")
        return Piece(*(array.copy() for array in pieces[index]))

    def _stored_census(self) -> Census | None:
        state = fingerprint(self.files)
        try:
            with open(self._path, "rb") as file, np.load(file, allow_pickle=False) as stored:
                if stored["format_version"] == FORMAT_VERSION and stored["state"] == state:
                    census, self._state = Census(*(stored[key] for key in Census._fields)), state
                    return census
        except _DAMAGE:
            pass
        return None

    def _build(self) -> tuple[Census, list[Piece]]:
        state = fingerprint(self.files)  # first, so that a change during the reading shows later
        pieces = self.reader.pieces(self.frame)
        census, self._state = _count(pieces), None
        if self._is_slow():
            arrays = {"format_version": FORMAT_VERSION, "state": state, **census._asdict()}
            for index, piece in enumerate(pieces):
                arrays |= {f"{index}.{name}": array for name, array in piece._asdict().items()}
            try:
                with atomic_write(self._path) as file:
                    np.savez(file, **arrays)
                self._state = state
            except OSError as error:
                self._held = pieces
                warnings.warn(
                    f"cannot cache clouds in {self._path.parent} ({error.strerror}), so they stay "
                    "in memory; set MMSPARSE_CACHE to another folder",
                    stacklevel=1,
                )
        return census, pieces

    def _is_slow(self) -> bool:
        suffix = self.frame.cloud.suffix.lower()
        if self.reader.encoding.block_size is None and suffix in (".pcd", ".ply"):
            with open(self.frame.cloud, "rb") as file:
                return b"ascii" in file.read(2048)
        return bool(self.reader.encoding.block_size) or suffix not in (".bin", ".npy", ".las")


def _count(pieces: list[Piece]) -> Census:
    found = [np.unique(piece.values, return_counts=True) for piece in pieces]
    values = np.unique(np.concatenate([own for own, _ in found])) if found else np.zeros(0, int)
    counts = np.zeros((len(pieces), len(values)), np.int64)
    for row, (own, times) in zip(counts, found, strict=True):
        row[np.searchsorted(values, own)] = times
    return Census(np.array([len(piece.points) for piece in pieces], np.int64), values, counts)
