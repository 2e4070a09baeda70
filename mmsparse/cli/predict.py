"""Finds boxes or point labels in clouds, writes them to a folder and draws the first few."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from mmsparse.cli.errors import describe
from mmsparse.cli.options import command_parser


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("predict", __doc__)
    add = parser.add_argument
    add("checkpoint", type=Path, help="a .pth file")
    add("files", nargs="+", type=Path, help="clouds, or folders of them")
    add("--out", "-o", type=Path, default=Path("predictions"), help="(default: predictions/)")
    add("--format", choices=["json", "kitti"], help="of boxes (default: json)")
    add("--min-score", type=float, metavar="S", help="of the boxes that are kept (default: 0.3)")
    add("--pictures", type=int, default=3, metavar="N", help="clouds to draw (default: 3)")
    add("--config", type=Path, help="only for a checkpoint of mmdetection3d")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU, if any)")
    return parser


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_intermixed_args(argv)

    from mmsparse.cli.results import ResultWriter
    from mmsparse.engine.inference import load_model
    from mmsparse.io import read_points
    from mmsparse.utils.progress import track

    clouds = _clouds(args.files)
    model = load_model(args.checkpoint, args.config, args.device)
    writer = ResultWriter(
        model, clouds, args.out.expanduser(), args.format, args.min_score, args.pictures
    )
    failed = 0
    for path in track(clouds, "Predicting"):
        try:
            cloud = read_points(path)
            print(writer.write(path, cloud, model.predict(cloud, name=str(path))))
        except BrokenPipeError:
            raise
        except (FloatingPointError, OSError, ValueError) as error:  # the others go on
            if len(clouds) == 1:
                raise
            print(f"error: {describe(error)}", file=sys.stderr)
            failed += 1
    if failed:
        raise ValueError(f"{failed} of {len(clouds)} clouds failed")
    return 0


def _clouds(files: Sequence[Path]) -> list[Path]:
    """Each once."""
    from mmsparse.datasets.folder.layout import find_layout

    found: dict[str, Path] = {}
    for path in (path.expanduser() for path in files):
        if not path.exists():
            raise FileNotFoundError(f"{path}: no such file or folder")
        inside = [path / f.name for f in find_layout(path).frames] if path.is_dir() else [path]
        found |= {os.path.abspath(cloud): cloud for cloud in inside}
    return list(found.values())
