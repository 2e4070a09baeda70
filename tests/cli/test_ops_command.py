import re

from mmsparse import nn, ops
from mmsparse.__main__ import main
from mmsparse.registry import MODELS


def test_ops_lists_every_op_and_layer_once(capsys):
    assert main(["ops"]) == 0
    out = capsys.readouterr().out
    layers = set(nn.__all__) & set(MODELS.module_dict)
    assert sorted(re.findall(r"^  (\w+)\(", out, re.MULTILINE)) == sorted({*ops.__all__, *layers})
    assert "boxes_iou3d(boxes_a: Tensor, boxes_b: Tensor) -> Tensor" in out


def test_ops_by_name(capsys):
    assert main(["ops", "submconv3"]) == 0
    out = capsys.readouterr().out
    assert "SubMConv3d(in_channels: int" in out and "sparse_conv(" not in out
    assert main(["ops", "force_kernels"]) == 0 and "turing" in capsys.readouterr().out
    assert main(["ops", "voxelise"]) == 1 and "did you mean voxelize" in capsys.readouterr().err
