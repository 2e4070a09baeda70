"""Refusing to score data that `predict` or `init` would refuse."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmsparse.config.run_config import RunConfig
from mmsparse.config.schema import encoding_of
from mmsparse.datasets import FolderDataset
from mmsparse.datasets.base import LidarDataset
from mmsparse.datasets.folder.box_fit import check_fit, file_to_check, inspect_boxes
from mmsparse.datasets.input_spread import InputSpread, Remedies
from mmsparse.engine.training_data import names_training_path, spaced_samples
from mmsparse.inference.sensor_frame import check_sensor_frame
from mmsparse.models import Model
from mmsparse.utils.progress import track

CONVERT = Remedies("in its files", "in its files")
STATE_Z = (
    "If so, add --cfg-options val_dataset.box_z=centre, or else go on regardless with --no-check "
    "(check=False)"
)


def check_scored_data(
    dataset: Any, config: RunConfig, model: Model, checkpoint: Mapping[str, Any]
) -> None:
    """Checks every cloud of a folder, whole, and some samples of any other dataset."""
    encoding, spread = encoding_of(config.val_dataset, model), InputSpread.stored_in(checkpoint)
    detects = hasattr(model, "bbox_head")

    def check(xyz: np.ndarray, features: np.ndarray, name: str, remedies: Remedies) -> None:
        if spread:
            spread.check(xyz, encoding.magnitudes(features), name, remedies)
        if detects and not (encoding.recentre or encoding.block_size):
            check_sensor_frame(model, xyz, name)

    if isinstance(dataset, FolderDataset):
        (reader, frames), objects = dataset.files_to_read(), {}
        key = "fields" if "fields" in config.resolved() else "val_dataset.fields"
        remedies = CONVERT._replace(field=f"with --cfg-options {key}.{{field}}=DIVISOR")
        # For the training folder, `init` has been told what its boxes mean.
        new_boxes = detects and not names_training_path(config.val_dataset or {}, checkpoint)
        for frame in track(frames, "Checking"):
            cloud, name = reader.cloud(frame), str(frame.cloud)
            features = encoding.features(cloud.fields, len(cloud), name)
            check(cloud.xyz, features, name, remedies)
            if new_boxes:
                objects[file_to_check(frame)] = inspect_boxes(cloud.xyz, reader.boxes(frame))
        check_fit(objects, STATE_Z)
    elif isinstance(dataset, LidarDataset):
        for index in spaced_samples(dataset):
            points = dataset.load(index)["points"]
            check(points[:, :3], points[:, 3:], f"sample {dataset.ids[index]}", CONVERT)
