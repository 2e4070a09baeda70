"""Scores a checkpoint on the val_dataset of a config."""

from collections.abc import Sequence
from pathlib import Path

from mmsparse.cli.options import add_dtype, config_parser, overrides_of


def main(argv: Sequence[str]) -> int:
    parser = config_parser("test", __doc__)
    parser.add_argument("config", nargs="?", type=Path, help="(default: the checkpoint's own)")
    parser.add_argument("checkpoint", help="a .pth file that training saved")
    parser.add_argument("--data-root", help="the dataset's folder")
    parser.add_argument("--work-dir", type=Path, help="also write metrics.json here")
    parser.add_argument(
        "--no-check", action="store_true", help="score data that predict or init would refuse"
    )
    add_dtype(parser)
    args = parser.parse_intermixed_args(argv)
    if not args.config and args.checkpoint.endswith((".py", ".json", ".yaml", ".yml")):
        raise ValueError(f"{args.checkpoint} is a config: name the checkpoint after it")

    from mmsparse.config.stored import load_stored_config
    from mmsparse.engine import evaluate_checkpoint, load_checkpoint, load_config

    if args.config:
        config = load_config(args.config, overrides_of(args))
    else:
        config = load_stored_config(load_checkpoint(args.checkpoint), overrides_of(args))
    evaluate_checkpoint(config, args.checkpoint, args.work_dir, not args.no_check, args.dtype)
    return 0
