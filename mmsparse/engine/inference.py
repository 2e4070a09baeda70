"""Using a trained model on any cloud."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from mmsparse import ops
from mmsparse.datasets.base import LidarDataset
from mmsparse.datasets.block_grid import Block, BlockGrid
from mmsparse.datasets.encoding import Encoding, localise
from mmsparse.engine import mmdet3d, schema, tree
from mmsparse.engine.checkpoint import load_checkpoint, load_weights
from mmsparse.engine.config import RunConfig, choose_device, load_config
from mmsparse.engine.evaluate import restore_model
from mmsparse.io import PointCloud, read_points
from mmsparse.models import Batch, Model
from mmsparse.registry import DATASETS
from mmsparse.utils.files import StrPath
from mmsparse.utils.progress import track

CONTEXT = 1 / 6  # of a block's width: how far a segmentor sees past each of its sides
SEAM_IOU = 0.1  # boxes of two blocks that overlap more are one object

Output = dict[str, np.ndarray]


@dataclass(frozen=True)
class Prediction:
    """
    Attributes:
        classes: The model's class names.
        labels: int64 indices into `classes`, of each box or of each point. A row of an array
            whose x, y or z is not finite gets -1.
        boxes: (G, 7) float64 in the cloud's coordinates, best first; None in segmentation.
        scores: (G,), from 0 to 1; None in segmentation.
        velocities: (G, 2) along x and y, from a detector that has them.
        values: The point labels as the training data had them; None in detection.
    """

    classes: tuple[str, ...]
    labels: np.ndarray
    boxes: np.ndarray | None = None
    scores: np.ndarray | None = None
    velocities: np.ndarray | None = None
    values: np.ndarray | None = None


class Predictor:
    """A trained model, and how its input is made. `load_model` gives one.

    Attributes:
        module: The network, in evaluation mode.
        classes: The names of the labels.
        task: "detection" or "segmentation".
    """

    def __init__(self, module: Model, encoding: Encoding) -> None:
        self.module, self.classes, self.encoding = module.eval(), module.classes, encoding
        self._width = module.in_channels - 3 * encoding.room  # of a point as it is given
        self.task = "detection" if hasattr(module, "bbox_head") else "segmentation"

    def predict(
        self, points: StrPath | PointCloud | np.ndarray | torch.Tensor, name: str = "the cloud"
    ) -> Prediction:
        """Takes a file, a cloud, or an array of x, y, z and the fields that the model reads.

        `name` is for error messages.
        """
        if isinstance(points, str | os.PathLike):
            return self._predict_cloud(read_points(points), os.fspath(points))
        if isinstance(points, PointCloud):
            return self._predict_cloud(points, name)
        return self._predict_array(points, name)

    def _predict_cloud(self, cloud: PointCloud, name: str) -> Prediction:
        features = self.encoding.features(cloud.fields, len(cloud.xyz), name)
        features = np.pad(features, ((0, 0), (0, self.encoding.zeros)))
        if 3 + features.shape[1] != (width := self._width):
            raise ValueError(
                f"the model takes {width} values a point, and its dataset does not say which "
                f"fields of {name} they are; give it an array"
            )
        return self._result(self._run(cloud.xyz, features, name))

    def _predict_array(self, points: Any, name: str) -> Prediction:
        array = np.asarray(points.detach().cpu().double() if torch.is_tensor(points) else points)
        width, names = self._width, list(self.encoding.fields)
        if array.ndim != 2 or array.shape[1] != width or array.dtype.kind not in "fiu":
            columns = ", ".join(["x, y, z", *names, *["..."] * (width > 3 + len(names))])
            raise ValueError(
                f"the model takes (N, {width}) numbers ({columns}), not {array.dtype} {array.shape}"
            )
        finite = np.isfinite(array[:, :3]).all(1)
        array = array[finite]
        fields = {key.lower(): array[:, column] for column, key in enumerate(names, 3)}
        rest = np.nan_to_num(array[:, 3 + len(names) :].astype(np.float32), posinf=0, neginf=0)
        features = np.concatenate([self.encoding.features(fields, len(array), name), rest], 1)
        output = self._run(array[:, :3].astype(np.float64), features, name)
        if "boxes" not in output:
            labels = np.full(len(finite), -1)
            labels[finite], output["labels"] = output["labels"], labels
        return self._result(output)

    def _result(self, output: Output) -> Prediction:
        labels = output["labels"].astype(np.int64)
        if "boxes" in output:
            return Prediction(
                self.classes, labels, output["boxes"], output["scores"], output.get("velocities")
            )
        values = np.array([*(self.encoding.values or range(len(self.classes))), -1])
        return Prediction(self.classes, labels, values=values[labels])

    def _run(self, xyz: np.ndarray, features: np.ndarray, name: str) -> Output:
        size = self.encoding.block_size
        if size is None or not len(xyz):
            origin = self.encoding.origin(xyz, name)
            if self.encoding.room:
                shares = (xyz - origin) / (xyz - origin).max(0, initial=1e-6)
                features = np.concatenate([features, shares.astype(np.float32)], 1)
            return self._pass(xyz, features, origin, name)
        grid = BlockGrid(xyz, size, name)
        if self.task == "detection":
            bounds: Any = self.module.point_range  # it sees all of that
            margin = max(min(-bounds[0], -bounds[1], bounds[3], bounds[4]) - size / 2, 0)
            return _join_boxes(self._passes(grid, margin, xyz, features, name), margin / 4)
        labels = np.empty(len(xyz), np.int64)
        for block, output in self._passes(grid, CONTEXT * size, xyz, features, name):
            labels[block.rows] = output["labels"][: len(block.rows)]
        return {"labels": labels}

    def _passes(
        self, grid: BlockGrid, margin: float, xyz: np.ndarray, features: np.ndarray, name: str
    ) -> Iterator[tuple[Block, Output]]:
        """Each block, measured as in training, with the points around it after its own."""
        blocks = grid.blocks()
        origins = grid.origins(blocks, wide=self.task == "segmentation")
        for number, block in track(blocks.items(), "Predicting blocks"):
            rows = np.concatenate([block.rows, grid.surroundings(blocks, number, margin)])
            yield block, self._pass(xyz[rows], features[rows], origins[number], name)

    def _pass(self, xyz: np.ndarray, features: np.ndarray, origin: np.ndarray, name: str) -> Output:
        batch = Batch.pack([{"id": name, "points": localise(xyz, features, origin)}])
        try:
            with torch.no_grad():
                (output,) = self.module.predict(self.module.prepare(batch))
        except FloatingPointError as error:
            raise FloatingPointError(f"{name}: {error}") from error
        if "boxes" in output:
            output["boxes"] = output["boxes"].astype(np.float64)
            output["boxes"][:, :3] += origin
        # With no points, a detector's biases alone could give boxes.
        return output if len(xyz) else {key: rows[:0] for key, rows in output.items()}


def _join_boxes(passes: Iterator[tuple[Block, Output]], slack: float) -> Output:
    """Blocks keep the boxes up to `slack` past their sides, so that none falls between two."""
    parts = []
    for block, output in passes:
        own = (np.abs(output["boxes"][:, :2] - block.centre) <= block.half + slack).all(1)
        parts.append({key: rows[own] for key, rows in output.items()})
    found = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    kept = np.zeros(len(found["labels"]), bool)
    for label in np.unique(found["labels"]):
        rows = np.flatnonzero(found["labels"] == label)
        boxes = found["boxes"][rows, :7]
        boxes[:, :3] -= boxes[0, :3]
        scores = torch.from_numpy(found["scores"][rows])
        kept[rows[ops.nms3d(torch.from_numpy(boxes).float(), scores, SEAM_IOU).numpy()]] = True
    order = np.flatnonzero(kept)[np.argsort(-found["scores"][kept], kind="stable")]
    return {key: rows[order] for key, rows in found.items()}


def load_model(
    checkpoint: StrPath,
    config: StrPath | Mapping[str, Any] | RunConfig | None = None,
    device: str | torch.device | None = None,
) -> Predictor:
    """A trained model, ready to `predict`. Nothing in the checkpoint is run as code.

    Args:
        checkpoint: One of ours, or with a `config` one of mmdetection3d's.
        config: By default the one in the checkpoint.
        device: By default the GPU, if there is one.
    """
    target = choose_device(None if device is None else str(device))
    foreign = mmdet3d.is_mmdet3d_checkpoint(checkpoint)
    if config is None:
        if foreign:
            raise ValueError(f"{checkpoint} is mmdetection3d's: give our config of that model too")
        contents = load_checkpoint(checkpoint)
        settings = tree.resolve(contents["config"], contents["config"])
        schema.check_registered(settings.get("model"), "model")
        module = schema.build_section("model", settings.get("model"))
        load_weights(module, contents["state_dict"])
    else:
        run = config if isinstance(config, RunConfig) else load_config(config)
        settings = run.resolved()
        if foreign:
            module = schema.build_section("model", run.model)
            mmdet3d.load_mmdet3d_weights(module, checkpoint)
        else:
            module = restore_model(replace(run, device="cpu"), checkpoint)
    return Predictor(module.to(target), _encoding(settings, module))


def _encoding(settings: Mapping[str, Any], module: Model) -> Encoding:
    section = settings.get("train_dataset") or settings.get("val_dataset") or {}
    DATASETS.import_from_location()
    dataset = DATASETS.module_dict.get(str(section.get("type")).removeprefix("mmsparse."))
    known = isinstance(dataset, type) and issubclass(dataset, LidarDataset)
    encoding = (dataset if known else LidarDataset).encoding(section, module.in_channels)
    if 3 + len(encoding.fields) > module.in_channels:
        raise ValueError(
            f"the dataset gives {3 + len(encoding.fields)} values a point, but model.in_channels "
            f"is {module.in_channels}"
        )
    return encoding
