"""A spinning LiDAR at the origin, among upright boxes and ellipsoids."""

from typing import NamedTuple

import numpy as np

from mmsparse.utils.boxes import rotate


class Solids(NamedTuple):
    boxes: np.ndarray  # (K, 7)
    rounded: np.ndarray  # (K,) the ellipsoid inside the box, instead of the box
    free_path: np.ndarray  # (K,) mean metres that a ray goes on inside: foliage, glass; 0 if opaque


def beam_pitches(beams: int) -> np.ndarray:
    """Radians, from the top. As in a Velodyne HDL-64E, the upper half are closer together."""
    return np.radians(np.interp(np.linspace(0, 1, beams), [0, 0.5, 1], [2.0, -8.6, -24.3]))


def cast_rays(
    solids: Solids,
    ground_z: float,
    pitches: np.ndarray,  # (B,)
    azimuths: np.ndarray,  # (A,)
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """For each ray (A, B): the horizontal distance to its hit or inf, and the solid hit or -1."""
    boxes = solids.boxes.astype(np.float32)
    slope = np.tan(pitches).astype(np.float32)
    azimuths = azimuths.astype(np.float32)

    # All beams of one azimuth cross a footprint together, so cull in the plane first.
    half = boxes[:, 3:6] / 2
    origin_u, origin_v = rotate(-boxes[:, 0], -boxes[:, 1], -boxes[:, 6])
    heading = azimuths - boxes[:, 6:7]  # (K, A)
    step_u, step_v = np.cos(heading), np.sin(heading)
    enter_u, leave_u = _cross_slab(origin_u[:, None], step_u, half[:, 0:1])
    enter_v, leave_v = _cross_slab(origin_v[:, None], step_v, half[:, 1:2])
    enter, leave = np.maximum(enter_u, enter_v), np.minimum(leave_u, leave_v)
    solid, column = np.nonzero((enter < leave) & (leave > 0))

    origin_w = -(boxes[:, 2] + half[:, 2])
    enter_w, leave_w = _cross_slab(origin_w[:, None], slope, half[:, 2:3])  # (K, B)
    enter = np.maximum(enter[solid, column, None], enter_w[solid])  # (pairs, B)
    leave = np.minimum(leave[solid, column, None], leave_w[solid])
    pair, beam = np.nonzero((enter < leave) & (enter > 0))
    solid, column, enter, leave = solid[pair], column[pair], enter[pair, beam], leave[pair, beam]

    curved = np.flatnonzero(solids.rounded[solid])
    k, a, b = solid[curved], column[curved], beam[curved]
    enter[curved], leave[curved] = _cross_unit_sphere(
        np.stack([origin_u[k], origin_v[k], origin_w[k]]) / half[k].T,
        np.stack([step_u[k, a], step_v[k, a], slope[b]]) / half[k].T,
    )
    stop = enter + solids.free_path[solid] * rng.standard_exponential(len(solid))
    hit = stop < leave
    ray, solid, stop = (column * len(slope) + beam)[hit], solid[hit], stop[hit]

    with np.errstate(divide="ignore"):
        distance = np.tile(np.where(slope < 0, ground_z / slope, np.inf), len(azimuths))
    distance = distance.astype(stop.dtype)
    np.minimum.at(distance, ray, stop)
    nearest = stop == distance[ray]
    target = np.full(len(distance), -1)
    target[ray[nearest]] = solid[nearest]
    return distance.reshape(len(azimuths), -1), target.reshape(len(azimuths), -1)


def _cross_slab(
    origin: np.ndarray, step: np.ndarray, half: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The interval of t in which |origin + t * step| < half."""
    with np.errstate(divide="ignore", invalid="ignore"):
        first, second = (-half - origin) / step, (half - origin) / step
    return np.minimum(first, second), np.maximum(first, second)


def _cross_unit_sphere(origin: np.ndarray, step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The interval of t in which |origin + t * step| < 1, for (3, N) rays; of no length if none."""
    speed = (step * step).sum(0)
    middle = -(origin * step).sum(0) / speed
    closest = origin + middle * step
    reach = np.sqrt(np.maximum(1 - (closest * closest).sum(0), 0) / speed)
    return middle - reach, middle + reach
