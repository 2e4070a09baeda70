"""Box geometry on numpy arrays. A box is (x, y, z bottom, dx, dy, dz, yaw)."""

import numpy as np

_FOOTPRINT = [0, 1, 3, 4, 6]
_UNIT_CORNERS = np.array([[0.5, 0.5], [-0.5, 0.5], [-0.5, -0.5], [0.5, -0.5]])


def wrap_angle(angle: np.ndarray) -> np.ndarray:
    """The same direction in [-pi, pi)."""
    return (angle + np.pi) % (2 * np.pi) - np.pi


def rotate(
    x: np.ndarray, y: np.ndarray, angle: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Turns (x, y) counter-clockwise about the origin, in the dtype of `x`."""
    cos, sin = np.cos(angle, dtype=x.dtype), np.sin(angle, dtype=x.dtype)
    return x * cos - y * sin, x * sin + y * cos


def footprint_corners(boxes: np.ndarray) -> np.ndarray:
    """(G, 7) -> (G, 4, 2), counter-clockwise from the front left."""
    local = _UNIT_CORNERS * boxes[:, None, 3:5]
    return np.stack(rotate(local[..., 0], local[..., 1], boxes[:, 6:7]), -1) + boxes[:, None, :2]


def bev_iou(a: np.ndarray, b: np.ndarray, aligned: bool = False) -> np.ndarray:
    """IoU of footprints: (N, 7), (M, 7) -> (N, M), or (N,) row by row if `aligned`."""
    if not aligned:
        i, j = np.nonzero(
            np.hypot(a[:, None, 0] - b[:, 0], a[:, None, 1] - b[:, 1])
            < (np.hypot(a[:, 3], a[:, 4])[:, None] + np.hypot(b[:, 3], b[:, 4])) / 2
        )
        out = np.zeros((len(a), len(b)))
        out[i, j] = bev_iou(a[i], b[j], True)
        return out
    a, b = a.astype(np.float64), b.astype(np.float64)
    corners = footprint_corners(a) - b[:, None, :2]
    poly = np.stack(rotate(corners[..., 0], corners[..., 1], -b[:, 6:7]), -1)
    half = b[:, None, None, 3:5] / 2
    step = (np.roll(poly, -1, 1) - poly)[:, :, None]
    with np.errstate(all="ignore"):
        t = np.concatenate([(s * half - poly[:, :, None]) / step for s in (-1, 1)], -1)[:, :, 0]
    t = np.sort(
        np.clip(np.nan_to_num(np.concatenate([t, np.zeros_like(t[..., :1])], -1)), 0, 1), -1
    )
    path = np.clip(poly[:, :, None] + t[..., None] * step, -half, half).reshape(len(a), 20, 2)
    after = np.roll(path, -1, 1)
    area = np.abs((path[..., 0] * after[..., 1] - path[..., 1] * after[..., 0]).sum(1)) / 2
    area[area < 1e-9] = 0
    return area / np.maximum(a[:, 3] * a[:, 4] + b[:, 3] * b[:, 4] - area, 1e-14)


def box_of_points(points: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """(P, 3+), (G, 7) -> (P,): the first box that holds each point, or -1."""
    owner = np.full(len(points), -1)
    for index in reversed(range(len(boxes))):
        x, y, z, dx, dy, dz, yaw = boxes[index]
        u, v = rotate(points[:, 0] - x, points[:, 1] - y, -yaw)
        w = points[:, 2] - z
        owner[(abs(u) < dx / 2) & (abs(v) < dy / 2) & (w >= 0) & (w <= dz)] = index
    return owner
