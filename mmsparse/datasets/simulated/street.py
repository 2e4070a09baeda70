"""Lays out a random street along x, with the ground at z = 0 and the sensor above the origin."""

import numpy as np

from mmsparse.datasets.simulated.raycast import Solids

OBJECT_CLASSES = ("Car", "Pedestrian", "Cyclist")
POINT_CLASSES = (*OBJECT_CLASSES, "Ground", "Building", "Vegetation", "Pole", "Clutter")
CAR, PEDESTRIAN, CYCLIST, GROUND, BUILDING, VEGETATION, POLE, CLUTTER = range(len(POINT_CLASSES))

_SHARES = (0.6, 0.2, 0.2)
_SIZES = np.array([[3.9, 1.65, 1.55], [0.8, 0.6, 1.73], [1.76, 0.6, 1.73]])
# The parts of each object, as fractions of its box:
# forward offset, bottom, length, width, height; then whether rounded, and the free path in metres.
_PARTS = (
    (
        (0, 0.15, 0.96, 0.94, 0.45, False, 0),  # body
        (-0.08, 0.6, 0.52, 0.84, 0.3, False, 0.5),  # windows
        (-0.08, 0.9, 0.46, 0.8, 0.07, False, 0),  # roof
        (0.3, 0, 0.15, 0.92, 0.15, False, 0),  # wheels
        (-0.3, 0, 0.15, 0.92, 0.15, False, 0),
    ),
    (
        (0.2, 0, 0.22, 0.5, 0.48, False, 0),  # legs
        (-0.2, 0, 0.22, 0.5, 0.48, False, 0),
        (0, 0.38, 0.5, 0.9, 0.5, True, 0),  # torso
        (0, 0.85, 0.27, 0.33, 0.14, True, 0),  # head
    ),
    (
        (0.28, 0, 0.4, 0.15, 0.42, True, 0.03),  # wheels
        (-0.28, 0, 0.4, 0.15, 0.42, True, 0.03),
        (0, 0.2, 0.25, 0.6, 0.38, False, 0),  # legs
        (0, 0.5, 0.35, 0.9, 0.38, True, 0),  # torso
        (0.08, 0.85, 0.13, 0.33, 0.14, True, 0),  # head
    ),
)
_PLACING_TRIES = 8
_SIDEWALK = 2.5


class Street:
    """Scenery out to `radius`, and up to `objects` road users on the road."""

    def __init__(self, rng: np.random.Generator, radius: float, objects: int) -> None:
        self._rng, self._radius = rng, radius
        self._rows: list[tuple[float, ...]] = []
        kerbs = -rng.uniform(4, 9), rng.uniform(4, 9)
        self.boxes, self.labels = self._place_objects(objects, *kerbs)
        for index, (box, label) in enumerate(zip(self.boxes, self.labels, strict=True)):
            self._add_object(index, box.tolist(), label)
        for kerb in kerbs:
            self._add_roadside(abs(kerb), np.sign(kerb))

        table = np.array(self._rows)
        self.solids = Solids(table[:, :7], table[:, 7] > 0, table[:, 8])
        self.solid_labels = table[:, 9].astype(np.int64)  # (K,) index into POINT_CLASSES
        self.solid_objects = table[:, 10].astype(np.int64)  # (K,) row of `boxes`, or -1

    def _place_objects(
        self, count: int, right: float, left: float
    ) -> tuple[np.ndarray, np.ndarray]:
        rng, tries = self._rng, count * _PLACING_TRIES
        # One class for all tries of an object, or small ones would win the crowded places.
        labels = rng.choice(len(OBJECT_CLASSES), count, p=_SHARES).repeat(_PLACING_TRIES)
        sizes = _SIZES[labels] * rng.uniform(0.9, 1.1, (tries, 3))
        in_lane = (labels != PEDESTRIAN) & (rng.random(tries) < 0.7)
        yaw = np.where(
            in_lane,
            rng.normal(0, 0.08, tries) + np.pi * rng.integers(2, size=tries),
            rng.uniform(-np.pi, np.pi, tries),
        )
        cos, sin = np.abs(np.cos(yaw)), np.abs(np.sin(yaw))
        reach_x = (sizes[:, 0] * cos + sizes[:, 1] * sin) / 2 + 0.2
        reach_y = (sizes[:, 0] * sin + sizes[:, 1] * cos) / 2 + 0.2
        x = rng.uniform(-self._radius, self._radius, tries)
        y = rng.uniform(right + reach_y, left - reach_y)

        free = np.hypot(np.abs(x) + reach_x, np.abs(y) + reach_y) < self._radius
        free &= (np.abs(x) > reach_x + 2.5) | (np.abs(y) > reach_y + 1.5)  # the sensor's own car
        placed = []
        for start in range(0, tries, _PLACING_TRIES):
            i = start + int(free[start : start + _PLACING_TRIES].argmax())
            if free[i]:
                placed.append(i)
                free &= (np.abs(x - x[i]) > reach_x + reach_x[i]) | (
                    np.abs(y - y[i]) > reach_y + reach_y[i]
                )
        return np.column_stack([x, y, np.zeros(tries), sizes, yaw])[placed], labels[placed]

    def _add_object(self, index: int, box: list[float], label: int) -> None:
        x, y, _, dx, dy, dz, yaw = box
        cos, sin = np.cos(yaw), np.sin(yaw)
        for ahead, bottom, length, width, height, rounded, free_path in _PARTS[label]:
            position = x + ahead * dx * cos, y + ahead * dx * sin, bottom * dz
            size = length * dx, width * dy, height * dz
            self._rows.append((*position, *size, yaw, rounded, free_path, label, index))

    def _add_roadside(self, kerb: float, side: float) -> None:
        """From the road outwards: a sidewalk with furniture, gardens, then houses."""
        uniform, radius = self._rng.uniform, self._radius
        garden = kerb + _SIDEWALK

        def add(label: int, x: float, y: float, z: float, *size: float, leafy: float = 0) -> None:
            self._rows.append((x, side * y, z, *size, 0, leafy > 0, leafy, label, -1))

        def spots(spacing: float) -> list[float]:
            return uniform(-radius, radius, self._rng.poisson(2 * radius / spacing)).tolist()

        add(GROUND, 0, kerb + _SIDEWALK / 2, 0, 2 * radius, _SIDEWALK, 0.12)
        for x in spots(10):  # long grass
            size = uniform(8, 20), 10.0, 0.8
            add(VEGETATION, x, garden + uniform(5, 12), -0.4, *size, leafy=1.5)
        for x in spots(18):
            add(POLE, x, kerb + 0.4, 0, 0.15, 0.15, uniform(3, 7))
        for x in spots(14):
            add(CLUTTER, x, kerb + uniform(1, 2), 0, *uniform(0.4, 1.4, 3))
        for x in spots(35):
            add(BUILDING, x, garden, 0, uniform(4, 12), 0.15, uniform(0.7, 1.8))
        for x in spots(2.5):
            size = uniform(2, 7), uniform(1.5, 4), uniform(1, 3.5)
            add(VEGETATION, x, garden + uniform(2, 14), -0.4, *size, leafy=uniform(0.4, 2))
        for x in spots(3):
            y, trunk, crown = garden + uniform(0.5, 30), uniform(0.8, 2.2), uniform(3, 7)
            add(VEGETATION, x, y, 0, 0.35, 0.35, trunk + 1)
            add(VEGETATION, x, y, trunk, crown, crown, crown, leafy=2.5)
        x = -radius - uniform(0, 10)
        while x < radius:
            length, depth = uniform(8, 22), uniform(8, 14)
            y = garden + uniform(3, 24) + depth / 2
            add(BUILDING, x + length / 2, y, 0, length, depth, uniform(5, 12))
            x += length + uniform(2, 18)
