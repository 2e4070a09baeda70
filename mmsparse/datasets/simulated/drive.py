"""A drive along a made-up street, as a recording."""

import copy
from pathlib import Path

import numpy as np

from mmsparse.datasets.simulated.dataset import SENSOR_HEIGHT, check_settings, scan_street
from mmsparse.datasets.simulated.raycast import Solids
from mmsparse.datasets.simulated.street import OBJECT_CLASSES, Street
from mmsparse.io import Boxes, PointCloud
from mmsparse.io.poses import SECOND
from mmsparse.utils.boxes import wrap_angle
from mmsparse.utils.checks import check_count
from mmsparse.utils.files import StrPath, atomic_write

RATE = 10  # scans a second
SPEED, ONCOMING_SPEED = 5.0, 3.0  # metres a second
START = 1_700_000_000 * SECOND
_LANE = 1.3  # metres to either side of the sensor that are kept free
_OBJECTS_A_METRE = 1.0


def simulate_drive(
    path: StrPath,
    frames: int = 50,
    seed: int = 0,
    beams: int = 32,
    azimuths: int = 512,
    radius: float = 20.0,
) -> list[Boxes]:
    """Records a drive past parked and oncoming road users. It needs the extra `mmsparse[ros]`.

    Args:
        path: The `.mcap` file to write. It gets ten scans a second on `/points`, and `/tf`.
        frames: How many scans, up to 5,000.
        seed: The same seed gives the same drive.
        beams, azimuths, radius: As in `simulate_scene`.

    Returns:
        The true boxes of each scan, with their velocities and track ids.
    """
    from mmsparse.io.ros import messages
    from mmsparse.io.ros.mcap_writer import McapWriter

    check_settings(beams, azimuths, radius, 0)
    seconds = check_count("frames", frames, 1, 5000) / RATE
    rng, reach = np.random.default_rng(seed), radius + seconds * (SPEED + ONCOMING_SPEED) / 2
    street = Street(rng, reach, round(2 * reach * _OBJECTS_A_METRE))
    speeds = _sort_into_lanes(street)
    truth = []
    with atomic_write(Path(path)) as file:
        writer = McapWriter(file)
        for index in range(frames):
            time, stamp = index / RATE - seconds / 2, START + index * SECOND // RATE
            now = _seen_from_the_sensor(street, speeds * time, SPEED * time, radius)
            returns = scan_street(now, rng, beams, azimuths, radius)
            points, pose = returns.points(heading=0), np.eye(4)
            pose[0, 3] = SPEED * index / RATE
            fields, kept = {"intensity": points[:, 3]}, np.ones(len(points), bool)
            message = messages.cloud(PointCloud(points[:, :3].astype(float), fields, kept))
            message.header = messages.header(stamp, "lidar")
            writer.add("/tf", stamp, messages.transform(stamp, "odom", "lidar", pose))
            writer.add("/points", stamp, message)
            ids = np.flatnonzero(returns.seen)
            names = [OBJECT_CLASSES[label] for label in street.labels[ids]]
            truth.append(Boxes(now.boxes[ids], names, None, np.outer(speeds[ids], [1, 0]), ids))
        writer.finish()
    return truth


def _sort_into_lanes(street: Street) -> np.ndarray:
    """Gives each object's speed along x. What would be run over is lifted out of sight."""
    _, y, _, length, width, _, yaw = street.boxes.T
    across = (length * np.abs(np.sin(yaw)) + width * np.abs(np.cos(yaw))) / 2
    oncoming = y > 0
    in_the_way = (np.abs(y) - across < _LANE) | (oncoming & (np.abs(np.sin(yaw)) > 0.2))
    parts = street.solids.boxes
    for index in np.flatnonzero(oncoming & (np.cos(yaw) > 0)):  # these turn round
        own = street.solid_objects == index
        parts[own, :2] = 2 * street.boxes[index, :2] - parts[own, :2]
        street.boxes[index, 6] = wrap_angle(street.boxes[index, 6] + np.pi)
    parts[np.append(in_the_way, False)[street.solid_objects], 2] += 1000
    return -ONCOMING_SPEED * oncoming


def _seen_from_the_sensor(
    street: Street, moved: np.ndarray, driven: float, radius: float
) -> Street:
    now, parts = copy.copy(street), street.solids.boxes.copy()
    now.boxes = street.boxes.copy()
    for boxes, shifts in ((now.boxes, moved), (parts, np.append(moved, 0)[street.solid_objects])):
        boxes[:, 0] += shifts - driven
        boxes[:, 2] -= SENSOR_HEIGHT
    near = np.abs(parts[:, 0]) < radius + parts[:, 3:5].max(1)
    now.solids = Solids(parts[near], street.solids.rounded[near], street.solids.free_path[near])
    now.solid_labels, now.solid_objects = street.solid_labels[near], street.solid_objects[near]
    return now
