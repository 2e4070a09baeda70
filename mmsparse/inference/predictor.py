"""A trained model, and the way of a cloud to it and back."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence, ValuesView
from functools import cached_property, partial
from itertools import tee
from typing import Any, NamedTuple, overload

import numpy as np
import torch

from mmsparse.datasets import rasters
from mmsparse.datasets.encoding import PER_CLOUD, Encoding, scaled
from mmsparse.datasets.input_spread import WAY_OUT, InputSpread
from mmsparse.inference import tiling
from mmsparse.inference.blending import block_reach, label_blended, voxel_lattice
from mmsparse.inference.heights import HeightCover
from mmsparse.inference.inputs import (
    NOISE,
    Cloud,
    as_cloud,
    finite_rows,
    fixed_divisors,
    noise_of,
    with_gaps,
)
from mmsparse.inference.passes import Passes, device_of, moved
from mmsparse.inference.precision import DTypeName, choose_dtype
from mmsparse.inference.prediction import Prediction
from mmsparse.inference.sensor_frame import check_sensor_frame, share_outside
from mmsparse.inference.tiling import Output, Pass
from mmsparse.io import PointCloud, read_points
from mmsparse.models import Model
from mmsparse.utils.checks import check_fraction, check_sizes
from mmsparse.utils.columns import take_rows, within_range
from mmsparse.utils.files import StrPath

Points = StrPath | PointCloud | np.ndarray | torch.Tensor

MOST_UNREACHED = 0.5  # of the points, on ground that is too steep or rough for a detector
_TELLING = 10_000  # at least half as many points of a large cloud tell its fields' units


class Reach(NamedTuple):
    """A point's label depends on all points within `near`, and on the outline within `far`."""

    near: float
    far: float


class Predictor:
    """A trained model, and how its input is made. `load_model` gives one.

    Args:
        module: The trained network.
        encoding: How a cloud becomes its input.
        spread: Of the training data. Without it, a cloud's units are not checked.
        dtype: What the model computes in, by default float32.
        cuda_graph: False never replays it as a CUDA graph.

    Attributes:
        classes: The names of the labels.
        class_values: What the training data had for each class, and then -1.
        task: "detection" or "segmentation".
    """

    def __init__(
        self,
        module: Model,
        encoding: Encoding,
        spread: InputSpread | None = None,
        dtype: DTypeName = None,
        cuda_graph: bool = True,
    ) -> None:
        self.classes, self.encoding, self.spread = module.classes, encoding, spread
        self.task = "detection" if hasattr(module, "bbox_head") else "segmentation"
        self._width = module.in_channels - 3 * encoding.room  # of a point as it is given
        self._divisors = fixed_divisors(encoding, module.in_channels)
        self.class_values = np.array([*(encoding.values or range(len(self.classes))), -1])
        dtype = choose_dtype(dtype, device_of(module))
        self._passes = Passes(module.eval(), dtype, cuda_graph, self._divisors)

    @property
    def module(self) -> Model:
        """The network, in evaluation mode."""
        return self._passes.model

    @property
    def dtype(self) -> torch.dtype:
        """What the network computes in on a GPU."""
        return self._passes.dtype

    @property
    def reach(self) -> Reach | None:
        """How far a label looks, in the model's unit. None if it depends on the whole cloud."""
        encoding = self.encoding
        if not encoding.block_overlap or PER_CLOUD in encoding.fields.values():
            return None
        near = block_reach(encoding)
        return Reach(near, near + encoding.terrain * rasters.REACH / (encoding.unit or 1))

    @cached_property
    def gives_confidence(self) -> bool:
        """Whether its point labels come with a `confidence`."""
        # Tried on one point, as the network, its blocks and the dataset's all have a say.
        fields = {name.lower(): np.ones(1) for name in self.encoding.fields}
        point = PointCloud(np.ones((1, 3)), fields, np.ones(1, bool))
        return self.predict(point, check=False).confidence is not None

    def in_model_units(
        self, cloud: PointCloud, divide: Mapping[str, float] | None = None
    ) -> PointCloud:
        """Returns what a model with a `reach` reads of `cloud`, as `predict` converts it.

        That is by `divide`, or by the cloud's coordinate system.
        """
        encoded = self._cloud(self.divisors(divide), cloud, "the cloud")
        fields = dict(zip(map(str.lower, self.encoding.fields), encoded.table.T[3:], strict=False))
        if encoded.noise is not None:
            fields[NOISE] = encoded.noise
        return PointCloud(encoded.xyz, fields, cloud.kept)

    def check_unit(self, cloud: PointCloud, divide: Mapping[str, float] | None, name: str) -> None:
        """Raises if `divide` contradicts the unit that `cloud`, which is called `name`, states."""
        divisor = self.divisors(divide).get("xyz")
        if divisor is None or self.encoding.unit is None or cloud.units is None:
            return
        if not np.allclose(self.encoding.factors(cloud.units) * divisor, 1, rtol=0.01):
            raise ValueError(
                f"{name}: its coordinate system has units of {cloud.units[0]:.4g} m, and "
                f"{cloud.units[1]:.4g} m in z, but --divide xyz={divisor:g} takes them for "
                f"{self.encoding.unit / divisor:.4g} m. Leave that out for this file, {WAY_OUT}"
            )

    def outline(self, cloud: PointCloud) -> np.ndarray:
        """Returns the rows of a `cloud` in the model's units that matter beyond `reach.near`.

        The outline of several parts' outlines is that of the whole.
        """
        if not (self.encoding.terrain and self.encoding.unit):
            return np.zeros(0, np.int64)
        return rasters.lowest_points(cloud.xyz * self.encoding.unit, noise_of(cloud, self.encoding))

    def check(self, cloud: PointCloud, name: str) -> None:
        """Raises as `predict` would for a `cloud` in the model's units, which is called `name`."""
        self._inspect(self._cloud({}, cloud, name), True)

    def label_part(
        self, cloud: PointCloud, wanted: np.ndarray, name: str, check: bool = True
    ) -> Prediction:
        """Returns the labels of some points, for a model with a `reach`.

        Args:
            cloud: Those points and their surroundings, in the model's units.
            wanted: (N,) bool, which they are.
            name, check: As in `predict`.
        """
        if self.reach is None:
            raise ValueError("this model's labels depend on the whole cloud: call predict")
        encoded = self._cloud({}, cloud, name)
        self._inspect(encoded, check)
        return self._result(encoded, self._label_blended(encoded, wanted), 0.0, 1)

    def read(self, path: StrPath, bin_width: int | None = None) -> PointCloud:
        """Returns the cloud in the file `path`.

        A `.bin` scan has `bin_width` values a point, by default as many as in the training data.
        """
        return read_points(path, bin_width, usual_width=self.encoding.bin_width)

    @overload
    def predict(self, points: Points, name: str = ..., **options: Any) -> Prediction: ...

    @overload
    def predict(
        self, points: Sequence[Points], name: str | Sequence[str] = ..., **options: Any
    ) -> list[Prediction]: ...

    def predict(  # type: ignore[misc]
        self,
        points: Points | Sequence[Points],
        name: str | Sequence[str] = "the cloud",
        *,
        divide: Mapping[str, float] | None = None,
        check: bool = True,
        min_score: float | None = None,
    ) -> Prediction | list[Prediction]:
        """Finds the boxes or the point labels of one cloud, or of each in a list.

        Args:
            points: A file, a cloud, or an (N, C) or (H, W, C) array of x, y, z and the fields that
                the model reads, unscaled, or a structured array that has them by name. In the last
                two, (0, 0, 0) is no point. Or a list of those, which a GPU takes several at a time.
            name: For error messages. A list may have one for each cloud.
            divide: Brings the input to the units of the training data, as `dict(xyz=1000,
                intensity=255)` does. Boxes come back in the cloud's own units.
            check: Refuse input that is off by a factor of 20 from the training data, that
                states another unit than `divide` does, or that lies nearly all outside a
                detector's range.
            min_score: Keep only the boxes that score this much.

        Returns:
            G boxes with their scores and labels, or a label for each point, (N,) or (H, W). A list
            gives a list of those.
        """
        if min_score is not None and self.task != "detection":
            raise ValueError("min_score is for boxes, and this model labels points")
        check_fraction("min_score", float(min_score or 0))
        divisors = self.divisors(divide)
        points = list(points) if isinstance(points, Iterator | ValuesView) else points
        several = _is_list_of_clouds(points)
        sources: Any = points if several else [points]
        names = [name] if isinstance(name, str) else list(name)
        if several and isinstance(name, str):
            names = [f"{name} at index {index}" for index in range(len(sources))]
        if len(names) != len(sources):
            raise ValueError(f"there are {len(sources)} clouds and {len(names)} names")
        clouds = map(partial(self._cloud, divisors, check=check), sources, names)
        recentres = self.task == "detection" and self.encoding.recentre
        run = self._in_pieces if self.encoding.block_size or recentres else self._whole
        found = [self._result(*one, divisors.get("xyz", 1)) for one in run(clouds, check)]
        found = [one.from_score(min_score) for one in found] if min_score else found
        return found if several else found[0]

    def divisors(self, divide: Mapping[str, float] | None) -> dict[str, float]:
        """Returns `divide` in lower case, once it is known to name only inputs of the model."""
        known = ["xyz", *(key.lower() for key in self.encoding.fields)]
        divisors = {}
        for key, value in (divide or {}).items():
            if key.lower() not in known:
                raise ValueError(f"cannot divide {key}: the model's inputs are {', '.join(known)}")
            (divisors[key.lower()],) = check_sizes(f"the divisor of {key}", [value], 1)
        return divisors

    def _cloud(
        self, divisors: Mapping[str, float], points: Points, name: str, check: bool = False
    ) -> Cloud:
        if isinstance(points, str | os.PathLike):
            name = os.fspath(points)
            points = self.read(name)
        if check and isinstance(points, PointCloud):
            self.check_unit(points, divisors, name)
        return as_cloud(points, name, self.encoding, self._width, divisors)

    def _whole(self, clouds: Iterator[Cloud], check: bool) -> Iterator[tuple[Cloud, Output, float]]:
        """Each cloud, its output, and the share of its points outside the model's range."""
        outside: list[float] = []

        def job(cloud: Cloud, origin: np.ndarray) -> tuple[dict[str, Any], Callable[[], None]]:
            sample = cloud.sample(slice(None), origin)
            return sample, lambda: outside.append(self._inspect(cloud, check))

        ahead, behind = tee((one, self.encoding.origin(one.xyz)) for one in clouds)
        outputs = self._passes.run(job(*pair) for pair in ahead)
        for index, (output, (cloud, origin)) in enumerate(zip(outputs, behind, strict=True)):
            yield cloud, moved(output, origin), outside[index]

    def _inspect(self, cloud: Cloud, check: bool) -> float:
        """Raises for an unfit cloud. Gives its share outside a range in the sensor's frame."""
        finite = finite_rows(cloud.table)
        xyz, table = (one if finite is None else one[finite] for one in (cloud.xyz, cloud.table))
        encoding = self.encoding
        if check and cloud.rounding > min(getattr(self.module, "voxel_size", [np.inf])) / 4:
            raise ValueError(
                f"{cloud.name}: so far from the origin, float32 has rounded its points to "
                f"{cloud.rounding:.2g}. Give the original coordinates as float64, {WAY_OUT}"
            )
        if check and self.spread:
            fields = {
                place: (name, scaled(values, self._divisors[3 + place]))
                for place, (name, values) in encoding.magnitudes(
                    table[:: len(table) // _TELLING + 1, 3:]
                ).items()
            }
            self.spread.check(xyz, fields, cloud.name)
        share = 0.0
        if self.task == "detection" and not (encoding.recentre or encoding.block_size):
            measure = partial(check_sensor_frame, name=cloud.name) if check else share_outside
            share = measure(self.module, xyz)
        encoding.check_frame(xyz, cloud.name)
        return share

    def _in_pieces(
        self, clouds: Iterator[Cloud], check: bool
    ) -> Iterator[tuple[Cloud, Output, float]]:
        """As `_whole`, for a model that sees a part of a cloud at a time."""
        for cloud in clouds:
            self._inspect(cloud, check)
            xyz, name, run = cloud.xyz, cloud.name, partial(self._passes.over_pieces, cloud)
            if self.encoding.block_overlap:
                yield cloud, self._label_blended(cloud, np.ones(len(xyz), bool)), 0.0
            elif not len(xyz):
                yield cloud, next(run([(slice(None), np.zeros(3))])), 0.0
            elif self.task == "detection":
                yield cloud, *self._detect_everywhere(xyz, run, name, check)
            else:
                size: Any = self.encoding.block_size
                yield cloud, tiling.label_in_blocks(xyz, size, self.encoding.floor, run, name), 0.0

    def _label_blended(self, cloud: Cloud, wanted: np.ndarray) -> Output:
        encoding, own = self.encoding, take_rows(cloud.xyz, wanted)
        low = own.min(0, initial=np.inf) - block_reach(encoding)
        high = own.max(0, initial=-np.inf) + block_reach(encoding)
        rows = np.flatnonzero(within_range(cloud.xyz, [*low[:2], *high[:2]]))
        lattice = voxel_lattice(self.module)
        try:
            xyz, fields = encoding.above_terrain(cloud.xyz, cloud.table[:, 3:], rows, cloud.noise)
            near = Cloud(cloud.name, np.concatenate([xyz, fields], 1, dtype=np.float32), xyz)
            run = partial(self._passes.over_pieces, near)
            output = label_blended(xyz, wanted[rows], encoding, lattice, len(self.classes), run)
        except ValueError as error:
            raise ValueError(f"{cloud.name}: {error}") from error
        if encoding.terrain:
            output["heights"] = (xyz[wanted[rows], 2] * cloud.height_unit).astype(np.float32)
        return output

    def _result(self, cloud: Cloud, output: Output, outside: float, unit: float) -> Prediction:
        labels = output["labels"].astype(np.int64, copy=False)
        if "boxes" in output:
            boxes = output["boxes"] * [*[unit] * 6, 1]
            velocities = output["velocities"] * unit if "velocities" in output else None
            return Prediction(
                self.classes, labels, boxes, output["scores"], velocities, None, outside
            )
        if "shares" in output:
            output["confidence"] = np.where(labels < 0, np.nan, output["shares"].max(1))
        confidence, heights = (
            with_gaps(output[key], cloud.kept).reshape(cloud.shape) if key in output else None
            for key in ("confidence", "heights")
        )
        return Prediction(
            self.classes,
            with_gaps(labels, cloud.kept).reshape(cloud.shape),
            class_values=self.class_values,
            confidence=confidence,
            heights=heights,
        )

    def _detect_everywhere(
        self, xyz: np.ndarray, run: Pass, name: str, check: bool
    ) -> tuple[Output, float]:
        bounds: Any = self.module.point_range
        cover = HeightCover(self.module, xyz, run)
        if size := self.encoding.block_size:
            output = tiling.detect_in_blocks(xyz, size, bounds, self.encoding.floor, cover, name)
        else:
            origin = self.encoding.origin(xyz)
            output = tiling.detect_in_tiles(xyz, origin, bounds, self.encoding.floor, cover, name)
        unreached = 1 - cover.reached.mean()
        # A range that begins above the floor is meant to leave most of a cloud out.
        if check and bounds[2] <= 0 and unreached > MOST_UNREACHED:
            raise ValueError(
                f"{name}: {unreached:.0%} of it is too steep or rough for the model, which sees "
                f"from {bounds[2]} to {bounds[5]} above level ground. See that z points up and has "
                f"the unit of x and y, train on ground like this, {WAY_OUT}"
            )
        return output, 1 - float(cover.seen.mean())


def _is_list_of_clouds(points: Any) -> bool:
    """A list of rows of numbers is one cloud."""
    if not isinstance(points, list | tuple):
        return False
    first = points[0] if points else ""
    is_records = isinstance(first, np.ndarray) and first.dtype.names is not None
    return is_records or isinstance(first, str | os.PathLike | PointCloud) or np.ndim(first) >= 2
