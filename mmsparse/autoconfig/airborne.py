"""What a segmentor's config has for the tiles of a survey."""

from typing import Any

import numpy as np

from mmsparse.autoconfig.survey import RETURN_FIELDS, Survey
from mmsparse.datasets.encoding import LOCAL, PER_CLOUD, direction_columns

VOXELS, LEAST_WIDTH = (0.05, 10), 20  # metres: what suits the ground filter
COARSER = 1.25  # than other voxels, as the points' own shapes give the detail
BLOCK_VOXELS = 30  # along a side
NEIGHBOURS = 16
BATCH_SIZE, STEPS = 5, 3200  # a few minutes of a CPU, as every sample is as many voxels wide


def is_airborne(found: Survey, voxel: float, unit: float | None) -> bool:
    """Whether the clouds are wide pieces of a survey, and not rooms or a sensor's scans."""
    extents = found.extents() * (unit or 1)
    widths = extents[:, :2].max(1)
    low = np.median(extents[:, 2] / widths.clip(1e-9)) < 1.5
    placed = unit is not None or not found.share_a_frame()
    suits = np.median(widths) >= LEAST_WIDTH and VOXELS[0] <= voxel * (unit or 1) <= VOXELS[1]
    return bool(low and placed and suits)


def settings(found: Survey, unit: float | None) -> dict[str, Any]:
    """The dataset's. Clouds that state no unit are taken to be in metres."""
    fields = {
        name: LOCAL if name == "intensity" or scale == PER_CLOUD else scale
        for name, scale in found.fields().items()
    }
    return {"unit": unit or 1, "terrain": True, "skip_noise": True, "fields": fields}


def transforms(unit: float, fields: dict[str, Any]) -> list[str]:
    """The lines of the pipeline that make the training data look like other surveys."""

    def lengths(*metres: float) -> str:
        return ", ".join(f"{length / unit:.3g}" for length in metres)

    above = f"above={lengths(2)}"
    reshaping = [
        f'dict(type="RandomStretch", {above})',
        f'dict(type="RandomGables", widths=[{lengths(4, 14)}], {above})',
        f'dict(type="RandomTilt", slope=0.5, {above})',
    ]
    steps = [
        'dict(type="RandomThin", least=0.1)',
        *([] if direction_columns(fields, ()) else reshaping),  # normals would not follow it
        f'dict(type="RandomWaves", height={lengths(0.15)}, lengths=[{lengths(4, 40)}], '
        f"banks={lengths(2)})",
    ]
    local = [column for column, scale in enumerate(fields.values(), 3) if scale == LOCAL]
    returns = [column for column, name in enumerate(fields, 3) if name in RETURN_FIELDS]
    for columns, probability in ((local, 0.5), (returns, 0.3)):
        if columns:
            steps.append(f'dict(type="BlurFields", columns={columns}, probability={probability})')
    return steps
