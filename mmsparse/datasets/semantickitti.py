"""SemanticKITTI, in its official layout."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.datasets.base import LidarDataset, find_folder
from mmsparse.datasets.encoding import Encoding
from mmsparse.datasets.pipeline import Pipeline
from mmsparse.io.scans import (
    KITTI_WIDTH,
    check_point_labels,
    check_width,
    count_points,
    read_labelled_scan,
    scan_digest,
)
from mmsparse.registry import DATASETS
from mmsparse.structures import Sample
from mmsparse.utils.classes import class_indices
from mmsparse.utils.files import StrPath, list_stems

RAW_IDS = {
    "car": (10, 252),
    "bicycle": (11,),
    "motorcycle": (15,),
    "truck": (18, 258),
    "other-vehicle": (13, 16, 20, 256, 257, 259),
    "person": (30, 254),
    "bicyclist": (31, 253),
    "motorcyclist": (32, 255),
    "road": (40, 60),
    "parking": (44,),
    "sidewalk": (48,),
    "other-ground": (49,),
    "building": (50,),
    "fence": (51,),
    "vegetation": (70,),
    "trunk": (71,),
    "terrain": (72,),
    "pole": (80,),
    "traffic-sign": (81,),
}
IGNORED_IDS = (0, 1, 52, 99)
SEQUENCES = {
    "train": (0, 1, 2, 3, 4, 5, 6, 7, 9, 10),
    "val": (8,),
    "trainval": tuple(range(11)),
    "test": tuple(range(11, 22)),
}
_FIRST_TELLING_ID = 30
_UNKNOWN = -2
_WRITTEN_IDS = {"other-vehicle": 20}  # elsewhere the first


@DATASETS.register_module()
class SemanticKittiDataset(LidarDataset):
    """Whole scans with a label for each point.

    Args:
        data_root: The folder that holds `sequences/` or `dataset/sequences/`.
        split: "train" (00-07, 09, 10), "val" (08), "trainval" or "test" (11-21, no labels).
        classes: Any of the benchmark's 19, in any order. Points of the others get label -1.
        pipeline: Transforms, or their configs.
        bin_width: How many values a point has in the scans' files, if more than four. The first
            four are kept.
        sequences: The numbers of those of the split's sequences to use, by default all.
    """

    def __init__(
        self,
        data_root: StrPath,
        split: str,
        classes: Sequence[str] = tuple(RAW_IDS),
        pipeline: Pipeline = (),
        bin_width: int | None = None,
        sequences: Sequence[int | str] | None = None,
    ) -> None:
        self.bin_width = check_width("bin_width", bin_width, KITTI_WIDTH)
        if split not in SEQUENCES:
            raise ValueError(f"split must be one of {', '.join(SEQUENCES)}, not {split!r}")
        self.split, self._labelled = split, split != "test"
        self.sequences = _choose_sequences(split, sequences)
        self._folder = find_folder(data_root, ["sequences", "dataset/sequences"], "SemanticKITTI")
        super().__init__(self._list_frames(), classes, pipeline)

        raw_ids = list(RAW_IDS.values())
        self._label_of_id = np.full(1 << 16, _UNKNOWN, np.int64)
        self._label_of_id[np.concatenate([IGNORED_IDS, *raw_ids])] = -1
        for label, index in enumerate(class_indices(self.classes, list(RAW_IDS), "SemanticKITTI")):
            self._label_of_id[list(raw_ids[index])] = label

    @classmethod
    def encoding(cls, settings: Mapping[str, Any], in_channels: int) -> Encoding:
        """Returns the `Encoding` for the config's `settings` and the model's `in_channels`.

        It gives predicted labels SemanticKITTI's raw ids.
        """
        ids = [_WRITTEN_IDS.get(name, raw[0]) for name, raw in RAW_IDS.items()]
        order = class_indices(settings.get("classes", RAW_IDS), list(RAW_IDS), "SemanticKITTI")
        return replace(super().encoding(settings, in_channels), values=tuple(ids[i] for i in order))

    def _list_frames(self) -> list[str]:
        frames, absent = [], []
        for sequence in self.sequences:
            folder = self._folder / sequence
            stems = list_stems(folder / "velodyne", ".bin") | list_stems(
                folder / "labels", ".label"
            )
            frames += [f"{sequence}/{stem}" for stem in sorted(stems)]
            if not stems:
                absent.append(sequence)
        problem = f"{self._folder}: no scans of the {self.split} sequences {', '.join(absent)}"
        if not frames:
            raise FileNotFoundError(problem)
        if absent:
            others = [int(sequence) for sequence in self.sequences if sequence not in absent]
            raise FileNotFoundError(f"{problem}; to use only the others, set sequences={others}")
        return frames

    def load(self, index: int) -> Sample:
        """Returns scan `index`, as `LidarDataset.load`, with (P, 4) points."""
        frame = self.ids[index]
        scan, label_path = self._paths(frame)
        points, ids = read_labelled_scan(
            scan, label_path if self._labelled else None, self.bin_width
        )
        meta = {"semantickitti_scan": (scan, self.bin_width)}
        sample: Sample = {"id": frame, "points": points, "meta": meta}
        if ids is not None:
            labels = sample["point_labels"] = self._label_of_id.take(ids)
            if labels.min() == _UNKNOWN:
                raise ValueError(
                    f"{label_path}: {ids[labels.argmin()]} is not a raw SemanticKITTI class id; "
                    "the file is damaged, or its ids were already remapped"
                )
        return sample

    def source(self) -> tuple[str, list[Path]]:
        """Returns a text of the folder and sequences, and their scans and labels."""
        files = [path for frame in self.ids for path in self._paths(frame) if path.exists()]
        return f"SemanticKITTI {self._folder.resolve()} {self.sequences} {self.bin_width}", files

    def identities(self) -> list[str]:
        """Returns each frame's name, with a digest of its scan."""
        return [f"SemanticKITTI {id_} {scan_digest(self._paths(id_)[0])}" for id_ in self.ids]

    def file_checks(self, frame: str) -> Iterator[Callable[[], object]]:
        """Yields a check of the sizes of the scan and labels of `frame`."""
        scan, labels = self._paths(frame)
        if self._labelled:
            yield lambda: check_point_labels(labels, count_points(scan, self.bin_width))
        else:
            yield lambda: count_points(scan, self.bin_width)

    def _paths(self, frame: str) -> tuple[Path, Path]:
        sequence, stem = frame.split("/")
        folder = self._folder / sequence
        return folder / f"velodyne/{stem}.bin", folder / f"labels/{stem}.label"


def are_raw_ids(labels: np.ndarray) -> bool:
    """Other data sets borrow the layout, and number their classes from 0 without its gaps."""
    ids, known = set(np.unique(labels).tolist()), set(IGNORED_IDS).union(*RAW_IDS.values())
    return ids <= known and max(ids, default=0) >= _FIRST_TELLING_ID


def _choose_sequences(split: str, chosen: Sequence[int | str] | None) -> list[str]:
    """Folder names. Only the split's own may be chosen, so that splits cannot overlap."""
    names = [f"{number:02}" for number in SEQUENCES[split]]
    if chosen is None:
        return names
    wanted = {str(name).zfill(2) for name in chosen} if isinstance(chosen, list | tuple) else None
    if not wanted or not wanted <= set(names):
        raise ValueError(
            f"sequences must be a list of some of the {split} split's, {', '.join(names)}, "
            f"not {chosen!r}"
        )
    return sorted(wanted)
