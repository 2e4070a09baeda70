"""In words, what `predict` does to a cloud that a file leaves to its caller."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmsparse.datasets.encoding import LOCAL, PER_CLOUD, Encoding
from mmsparse.datasets.floors import CELLS, STRAY_SHARE
from mmsparse.datasets.sweeps import MAX_AGE
from mmsparse.datasets.terrain import NEARBY
from mmsparse.inference import tiling
from mmsparse.inference.blending import WIDER, voxel_lattice
from mmsparse.inference.inputs import noise_classes
from mmsparse.io.poses import SECOND
from mmsparse.models import VoxelDetector


def steps(model: Any, encoding: Encoding, divisors: Mapping[str, float | str]) -> Iterator[str]:
    """In the order that they are done. `divisors` are those that the file does not apply."""
    if encoding.sweeps:
        yield (
            f"Append the {encoding.sweeps} sweeps before the cloud, newest first and moved into "
            "its frame. The column zero holds their age in seconds, which is at most "
            f"{MAX_AGE / SECOND:g}."
        )
    if encoding.unit:
        yield f"Convert x, y and z to units of {encoding.unit} m."
    if encoding.skip_noise:
        classes = "".join(f" or of class {value}" for value in noise_classes(encoding))
        yield (
            f"Find lowest points and the ground without the points that are withheld{classes}. "
            "They stay in the cloud."
        )
    for name, divisor in divisors.items():
        if divisor == PER_CLOUD:
            yield (
                f"Divide {name} by the 99th percentile of its absolute values in the whole cloud, "
                "unless that is 0, and clip it to [-2, 2]."
            )
        elif divisor == LOCAL:
            yield (
                f"Replace {name} by sigmoid((asinh({name}) - m) / (s + 0.001)), where m and s are "
                f"the mean and deviation of asinh({name}) over the lowest point of each square "
                f"metre within {NEARBY} m in x and y."
            )
    if encoding.terrain:
        yield (
            "Replace z by its height above the ground, as mmsparse.datasets.terrain.measure does. "
            "That needs Python and torch. With another ground filter, some labels will differ."
        )

    if encoding.block_overlap:
        yield from _blended_blocks(model, encoding)
    elif isinstance(model, VoxelDetector):
        yield from _detection(model, encoding)
    elif encoding.block_size:
        yield _columns(encoding.block_size, tiling.CONTEXT * encoding.block_size)
        yield from _above_floor(
            encoding,
            "Subtract the column's middle from x and y, and from z the lowest 2nd percentile among "
            "the column and its eight neighbours.",
        )
        yield "Keep the labels of the column's own points."
    elif encoding.room:
        yield from _CORNER
    elif encoding.recentre:
        yield from _above_floor(encoding, _FLOOR)
    if getattr(model, "blocks", None):
        yield from _windows(model.blocks)


_CORNER = (
    "Subtract their lowest values from x, y and z.",
    "Then x_share, y_share and z_share are x, y and z over their highest values.",
)
_FLOOR = (
    "Subtract the mean of their 1st and 99th percentiles from x and y, and its 2nd percentile "
    "from z."
)


def _above_floor(encoding: Encoding, subtraction: str) -> Iterator[str]:
    if encoding.skip_pits:
        yield (
            f"Leave pits out of the next step's percentile of z. Lay {CELLS} x {CELLS} cells from "
            "the 1st to the 99th percentiles of x and y, and put each point in the nearest. Of a "
            f"cell's n heights in rising order, its ground is number floor({STRAY_SHARE} n), from "
            "0. With the grounds' quartiles q1 and q3, a point is in a pit if it lies below "
            "q1 - 1.5 (q3 - q1) - 1% of the longer side of that map."
        )
    yield subtraction


def _columns(size: float, margin: float) -> str:
    return (
        f"Cut the cloud's extent in x and y into the fewest equal columns at most {size} wide. "
        f"Take each in turn: its own points, then those within {margin:.9g} of it in x and y, "
        "ordered by their columns' x and then y."
    )


def _blended_blocks(model: Any, encoding: Encoding) -> Iterator[str]:
    assert encoding.block_size and encoding.block_overlap
    overlap, (x, y) = encoding.block_overlap, voxel_lattice(model)
    yield (
        f"Cut x and y at the multiples of {WIDER * encoding.block_size:.9g}. Widen each column "
        f"that has points by {overlap} on every side, and take the points in it, in their order."
    )
    middle = (
        f"Subtract from x and y the multiples of {x:.9g} and {y:.9g} nearest the column's middle"
    )
    if encoding.terrain:
        yield f"{middle}."
    else:
        yield from _above_floor(encoding, f"{middle}, and from z those points' 2nd percentile.")
    scored = model.point_branch is not None and model.blocks is None
    yield (
        f"A point's weight in a column is the product, over x and y, of min(d / {2 * overlap}, 1), "
        "where d is its distance from the nearer widened side. Its label is the class with the "
        f"highest sum of {'weights times `shares`' if scored else 'weights'} over its columns."
    )


def _detection(model: VoxelDetector, encoding: Encoding) -> Iterator[str]:
    if encoding.block_size:
        margin = tiling.block_margin(encoding.block_size, model.point_range)
        yield _columns(encoding.block_size, margin)
        yield from _above_floor(
            encoding, "Subtract the column's middle from x and y, and its 2nd percentile from z."
        )
        yield (
            "Add what you subtracted to the boxes, and keep those whose centre is within "
            f"{margin / 4:.9g} of the column in x and y. Over all columns, suppress boxes of one "
            f"class above a BEV IoU of {tiling.SEAM_IOU}."
        )
    elif encoding.room:
        yield from _CORNER
        yield "Add what you subtracted to the boxes."
    elif encoding.recentre:
        yield from _above_floor(encoding, _FLOOR)
        yield "Add what you subtracted to the boxes."
    if encoding.block_size or encoding.recentre:
        yield (
            f"The file sees only the range {list(model.point_range)}. For objects beside, above or "
            "below it, run it again from an origin on the ground there, and suppress the boxes "
            f"of all runs as one, by class, above a BEV IoU of {tiling.SEAM_IOU}."
        )


def _windows(blocks: Any) -> Iterator[str]:
    x, y = blocks.size
    yield (
        f"Cover the points' extent in x with the fewest evenly spaced strips of {x} that overlap "
        f"by at least {blocks.overlap:.9g} of that, and each strip's extent in y likewise with "
        f"blocks of {y}. Give each block's points, in their order."
    )
    if blocks.most_points:
        yield (
            f"Deal a block of more than {blocks.most_points} points at random into parts of that "
            "many, and fill up the last from the first."
        )
    yield "A point's label is the class with the highest sum of `logits` over its blocks."
