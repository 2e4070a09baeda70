"""Writes every Nth cloud of a recording as a folder that a labelling tool opens."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from mmsparse.cli.options import LABELLING_TOOLS, add_poses, add_topic, command_parser


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("extract", __doc__)
    add = parser.add_argument
    add("recording", type=Path, help="a .bag, .mcap or .db3 file, or the folder of a ROS 2 bag")
    add("--out", "-o", type=Path, metavar="DIR", help="(default: NAME_frames/)")
    add("--every", type=int, default=10, metavar="N", help="(default: 10)")
    add(
        "--format",
        choices=LABELLING_TOOLS,
        default="labelcloud",
        help="the labelling tool (default: labelcloud)",
    )
    add("--classes", nargs="+", default=[], metavar="NAME", help="that the tool will offer")
    add("--sweeps", type=int, default=0, metavar="N", help="also keep the N clouds before each")
    add_topic(parser)
    add_poses(parser)
    return parser


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)

    from mmsparse.datasets.folder.extraction import extract
    from mmsparse.io import Recording

    recording = Recording(args.recording, args.topic)
    out = (args.out or Path(f"{recording.name}_frames")).expanduser()
    print(extract(recording, out, args.format, args.classes, args.every, args.sweeps, args.poses))
    return 0
