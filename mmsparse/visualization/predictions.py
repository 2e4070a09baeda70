"""Telling the files that `predict` wrote, and the clouds that they are for."""

import functools
import os
from pathlib import Path

from mmsparse.io.prediction_record import PREDICTIONS_RECORD, PredictionRecord


def is_prediction(path: Path) -> bool:
    """Whether it is in the folder that `predict` wrote to, or is its work in a folder below."""
    return path.with_name(PREDICTIONS_RECORD).exists() or cloud_predicted(path) is not None


def cloud_predicted(path: Path) -> Path | None:
    """The cloud that `path` is an unedited prediction for, if it is one."""
    path = Path(os.path.abspath(path))
    records = filter(None, map(record_in, path.parents))
    return next((Path(cloud) for record in records if (cloud := record.cloud_of(path))), None)


def record_in(folder: Path) -> PredictionRecord | None:
    """Its paths are absolute."""
    if not os.path.isfile(path := folder / PREDICTIONS_RECORD):
        return None
    return _read_record(Path(os.path.abspath(folder)), path.stat().st_mtime_ns, path.stat().st_size)


@functools.lru_cache(4)  # or it would be read once for each frame
def _read_record(folder: Path, changed: int, size: int) -> PredictionRecord:
    return PredictionRecord(folder)
