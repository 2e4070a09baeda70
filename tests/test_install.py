"""What an sdist and a wheel hold. The kernels are stood in for, as building them takes minutes."""

import tarfile
import zipfile
from email import message_from_bytes

import pytest
from processes import run_python
from project_files import ROOT

STAND_IN = """
import pathlib, setuptools, setuptools.build_meta as backend
setup = setuptools.setup
setuptools.setup = lambda **options: setup(**options | {"ext_modules": []})
backend.build_wheel("dist")
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """An unpacked sdist."""
    pytest.importorskip("pybind11")
    folder = tmp_path_factory.mktemp("sdist")
    run_python("setup.py", "-q", "egg_info", "-e", folder, "sdist", "-d", folder, cwd=ROOT)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder / "unpacked", filter="data")
    return next((folder / "unpacked").iterdir())


@pytest.fixture(scope="module")
def wheel(sources):
    run_python("-c", STAND_IN, cwd=sources, paths=())  # the sdist alone must be enough
    with zipfile.ZipFile(next(sources.glob("dist/*.whl"))) as archive:
        yield archive


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)) for path in found if path.suffix not in (".pyc", ".so")}


def test_the_sdist_holds_every_source_and_config(sources):
    for folder in ("mmsparse", "cmake", "configs", "examples", "requirements"):
        assert files(sources / folder) == files(ROOT / folder)
    assert (sources / "CMakeLists.txt").exists()


def test_the_wheel_holds_all_but_the_kernels_sources(wheel):
    package = {name for name in files(ROOT / "mmsparse") if not name.startswith("ops/csrc")}
    wanted = package | {f"configs/{name}" for name in files(ROOT / "configs")}
    held = {name[9:] for name in wheel.namelist() if name.startswith("mmsparse/")}
    assert held == wanted
    assert all(name.startswith("mmsparse") for name in wheel.namelist())


def test_installing_keeps_the_users_torch(wheel):
    metadata = next(name for name in wheel.namelist() if name.endswith("METADATA"))
    required = message_from_bytes(wheel.read(metadata)).get_all("Requires-Dist")
    assert [line for line in required if line.startswith("torch")] == ["torch>=2.4"]


def test_an_installed_package_finds_its_configs(wheel, tmp_path):
    wheel.extractall(site := str(tmp_path / "site"))
    code = "import mmsparse.engine as e; e.load_config('pointpillars_kitti'); print(e)"
    assert site in run_python("-c", code, cwd=tmp_path, paths=[site]).stdout
