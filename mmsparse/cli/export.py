"""Writes a trained model as one file that runs without mmengine: .pt2 (torch.export) or .onnx."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from mmsparse.cli.options import check_output, command_parser


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("export", __doc__)
    add = parser.add_argument
    add("checkpoint", type=Path, help="a .pth file")
    add("output", type=Path, help="a .pt2 or .onnx file")
    add("--config", type=Path, help="in place of its own, or for mmdetection3d's or OpenPCDet's")
    add("--device", default="cpu", help="that a .pt2 file loads onto: cpu (default), cuda, cuda:N")
    add(
        "--dtype",
        choices=["float32", "float16"],
        default="float32",
        help="of an ONNX file's layers: float32 (default), or float16 for GPUs",
    )
    add("--force", action="store_true", help="replace the output if it exists")
    return parser


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_intermixed_args(argv)
    source, output = args.checkpoint.expanduser(), args.output.expanduser()
    config, suffix = args.config and args.config.expanduser(), output.suffix.lower()
    check_output(output, [source, config or source], args.force)
    if suffix not in (".pt2", ".onnx"):
        raise ValueError(f"{output} must end in .pt2 or .onnx, which chooses the format")
    if suffix == ".onnx" and args.device != "cpu":
        raise ValueError("--device is for .pt2 files: an ONNX runtime chooses its own")
    if suffix == ".pt2" and args.dtype != "float32":
        raise ValueError("--dtype is for .onnx files: a .pt2 file is float32")

    from mmsparse.export import ort_library
    from mmsparse.export.check import CHECKED_POINTS
    from mmsparse.export.write import write
    from mmsparse.inference import load_model

    about = write(load_model(source, config, args.device), output, args.dtype == "float16")
    counts = ", ".join(map(str, CHECKED_POINTS))
    print(f"Wrote {output}, which agrees with the checkpoint on clouds of {counts} points.")
    print(f"It takes float32 points with the columns {', '.join(about['columns'])}.")
    for name, top in about["typical_tops"].items():
        print(f"In training, {name} went up to about {top:g}. The file does not check its scale.")
    for step in about["steps"]:
        print(f"- {step}")
    if "nms" in about:
        print("It gives candidate boxes, before the score threshold and NMS.")
    elif suffix == ".onnx":
        print(f"ONNX Runtime runs it with the ops of {ort_library()}")
    return 0
