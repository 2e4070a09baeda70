"""Kalman filters of boxes. Each of a box's seven values has its own, of the value and its rate.

Tracks are the rows of a structured array, and are kept in the frame of the latest cloud.
"""

import numpy as np

FIELDS = [
    ("box", float, 7),
    ("rate", float, 7),  # a second
    ("box_variance", float, 7),
    ("covariance", float, 7),
    ("rate_variance", float, 7),
    ("surprise", float, 7),  # the last residual, in standard deviations; 0 after a miss
]
SIZE_DRIFT = 0.1 * np.array([0, 0, 0, 1, 1, 1, 0])  # in variances of a detection, a second


def move(tracks: np.ndarray, matrix: np.ndarray) -> None:
    """Takes the tracks into another frame, by a rigid (4, 4) matrix."""
    box, rate = tracks["box"], tracks["rate"]
    box[:, :3] = box[:, :3] @ matrix[:3, :3].T + matrix[:3, 3]
    rate[:, :3] = rate[:, :3] @ matrix[:3, :3].T
    x, y = matrix[:2, :2] @ [np.cos(box[:, 6]), np.sin(box[:, 6])]
    box[:, 6] = np.arctan2(y, x)


def predict(tracks: np.ndarray, step: float, agility: np.ndarray, noise: np.ndarray) -> None:
    """Goes `step` seconds on. `agility` (T, 7) is the variance that rates gain in a second."""
    covariance, rate_variance = tracks["covariance"], tracks["rate_variance"]
    gained = agility * step
    tracks["box"] += tracks["rate"] * step
    spread = 2 * covariance + step * (rate_variance + gained / 3)
    tracks["box_variance"] += step * (spread + noise * SIZE_DRIFT)
    covariance += step * (rate_variance + gained / 2)
    rate_variance += gained


def residuals(boxes: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """`boxes - expected`, where a box that points backwards is the same box."""
    difference = boxes - expected
    difference[..., 6] -= np.pi * np.rint(difference[..., 6] / np.pi)
    return difference


def correct(tracks: np.ndarray, boxes: np.ndarray, noise: np.ndarray) -> None:
    """Takes in one of the (T, 7) boxes each, whose errors have the variances `noise`."""
    residual, total = residuals(boxes, tracks["box"]), tracks["box_variance"] + noise
    tracks["surprise"] = residual / np.sqrt(total)
    _observe(tracks, "box", "rate", residual, total)


def correct_velocities(tracks: np.ndarray, velocities: np.ndarray, noise: float) -> None:
    """Takes in (T, 2) velocities, with NaN for unknown, whose errors have the variance `noise`."""
    measured = np.full((len(tracks), 7), np.nan)
    measured[:, :2] = velocities
    total = np.where(np.isnan(measured), np.inf, tracks["rate_variance"] + noise)
    _observe(tracks, "rate", "box", np.nan_to_num(measured - tracks["rate"]), total)


def _observe(
    tracks: np.ndarray, seen: str, other: str, residual: np.ndarray, total: np.ndarray
) -> None:
    covariance, variance = tracks["covariance"], tracks[f"{seen}_variance"]
    gain, other_gain = variance / total, covariance / total
    tracks[seen] += gain * residual
    tracks[other] += other_gain * residual
    tracks[f"{other}_variance"] -= other_gain * covariance
    covariance *= 1 - gain
    variance *= 1 - gain
