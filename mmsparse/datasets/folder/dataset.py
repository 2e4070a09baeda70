"""The dataset of a folder."""

import copy
import warnings
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.datasets.base import LidarDataset, check_files
from mmsparse.datasets.encoding import Encoding, direction_columns
from mmsparse.datasets.folder.block_splits import held_out_blocks, repeats
from mmsparse.datasets.folder.label_values import LabelValues
from mmsparse.datasets.folder.layout import Frame, find_layout, report_left_out
from mmsparse.datasets.folder.reading import DETECTION, SEGMENTATION, Reader
from mmsparse.datasets.folder.selection import Selection
from mmsparse.datasets.folder.store import PieceStore
from mmsparse.datasets.pipeline import Pipeline
from mmsparse.datasets.sweeps import MAX_SWEEPS
from mmsparse.io.poses import STILL
from mmsparse.io.scans import KITTI_WIDTH, NUSCENES_WIDTH, check_width
from mmsparse.registry import DATASETS
from mmsparse.structures import Field, Sample, declare
from mmsparse.utils.checks import check_count, check_fraction
from mmsparse.utils.files import StrPath

SPLITS = ("train", "val", "test", "all")


@DATASETS.register_module()
class FolderDataset(LidarDataset):
    """Clouds with boxes or point labels, in any of the layouts of docs/own_data.md.

    Args:
        data_root: The folder.
        split: "train", "val", "test" or "all".
        classes: Label i is `classes[i]`.
        task: "detection" or "segmentation".
        label_values: For each class, what the files call it: one value or a list. By default its
            name in boxes and its index in point labels. All else is ignored.
        label_field: The field with the point labels, or None if they have files of their own.
        fields, recentre, block_size, skip_pits, skip_noise: See `Encoding`.
        block_overlap, unit, terrain: Likewise, for segmentation. A block comes with the points
            within `block_overlap` of it in its file: in "train" those of other training blocks,
            and else all, with the label -1.
        sweeps: How many earlier clouds are moved into each, in detection. A point then ends with
            its age in seconds.
        poses: "none" for sweeps of a sensor that stands still. By default the folder's are used.
        split_by: Where the folder states no validation set, hold out "files" or "blocks".
        val_share: How much to hold out.
        balance: In "train", repeat the blocks that have rare classes.
        box_z, yaw_unit: "centre" or "degrees", for box files that do not define their own.
        exclude: Clouds to leave out, by their paths under `data_root`.
        pipeline: Transforms, or their configs.
        bin_width: How many values a point has in the `.bin` scans.
        vectors: The x, y and z among `fields` of each direction that turns with its point, such
            as `[["u", "v", "w"]]`. Normals are known by their usual names.

    Attributes:
        selection: Which of the folder's clouds are in which split.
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
        yaw_unit: str | None = None,
        exclude: Sequence[str] = (),
        pipeline: Pipeline = (),
        bin_width: int | None = None,
        vectors: Sequence[Sequence[str]] = (),
        skip_pits: bool = False,
        block_overlap: float | None = None,
        unit: float | None = None,
        terrain: bool = False,
        sweeps: int = 0,
        poses: str | None = None,
        skip_noise: bool = False,
    ) -> None:
        if split not in SPLITS:
            raise ValueError(f"split must be one of {', '.join(SPLITS)}, not {split!r}")
        if split_by not in ("files", "blocks"):
            raise ValueError(f"split_by must be files or blocks, not {split_by!r}")
        if block_size is None and (split_by == "blocks" or balance):
            raise ValueError(f"{'balance' if balance else 'split_by=blocks'} needs a block_size")
        self.split, self._share = split, check_fraction("val_share", val_share)
        if task == DETECTION and (block_overlap or unit or terrain):
            raise ValueError("block_overlap, unit and terrain are for segmentation")
        if check_count("sweeps", sweeps, 0, MAX_SWEEPS) and task != DETECTION:
            raise ValueError("sweeps are for detection")
        if poses not in (None, STILL):
            raise ValueError(
                f"poses must be None or {STILL!r}, not {poses!r}; a file of poses goes beside "
                "its clouds, as poses.txt or poses.csv"
            )
        encoding = Encoding(
            fields or {},
            recentre,
            block_size,
            label_field=label_field,
            skip_pits=skip_pits,
            block_overlap=block_overlap,
            unit=unit,
            terrain=terrain,
            skip_noise=skip_noise,
            zeros=int(sweeps > 0),
            sweeps=sweeps,
        )
        self._reader = Reader(
            task, encoding, box_z, yaw_unit, check_width("bin_width", bin_width), poses
        )
        self._values = LabelValues(classes, task, label_values)
        self._directions = direction_columns(encoding.fields, vectors)
        super().__init__((), classes, pipeline)

        layout = find_layout(data_root)
        self._root, self.selection = layout.root, Selection(layout, self._reader, exclude)
        if layout.class_lists and self._values.has_numbers():
            self._values.check_against(layout.class_names(), layout.class_lists)
        report_left_out(self._root, self.selection.left_out(every_split=split == "all"))

        own_split = split in ("train", "val") and not self.selection.states_validation()
        frames = self.selection.frames("train" if own_split else split)
        if own_split and split_by == "files":
            frames = self._share_of(frames)
        stores = [PieceStore(self._reader, frame) for frame in frames]
        pieces = [(store, 0) for store in stores]
        if block_size is not None:
            check_files(stores, lambda store: [store.census])
            by_blocks = own_split and split_by == "blocks"
            pieces = self._blocks(stores, by_blocks, balance and split == "train")
        if not pieces:
            raise ValueError(f"{self._root} has no labelled {split_by} left for the {split} split")
        self._use(pieces)

    @classmethod
    def encoding(cls, settings: Mapping[str, Any], in_channels: int) -> Encoding:
        """Returns the `Encoding` for the config's `settings` and the model's `in_channels`.

        It has the fields, divisors, origin, blocks and label values that those settings state.
        """
        values, merged, fields = None, [], settings.get("fields") or {}
        if settings.get("task") == SEGMENTATION:
            own = LabelValues(settings["classes"], SEGMENTATION, settings.get("label_values"))
            values = tuple(first for first, *_ in own.by_class)
            merged = [(one, at) for at, (_, *rest) in enumerate(own.by_class) for one in rest]
        usual_width = NUSCENES_WIDTH if "ring" in fields else KITTI_WIDTH
        return Encoding(
            fields,
            settings.get("recentre", False),
            settings.get("block_size"),
            values,
            settings.get("label_field"),
            bin_width=settings.get("bin_width") or usual_width,
            skip_pits=settings.get("skip_pits", False),
            block_overlap=settings.get("block_overlap"),
            unit=settings.get("unit"),
            terrain=settings.get("terrain", False),
            skip_noise=settings.get("skip_noise", False),
            zeros=int(bool(settings.get("sweeps"))),
            sweeps=settings.get("sweeps", 0),
            merged=tuple(merged),
        )

    def _use(self, pieces: list[tuple[PieceStore, int]]) -> None:
        self._pieces, self._stores = pieces, list(dict.fromkeys(store for store, _ in pieces))
        self._in_use = set(pieces)
        cut = self._reader.encoding.block_size
        self.ids = [store.frame.name + (f" block {i}" if cut else "") for store, i in pieces]

    def _share_of(self, frames: list[Frame]) -> list[Frame]:
        """Validation gets the last, as neighbouring frames of a recording are nearly the same."""
        held = max(round(len(frames) * self._share), self._share > 0)
        cut = max(len(frames) - held, 1)
        return frames[:cut] if self.split == "train" else frames[cut:]

    def _blocks(
        self, stores: list[PieceStore], by_blocks: bool, balance: bool
    ) -> list[tuple[PieceStore, int]]:
        blocks, counts = [], []
        for store in stores:
            census = store.census()
            one_hot = self._values.labels(census.values)[:, None] == np.arange(len(self.classes))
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

    def load(self, index: int) -> Sample:
        """Returns cloud or block `index`, as `LidarDataset.load`. Its `origin` is in `meta`."""
        store, number = self._pieces[index]
        piece = store.piece(number)
        sample = {"id": self.ids[index], "points": piece.points, "meta": {"origin": piece.origin}}
        if self._directions:
            declare(sample, points=Field("point", self._directions))
        labels = self._values.labels(piece.values)
        if self._reader.task == DETECTION:
            return sample | {"boxes": piece.boxes, "labels": labels, "velocities": piece.velocities}
        parts = [(piece.points, labels)]
        if self._reader.encoding.block_overlap:
            for other, part in store.surroundings(number, piece):
                if self.split != "train":  # each point is scored once
                    parts.append((part.points, np.full(len(part.points), -1)))
                elif (store, other) in self._in_use:
                    parts.append((part.points, self._values.labels(part.values)))
        points, labels = map(np.concatenate, zip(*parts, strict=True))
        return sample | {"points": points, "point_labels": labels}

    def check(self) -> None:
        """Names unfit files, and classes that no label has, then builds the caches."""
        check_files(self._stores, lambda store: [store.census])
        values = np.unique(np.concatenate([s.census().values.astype(str) for s in self._stores]))
        labels = self._values.labels(values)
        if unseen := [name for label, name in enumerate(self.classes) if label not in labels]:
            if len(unseen) == len(self.classes) and (len(values) or self.split == "train"):
                raise ValueError(
                    f"no label in the {self.split} split of {self._root} has the class "
                    f"{' or '.join(unseen)}; its labels are {', '.join(values[:10]) or 'empty'}"
                )
            warnings.warn(f"the {self.split} split has no {', '.join(unseen)}", stacklevel=1)
        if ignored := [value for value in values[labels < 0] if value and value[0] != "-"]:
            warnings.warn(f"labels of no class are ignored: {', '.join(ignored)}", stacklevel=1)
        self._prepare()

    def files_to_read(self) -> tuple[Reader, list[Frame]]:
        """Returns the reader of the files, and the frames that the samples come from."""
        return self._reader, [store.frame for store in self._stores]

    def source(self) -> tuple[str, list[Path]]:
        """Returns a text of the folder and how it is read, and the files of its frames."""
        settings = self._root.resolve(), self._reader, self._values.table, self.ids
        return repr(settings), [path for store in self._stores for path in store.files]

    def identities(self) -> list[str]:
        """Returns a digest of each sample's points, whatever its name and labels are."""
        check_files(self._stores, lambda store: [store.census])
        size = float(self._reader.encoding.block_size or 0)
        return [f"{store.census().digest} {size} {index}" for store, index in self._pieces]

    def overlap(self, identities: Collection[str]) -> list[bool]:
        """Returns, for each sample, whether its data is among `identities`.

        A block overlaps the same block, and all of a cloud that was cut in another way.
        """
        clouds = {identity.split()[0] for identity in identities}
        cuts = {identity.rpartition(" ")[0] for identity in identities}
        return [
            own in identities or (own.split()[0] in clouds and own.rpartition(" ")[0] not in cuts)
            for own in self.identities()
        ]

    def changed(self, trained_on: Mapping[str, str]) -> dict[str, str]:
        """Returns the samples of clouds that have a name from `trained_on`, but other points.

        Both give ids by identity. A name may have gained another suffix.
        """
        clouds = {identity.split()[0] for identity in trained_on}
        names = {id_.rpartition(".")[0] for id_ in trained_on.values()}
        return {
            own: id_
            for own, id_ in zip(self.identities(), self.ids, strict=True)
            if own.split()[0] not in clouds and id_.rpartition(".")[0] in names
        }

    def scored_labels(self) -> list[str]:
        """Returns the names of the clouds whose boxes carry scores, as predictions do."""
        return [store.frame.name for store in self._stores if self._reader.has_scores(store.frame)]

    def unseen(self, identities: Collection[str]) -> "FolderDataset":
        """Returns the samples that could have been trained on, but do not overlap `identities`."""
        pool = {frame.name for frame in self.selection.frames("train")}
        fresh = compress(self._pieces, np.logical_not(self.overlap(identities)))
        rest = copy.copy(self)
        rest.split = "val"
        rest._use([(store, index) for store, index in fresh if store.frame.name in pool])
        return rest
