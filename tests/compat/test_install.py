import json

import pytest
from processes import run_python
from project_files import ROOT

from mmsparse.__main__ import main


def python(*arguments, paths=(), check=False):
    return run_python(*arguments, cwd=ROOT, check=check, paths=paths)


def output(*arguments, paths=()):
    return python(*arguments, paths=paths, check=True).stdout


IMPORTS = """
import importlib.util, pickle, sys
import mmsparse.compat
assert importlib.util.find_spec("spconv").origin.endswith("spconv.py")
mmsparse.compat.install()
mmsparse.compat.install()
assert importlib.util.find_spec("MinkowskiEngine") and "torch" not in sys.modules

from spconv.pytorch.conv import SubMConv3d
import spconv
assert float(spconv.__version__[2:]) >= 2.2
spconv.constants.SPCONV_USE_DIRECT_TABLE = False
import spconv.pytorch as sp
import spconv.pytorch.functional as functional
from spconv.core import ConvAlgo
from spconv.pytorch import ops
from spconv.pytorch.modules import is_spconv_module
from spconv.pytorch.utils import PointToVoxel
from spconv.utils import Point2VoxelCPU3d
from mmsparse.compat import spconv as face
assert sp is face and SubMConv3d is face.SubMConv3d and functional is face.functional
assert face.__spec__.name == face.__name__ == "mmsparse.compat.spconv"
assert isinstance(pickle.loads(pickle.dumps(SubMConv3d(1, 1, 3))), sp.conv.SparseConvolution)
assert "mmsparse.compat.minkowski" not in sys.modules
try:
    import spconv.pytorch.quantization
except ModuleNotFoundError as error:
    print(error.name)

import MinkowskiEngine as ME
import MinkowskiEngine.MinkowskiFunctional as MF
import MinkowskiEngine.MinkowskiOps as me
from MinkowskiEngine.MinkowskiConvolution import MinkowskiConvolution
from MinkowskiEngine.modules.resnet_block import BasicBlock
from MinkowskiEngine.utils import sparse_quantize
from mmsparse.compat import minkowski
assert ME is minkowski and ME.MinkowskiConvolution is MinkowskiConvolution
assert isinstance(MinkowskiConvolution, type) and me.cat is ME.cat and callable(MF.relu)
mmsparse.compat.install()
"""


def test_the_peers_names_resolve_to_the_faces(tmp_path):
    (tmp_path / "spconv.py").write_text("raise ImportError('the real one')")
    assert output("-c", IMPORTS, paths=[tmp_path]) == "spconv.pytorch.quantization\n"


@pytest.mark.parametrize("library", ["spconv", "MinkowskiEngine"])
def test_installing_too_late(tmp_path, library):
    (tmp_path / f"{library}.py").touch()
    code = f"import {library}, mmsparse.compat; mmsparse.compat.install()"
    done = python("-c", code, paths=[tmp_path])
    assert f"RuntimeError: {library} is already imported, from {tmp_path}" in done.stderr


def test_run_starts_a_script_as_python_does(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    (script := tmp_path / "my script.py").write_text(
        "import json, sys, sitecustomize\n"
        "print(json.dumps([sys.argv, __name__, __file__, sys.path, sitecustomize.MARK]))\n"
        "sys.exit(7)"
    )
    arguments = script, "--help", "--", "-m", "a b"
    ours = python("-m", "mmsparse", "run", *arguments, paths=[tmp_path])
    plain = python(*arguments, paths=[tmp_path])
    assert (ours.returncode, ours.stderr) == (7, "")
    assert json.loads(ours.stdout) == json.loads(plain.stdout)


WORKERS = """
import importlib.util, multiprocessing, subprocess, sys

def importer():
    return type(importlib.util.find_spec("spconv").loader).__module__

def face():
    import spconv.pytorch as spconv
    return spconv.__name__

if __name__ == "__main__":
    print(importer(), flush=True)
    if len(sys.argv) == 1:
        subprocess.run([sys.executable, __file__, "child"], check=True, cwd="/")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(face))
"""


def test_run_reaches_children_and_spawned_workers(tmp_path):
    (script := tmp_path / "train.py").write_text(WORKERS)
    lines = output("-m", "mmsparse", "run", script).split()
    assert lines == ["mmsparse.compat.aliases"] * 2 + ["mmsparse.compat.spconv"]
    assert (
        output("-m", "mmsparse", "run", "-m", "train", "x", paths=[tmp_path]).split() == lines[:1]
    )


def test_bad_commands(capsys):
    for arguments, message in (([], "COMMAND"), (["walk"], "'walk'"), (["run"], "name a script")):
        with pytest.raises(SystemExit, match=r"^2$"):
            main(arguments)
        assert message in capsys.readouterr().err
    absent = python("-m", "mmsparse", "run", "absent.py")
    assert absent.returncode == 2 and "absent.py" in absent.stderr


POINTOPS = """
import pointops2.pointops as short
from pointops2.functions import pointops as functions
from pointops2.functions.pointops import DotProdWithIdx, grouping
import pointops2.functions.pointops
import pointops
from pointops.functions import pointops as first
from mmsparse.compat import pointops as face
assert face is short is functions is pointops is first is pointops2.functions.pointops
assert DotProdWithIdx is face.DotProdWithIdx
import torch
print(grouping(torch.arange(3.0)[:, None], torch.tensor([[2, 0]])).tolist())
"""


def test_pointops_resolves_under_each_of_its_names():
    assert output("-m", "mmsparse", "run", "-c", POINTOPS) == "[[[2.0], [0.0]]]\n"


def test_a_pointops_that_came_first_stays(tmp_path):
    (tmp_path / "pointops.py").write_text("name = 'theirs'")
    code = (
        "import pointops, mmsparse.compat as c; c.install(); import pointops; print(pointops.name)"
    )
    done = python("-c", code, paths=[tmp_path])
    assert done.stdout == "theirs\n" and "pointops is already imported" in done.stderr


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


WHOSE = """
import importlib, sys
for name in sys.argv[1:]:
    print(importlib.import_module(name).__name__)
"""


def test_a_library_is_always_ours_and_an_extension_unless_it_loads(tmp_path):
    built = "raise SystemExit('it would compile itself') # "
    write(
        tmp_path,
        {
            "spconv.py": "",
            "MinkowskiEngine.py": "",
            "torch_scatter.py": "",
            "torchsparse.py": "raise ImportError('undefined symbol')",
            "lib/pointops2/functions/pointops.py": built + "new_offset",
            "lib/pointops/functions/pointops.py": "import pointops_cuda",
            "cuda_lib/functional.py": built + "assign_score_withk",
            "other/cuda_lib/functional.py": "",
            "whose.py": WHOSE,
        },
    )
    whose = {
        "spconv": "mmsparse.compat.spconv",
        "MinkowskiEngine": "MinkowskiEngine",
        "torch_scatter": "torch_scatter",
        "torchsparse.nn.functional": "mmsparse.compat.torchsparse.nn.functional",
        "lib.pointops2.functions.pointops": "mmsparse.compat.pointops",
        "lib.pointops.functions.pointops": "lib.pointops.functions.pointops",
        "pointops_cuda": "mmsparse.compat.paconv.pointops_cuda",
        "cuda_lib.functional": "mmsparse.compat.paconv.objects",
        "other.cuda_lib.functional": "other.cuda_lib.functional",
    }
    options = "--list", "--keep", "minkowskiengine.utils, mmcv"
    done = python("-m", "mmsparse", "run", *options, tmp_path / "whose.py", *whose, check=True)
    assert done.stdout.split() == list(whose.values())
    assert f"spconv is ours, in place of {tmp_path}/spconv.py" in done.stderr
    assert f"torch_scatter stays {tmp_path}/torch_scatter.py" in done.stderr
    assert "torchsparse.py does not load: undefined symbol" in done.stderr


def test_what_serves_only_pointcept_stays_absent_for_others(tmp_path):
    write(tmp_path, {"pointcept.py": "import flash_attn"})
    code = """
import importlib.util, mmsparse.compat
before = importlib.util.find_spec("flash_attn")
mmsparse.compat.install()
assert importlib.util.find_spec("flash_attn") == before
import pointcept
print(pointcept.flash_attn.flash_attn_varlen_qkvpacked_func.__name__)
"""
    assert output("-c", code, paths=[tmp_path]) == "flash_attn_varlen_qkvpacked_func\n"
