"""What `Predictor.predict` gives."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mmsparse.io import Boxes


@dataclass(frozen=True)
class Prediction:
    """What a model found in one cloud.

    Attributes:
        classes: The model's class names.
        labels: int64 indices into `classes`, of each box or of each point. A row of an array
            whose x, y or z is not finite gets -1.
        boxes: (G, 7) float64 in the cloud's coordinates, best first; None in segmentation.
        scores: (G,), from 0 to 1; None in segmentation.
        velocities: (G, 2) along x and y, from a detector that has them.
        class_values: What the training data had for each class, and -1; None in detection.
        outside: The share of the points that a detector did not see, as they lie beside, above or
            below its range. No object is found there.
        confidence: (N,) float32, the probability of each point's label, from a segmentor with a
            point branch.
        heights: (N,) above the ground, in the unit of the cloud's z, from a model with `terrain`.
    """

    classes: tuple[str, ...]
    labels: np.ndarray
    boxes: np.ndarray | None = None
    scores: np.ndarray | None = None
    velocities: np.ndarray | None = None
    class_values: np.ndarray | None = None
    outside: float = 0.0
    confidence: np.ndarray | None = None
    heights: np.ndarray | None = None

    @cached_property
    def values(self) -> np.ndarray | None:
        """The point labels as the training data had them; None in detection."""
        return None if self.class_values is None else self.class_values.take(self.labels)

    def from_score(self, min_score: float) -> "Prediction":
        """Returns a detector's prediction with only the boxes that score `min_score` or more."""
        kept = np.asarray(self.to_boxes().scores) >= min_score
        rows = {key: getattr(self, key) for key in ("labels", "boxes", "scores", "velocities")}
        return replace(self, **{key: one[kept] for key, one in rows.items() if one is not None})

    def to_boxes(self) -> Boxes:
        """Returns a detector's boxes, as a tracker and `write_boxes` take them."""
        if self.boxes is None:
            raise ValueError("this prediction has labels of points, and no boxes")
        names = [self.classes[label] for label in self.labels]
        return Boxes(self.boxes, names, self.scores, self.velocities)
