"""The folder that `predict` writes to, in which it replaces nothing but its own work."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from mmsparse.inference.sources import Sources
from mmsparse.io.prediction_record import PredictionRecord
from mmsparse.io.scene_folders import as_one_file
from mmsparse.utils.files import before_replacing, remove_partial_files_of


class Outputs:
    """If it is `flat`, the folders of a cloud become part of its name."""

    def __init__(self, folder: Path, sources: Sources, flat: bool = False) -> None:
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError(f"{folder} is a file; --out takes a folder")
        self.folder, self.record = folder, PredictionRecord(folder)
        self._frames, self._flat = sources.frames, flat
        clouds = list(map(self._as_file, sources.inputs))
        self._common = os.path.commonpath([os.path.abspath(cloud.parent) for cloud in clouds])
        self._inputs = set(map(os.path.realpath, set().union(*sources.inputs.values())))
        self._stems = Counter(_stem_key(cloud) for cloud in clouds)
        self._claimed: dict[str, tuple[Path, Path]] = {}  # the cloud and its file
        self._recording = threading.Lock()

    def path_of(self, cloud: Path, suffix: str) -> Path:
        """Folders are kept, and so are the suffixes of clouds that share a stem: a.las.json."""
        cloud = self._as_file(cloud)
        below = os.path.relpath(os.path.abspath(cloud.parent), self._common)
        shared = self._stems[_stem_key(cloud)] > 1 and suffix != cloud.suffix
        name = Path(below, f"{cloud.name if shared else cloud.stem}{suffix}")
        return self.folder / ("_".join(name.parts) if self._flat else name)

    def _as_file(self, cloud: Path) -> Path:
        return self._frames.get(cloud) or as_one_file(Path(os.path.abspath(cloud)))

    def claim(self, cloud: Path, path: Path) -> None:
        """Raises unless `path` may be written for `cloud`."""
        if os.path.realpath(path) in self._inputs:
            raise ValueError(f"{path} would overwrite the input; choose another --out")
        other, _ = self._claimed.setdefault(str(path).casefold(), (cloud, path))
        if other != cloud:
            raise ValueError(f"{other} and {cloud} would both give {path}; predict them apart")
        if not self.is_free(cloud, path):
            raise FileExistsError(
                f"{path} is there, and is not an unedited prediction for {cloud}: move it away, "
                "or choose another --out"
            )

    def is_free(self, cloud: Path, path: Path) -> bool:
        if not os.path.lexists(path) or self.record.cloud_of(path) == os.path.realpath(cloud):
            return True
        # Another process of this job may have written it since the record was read.
        return PredictionRecord(self.folder).cloud_of(path) == os.path.realpath(cloud)

    def remove_partial_files(self) -> None:
        """Of the files that have been claimed."""
        remove_partial_files_of([path for _, path in self._claimed.values()])

    @contextlib.contextmanager
    def writing(
        self, cloud: Path, path: Path, job: str | None = None, unsure: float | None = None
    ) -> Iterator[Path]:
        """Records what the block writes to `path` by `atomic_write`.

        The entry comes first, so that a kill never leaves a file that looks like the user's own.
        """

        def record(written: Path) -> None:
            with self._recording:
                self.record.add(cloud, path, job, written, unsure)

        self.claim(cloud, path)  # again, as a long run leaves time to edit
        with before_replacing(path, record):
            yield path


def _stem_key(cloud: Path) -> str:
    return os.path.abspath(cloud.with_suffix("")).casefold()
