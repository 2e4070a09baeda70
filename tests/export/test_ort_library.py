"""How libmmsparse_ort.so is linked and found."""

import os
import re
import shutil
import subprocess

import pytest
from processes import run_python

from mmsparse.export import library, ort_library


@pytest.fixture
def built():
    if not os.environ.get("ONNXRUNTIME_ROOT") and not any(library.PACKAGE.glob("lib*_ort.so")):
        pytest.skip("it is built where ONNXRUNTIME_ROOT is set")
    return ort_library()


def test_it_needs_only_the_systems_libraries_and_shows_one_symbol(built):
    needed = subprocess.check_output(["readelf", "--dynamic", built], text=True)
    names = set(re.findall(r"NEEDED.*\[(?:lib)?([a-z_+]+)", needed)) - {"asan", "ubsan"}
    assert "c" in names and names <= {"c", "dl", "gcc_s", "ld", "m", "pthread", "rt", "stdc++"}
    shown = subprocess.check_output(["nm", "--dynamic", "--defined-only", built], text=True)
    assert shown.split()[2::3] == ["RegisterCustomOps"]


def test_it_is_found_without_torch(built):
    code = "import sys, mmsparse.export as e; print(e.ort_library(), 'torch' in sys.modules)"
    assert run_python("-c", code).stdout == f"{built} False\n"


def test_a_stale_or_missing_library_says_how_to_build_it(built, tmp_path, monkeypatch):
    shutil.copytree(library.PACKAGE / "ops", tmp_path / "ops")
    copy = shutil.copy(built, tmp_path)
    monkeypatch.setattr(library, "PACKAGE", tmp_path)
    assert ort_library() == copy
    (tmp_path / "ops/csrc/new.h").touch()
    with pytest.raises(ImportError, match=r"other sources.*ONNXRUNTIME_ROOT"):
        ort_library()
    shutil.rmtree(tmp_path / "ops/csrc")  # as in a wheel
    assert ort_library() == copy
    os.remove(copy)
    with pytest.raises(ImportError, match=r"was not built.*ONNXRUNTIME_ROOT"):
        ort_library()
