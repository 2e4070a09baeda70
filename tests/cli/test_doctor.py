import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from processes import run_python

from mmsparse import ops
from mmsparse.__main__ import main
from mmsparse.diagnosis import findings as doctor
from mmsparse.diagnosis import self_test
from mmsparse.ops import ext_loader


def test_a_sound_installation(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "DEPENDENCIES", doctor.DEPENDENCIES[:2])
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"^ok +cpu test +sparse convolution", out, re.MULTILINE)
    assert f"{ext_loader.ext.selected_kernels()[0]} kernels" in out


def test_every_requirement_is_examined():
    listed = (Path(__file__).parents[2] / "requirements/runtime.txt").read_text()
    examined = {name for _, name, _, required in doctor.DEPENDENCIES if required}
    assert examined | {"torch"} == set(re.findall(r"^[\w-]+", listed, re.MULTILINE))


def test_the_self_test_notices_a_wrong_kernel(device, monkeypatch):
    assert "agree" in self_test.run(device)
    right = ops.box_iou_rotated
    monkeypatch.setattr(ops, "box_iou_rotated", lambda a, b: right(a, b) * 0.99)
    with pytest.raises(ArithmeticError, match=r"rotated IoU is off by 0\.01"):
        self_test.run(device)


def test_a_missing_extension(tmp_path):
    ignored = shutil.ignore_patterns("_ext.*", "csrc")
    shutil.copytree(doctor.PACKAGE, tmp_path / "mmsparse", ignore=ignored)
    # -S and a plain path: the hook of an editable install would find the real extension.
    paths = os.pathsep.join([str(tmp_path), *filter(None, sys.path)])
    done = run_python("-S", "-m", "mmsparse", "doctor", cwd=tmp_path, check=False, PYTHONPATH=paths)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.search(r"FAIL +extension .*cannot be loaded.*\n +fix: .*pip install", done.stdout)


def test_a_stale_extension_and_a_missing_dependency(capsys, monkeypatch):
    monkeypatch.setattr(ext_loader, "ext", ext_loader.load_ext("_ext"))
    monkeypatch.setattr(ext_loader, "_import", ext_loader._import.__wrapped__)
    monkeypatch.setattr(ext_loader, "source_digest", lambda: "edited")
    monkeypatch.setitem(sys.modules, "lzf", None)
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert re.search(r"other sources.*\n +fix: .*pip install -e", out)
    assert re.search(r"FAIL +python-neo-lzf .*\n +fix: .*pip install python-neo-lzf", out)


@pytest.mark.parametrize(
    "arch, built, chosen, level, text",
    [
        (90, "75,90", "auto", "ok", "wgmma kernels for sm_90"),
        (90, "75,90", "mma", "ok", "mma.sync kernels for sm_90, as"),
        (89, "75,80,80ptx,90", "auto", "ok", "mma.sync kernels for sm_80"),
        (120, "75,80,80ptx,90", "auto", "note", "from PTX for sm_80"),
        (80, "75,86,90", "auto", "FAIL", "no kernels"),
        (86, "", "auto", "FAIL", "no kernels"),
        (70, "75", "auto", "FAIL", "need sm_75"),
    ],
)
def test_which_kernels_a_card_gets(arch, built, chosen, level, text):
    finding = doctor.examine_gpu("cuda:0", "Card", arch, built.split(","), chosen)
    assert finding.level == level and text in finding.text and bool(finding.fix) == (level != "ok")


@pytest.mark.parametrize(
    "toolkit, driver, cards, level, text",
    [
        (12080, None, [], "note", "CUDA 12.8, which needs driver 525"),
        (12080, 12020, [89], "ok", "this one is for CUDA 12.2"),
        (12080, 12020, [89, 120], "FAIL", "PTX needs a driver for CUDA 12.8"),
        (12080, 13000, [120], "ok", "needs driver 525"),
        (13000, 12080, [90], "FAIL", "needs driver 580"),
        (13000, 12080, [], "note", "needs driver 580"),
    ],
)
def test_the_oldest_driver_of_a_build(toolkit, driver, cards, level, text):
    finding = doctor.examine_driver(toolkit, driver, ["80", "80ptx", "90"], cards)
    assert finding.level == level and text in finding.text


def test_a_cuda_build_states_its_driver_without_a_gpu(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "DEPENDENCIES", ())
    monkeypatch.setattr(doctor, "_self_test", lambda device: doctor.Finding("ok", device, ""))
    monkeypatch.setitem(vars(ext_loader.ext), "cuda_archs", lambda: "80")
    monkeypatch.setitem(vars(ext_loader.ext), "cuda_version", lambda: 12080)
    main(["doctor"])
    assert re.search(r"driver +built with CUDA 12.8, .* driver 525", capsys.readouterr().out)
