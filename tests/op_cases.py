"""A small call of every public op. Each case takes a device and gives a function and arguments."""

import torch
from sparse_cases import random_sites

from mmsparse import ops
from mmsparse.ops.attention import steps as attention_steps
from mmsparse.ops.sparse.coords import sort_sites
from mmsparse.sparse import KernelSpec

CASES = {}
SHAPE = (5, 6, 7)
VOXELS = [0.5, 0.5, 0.5], [-2.0, -2.0, -2.0, 2.0, 2.0, 2.0]


class Maker:
    def __init__(self, device):
        self.device = device

    def data(self, *shape):
        return torch.randn(shape).to(self.device)

    def learnt(self, *shape):
        return self.data(*shape).requires_grad_()

    def index(self, high, *shape):
        return torch.randint(high, shape, dtype=torch.int32).to(self.device)

    def ints(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def boxes(self, *shape):
        return self.data(*shape).abs() + 0.5

    def coords(self, rows=41):
        return random_sites(SHAPE, 2, rows, self.device).coords

    def map(self, kind="regular"):
        spec = KernelSpec.make(kind, 3, 3, 2, 1)
        return random_sites(SHAPE, 2, 41, self.device).kernel_map(spec)[0]

    def segments(self):
        return ops.Segments(self.index(4, 23), 5)

    def pairs(self):
        ends = self.index(9, 37), self.index(11, 37)
        return ops.PairList(*ends, 9, 11, self.index(6, 37, 3))

    def norm(self, channels, training):
        state = self.data(channels), self.boxes(channels)
        return ops.Norm(self.learnt(channels), self.learnt(channels), *state, training=training)

    def row_norm(self, channels):
        return ops.RowNorm(self.learnt(channels), self.learnt(channels))

    def grid(self):
        return (self.data(2, 3, 7, 2) + 2).requires_grad_()


def case(function, arguments, name=None):
    CASES[name or function.__name__] = lambda device: (function, arguments(Maker(device)))


def conv_with(x, weight, kernel_map, norm, residual):
    return ops.sparse_conv(x, weight, kernel_map, norm=norm, residual=residual, relu=True)


def conv_arguments(m, training):
    same = m.map("submanifold")
    norm, residual = m.norm(8, training), m.learnt(41, 8)
    if training:
        return m.learnt(41, 4), m.learnt(8, 27, 4), same, norm, residual
    frozen = ops.Norm(*(x.detach() for x in norm[:4]))
    return m.data(41, 4), m.data(8, 27, 4), same, frozen, residual.detach()


def corners(points, coords):
    return ops.corner_table(points, coords, ops.build_index(coords))


def pooled(features, depth, points):
    return ops.bev_pool(features, depth, ops.FrustumCells(points, *VOXELS))


def windows(xyz, offset, sampled, q):
    return ops.pair_attention(q, q, q, ops.stratified_pairs(xyz, offset, sampled, 1.0, 0.25))


def tables(m, count):
    return [m.learnt(6, 2, 4, 3) for _ in range(count)]


case(ops.sparse_conv, lambda m: (m.learnt(41, 4), m.learnt(8, 27, 4), m.map(), m.learnt(8)))
case(conv_with, lambda m: conv_arguments(m, False), "sparse_conv, fused")
case(conv_with, lambda m: conv_arguments(m, True), "sparse_conv, training")
case(ops.sparse_channelwise_conv, lambda m: (m.learnt(41, 4), m.learnt(27, 4), m.map()))
case(ops.sparse_max_pool, lambda m: (m.learnt(41, 4), m.map()))
case(ops.sparse_sum_pool, lambda m: (m.learnt(41, 4), m.map(), True))
case(ops.batch_norm_act, lambda m: (m.learnt(23, 4), m.norm(4, True), None, True))
case(
    lambda *arguments: ops.add_layer_norm(*arguments)[::-1],  # the norm depends on every input
    lambda m: (m.learnt(23, 8), m.learnt(23, 8), m.row_norm(8), m.row_norm(8), 0.0, m.ints(20)),
    "add_layer_norm",
)
case(ops.to_dense, lambda m: (m.learnt(41, 4), m.coords(), SHAPE, 2))
case(ops.to_bev, lambda m: (m.learnt(41, 4), m.coords(), SHAPE, 2))
case(ops.unique_coords, lambda m: (m.index(3, 23, 4),))
case(sort_sites, lambda m: (m.coords(), (2, *SHAPE), m.ints(30)))
case(ops.union, lambda m: ([m.coords(), m.coords(17)],))
case(ops.union_sum, lambda m: ([m.learnt(7, 4), m.learnt(5, 4)], [m.index(9, 7), m.index(9, 5)], 9))
case(ops.select_rows, lambda m: (m.learnt(7, 4), m.index(7, 11)))
case(corners, lambda m: (m.boxes(9, 4) - 0.5, m.coords()), "corner_table, build_index")
case(ops.weighted_gather, lambda m: (m.learnt(7, 4), m.index(7, 11, 3), m.data(11, 3)))
case(ops.weighted_scatter, lambda m: (m.learnt(11, 4), m.index(7, 11, 3), m.data(11, 3), 7))
case(ops.segment_reduce, lambda m: (m.learnt(23, 4), m.segments(), "max"))
case(ops.segment_broadcast, lambda m: (m.learnt(5, 4), m.segments(), m.learnt(23, 4), "multiply"))
case(ops.instance_norm, lambda m: (m.learnt(23, 4), m.segments(), m.learnt(4), m.learnt(4)))

case(ops.voxelize, lambda m: (m.data(57, 4), None, *VOXELS, 3, 20, 1, "mean"))
case(ops.voxelization, lambda m: (m.data(57, 4), *VOXELS, 3, 20))
case(ops.voxelization, lambda m: (m.data(57, 4), *VOXELS, -1, -1), "voxelization, dynamic")
case(ops.dynamic_scatter, lambda m: (m.learnt(23, 4), m.index(2, 23, 3)))
case(ops.box_iou_rotated, lambda m: (m.boxes(9, 5), m.boxes(6, 5)))
case(ops.boxes_iou3d, lambda m: (m.boxes(9, 7), m.boxes(6, 7)))
case(ops.nms_rotated, lambda m: (m.boxes(9, 5), m.data(9), 0.3))
case(ops.nms3d, lambda m: (m.boxes(9, 7), m.data(9), 0.3))
case(ops.batched_nms_rotated, lambda m: (m.boxes(2, 9, 7), m.data(2, 9, 3), 0.3, 0.0))
case(ops.points_in_boxes_all, lambda m: (m.boxes(2, 23, 3), m.boxes(2, 4, 7)))
case(ops.points_in_boxes_part, lambda m: (m.boxes(2, 23, 3), m.boxes(2, 4, 7)))
case(ops.points_in_boxes_cpu, lambda m: (m.boxes(2, 23, 3), m.boxes(2, 4, 7)))
case(ops.boxes_overlap_bev, lambda m: (m.boxes(9, 7), m.boxes(6, 7)))
case(ops.nms3d_normal, lambda m: (m.boxes(9, 7), m.data(9), 0.3))
case(ops.linear_assignment, lambda m: (m.data(2, 9, 6), m.ints(6, 3)))
case(ops.roiaware_pool3d, lambda m: (m.boxes(4, 7), m.boxes(43, 3), m.learnt(43, 4), (2, 3, 2), 5))
case(ops.roipoint_pool3d, lambda m: (m.boxes(2, 43, 3), m.learnt(2, 43, 4), m.boxes(2, 4, 7), 5))
case(
    ops.voxel_query,
    lambda m: ((1, 2, 1), 2.0, 4, *m.data(2, 9, 3), m.index(2, 9, 4), m.index(9, 2, *SHAPE)),
)

case(ops.knn, lambda m: (4, m.data(2, 43, 3), m.data(2, 9, 3)))
case(ops.three_nn, lambda m: (m.data(2, 9, 3), m.data(2, 43, 3)))
case(ops.packed_knn, lambda m: (4, m.data(43, 3), m.ints(20, 43)))
case(ops.ball_query, lambda m: (0.0, 1.0, 4, m.data(2, 43, 3), m.data(2, 9, 3)))
case(ops.furthest_point_sample, lambda m: (m.data(2, 43, 3), 5))
case(ops.packed_furthest_point_sample, lambda m: (m.data(43, 3), m.ints(20, 43), m.ints(4, 9)))
case(ops.serialize, lambda m: (m.index(99, 23, 3), "hilbert"))
case(
    ops.assign_score_withk,
    lambda m: (m.learnt(2, 5, 3, 4), *m.learnt(2, 2, 9, 4, 8), m.index(9, 2, 5, 3)),
)
case(ops.grouping_operation, lambda m: (m.learnt(2, 4, 9), m.index(9, 2, 5, 3)))
case(
    ops.grouping_operation,
    lambda m: (m.learnt(9, 4), m.index(4, 7, 3), m.ints(4, 5), m.ints(2, 5)),
    "grouping_operation, stacked",
)
case(
    ops.QueryAndGroup(1.0, 4, normalize_xyz=True),
    lambda m: (m.learnt(2, 43, 3), m.learnt(2, 9, 3), m.learnt(2, 4, 43)),
    "QueryAndGroup",
)
case(ops.gather_points, lambda m: (m.learnt(2, 4, 9), m.index(9, 2, 5)))
case(
    ops.neighbour_max,
    lambda m: (m.learnt(9, 4), m.index(9, 5, 3), m.data(5, 3, 3), m.learnt(4, 3), m.learnt(4)),
)
case(ops.three_interpolate, lambda m: (m.learnt(2, 4, 9), m.index(9, 2, 5, 3), m.data(2, 5, 3)))
case(ops.gather_rows, lambda m: (m.learnt(9, 4), m.index(9, 5, 3)))
case(ops.vector_subtract, lambda m: (m.learnt(5, 4), m.learnt(9, 4), m.index(9, 5, 3)))
case(
    ops.vector_aggregate,
    lambda m: (m.learnt(9, 4), m.learnt(5, 3, 4), m.learnt(5, 3, 2), m.index(9, 5, 3), True),
)
case(
    ops.pair_attention,
    lambda m: (m.learnt(9, 2, 4), m.learnt(11, 2, 4), m.learnt(11, 2, 4), m.pairs(), *tables(m, 3)),
)
case(
    ops.patch_attention,
    lambda m: (m.learnt(23, 3, 2, 16), m.data(23).argsort(), m.ints(0, 3, 23), 8),
)
case(
    attention_steps.pair_dot,
    lambda m: (m.learnt(9, 2, 4), m.learnt(11, 2, 4), m.pairs(), *tables(m, 2)),
)
case(
    attention_steps.pair_sum,
    lambda m: (m.learnt(37, 2), m.learnt(11, 2, 4), m.pairs(), *tables(m, 1)),
)
case(
    windows,
    lambda m: (m.data(43, 3), m.ints(20, 43), m.ints(1, 7, 30), m.learnt(43, 2, 4)),
    "stratified_pairs",
)

case(ops.grid_pull, lambda m: (m.learnt(2, 4, 5, 6), m.grid(), "cubic", "dct2", True, True))
case(ops.grid_grad, lambda m: (m.learnt(2, 4, 5, 6), m.grid(), 4))
case(ops.grid_push, lambda m: (m.learnt(2, 4, 3, 7), m.grid(), (5, 6)))
case(ops.grid_count, lambda m: (m.grid(), (5, 6), 2))
case(ops.spline_coeff_nd, lambda m: (m.learnt(4, 5, 6), 3, "dct1", 2))
case(
    pooled,
    lambda m: (m.learnt(2, 2, 4, 3, 5), m.learnt(2, 2, 6, 3, 5), m.data(2, 2, 6, 3, 5, 3)),
    "bev_pool",
)
