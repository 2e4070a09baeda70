"""From points to distinct cells."""

from typing import Any

import numpy as np


def sparse_quantize(
    coords: np.ndarray,
    voxel_size: Any = 1,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
) -> Any:
    """Sorted cells (V, 3) from the lowest on, then each one's first point and each point's cell."""
    cells = np.floor(coords / np.asarray(voxel_size)).astype(np.int32)
    cells -= cells.min(0)  # torchsparse 1.4 does so as it hashes them
    distinct, first, inverse = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    found = [distinct, *[first] * return_index, *[inverse.reshape(-1)] * return_inverse]
    return found if len(found) > 1 else distinct
