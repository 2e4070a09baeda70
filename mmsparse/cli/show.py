"""Draws a cloud with its boxes, labels or errors, or plays a folder or a recording in 3-D."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from mmsparse.cli.options import add_bin_width, add_topic, command_parser


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("show", __doc__)
    add = parser.add_argument
    add("cloud", type=Path, help="a cloud, a prediction, a folder of either, or a recording")
    add(
        "--out",
        "-o",
        type=Path,
        help="a .png, .jpg, .svg, .pdf or .html (default: NAME_view.png, or .html for many frames)",
    )
    add("--boxes", type=Path, metavar="PATH", help="a file of boxes, or a folder of them")
    add(
        "--labels",
        type=Path,
        metavar="PATH",
        help="point labels, a labelled copy, boxes, or a folder; for a prediction, the truth",
    )
    add("--field", metavar="NAME", help="the field of the cloud, or of its copy, that holds labels")
    add(
        "--classes", nargs="+", metavar="NAME", help="names of labels 0, 1, ..., or a file of names"
    )
    add("--min-score", type=float, default=0.0, metavar="S", help="of the detections to draw")
    add_bin_width(parser)
    add("--alone", action="store_true", help="look for no boxes or labels but those named here")
    add_topic(parser)
    add("--frames", metavar="N|A:B", help="frame N, or those from A up to B; they count from 0")
    add("--max-size", type=float, metavar="MB", help="thin a page to this size (default: 100)")
    return parser


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)

    from mmsparse.visualization.show import show

    print(show(**vars(args)))
    return 0
