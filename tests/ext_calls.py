"""Real calls of the entry points of mmsparse._ext, recorded while ops run."""

import contextlib
import functools
from unittest import mock

import torch
from op_cases import CASES, VOXELS, Maker
from sparse_cases import random_sites
from torch.utils._pytree import tree_leaves, tree_map_only

from mmsparse import ops
from mmsparse.ops import ext_loader
from mmsparse.ops.assign_score_withk import ext_module
from mmsparse.ops.points.pillars import pillar_map
from mmsparse.ops.sparse import kernel_map, norm
from mmsparse.sparse import KernelSpec

NO_KERNEL = {
    "attach",
    "cuda_archs",
    "cuda_version",
    "has_linear_kernels",
    "select_kernels",
    "selected_kernels",
    "source_digest",
    "tile_list_words",
}
CUDA_ONLY = {"column_sums", "gelu_hidden", "linear_grads", "row_order", "tile_lists", "cast_weight"}


def entry_points(device):
    names = {name for name in dir(ext_loader._import("_ext")) if not name.startswith("_")}
    return names - NO_KERNEL - (CUDA_ONLY if device == "cpu" else set())


def run(function, *arguments):
    """Forward and backward."""
    results = tree_leaves(function(*arguments))
    results = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    torch.autograd.backward(results, [torch.ones_like(x) for x in results])


def other_paths(m):
    """What the small cases do not reach: other modes, and sizes that are cut into pieces."""
    with mock.patch("torch.distributed.all_reduce"):
        shared = m.norm(4, True)._replace(group="one process")
        x = m.data(23, 4)
        out, statistics = norm.norm_forward(x, shared, x, True, m.ints(20))
        norm.norm_backward(x, x, out, statistics, *shared[:2], shared, True, m.ints(20))
    same = random_sites((12, 12, 12), 2, 1100, m.device).kernel_map(
        KernelSpec.make("submanifold", 3, 3, 1, 1)
    )[0]
    with mock.patch.multiple(kernel_map, _LEAST_WORK_TO_SORT=0, _LEAST_OUTPUT_TO_LIST=0):
        run(ops.sparse_conv, m.learnt(1100, 3), m.learnt(5, 27, 3), same)
        with torch.autocast(m.device):
            run(ops.sparse_conv, m.learnt(1100, 8), m.learnt(8, 27, 8), same)
    run(ops.add_layer_norm, *m.learnt(2, 9, 300), m.row_norm(300), None, 0.5)
    layers = (m.learnt(*shape).half() for shape in ((300, 16), (24, 16), (24,), (16, 24), (16,)))
    run(ops.gelu_mlp, *layers, m.ints(290))
    segments = ops.Segments(m.index(3, 700), 3)
    for reduction in ("mean", "max"):
        run(ops.segment_reduce, m.learnt(700, 5), segments, reduction)
        run(ops.dynamic_scatter, m.learnt(70, 21), m.index(2, 70, 3), reduction)
    run(ops.instance_norm, m.learnt(700, 5), segments)
    run(ops.segment_broadcast, m.learnt(3, 5), segments, m.learnt(700, 2), "concatenate")
    ops.voxelize(m.data(157, 4), m.index(3, 157).sort()[0], *VOXELS, 70, 20, 3)
    pillars = m.data(9, 5, 4), m.index(3, 9, 4), m.index(6, 9)
    pillar_map(*pillars, (3, 3, 3), m.data(3), m.data(3), m.data(7, 10), m.norm(7, False))
    ops.nms3d(m.boxes(300, 7), m.data(300), 0.5)
    ops.box_iou_rotated(m.boxes(9, 5), m.boxes(9, 5), aligned=True)
    for points in (300, 2500):
        xyz, offset = m.data(points, 3), m.ints(points // 10, points)
        ops.packed_knn(40, xyz, offset, xyz[:70], m.ints(30, 70))
        ops.packed_knn(3, xyz, offset)
        ops.ball_query(0.1, 0.8, 9, xyz[None], xyz[None, :270])
        ops.packed_furthest_point_sample(xyz, offset, m.ints(10, 150))
    run(ops.grouping_operation, m.learnt(2, 19, 37), m.index(37, 2, 21, 17))
    rows = m.learnt(9, 32), m.learnt(13, 5, 32), m.learnt(13, 5, 8), m.index(9, 13, 5)
    run(ops.vector_aggregate, *rows)
    mixed = m.learnt(1, 7, 9, 8), *m.learnt(2, 1, 11, 8, 33), m.index(11, 1, 7, 9)
    run(ops.assign_score_withk, *mixed)
    pairs = ops.PairList(m.index(2, 300), m.index(40, 300), 2, 40, m.index(6, 300, 3))
    qkv = m.learnt(2, 3, 16), *m.learnt(2, 40, 3, 16)
    run(ops.pair_attention, *qkv, pairs, *m.learnt(3, 6, 3, 16, 3))
    for dims, order, bound in (1, 7, "dst1"), (2, 1, "dft"), (3, 1, "zero"), (3, 3, "replicate"):
        grid = (m.data(2, *[2, 3, 19][-dims:], dims) * 3).requires_grad_()
        field = m.learnt(2, *[4, 5, 6][-dims:], 17).movedim(-1, 1)
        run(ops.grid_pull, field, grid, order, bound, True)
        run(ops.grid_pull, field[:1, :2].contiguous(), grid, order, bound, False)


@functools.cache
def recorded_calls(device):
    """The arguments of each entry point's calls, by name. The tensors are copies on the CPU."""
    calls = {}

    def recorder(name, function):
        def record(*arguments):
            result = function(*arguments)
            copies = tree_map_only(torch.Tensor, lambda x: x.detach().cpu().clone(), arguments)
            calls.setdefault(name, []).append(copies)
            return result

        return record

    with contextlib.ExitStack() as stack:
        for name in entry_points(device):
            record = recorder(name, getattr(ext_loader.ext, name))
            for holder in ext_loader.ext, ext_module:
                stack.enter_context(mock.patch.object(holder, name, record))
        torch.manual_seed(0)
        for case in CASES.values():
            function, arguments = case(device)
            run(function, *arguments)
        other_paths(Maker(device))
    return calls
