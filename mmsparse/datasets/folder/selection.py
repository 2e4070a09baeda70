"""Which of a folder's files a task uses, in which split, and why it leaves out the others."""

import warnings
from collections.abc import Sequence

from mmsparse.datasets.folder.layout import Frame, Layout, LeftOut, summary
from mmsparse.datasets.folder.reading import DETECTION, Reader
from mmsparse.datasets.folder.stated_splits import check_unclear_names, stated_splits


class Selection:
    """The labelled frames of a layout, less those that `exclude` names."""

    def __init__(self, layout: Layout, reader: Reader, exclude: Sequence[str] = ()) -> None:
        if isinstance(exclude, str):
            raise ValueError(f"exclude must be a list of names, not {exclude!r}")
        self._layout, self._reader, self._excluded = layout, reader, set(exclude)
        layout.check_one_cloud_a_name()
        if unknown := self._excluded - {frame.name for frame in layout.frames}:
            warnings.warn(f"exclude names {min(unknown)}, which is not there", stacklevel=1)
        self._split_of = stated_splits(layout)
        self._usable = [
            frame
            for frame in layout.frames
            if frame.name not in self._excluded and reader.is_labelled(frame)
        ]
        if not self._usable:
            missing = "boxes" if reader.task == DETECTION else "point labels"
            others = summary(layout.root, self.left_out())
            raise ValueError(f"no cloud in {layout.root} has a file of {missing}\n{others}")

    def frames(self, split: str) -> list[Frame]:
        """Those of a split as the folder states it, or of "all"."""
        if split == "train":
            in_splits = [frame for frame in self._usable if self._split_of[frame.name]]
            check_unclear_names(self._layout, in_splits)
        return [frame for frame in self._usable if split in ("all", self._split_of[frame.name])]

    def states_validation(self) -> bool:
        return bool(self.frames("val"))

    def left_out(self, every_split: bool = False) -> LeftOut:
        """Every file that no split uses, with the reason."""
        left_out = dict(self._layout.left_out)
        for frame in self._layout.frames:
            used = self._reader.label_files(frame)
            for path in (*frame.boxes, *frame.point_labels):
                if path not in used:
                    kind = "boxes" if path in frame.boxes else "files of point labels"
                    left_out[path] = f"{kind}, which this task does not read"
            if frame.name in self._excluded:
                reason = "excluded by the config"
            elif not self._reader.is_labelled(frame):
                reason = frame.why_unlabelled
            elif self._split_of[frame.name] is None and not every_split:
                reason = "in no list of a split"
            else:
                continue
            left_out |= dict.fromkeys((frame.cloud, *used), reason)
        return left_out
