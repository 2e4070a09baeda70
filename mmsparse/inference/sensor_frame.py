"""Whether a cloud lies within the range of a detector that works in its sensor's frame."""

import warnings
from typing import Any

import numpy as np

from mmsparse.datasets.input_spread import WAY_OUT
from mmsparse.utils.columns import within_range

MUCH_OUTSIDE, NEARLY_ALL_OUTSIDE = 0.5, 0.9  # shares of the points: to warn of, and to refuse


def share_outside(model: Any, xyz: np.ndarray) -> float:
    inside = np.count_nonzero(within_range(xyz, model.point_range))
    return 1 - inside / len(xyz) if len(xyz) else 0.0


def check_sensor_frame(model: Any, xyz: np.ndarray, name: str) -> float:
    """The share of (N, 3) points outside a detector's range. Nearly all raises, and most warns."""
    share = share_outside(model, xyz)
    where = f"outside the model's range, {list(model.point_range)}"
    if share >= NEARLY_ALL_OUTSIDE:
        raise ValueError(
            f"{name}: {share:.0%} of its points lie {where}. The model works in its sensor's "
            f"frame: move the cloud there, train with recentre=True, {WAY_OUT}"
        )
    if share > MUCH_OUTSIDE:  # without the name, so that a recording warns once
        warnings.warn(f"over half of a cloud lies {where}; nothing is found there", stacklevel=2)
    return share
