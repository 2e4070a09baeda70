"""Builds `mmsparse._ext` and `libmmsparse_ort.so` with CMake. It never imports or links torch.

MMSPARSE_CUDA=0        leave the CUDA kernels out; 1 makes a missing nvcc an error
MMSPARSE_CUDA_ARCHS    such as "75,80,90" or "75ptx"; by default, this machine's GPUs
MMSPARSE_SANITIZE      such as "address,undefined", for the CPU code
MAX_JOBS               compilers to run at once
ONNXRUNTIME_ROOT       holds ONNX Runtime's headers, without which the second library is left out
"""

import os
import re
import runpy
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
# A fixed folder, where pip would give a temporary one, keeps rebuilds incremental.
BUILD = ROOT / "build" / "cmake"
# Code for sm_80 also runs on 8.6 and 8.9, and its PTX on every later card.
PORTABLE_ARCHS = ["75", "80", "80ptx", "90"]
ORT_LIBRARY = "libmmsparse_ort"


def find_nvcc() -> str | None:
    wanted = os.environ.get("MMSPARSE_CUDA")
    if wanted == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    places = [f"{home}/bin/nvcc"] if home else []
    for place in [*places, "nvcc", "/usr/local/cuda/bin/nvcc"]:
        if found := shutil.which(place):
            return found
    if wanted == "1":
        raise SystemExit("MMSPARSE_CUDA=1, but nvcc was not found: set CUDA_HOME.")
    return None


def cuda_archs(nvcc: str) -> list[str]:
    if stated := os.environ.get("MMSPARSE_CUDA_ARCHS"):
        return re.split(r"[,; ]+", stated.replace(".", "").lower().strip())
    try:
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        cards = set(subprocess.check_output(query, text=True).replace(".", "").split())
    except (OSError, subprocess.CalledProcessError):
        return PORTABLE_ARCHS
    known = re.findall(r"\d+", subprocess.check_output([nvcc, "--list-gpu-code"], text=True))
    usable = cards and all(card in known and int(card) >= 75 for card in cards)
    return sorted(cards) if usable else PORTABLE_ARCHS


def find_tool(name: str) -> str:
    found = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if found is None:
        raise SystemExit(f"{name} was not found: pip install -r requirements/build.txt")
    return found


def cmake_options() -> list[str]:
    options = {
        "CMAKE_MAKE_PROGRAM": find_tool("ninja"),
        "MMSPARSE_DIGEST": runpy.run_path(f"{ROOT}/mmsparse/ops/source_digest.py")[
            "source_digest"
        ](),
        "MMSPARSE_PYTHON_INCLUDES": f"{pybind11.get_include()};{sysconfig.get_path('include')}",
        "MMSPARSE_SANITIZE": os.environ.get("MMSPARSE_SANITIZE", ""),
    }
    if nvcc := find_nvcc():
        options |= {"CMAKE_CUDA_COMPILER": nvcc, "MMSPARSE_CUDA_ARCHS": ",".join(cuda_archs(nvcc))}
    return [f"-D{name}={value}" for name, value in options.items()]


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        cmake = find_tool("cmake")
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count() or 1))
        (BUILD / f"{ORT_LIBRARY}.so").unlink(missing_ok=True)  # this build may leave it out
        # --fresh forgets the last build's compilers and options, and keeps its objects.
        configure = ["--fresh", "-S", str(ROOT), "-B", str(BUILD), "-GNinja", *cmake_options()]
        for arguments in (configure, ["--build", str(BUILD), "-j", jobs]):
            if subprocess.run([cmake, *arguments]).returncode:
                raise SystemExit("Compiling mmsparse failed; the messages are above.")
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        built = BUILD / f"{ext.name.removeprefix('mmsparse.')}.so"
        destination = Path(self.get_ext_fullpath(ext.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.unlink(missing_ok=True)  # a running process may have the old file mapped
        if built.exists():
            shutil.copy(built, destination)

    def get_ext_filename(self, fullname: str) -> str:
        if fullname.endswith(ORT_LIBRARY):  # no Python module, so it takes no Python's tag
            return f"{fullname.replace('.', '/')}.so"
        return super().get_ext_filename(fullname)


class WithConfigs(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            destination = Path(self.build_lib, "mmsparse", "configs")
            shutil.rmtree(destination, ignore_errors=True)
            shutil.copytree(ROOT / "configs", destination, ignore=shutil.ignore_patterns("__*"))


setup(
    ext_modules=[
        Extension("mmsparse._ext", sources=[]),
        Extension(f"mmsparse.{ORT_LIBRARY}", sources=[], optional=True),
    ],
    cmdclass={"build_ext": CMakeBuild, "build_py": WithConfigs},
)
