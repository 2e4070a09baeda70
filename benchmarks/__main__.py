"""Runs the benchmarks beside spconv, where it is installed, and writes tables and a plot."""

import argparse
import importlib
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from mmsparse.ops.ext_loader import ext

from . import (
    attention,
    bandwidth,
    deployment,
    detectors,
    faces,
    grouping,
    jobs,
    layers,
    memory,
    networks,
    openpcdet,
    point_models,
    point_transformer_v3,
    predict,
    projects,
    report,
    row_ops,
    search,
    spline,
    zoo,
)
from .scans import Scans
from .setting import Setting

GPU_SUITES: dict[str, Any] = {
    **detectors.GPU_SUITES,  # these four come before any profiling
    **deployment.GPU_SUITES,
    **zoo.GPU_SUITES,
    **predict.GPU_SUITES,
    "gpu-inference": networks.gpu_inference,
    "gpu-training": networks.gpu_training,
    "gpu-layers": layers.gpu_layers,
    "float32-layers": layers.float32_layers,
    "maps": layers.maps,
    "kernel-limits": layers.kernel_limits,
    "bandwidth": bandwidth.bandwidth,
    "faces": faces.faces,
    "scaling": networks.scaling,
    "training-loop": jobs.training,
    **projects.GPU_SUITES,
    **attention.GPU_SUITES,
    **grouping.GPU_SUITES,
    **row_ops.GPU_SUITES,
    **search.GPU_SUITES,
    **spline.GPU_SUITES,
    **point_models.GPU_SUITES,
    **point_transformer_v3.GPU_SUITES,
    **memory.GPU_SUITES,
    **openpcdet.GPU_SUITES,
}
SUITES: dict[str, Any] = GPU_SUITES | {
    "cpu-inference": networks.cpu_inference,
    "cpu-layers": layers.cpu_layers,
    "first-call": layers.first_call,
    **predict.CPU_SUITES,
    **deployment.CPU_SUITES,
    **attention.CPU_SUITES,
    **grouping.CPU_SUITES,
    **search.CPU_SUITES,
    **spline.CPU_SUITES,
    **memory.CPU_SUITES,
}


def _peer() -> Any:
    try:
        return importlib.import_module("spconv.pytorch")
    except ImportError as error:
        print(f"Timing mmsparse alone, since spconv cannot be imported: {error}", file=sys.stderr)
        return None


def _machine(setting: Setting) -> str:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    cpu = next((line.split(": ")[1] for line in lines if "model name" in line), platform.machine())
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    peer = "no spconv" if setting.peer is None else f"spconv {sys.modules['spconv'].__version__}"
    return (
        f"{gpu}; {cpu}, {setting.cores} threads, {ext.selected_kernels()[0]}; torch"
        f" {torch.__version__}; {peer}; {'real' if setting.data else 'simulated'} scans\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of .bin scans; by default, simulated")
    parser.add_argument(
        "--only", nargs="+", choices=SUITES, metavar="SUITE", help=", ".join(SUITES)
    )
    parser.add_argument("--repeats", type=int, default=32, help="timed steps a case")
    parser.add_argument("--threads", type=int, default=min(16, os.cpu_count() or 1))
    parser.add_argument("--out", type=Path, default=Path("work_dirs/benchmarks"))
    args = parser.parse_args()
    if min(args.repeats, args.threads) < 1:
        parser.error("--repeats and --threads must be positive")
    possible = [name for name in SUITES if torch.cuda.is_available() or name not in GPU_SUITES]
    if impossible := set(args.only or ()) - set(possible):
        parser.error(f"there is no GPU for {', '.join(sorted(impossible))}")
    try:
        setting = Setting(Scans(args.data), args.data, _peer(), args.repeats, args.threads)
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    results, pages = {}, [_machine(setting)]
    print(pages[0], flush=True)
    for name in args.only or possible:
        results[name] = [report.with_speedups(row) for row in SUITES[name](setting)]
        pages.append(report.table(name, results[name]))
        print(pages[-1], flush=True)
        (args.out / "results.md").write_text("\n".join(pages))
        (args.out / "results.json").write_text(json.dumps(results, indent=1))
    report.plot(results, args.out / "speedups.png")


if __name__ == "__main__":
    main()
