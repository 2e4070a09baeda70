"""Our layers in the config of another mmengine project."""

import importlib.util

import pytest
from processes import run_python

PROJECT = """
import sys
import torch
from mmengine import Config, Registry, registry
{first}
MODELS = Registry("model", parent=registry.MODELS, scope="theirs")
registry.DefaultScope.get_instance("run", scope_name="theirs")

@MODELS.register_module()
class SubMConv3d(torch.nn.Sequential):  # their own class of the same name
    def __init__(self, layers):
        super().__init__(*map(MODELS.build, layers))

model = MODELS.build(Config.fromfile(sys.argv[1]).model)
{then}
import mmsparse.nn, mmsparse.sparse
assert [type(m) for m in model] == [mmsparse.nn.SubMConv3d, mmsparse.nn.SparseConvModule]
x = mmsparse.sparse.SparseTensor(torch.ones(2, 4), torch.eye(2, 4).int(), (4, 4, 4), 2)
assert model(x).features.shape == (2, 16)
assert registry.DefaultScope.get_current_instance().scope_name == "theirs"
assert registry.MODELS.get("SubMConv3d") is None
"""
CONFIG = """
model = dict(type="SubMConv3d", layers=[
    dict(type="mmsparse.SubMConv3d", in_channels=4, out_channels=8, kernel_size=3),
    dict(type="SparseConvModule", _scope_="mmsparse",
         in_channels=8, out_channels=16, kernel_size=3),
])
"""
MMCV = """
import mmcv.cnn
assert type(mmcv.cnn.ConvModule(4, 4, 3, norm_cfg=dict(type="BN")).conv) is torch.nn.Conv2d
assert type(mmcv.cnn.build_conv_layer(dict(type="mmsparse.SubMConv3d"), 4, 4, 3)) is type(model[0])
"""


@pytest.mark.skipif(not importlib.util.find_spec("mmcv"), reason="mmcv-lite is not installed")
@pytest.mark.parametrize("mmcv_first", [True, False])
def test_layers_build_by_name_with_nothing_of_ours_imported(tmp_path, mmcv_first):
    (tmp_path / "config.py").write_text(CONFIG)
    first = "import mmcv.cnn\n" * mmcv_first + "assert 'mmsparse' not in sys.modules"
    code = PROJECT.format(first=first, then=MMCV)
    run_python("-c", code, tmp_path / "config.py")
