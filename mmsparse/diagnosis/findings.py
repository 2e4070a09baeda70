"""`mmsparse doctor`: what was built, which kernels this machine gets, and how to mend faults.

It has to run where little else does, so everything is imported inside a check.
"""

import ctypes
import importlib
import importlib.metadata
import importlib.util
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import mmsparse

PACKAGE = Path(mmsparse.__file__).resolve().parent
OLDEST_GPU = 75
OLDEST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA, as NVIDIA states them
SELF_TEST_SECONDS = 300
# Module, distribution, what it serves, and whether mmsparse requires it.
DEPENDENCIES = (
    ("numpy", "numpy", "everything", True),
    ("mmengine", "mmengine", "configs and training", True),
    ("scipy", "scipy", "datasets and tracking", True),
    ("platformdirs", "platformdirs", "files and caches", True),
    ("matplotlib", "matplotlib", "pictures", True),
    ("laspy", "laspy", "LAS and LAZ files", True),
    ("laszip", "laszip", "LAZ files", True),
    ("lazrs", "lazrs", "LAZ files", True),
    ("pyproj", "pyproj", "the units of LAS and LAZ files", True),
    ("lzf", "python-neo-lzf", "compressed PCD files", True),
    ("tensorboard", "tensorboard", "curves in TensorBoard", False),
    ("nuscenes", "nuscenes-devkit", "scoring on nuScenes, and pins NumPy below 2", False),
)


class Finding(NamedTuple):
    level: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
    fix: str = ""


def examine() -> Iterator[Finding]:
    yield Finding("ok", "mmsparse", f"{mmsparse.__version__} in {PACKAGE}")
    system = f"{platform.system()} {platform.machine()}"
    yield Finding("ok", "python", f"{platform.python_version()} on {system}, {sys.executable}")
    try:
        import torch
    except Exception as error:
        yield Finding("FAIL", "torch", _one_line(error), _pip("install torch"))
    else:
        kind = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        yield Finding("ok", "torch", f"{torch.__version__}, built {kind}")
        yield from _examine_kernels(torch)
    for dependency in DEPENDENCIES:
        yield _examine_dependency(*dependency)


def _examine_kernels(torch: Any) -> Iterator[Finding]:
    try:
        from mmsparse.ops.ext_loader import ext

        cpu, cuda = ext.selected_kernels()
        archs = [arch for arch in ext.cuda_archs().split(",") if arch]
    except Exception as error:
        yield _extension_fault(error)
        return
    built = f"CPU kernels, and CUDA kernels for {', '.join(archs)}" if archs else "CPU kernels only"
    yield Finding("ok", "extension", built)
    forced = ", as MMSPARSE_CPU_KERNELS says" * bool(os.environ.get("MMSPARSE_CPU_KERNELS"))
    yield Finding("ok", "cpu", f"{cpu} kernels{forced}; threads: {torch.get_num_threads()}")
    yield _self_test("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = [torch.cuda.get_device_properties(index) for index in range(count)]
    if archs:
        present = [10 * card.major + card.minor for card in cards]
        yield examine_driver(ext.cuda_version(), _driver_cuda_version(), archs, present)
    if not cards:
        yield _without_gpu(bool(torch.version.cuda))
    for index, card in enumerate(cards):
        finding = examine_gpu(f"cuda:{index}", card.name, 10 * card.major + card.minor, archs, cuda)
        yield finding
        if finding.level != "FAIL":
            yield _self_test(f"cuda:{index}")


def _extension_fault(error: Exception) -> Finding:
    text = _one_line(error).partition(" Build it")[0]
    if isinstance(error, ValueError) and "kernels" in text:
        variable = f"MMSPARSE_{'CUDA' if 'CUDA' in text else 'CPU'}_KERNELS"
        return Finding("FAIL", "extension", text, f"unset {variable}")
    compiler = shutil.which((os.environ.get("CXX") or "c++").split()[0])
    first = "" if compiler else "install a C++17 compiler with OpenMP, such as g++, then: "
    return Finding("FAIL", "extension", text, first + _rebuild())


def examine_driver(
    toolkit: int, driver: int | None, built: Sequence[str], cards: Sequence[int]
) -> Finding:
    """The oldest driver for a build by `toolkit`, and whether `driver` serves these `cards`.

    Both are CUDA versions in NVIDIA's form, 12080 for 12.8. `driver` is None where there is none.
    """
    major, name = toolkit // 1000, _cuda_name(toolkit)
    oldest = f"driver {OLDEST_DRIVER[major]}" if major in OLDEST_DRIVER else "a driver"
    text = f"built with {name}, which needs {oldest} (CUDA {major}.0) or later"
    if any(arch.endswith("ptx") for arch in built):
        text += f"; its PTX needs a driver for {name}"
    if driver is None:
        return Finding("note", "driver", text)
    text += f"; this one is for {_cuda_name(driver)}"
    usable = (_usable_kernels(card, built) for card in cards)
    runs_ptx = any(portable and not native for native, portable in usable)
    if driver >= (toolkit if runs_ptx else 1000 * major):
        return Finding("ok", "driver", text)
    fix = f"update the NVIDIA driver, or build with {_cuda_name(driver)}: {_rebuild()}"
    # Where torch sees no card, the CPU kernels are all that runs.
    return Finding("FAIL" if cards else "note", "driver", text, fix)


def _cuda_name(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def _driver_cuda_version() -> int | None:
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else version.value


def _usable_kernels(arch: int, built: Sequence[str]) -> tuple[list[int], list[int]]:
    """Machine code runs on later cards of its major version, and PTX on every later card."""
    native = [int(a) for a in built if a.isdigit() and arch // 10 * 10 <= int(a) <= arch]
    portable = [int(a[:-3]) for a in built if a.endswith("ptx") and int(a[:-3]) <= arch]
    return native, portable


def examine_gpu(device: str, name: str, arch: int, built: Sequence[str], chosen: str) -> Finding:
    """Which kernels a card of compute capability `arch` gets from a build for `built`."""
    card = f"{name}, sm_{arch}"
    if arch < OLDEST_GPU:
        text = f"{card}: the kernels need sm_{OLDEST_GPU} or later"
        return Finding("FAIL", device, text, "hide it with CUDA_VISIBLE_DEVICES, and use the CPU")
    native, portable = _usable_kernels(arch, built)
    fix = _rebuild(f"MMSPARSE_CUDA=1 MMSPARSE_CUDA_ARCHS={arch} ")
    if not (shutil.which("nvcc") or os.environ.get("CUDA_HOME")):
        fix = f"install the CUDA toolkit or set CUDA_HOME, then: {fix}"
    if not native and not portable:
        return Finding("FAIL", device, f"{card}: this build has no kernels for it", fix)
    family = "wgmma" if 90 in native and chosen == "auto" else "mma.sync"
    forced = f", as MMSPARSE_CUDA_KERNELS={chosen} says" * (chosen != "auto")
    if native:
        return Finding("ok", device, f"{card}: {family} kernels for sm_{max(native)}{forced}")
    text = f"{card}: {family} kernels from PTX for sm_{max(portable)}, compiled on first use"
    return Finding("note", device, text + forced, fix)


def _without_gpu(torch_has_cuda: bool) -> Finding:
    if not shutil.which("nvidia-smi"):
        return Finding("note", "gpu", "no NVIDIA driver was found, so everything runs on the CPU")
    if not torch_has_cuda:
        text = "there is an NVIDIA driver, but this torch cannot use it"
        return Finding("note", "gpu", text, "install a CUDA build of torch")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        text = f"torch sees no GPU with CUDA_VISIBLE_DEVICES={visible!r}"
        return Finding("note", "gpu", text, "unset CUDA_VISIBLE_DEVICES")
    fix = "see that nvidia-smi lists one, with a CUDA version no older than torch's"
    return Finding("note", "gpu", "torch sees no GPU", fix)


def _self_test(device: str) -> Finding:
    """In a process of its own, so that a kernel that crashes is a finding too."""
    command = [sys.executable, "-m", "mmsparse.diagnosis.self_test", device]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=PACKAGE.parent, timeout=SELF_TEST_SECONDS
        )
    except subprocess.TimeoutExpired:
        outcome = f"no result in {SELF_TEST_SECONDS} s"
    else:
        if done.returncode == 0:
            return Finding("ok", f"{device} test", done.stdout.strip())
        last = (done.stderr.strip().splitlines() or ["no message"])[-1]
        outcome = f"crashed: {signal.strsignal(-done.returncode)}" if done.returncode < 0 else last
    plainer = "MMSPARSE_CPU_KERNELS=baseline" if device == "cpu" else "MMSPARSE_CUDA_KERNELS=mma"
    return Finding("FAIL", f"{device} test", outcome, f"{_rebuild()}; or else set {plainer}")


def _examine_dependency(module: str, distribution: str, purpose: str, required: bool) -> Finding:
    try:
        if required:
            importlib.import_module(module)
        elif importlib.util.find_spec(module) is None:  # these are slow to import
            return Finding("note", distribution, f"not installed; optional, for {purpose}")
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == module
        fix = _pip(f"install {'' if absent else '--force-reinstall '}{distribution}")
        return Finding("FAIL", distribution, f"{_one_line(error)}; needed for {purpose}", fix)
    try:
        version = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:  # a source tree, or a fork of another name
        version = "present"
    return Finding("ok", distribution, version)


def _rebuild(settings: str = "") -> str:
    if (PACKAGE.parent / "setup.py").exists():
        return settings + _pip(f"install -e {shlex.quote(str(PACKAGE.parent))}")
    return f"in a checkout of mmsparse, {settings}{_pip('install --force-reinstall --no-deps .')}"


def _pip(arguments: str) -> str:
    return f"{shlex.quote(sys.executable)} -m pip {arguments}"


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
