"""The folder for a labelling tool that `predict` writes, with its results as pre-labels."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from mmsparse.inference.box_results import BoxFinder
from mmsparse.inference.carried_poses import CarriedPoses
from mmsparse.inference.prediction import Prediction
from mmsparse.inference.results import Results, count_labels
from mmsparse.inference.sources import Source
from mmsparse.io.labelling import ToolFolder


class ToolResults(Results):
    """`find` is None for a model that labels points."""

    in_order = True

    def __init__(self, tool: ToolFolder, find: BoxFinder | None, poses: CarriedPoses) -> None:
        self._tool, self._find, self._poses = tool, find, poses
        self._kept: set[Path] = set()
        if find and find.tracks:  # or a new track would join another object in the user's labels
            find.number_from(tool.free_id())

    def check(self, files: Mapping[Path, Path]) -> None:
        named: dict[str, Path] = {}
        for cloud, path in files.items():
            if (other := named.setdefault(path.name.casefold(), cloud)) != cloud:
                raise ValueError(f"{other} and {cloud} would both give {path}; predict them apart")

    @contextlib.contextmanager
    def opened(self) -> Iterator[list[str]]:
        lines = [self._tool.next_step]
        with self._tool:
            yield lines
        lines[:0] = self._poses.finish(self._tool.moved)
        if kept := len(self._kept):
            lines.insert(0, f"Your own labels of {kept:,} of the clouds are kept as they are")

    def write(
        self, source: Source, path: Path, found: Prediction
    ) -> tuple[Counter[str], dict[str, Any]]:
        boxes = self._find(source, found) if self._find else None
        if self._tool.has_own_labels(path.name):
            self._kept.add(source.path)
        else:
            self._tool.add(path.name, source.read(), boxes, None if self._find else found.labels)
        self._poses.add(source)
        if boxes is not None:
            return Counter(boxes.names), {"boxes": boxes}
        return count_labels(found), {"labels": found.labels, "class_names": list(found.classes)}

    def labelled_by_user(self) -> Collection[Path]:
        return self._kept
