"""How unsure a model is of each cloud, so that users know which to label next."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mmsparse.inference.prediction import Prediction
from mmsparse.io.text import encode
from mmsparse.utils.files import atomic_write

RANKING = "ranking.csv"


def unsure_of(found: Prediction) -> float | None:
    """By the model's own scores, how many boxes are wrong or missed, or what share of points is."""
    if found.scores is not None:
        return float(np.minimum(found.scores, 1 - found.scores).sum())
    if found.confidence is None:
        return None
    return float(1 - found.confidence.mean(dtype=np.float64)) if len(found.confidence) else 0.0


def write_ranking(path: Path, unsure: Mapping[Path, float]) -> None:
    """A row for each cloud, the most unsure first."""
    table = csv.writer(text := io.StringIO())
    table.writerow(["rank", "cloud", "unsure"])
    for rank, cloud in enumerate(sorted(unsure, key=lambda cloud: -unsure[cloud]), 1):
        # A spreadsheet takes =a.pcd for a formula, and never ./=a.pcd.
        name = str(cloud) if cloud.is_absolute() else f"./{cloud}"
        table.writerow([rank, name, f"{unsure[cloud]:.4f}"])
    with atomic_write(path) as file:
        file.write(encode(text.getvalue()))
