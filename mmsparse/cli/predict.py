"""Finds boxes or point labels in clouds, writes them to a folder and draws the first few."""

import argparse
import sys
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmsparse import __version__
from mmsparse.cli.errors import describe
from mmsparse.cli.options import (
    LABELLING_TOOLS,
    add_bin_width,
    add_dtype,
    add_poses,
    add_topic,
    command_parser,
)

if TYPE_CHECKING:
    from mmsparse.inference import Predictor
    from mmsparse.inference.outputs import Outputs
    from mmsparse.inference.results import Results
    from mmsparse.inference.sources import Motion, Sources
    from mmsparse.inference.writer import ResultWriter

# Arguments that leave a cloud's result alone, or that count by what they name.
_NEUTRAL = ("checkpoint", "config", "device", "dtype", "files", "list", "out", "pictures", "redo")


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("predict", __doc__)
    add = parser.add_argument
    add("checkpoint", type=Path, help="a .pth file")
    add("files", nargs="+", type=Path, help="clouds, folders of them, or recordings")
    add("--out", "-o", type=Path, default=Path("predictions"), help="(default: predictions/)")
    formats = ["json", "kitti", "mcap", *LABELLING_TOOLS]
    add("--format", choices=formats, help="of boxes, or a labelling tool's (default: json)")
    add("--min-score", type=float, metavar="S", help="of the boxes that are kept (default: 0.3)")
    add("--track", action="store_true", help="give each box an id and a velocity")
    add_topic(parser)
    add_poses(parser)
    add("--rate", type=float, metavar="HZ", help="of clouds without time stamps (default: 10)")
    add("--field", metavar="NAME", help="for point labels (default: that of the training data)")
    add(
        "--keep",
        type=_classes,
        action="extend",
        default=[],
        metavar="CLASSES",
        help="points that have these classes keep them, as in 7,18",
    )
    add("--confidence", action="store_true", help="add a field of each label's probability")
    add("--height-above-ground", action="store_true", help="add a field of each point's height")
    add("--sweeps", type=int, metavar="N", help="earlier clouds to join (default: as in training)")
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
    add("--redo", action="store_true", help="also the clouds that an earlier run has finished")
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


def _classes(text: str) -> list[int]:
    try:
        return [int(word) for word in text.replace(",", " ").split() or [text]]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 7 or 7,18") from None


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_intermixed_args(argv)

    from mmengine.dist import get_dist_info

    from mmsparse.engine import ranks
    from mmsparse.inference.clouds import find_clouds
    from mmsparse.inference.jobs import share_out

    ranks.join(args.device)
    rank, processes = get_dist_info()
    with ranks.together():
        found = find_clouds(args.files, args.list)
        writer = _writer(args, list(found))
        if writer.in_order and processes > 1:
            raise ValueError("--track and this --format take every cloud in order, in one process")
    clouds = writer.sources.inputs
    for note in writer.sources.notes if rank == 0 else ():
        print(note)
    with ranks.together():
        left = writer.resume(args.redo) if rank == 0 else []
    if rank == 0 and (done := len(clouds) - len(left)):
        print(f"{args.out}: {done} of {len(clouds)} clouds are done already (--redo repeats them)")
    share = ranks.gather(share_out(left, processes))[0][rank]
    # torchrun ends every process as soon as one fails, so each waits for the others.
    try:
        with ranks.together():
            for outcome in writer.predict(share, dict(args.divide), check=not args.no_check):
                if isinstance(outcome, str):
                    print(outcome, flush=True)
                else:
                    print(f"error: {describe(outcome)}", file=sys.stderr)
    finally:  # also where some clouds failed
        for line in writer.rank(found) if rank == 0 else ():
            print(line)
    return 0


def _writer(args: argparse.Namespace, paths: Sequence[Path]) -> "ResultWriter":
    from mmsparse.config.run_config import load_config
    from mmsparse.inference import load_model
    from mmsparse.inference.outputs import Outputs
    from mmsparse.inference.sources import Sources
    from mmsparse.inference.tiles import TileLabeller
    from mmsparse.inference.writer import ResultWriter
    from mmsparse.io.las import is_las
    from mmsparse.io.prediction_record import file_digest

    config = load_config(args.config) if args.config else None
    model = load_model(args.checkpoint, config, args.device, args.dtype, args.vote)
    read = partial(model.read, bin_width=args.bin_width)
    sources = Sources(paths, args.topic, read, _motion(args, model))
    outputs = Outputs(args.out.expanduser(), sources, flat=args.format in LABELLING_TOOLS)
    results = _results(args, model, sources, outputs)
    options = {name: value for name, value in vars(args).items() if name not in _NEUTRAL}
    weights = file_digest(args.checkpoint.expanduser())
    settings = repr([__version__, weights, config and config.resolved(), model.dtype, options])
    tiles = None
    if model.reach and not args.format:  # a labelling tool gets each cloud whole
        streamed = [path for path in sources.inputs if is_las(path) and path not in sources.frames]
        tiles = TileLabeller(model, streamed, outputs.folder, dict(args.divide), not args.no_check)
    return ResultWriter(model, sources, outputs, results, args.pictures, settings, tiles)


def _motion(args: argparse.Namespace, model: "Predictor") -> "Motion":
    from mmsparse.datasets.sweeps import MAX_SWEEPS
    from mmsparse.inference.sources import Motion
    from mmsparse.utils.checks import check_count

    sweeps = model.encoding.sweeps if args.sweeps is None else args.sweeps
    if check_count("--sweeps", sweeps, 0, MAX_SWEEPS) and not model.encoding.zeros:
        raise ValueError("--sweeps is for a model that was trained on sweeps, and this one was not")
    needs_poses = args.track or sweeps > 0 or (args.format == "mcap" and args.poses is not None)
    needs_times = needs_poses or args.format == "mcap"
    keeps_poses = args.format in LABELLING_TOOLS
    if not needs_times and ((args.poses and not keeps_poses) or args.rate is not None):
        raise ValueError("--poses and --rate are for --track, --format mcap and sweeps")
    return Motion(needs_times, needs_poses, sweeps, args.poses, args.rate)


def _results(
    args: argparse.Namespace, model: "Predictor", sources: "Sources", outputs: "Outputs"
) -> "Results":
    from mmsparse.inference.box_results import BoxFinder, BoxResults
    from mmsparse.inference.carried_poses import CarriedPoses
    from mmsparse.inference.label_results import LabelOptions, LabelResults
    from mmsparse.inference.tool_results import ToolResults
    from mmsparse.io.labelling import TOOLS

    find = BoxFinder(args.min_score, args.track) if model.task == "detection" else None
    if not find and (
        args.format not in (None, "labelcloud") or args.min_score is not None or args.track
    ):
        raise ValueError(
            "--track, --min-score and every --format but labelcloud are for boxes, and this model "
            "labels points"
        )
    keep = tuple(args.keep)
    options = LabelOptions(args.field, keep, args.confidence, args.height_above_ground)
    if (find or args.format) and options != LabelOptions():
        raise ValueError(
            "--field, --keep, --confidence and --height-above-ground are for a segmentor's "
            "labelled copies, and not for boxes or a --format"
        )
    if args.format in LABELLING_TOOLS:
        tool = TOOLS[args.format](outputs.folder, model.classes, args.track)
        return ToolResults(tool, find, CarriedPoses(sources, outputs.folder, args.poses))
    if not find:
        return LabelResults(model, outputs, args.bin_width, sources.frames, options)
    if args.format == "mcap":
        from mmsparse.inference.mcap_results import McapResults

        return McapResults(find, outputs, sources)
    moves_range = model.encoding.recentre or model.encoding.block_size
    point_range: Any = None if moves_range else model.module.point_range
    return BoxResults(find, args.format, point_range)
