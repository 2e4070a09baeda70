"""Exported files beside `predict`: latency, size on disk, and memory over many calls."""

import resource
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmsparse.export import ort_library
from mmsparse.export.write import write
from mmsparse.inference import Predictor, load_model

from .jobs import CONFIGS
from .models import NETWORKS, SpconvLayers
from .networks import NetworkStep
from .predict import CLOUDS, save_seeded
from .predict import MODELS as PREDICTED
from .setting import Setting
from .timing import Row, wall_ms

MODELS = {  # the config, and the scan
    "SECOND": PREDICTED["SECOND"],
    "CenterPoint": PREDICTED["CenterPoint, nuScenes"],
    "VoxelNeXt": ("voxelnext/voxelnext_nuscenes.py", "full"),
    "TransFusion-L": ("transfusion/transfusion_nuscenes.py", "full"),
    "MinkUNet34": PREDICTED["MinkUNet34"],
    "PointPillars": PREDICTED["PointPillars"],
}
ONLY_PT2 = {
    "Voxel R-CNN": ("voxel_rcnn/voxel_rcnn_kitti.py", "front"),
    "PV-RCNN": ("pv_rcnn/pv_rcnn_kitti.py", "front"),
    **{name: PREDICTED[name] for name in ("Point Transformer V3", "Point Transformer")},
    **{name: PREDICTED[name] for name in ("Stratified", "PAConv")},
}
CUDA = ("CUDAExecutionProvider", {"prefer_nhwc": 1})
CALLS, SETTLED = 10_000, 1000


def _exported(
    config: Path, scan: np.ndarray, file: Path, device: str, **overrides: Any
) -> tuple[Predictor, list[np.ndarray]]:
    """A seeded model on `device`, and clouds for it. Writes its `file` for that device."""
    checkpoint = file.with_suffix(".pth")
    clouds = save_seeded(config, scan, checkpoint, **overrides)
    write(load_model(checkpoint, device="cpu"), file, float16=device == "cuda")
    return load_model(checkpoint, device=device), clouds


def _runner(file: Path, device: str, threads: int) -> Callable[[np.ndarray], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.register_custom_ops_library(ort_library())
    provider = CUDA if device == "cuda" else ("CPUExecutionProvider", {})
    session = onnxruntime.InferenceSession(file, options, [provider])
    if session.get_providers()[0] != provider[0]:
        raise RuntimeError("ONNX Runtime has no CUDA provider: pip install onnxruntime-gpu")
    return lambda points: session.run(None, {"points": points})


def _program(file: Path) -> Callable[[np.ndarray], Any]:
    module = torch.export.load(file).module()
    return lambda points: module(torch.from_numpy(points))


def _megabytes(*files: Any) -> float:
    return sum(Path(file).stat().st_size for file in files) / 1e6


def _spconv_backbone_ms(setting: Setting, name: str) -> float:
    """Less than the whole model would take on spconv."""
    network = NETWORKS[name]
    batches = [setting.scans.batch(network.grid, 1, seed, "cuda") for seed in range(4)]
    step = NetworkStep(network, SpconvLayers(setting.peer), batches, training=False)
    return wall_ms({"": step}, "cuda", setting.repeats)[""]


def _gpu_case(setting: Setting, name: str, folder: str) -> Row:
    config, view = MODELS[name]
    file = Path(folder, "model.onnx")
    model, clouds = _exported(CONFIGS / config, setting.scans.points[view], file, "cuda")
    run = _runner(file, "cuda", 1)
    for cloud in clouds:
        model.predict(cloud), run(cloud)
    steps = {
        "ONNX ms": lambda i: run(clouds[i % CLOUDS]),
        "predict ms": lambda i: model.predict(clouds[i % CLOUDS]),
    }
    row = {"case": name, "file MB": _megabytes(file)} | wall_ms(steps, "cuda", setting.repeats)
    if setting.peer is not None and name in NETWORKS:
        row["spconv's backbone alone, ms"] = _spconv_backbone_ms(setting, name)
    return row


def gpu_latency(setting: Setting) -> Iterator[Row]:
    """In float16, from a NumPy array on the host to the result there."""
    with tempfile.TemporaryDirectory() as folder:
        yield from (_gpu_case(setting, name, folder) for name in MODELS)


def _cpu_times(runs: Mapping[str, Callable[[np.ndarray], Any]], clouds: list[np.ndarray]) -> Row:
    """Medians of the wall time and of the threads' own time, without the first cloud's."""
    times = defaultdict(list)
    for cloud in clouds:
        for who, run in runs.items():
            time.sleep(0.1)  # until the other's idle threads stop spinning
            wall, used = time.perf_counter(), time.process_time()
            run(cloud)
            times[f"{who} ms"].append(time.perf_counter() - wall)
            times[f"{who} CPU ms"].append(time.process_time() - used)
    return {name: 1e3 * statistics.median(samples[1:]) for name, samples in times.items()}


def cpu_latency(models: Mapping[str, Any], suffix: str, setting: Setting) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, setting.threads(setting.cores):
        for name, (config, view) in models.items():
            file = Path(folder, "model" + suffix)
            model, clouds = _exported(CONFIGS / config, setting.scans.points[view], file, "cpu")
            clouds = clouds[: 1 + min(setting.repeats, 5)]
            run = _program(file) if suffix == ".pt2" else _runner(file, "cpu", setting.cores)
            row = {"case": name, "points": len(clouds[0]), "file MB": _megabytes(file)}
            yield row | _cpu_times({"file": run, "predict": model.predict}, clouds)


def sizes(_: Setting) -> Iterator[Row]:
    """What must be shipped beside a file, as it is installed here."""
    import onnxruntime

    libraries = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime*.so*")
    yield {"case": f"ONNX Runtime {onnxruntime.__version__}", "MB": _megabytes(*libraries)}
    yield {"case": "libmmsparse_ort.so", "MB": _megabytes(ort_library())}
    files = (file.locate() for file in metadata.files("torch") or () if file.suffix != ".pyc")
    yield {"case": f"torch {torch.__version__}", "MB": _megabytes(*files)}


def _held(device: str) -> Row:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    row = {"resident MiB": pages * resource.getpagesize() / 2**20}
    if device == "cuda":
        free, total = torch.cuda.mem_get_info()
        row["GPU MiB"] = (total - free) / 2**20
    return row


def memory(setting: Setting) -> Iterator[Row]:
    """The demo's SECOND with coarse voxels, on any GPU. Few clouds have the same size."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    scan, rng = setting.scans.points["full"], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        config, file = CONFIGS / "demo/second_simulated.py", Path(folder, "model.onnx")
        _exported(config, scan, file, device, voxel_size=[0.4, 0.4, 0.4])
        run = _runner(file, device, setting.cores)
    row: Row = {"case": device}
    for call in range(1, CALLS + 1):
        run(scan[rng.integers(len(scan) - 20_000) :][: rng.integers(20_000)])
        if call in (SETTLED, CALLS):
            row |= {f"{what} at {call}": value for what, value in _held(device).items()}
    yield row


GPU_SUITES = {"onnx-gpu": gpu_latency}
CPU_SUITES = {
    "onnx-cpu": partial(cpu_latency, MODELS, ".onnx"),
    "pt2-cpu": partial(cpu_latency, ONLY_PT2, ".pt2"),
    "export-sizes": sizes,
    "onnx-memory": memory,
}
