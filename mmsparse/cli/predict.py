"""Finds boxes or point labels in clouds, writes them to a folder and draws the first few."""

import argparse
import sys
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from mmsparse.cli.errors import describe
from mmsparse.cli.options import add_bin_width, add_dtype, command_parser


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("predict", __doc__)
    add = parser.add_argument
    add("checkpoint", type=Path, help="a .pth file")
    add("files", nargs="+", type=Path, help="clouds, or folders of them")
    add("--out", "-o", type=Path, default=Path("predictions"), help="(default: predictions/)")
    add("--format", choices=["json", "kitti"], help="of boxes (default: json)")
    add("--min-score", type=float, metavar="S", help="of the boxes that are kept (default: 0.3)")
    add("--pictures", type=int, default=3, metavar="N", help="clouds to draw (default: 3)")
    add("--config", type=Path, help="for parts of your own, or another project's checkpoint")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU, if any)")
    add(
        "--divide",
        type=_divisor,
        action="append",
        default=[],
        metavar="NAME=N",
        help="rescale an input, as in xyz=1000 or intensity=255; may be repeated",
    )
    add("--no-check", action="store_true", help="take input that is far from the training data")
    add("--vote", action="store_true", help="over the copies of model.test_augmentation")
    add("--list", action="store_true", help="name every file of a folder that is no cloud")
    add_bin_width(parser)
    add_dtype(parser)
    return parser


def _divisor(text: str) -> tuple[str, float]:
    name, _, number = text.partition("=")
    try:
        return name.strip(), float(Fraction(number))
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(f"{text!r} is not like xyz=1000 or red=1/255") from None


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_intermixed_args(argv)

    from mmsparse.inference import load_model
    from mmsparse.inference.clouds import find_clouds
    from mmsparse.inference.results import ResultWriter

    clouds = find_clouds(args.files, args.list)
    model = load_model(args.checkpoint, args.config, args.device, args.dtype, args.vote)
    out = args.out.expanduser()
    writer = ResultWriter(
        model, clouds, out, args.format, args.min_score, args.pictures, args.bin_width
    )
    for outcome in writer.predict_all(dict(args.divide), check=not args.no_check):
        if isinstance(outcome, str):
            print(outcome)
        else:
            print(f"error: {describe(outcome)}", file=sys.stderr)
    return 0
