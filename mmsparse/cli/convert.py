"""Turns a checkpoint of mmdetection3d, OpenPCDet or Pointcept into one of ours, with its config."""

from collections.abc import Sequence
from pathlib import Path

from mmsparse.cli.options import check_output, config_parser, overrides_of


def main(argv: Sequence[str]) -> int:
    parser = config_parser("convert", __doc__)
    parser.add_argument("config", type=Path, help="our config of the same model")
    parser.add_argument("checkpoint", type=Path, help="their .pth file")
    parser.add_argument("output", type=Path, help="the .pth file to write")
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    args = parser.parse_intermixed_args(argv)
    source, output = args.checkpoint.expanduser(), args.output.expanduser()
    check_output(output, [source, args.config.expanduser()], args.force)

    from mmsparse.checkpoints.restore import convert_checkpoint
    from mmsparse.config.run_config import load_config

    model = convert_checkpoint(load_config(args.config, overrides_of(args)), source, output)
    print(f"Wrote {output}, with the classes {', '.join(model.classes)}")
    return 0
