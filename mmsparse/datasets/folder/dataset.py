"""The dataset of a folder."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.datasets.base import LidarDataset, Pipeline, Sample, check_files
from mmsparse.datasets.encoding import Encoding
from mmsparse.datasets.folder.layout import Frame, find_layout, stated_splits
from mmsparse.datasets.folder.reading import DETECTION, SEGMENTATION, Reader
from mmsparse.datasets.folder.splits import held_out_blocks, repeats
from mmsparse.datasets.folder.store import PieceStore
from mmsparse.registry import DATASETS
from mmsparse.utils.checks import check_fraction
from mmsparse.utils.classes import check_classes, class_indices
from mmsparse.utils.files import StrPath

SPLITS = ("train", "val", "test", "all")


@DATASETS.register_module()
class FolderDataset(LidarDataset):
    """Clouds with boxes or point labels, in any of the layouts of docs/own_data.md.

    Args:
        split: "train", "val", "test" or "all".
        task: "detection" or "segmentation".
        label_values: For each class, what the files call it: one value or a list. By default its
            name in boxes and its index in point labels. All else is ignored.
        label_field: The field with the point labels, or None if they have files of their own.
        fields, recentre, block_size: See `Encoding`.
        split_by: Where the folder states no validation set, hold out "files" or "blocks".
        val_share: How much to hold out.
        balance: In "train", repeat the blocks that have rare classes.
        box_z, yaw_unit: Say "centre" or "degrees" if the boxes are read otherwise than was meant.
        exclude: Clouds to leave out, by their paths under `data_root`.
    """

    def __init__(
        self,
        data_root: StrPath,
        split: str,
        classes: Sequence[str],
        task: str = DETECTION,
        label_values: Mapping[str, Any] | None = None,
        label_field: str | None = None,
        fields: Mapping[str, float | str] | None = None,
        recentre: bool = False,
        block_size: float | None = None,
        split_by: str = "files",
        val_share: float = 0.2,
        balance: bool = False,
        box_z: str = "bottom",
        yaw_unit: str = "radians",
        exclude: Sequence[str] = (),
        pipeline: Pipeline = (),
    ) -> None:
        if split not in SPLITS:
            raise ValueError(f"split must be one of {', '.join(SPLITS)}, not {split!r}")
        if split_by not in ("files", "blocks"):
            raise ValueError(f"split_by must be files or blocks, not {split_by!r}")
        if block_size is None and (split_by == "blocks" or balance):
            raise ValueError(f"{'balance' if balance else 'split_by=blocks'} needs a block_size")
        self.split, self._share = split, check_fraction("val_share", val_share)
        encoding = Encoding(fields or {}, recentre, block_size, label_field=label_field)
        self._reader = Reader(task, encoding, box_z, yaw_unit)
        self._label_of = _label_table(classes, _values_of(classes, task, label_values))
        super().__init__((), classes, pipeline)

        frames, by_blocks = self._frames(data_root, exclude, split_by == "blocks")
        self._stores = [PieceStore(self._reader, frame) for frame in frames]
        self._pieces = [(store, 0) for store in self._stores]
        if block_size is not None:
            check_files(self._stores, lambda store: [store.census])
            self._pieces = self._blocks(by_blocks, balance and split == "train")
        if not self._pieces:
            raise ValueError(f"{self._root} has no labelled {split_by} left for the {split} split")
        self.ids = [
            store.frame.name + (f" block {index}" if block_size else "")
            for store, index in self._pieces
        ]

    @classmethod
    def encoding(cls, settings: Mapping[str, Any], in_channels: int) -> Encoding:
        values = None
        if settings.get("task") == SEGMENTATION:
            own = _values_of(settings["classes"], SEGMENTATION, settings.get("label_values"))
            values = tuple(first for first, *_ in own)
        return Encoding(
            settings.get("fields") or {},
            settings.get("recentre", False),
            settings.get("block_size"),
            values,
            settings.get("label_field"),
        )

    def _frames(
        self, data_root: StrPath, exclude: Sequence[str], by_blocks: bool
    ) -> tuple[list[Frame], bool]:
        """The split's frames, and whether it has only some of their blocks."""
        layout = find_layout(data_root)
        self._root = layout.root
        if isinstance(exclude, str):
            raise ValueError(f"exclude must be a list of names, not {exclude!r}")
        if unknown := set(exclude) - {frame.name for frame in layout.frames}:
            warnings.warn(f"exclude names {min(unknown)}, which is not there", stacklevel=1)
        wanted = [frame for frame in layout.frames if frame.name not in exclude]
        usable = {frame.name for frame in wanted if self._reader.is_labelled(frame)}
        splits = {
            name: [frame for frame in frames if frame.name in usable]
            for name, frames in (stated_splits(layout) | {"all": wanted}).items()
        }
        if not usable:
            missing = "boxes" if self._reader.task == DETECTION else "point labels"
            raise ValueError(f"no cloud in {layout.root} has a file of {missing}")
        if bare := [f.name for f in wanted if f.name not in usable and f.split != "test"]:
            warnings.warn(
                f"leaving out {len(bare)} of {len(wanted)} clouds, which have no label file, such "
                f"as {bare[0]}",
                stacklevel=1,
            )
        if splits.get("val") or self.split in ("test", "all"):
            return splits.get(self.split, []), False
        frames = splits.get("train", [])
        if by_blocks:
            return frames, True
        # The last ones, as neighbouring frames of a recording are nearly the same.
        held = max(round(len(frames) * self._share), self._share > 0)
        cut = max(len(frames) - held, 1)
        return frames[:cut] if self.split == "train" else frames[cut:], False

    def _blocks(self, by_blocks: bool, balance: bool) -> list[tuple[PieceStore, int]]:
        blocks, counts = [], []
        for store in self._stores:
            census = store.census()
            one_hot = self._labels(census.values)[:, None] == np.arange(len(self.classes))
            by_class = census.counts @ one_hot
            taken = by_class.any(1) | (self._reader.task == DETECTION)
            if by_blocks:
                held = held_out_blocks(census.sizes, census.counts, self._share)
                taken &= held == (self.split == "val")
            blocks += [(store, index) for index in np.flatnonzero(taken).tolist()]
            counts.append(by_class[taken])
        if balance and blocks:
            times = repeats(np.concatenate(counts))
            return [blocks[index] for index in np.repeat(np.arange(len(blocks)), times)]
        return blocks

    def _labels(self, values: np.ndarray) -> np.ndarray:
        distinct, inverse = np.unique(values, return_inverse=True)
        keys = (str(value).casefold() for value in distinct.tolist())
        return np.array([self._label_of.get(key, -1) for key in keys], np.int64)[inverse]

    def load(self, index: int) -> Sample:
        store, number = self._pieces[index]
        piece = store.piece(number)
        sample = {"id": self.ids[index], "points": piece.points, "meta": {"origin": piece.origin}}
        if self._reader.task == DETECTION:
            return sample | {"boxes": piece.boxes, "labels": self._labels(piece.values)}
        return sample | {"point_labels": self._labels(piece.values)}

    def check(self) -> None:
        check_files(self._stores, lambda store: [store.census])
        seen = {label for s in self._stores for label in self._labels(s.census().values).tolist()}
        if unseen := [name for label, name in enumerate(self.classes) if label not in seen]:
            if len(unseen) == len(self.classes) and self.split == "train":
                raise ValueError(f"no label in {self._root} has the class {' or '.join(unseen)}")
            warnings.warn(f"the {self.split} split has no {', '.join(unseen)}", stacklevel=1)
        self._prepare()

    def source(self) -> tuple[str, list[Path]]:
        settings = self._root.resolve(), self._reader, self._label_of, self.ids
        return repr(settings), [path for store in self._stores for path in store.files]


def _values_of(
    classes: Sequence[str], task: str, label_values: Mapping[str, Any] | None
) -> list[Sequence[int | str]]:
    """What the files call each class."""
    if not isinstance(label_values, Mapping | None):
        raise ValueError(f"label_values must be like dict(ground=2), not {label_values!r}")
    classes, given = check_classes(classes), dict(label_values or {})
    by_label = dict(zip(class_indices(given, classes, "label_values"), given.values(), strict=True))
    result: list[Sequence[int | str]] = []
    for label, name in enumerate(classes):
        if task == SEGMENTATION and given and label not in by_label:
            raise ValueError(f"label_values needs a value for {name}")
        own = by_label.get(label, name if task == DETECTION else label)
        result.append(own if isinstance(own, list | tuple) and own else [own])
        if any(type(value) not in (int, str) for value in result[-1]):
            raise ValueError(f"label_values.{name} must be whole numbers or names, not {own!r}")
    return result


def _label_table(classes: Sequence[str], values: list[Sequence[int | str]]) -> dict[str, int]:
    """From each value, as text in lower case, to its label."""
    table: dict[str, int] = {}
    for label, own in enumerate(values):
        for value in own:
            if (first := table.setdefault(str(value).casefold(), label)) != label:
                raise ValueError(
                    f"label_values: {value} is both {classes[first]} and {classes[label]}"
                )
    return table
