"""What all the kinds of file that `predict` writes have in common."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.inference.prediction import Prediction
from mmsparse.inference.sources import Source


class Results(ABC):
    """One kind of file that predictions are written as."""

    in_order = False  # whether it needs every cloud of the job, one after another

    def suffix(self, cloud: Path) -> str:
        """Of the file for `cloud`. It is empty if clouds have no file each."""
        return ""

    def check(self, files: Mapping[Path, Path]) -> None:  # noqa: B027 (most need nothing)
        """Is given each cloud's file before any work, and raises if they cannot be written."""

    def keep(self, paths: Collection[Path]) -> None:  # noqa: B027
        """Is given the files that an earlier run has finished, in one process only."""

    def opened(self) -> AbstractContextManager[list[str]]:
        """Surrounds all the writing. The lines that it gives are shown at the end."""
        return nullcontext([])

    @abstractmethod
    def write(
        self, source: Source, path: Path, found: Prediction
    ) -> tuple[Counter[str], dict[str, Any]]:
        """In any thread. Gives the count of each class, and arguments for `draw_cloud`."""

    def labelled_by_user(self) -> Collection[Path]:
        """The clouds so far that got no prediction, as the user's own labels were there."""
        return ()


def count_labels(found: Prediction) -> Counter[str]:
    """The points of each class that has any."""
    return +Counter(dict(zip(found.classes, np.bincount(found.labels), strict=False)))
