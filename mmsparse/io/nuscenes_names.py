"""The classes and splits of the nuScenes detection benchmark."""

CATEGORIES = {
    "car": ["vehicle.car"],
    "truck": ["vehicle.truck"],
    "construction_vehicle": ["vehicle.construction"],
    "bus": ["vehicle.bus.bendy", "vehicle.bus.rigid"],
    "trailer": ["vehicle.trailer"],
    "barrier": ["movable_object.barrier"],
    "motorcycle": ["vehicle.motorcycle"],
    "bicycle": ["vehicle.bicycle"],
    "pedestrian": [
        f"human.pedestrian.{kind}"
        for kind in ("adult", "child", "construction_worker", "police_officer")
    ],
    "traffic_cone": ["movable_object.trafficcone"],
}
CLASSES = tuple(CATEGORIES)

# For each version, our names of its splits and the official ones.
SPLITS = {
    "v1.0-trainval": {"train": "train", "val": "val"},
    "v1.0-mini": {"train": "mini_train", "val": "mini_val"},
    "v1.0-test": {"test": "test"},
}

_VAL_SCENES = (
    "3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 "
    "632-638 770-771 775 777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972 "
    "1059-1073"
)


def val_scenes(version: str) -> list[str]:
    """The tables do not say which scenes are for validation. All others are for training."""
    runs = (run.split("-") for run in ("103 916" if "mini" in version else _VAL_SCENES).split())
    return [f"scene-{n:04}" for run in runs for n in range(int(run[0]), int(run[-1]) + 1)]
