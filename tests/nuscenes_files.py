"""A small made-up nuScenes, in tables that its devkit accepts."""

import functools
import json
import subprocess
from collections import defaultdict

import numpy as np
import pytest

from mmsparse.evaluation.nuscenes_devkit import check_devkit, devkit_python
from mmsparse.io.nuscenes_names import CATEGORIES

SCENES = ["scene-0916", "scene-0061", "scene-0103"]  # the second is for training
KEY_TIMES = [0, 0.5, 1, 3]  # seconds; the last gap is too long for a one-sided velocity
SCAN_TIMES = [0, 0.25, 0.4, 0.5, 0.75, 1, 2.8, 2.9, 3]
OBJECTS = [name for names in CATEGORIES.values() for name in names] + ["animal"]
SENSORS = {"CAM_FRONT": "camera", "LIDAR_TOP": "lidar"}
START = 1532402927647951


def quaternion(rng, yaw, tilt):
    values = [np.cos(yaw / 2), *rng.normal(0, tilt, 2), np.sin(yaw / 2)]
    return (values / np.linalg.norm(values)).tolist()


def chain(records):
    tokens = ["", *(record["token"] for record in records), ""]
    for record, before, after in zip(records, tokens, tokens[2:], strict=False):
        record.update(prev=before, next=after)


def write_nuscenes(root, version="v1.0-mini", tilt=0.02):
    """Each scene has a turning vehicle, a LiDAR, a camera, and moving objects of every category."""
    rng, tables = np.random.default_rng(0), defaultdict(list)

    def add(table, **record):
        tables[table].append({"token": rng.bytes(16).hex(), **record})
        return tables[table][-1]

    def token(table, **record):
        return add(table, **record)["token"]

    def stamp(seconds):
        return START + round(seconds * 1e6)

    categories = [token("category", name=name) for name in OBJECTS]
    sensors = {c: token("sensor", channel=c, modality=m) for c, m in SENSORS.items()}
    log = token("log")
    add("map", filename="maps/a.png", log_tokens=[log])
    add("attribute", name="vehicle.moving"), add("visibility")
    for name in SCENES:
        scene, home = token("scene", name=name, log_token=log), rng.uniform(300, 900, 3) * [1, 1, 0]
        samples = [add("sample", scene_token=scene, timestamp=stamp(t)) for t in KEY_TIMES]
        chain(samples)
        for channel, sensor in sensors.items():
            place = dict(translation=[0.9, 0, 1.8], rotation=quaternion(rng, -1.57, tilt))
            mount, scans = token("calibrated_sensor", sensor_token=sensor, **place), []
            for t in SCAN_TIMES:
                place = dict(translation=np.add(home, [2 * t, t, 0]).tolist())
                folder = "samples" if t in KEY_TIMES else "sweeps"
                scan = add(
                    "sample_data",
                    sample_token=samples[np.searchsorted(KEY_TIMES, t)]["token"],
                    ego_pose_token=token("ego_pose", rotation=quaternion(rng, t, tilt), **place),
                    calibrated_sensor_token=mount,
                    timestamp=stamp(t),
                    is_key_frame=t in KEY_TIMES,
                    filename=f"{folder}/{channel}/{name}-{t}.pcd.bin",
                )
                scans.append(scan)
                if channel == "LIDAR_TOP":
                    points = rng.uniform([-15, -15, -2, 0, 0], [15, 15, 0, 255, 31], (300, 5))
                    points[:5, :2] /= 16
                    (root / scan["filename"]).parent.mkdir(parents=True, exist_ok=True)
                    points.astype("<f4").tofile(root / scan["filename"])
            chain(scans)
        for number, category in enumerate([] if "test" in version else categories):
            instance = token("instance", category_token=category)
            start = np.add(home, [6 * (number % 4) - 8, 6 * (number // 4) - 8, 1])
            speed, turned = rng.normal(0, 0.5, 3) * [1, 1, 0.1], rng.uniform(-3, 3)
            notes = [
                add(
                    "sample_annotation",
                    sample_token=sample["token"],
                    instance_token=instance,
                    attribute_tokens=[tables["attribute"][0]["token"]] * (number == 0),
                    translation=(start + speed * (t + 0.1 * t * t)).tolist(),
                    size=[1.5, 3, 2],
                    rotation=quaternion(rng, turned, 0),
                    num_lidar_pts=0 if (number, t) == (1, 0.5) else 9,
                    num_radar_pts=0,
                )
                for sample, t in zip(samples, KEY_TIMES, strict=True)
                if number < 3 or t < 2 or name == SCENES[0]
            ]
            chain(notes)
    (root / "maps").mkdir(exist_ok=True), (root / "maps/a.png").touch(), (root / version).mkdir()
    for table in [*tables, "instance", "sample_annotation"]:
        rng.shuffle(tables[table])
        (root / version / f"{table}.json").write_text(json.dumps(tables[table], indent=0))
    return root


@functools.cache
def has_devkit():
    try:
        check_devkit()
    except ImportError:
        return False
    return True


def require_devkit():
    if not has_devkit():
        pytest.skip("no nuScenes devkit: set MMSPARSE_NUSCENES_PYTHON to a python that has it")


def ask_devkit(code, *arguments):
    """Runs `code` beside the devkit, and gives the JSON that it prints."""
    require_devkit()
    command = [devkit_python(), "-c", code, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
