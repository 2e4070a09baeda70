"""A config for a folder in KITTI's layout, which `KittiDataset` reads as it is."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.autoconfig import detection
from mmsparse.autoconfig.architectures import Choice
from mmsparse.autoconfig.start import Start
from mmsparse.autoconfig.survey import Survey
from mmsparse.autoconfig.text import Data, Proposal, literal
from mmsparse.datasets import KittiDataset
from mmsparse.datasets.encoding import Encoding
from mmsparse.datasets.folder.layout import Frame, Layout
from mmsparse.datasets.folder.reading import DETECTION, Reader
from mmsparse.io import PointCloud

_SPLITS = ("train", "val")


def kitti_root(folder: Path) -> Path | None:
    """The folder that holds KITTI's `training/`, if `folder` is that or its `training/`."""
    root = folder.expanduser().absolute()
    if root.name == "training" and (root.parent / "ImageSets").is_dir():
        root = root.parent
    return root if all((root / "training" / k).is_dir() for k in ("label_2", "calib")) else None


def propose(root: Path, bin_width: int | None, start: Start | None, choice: Choice) -> Proposal:
    """The config for the frames of the folder's own training and validation lists."""
    for split in _SPLITS:
        if not (listing := root / "ImageSets" / f"{split}.txt").is_file():
            raise FileNotFoundError(
                f"{listing}: missing. KITTI's frames are shuffled from a few drives, so a split by "
                "name would score on scenes that were trained on. List the frames in train.txt "
                "and val.txt there"
            )
    layout, places, folder = Layout(root), {}, root / "training"
    for split in _SPLITS:
        dataset = KittiDataset(root, split, bin_width=bin_width)
        for index, frame in enumerate(dataset.ids):
            scan, labels = folder / f"velodyne/{frame}.bin", folder / f"label_2/{frame}.txt"
            layout.frames.append(Frame(f"{split}/{frame}", scan, [labels]))
            places[layout.frames[-1].name] = dataset, index
    unlisted = {*(folder / "label_2").glob("*.txt")} - {frame.boxes[0] for frame in layout.frames}
    layout.left_out |= dict.fromkeys(sorted(unlisted), "in no list of a split")
    reader = _InView(DETECTION, Encoding(), bin_width=bin_width, places=places)
    return detection.propose(
        layout, reader, z_is_stated=True, start=start, data_type=_KittiData, choice=choice
    )


@dataclass(frozen=True)
class _InView(Reader):
    """Gives the points that the camera sees, as only those are labelled."""

    places: Mapping[str, tuple[KittiDataset, int]] = field(default_factory=dict)

    def cloud(self, frame: Frame) -> PointCloud:
        dataset, index = self.places[frame.name]
        points = dataset.load(index)["points"]
        return PointCloud(points[:, :3].astype(np.float64), {}, np.ones(len(points), bool))


class _KittiData(Data):
    keeps_frame = True
    in_channels = "4"

    def __init__(self, survey: Survey, classes: list[str], **settings: Any) -> None:
        self.root, self.left_out = str(survey.layout.root), survey.layout.left_out
        self.bin_width = survey.reader.bin_width
        self.settings = {"fields": {"intensity": 1}}
        self.train, val = (KittiDataset(self.root, split, classes) for split in _SPLITS)
        self.split = f"{len(self.train)} clouds for training, {len(val)} for validation"

    def fields(self) -> str:
        return "# The input beside x, y and z is the scans' intensity, as it is."

    def datasets(self, pipeline: Iterable[str], shared: Iterable[str]) -> str:
        width = f", bin_width={literal(self.bin_width)}" if self.bin_width else ""
        steps = ",\n        ".join(pipeline)
        return f"""\
# {self.split}, as ImageSets/ lists them.
_data = dict(type="KittiDataset", data_root="${{data_root}}", classes="${{classes}}"{width})
train_dataset = dict(
    _data,
    split="train",
    pipeline=[
        {steps},
    ],
)
val_dataset = dict(_data, split="val")"""
