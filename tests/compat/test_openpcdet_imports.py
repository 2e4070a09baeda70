"""A checkout in which nothing was built finds our modules under the names that it imports."""

import torch
from processes import run_python
from sparse_cases import random_tensor

from mmsparse.compat import spconv
from mmsparse.compat.mmcv import sparse_conv_ext

SERVED = {
    "pcdet.version": "__version__",
    "pcdet.ops.bev_pool.bev_pool_ext": "bev_pool_forward",
    "pcdet.ops.ingroup_inds.ingroup_inds_cuda": "forward",
    "pcdet.ops.iou3d_nms.iou3d_nms_cuda": "nms_gpu",
    "pcdet.ops.pointnet2.pointnet2_batch.pointnet2_batch_cuda": "gather_points_wrapper",
    "pcdet.ops.pointnet2.pointnet2_stack.pointnet2_stack_cuda": "voxel_query_wrapper",
    "pcdet.ops.roiaware_pool3d.roiaware_pool3d_cuda": "points_in_boxes_cpu",
    "pcdet.ops.roipoint_pool3d.roipoint_pool3d_cuda": "forward",
    "pcdet.datasets.kitti.kitti_object_eval_python.rotate_iou": "rotate_iou_gpu_eval",
    "mmdet3d.ops.spconv.sparse_conv_ext": "indice_conv_fp32",
}


def test_each_module_is_served(tmp_path):
    lines = []
    for name, attribute in SERVED.items():
        package, _, module = name.rpartition(".")
        tmp_path.joinpath(*package.split(".")).mkdir(parents=True, exist_ok=True)
        lines += [f"from {package} import {module}", f"assert {attribute!r} in vars({module})"]
    for package in ("pcdet", "mmdet3d"):
        (tmp_path / package / "__init__.py").touch()
    evaluation = tmp_path / "pcdet/datasets/kitti/kitti_object_eval_python"
    (evaluation / "rotate_iou.py").write_text("raise AttributeError('numba is too old')")
    lines += ["import numpy", "assert (numpy.int, numpy.float) == (int, float)"]
    done = run_python("-m", "mmsparse", "run", "-c", "\n".join(lines), cwd=tmp_path)
    assert "numba is too old" in done.stderr


def test_a_copy_of_spconv_1_convolves_as_the_layers_do(device):
    x, layer = random_tensor(3, device), spconv.SparseConv3d(3, 4, 3, 2, 1, bias=False).to(device)
    features = x.features.detach().requires_grad_()
    want = layer(spconv.SparseConvTensor(features, x.coords, x.spatial_shape, 2))
    geometry = [[size] * 3 for size in (3, 2, 1, 1, 0)]
    sites, *pairs = sparse_conv_ext.get_indice_pairs_3d(
        x.coords, 2, want.spatial_shape, x.spatial_shape, *geometry, 0, 0
    )
    filters, grad = layer.weight.movedim(0, -1), torch.randn_like(want.features)
    got = sparse_conv_ext.indice_conv_fp32(features, filters, *pairs, len(sites), 0, 0)
    torch.testing.assert_close((sites, got), (want.indices, want.features))
    got = sparse_conv_ext.indice_conv_backward_fp32(features, filters, grad, *pairs, 0, 0)
    want = torch.autograd.grad(want.features, (features, layer.weight), grad)
    torch.testing.assert_close(got, [want[0], want[1].movedim(0, -1)])
