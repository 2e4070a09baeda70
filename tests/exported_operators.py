"""The operators that exported files name, as they were when such files were first written."""

import torch

# Stored files call these. A parameter may be added at the end, with a default; nothing may change.
SCHEMAS = """
add_layer_norm(Tensor x, Tensor? branch, Tensor? weight, Tensor? bias, Tensor? branch_weight,
    Tensor? branch_bias, float eps, float branch_eps, float drop_rate, Tensor? seed, Tensor? count)
    -> Tensor;
asserted(Tensor values, Tensor conditions, str message) -> Tensor;
assign_score_withk(Tensor scores, Tensor point_features, Tensor center_features, Tensor knn_idx,
    str aggregate) -> Tensor;
ball_query(float min_radius, float max_radius, SymInt sample_num, Tensor xyz, Tensor center_xyz,
    Tensor? xyz_batch_cnt=None, Tensor? center_xyz_batch_cnt=None) -> Tensor;
batch_norm_act(Tensor x, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? variance, float eps,
    bool training, float momentum, Tensor? batches, Tensor? residual, bool relu) -> (Tensor,
    Tensor, Tensor, Tensor, Tensor);
batched_nms_rotated(Tensor boxes, Tensor scores, float iou_threshold, float? score_threshold=None,
    Tensor? labels=None) -> Tensor;
build_index(Tensor coords, SymInt[] bounds=[], Tensor? count=None) -> Tensor;
fused_sparse_conv(Tensor features, Tensor weight, Tensor kernel_map_table, SymInt
    kernel_map_sources, bool kernel_map_symmetric, int kernel_map_fan_out, bool kernel_map_flipped,
    Tensor? bias, Tensor? scale, Tensor? shift, Tensor? mean, Tensor? variance, float eps, Tensor?
    residual, bool relu) -> Tensor;
gather_rows(Tensor input, Tensor idx) -> Tensor;
neighbor_table(Tensor queries, Tensor sites, Tensor index, SymInt[] offsets, SymInt[] stride, bool
    divide, SymInt mode) -> Tensor;
neighbour_max(Tensor features, Tensor rows, Tensor offsets, Tensor weight, Tensor bias) -> Tensor;
packed_furthest_point_sample(Tensor xyz, Tensor offset, Tensor new_offset, SymInt? total=None) ->
    Tensor;
packed_knn(SymInt k, Tensor xyz, Tensor offset, Tensor? queries=None, Tensor? query_offset=None,
    float? spare_distance=None) -> (Tensor, Tensor);
pair_attention(Tensor q, Tensor k, Tensor v, Tensor? pairs_queries, Tensor? pairs_offsets, Tensor
    pairs_keys, SymInt pairs_num_queries, SymInt pairs_num_keys, Tensor? pairs_rel_idx, Tensor?
    table_q, Tensor? table_k, Tensor? table_v, float? scale) -> (Tensor, Tensor);
patch_attention(Tensor qkv, Tensor order, Tensor starts, SymInt patch_size, float scale) -> Tensor;
reach_sites(Tensor coords, SymInt[] offsets, SymInt[] stride, bool divide, SymInt[] bounds, SymInt
    fan_out) -> Tensor;
segment_broadcast(Tensor rows, Tensor segments_ids, SymInt segments_count, Tensor? features=None,
    str op="copy") -> Tensor;
segment_reduce(Tensor features, Tensor segments_ids, SymInt segments_count, str reduction="sum") ->
    Tensor;
serialize(Tensor coords, str order="z", SymInt depth=16) -> Tensor;
sparse_max_pool(Tensor features, Tensor kernel_map_table, SymInt kernel_map_sources, bool
    kernel_map_symmetric, int kernel_map_fan_out, bool kernel_map_flipped, str ties="first") ->
    Tensor;
sparse_sum_pool(Tensor features, Tensor kernel_map_table, SymInt kernel_map_sources, bool
    kernel_map_symmetric, int kernel_map_fan_out, bool kernel_map_flipped, bool average=False) ->
    Tensor;
stratified_pairs(Tensor xyz, Tensor offset, Tensor sampled, float window_size, float quant_size,
    bool shifted) -> (Tensor, Tensor, Tensor, Tensor);
to_dense(Tensor features, Tensor coords, Tensor? count, SymInt[] bounds, SymInt[] order) -> Tensor;
unique_coords(Tensor coords) -> (Tensor, Tensor, Tensor);
vector_aggregate(Tensor value, Tensor position, Tensor weight, Tensor idx, bool softmax) -> Tensor;
vector_subtract(Tensor a, Tensor b, Tensor idx) -> Tensor;
voxelize(Tensor points, Tensor? batch_index, float[] voxel_size, float[] point_range, SymInt
    max_points, SymInt max_voxels, SymInt batch_size, str? reduce=None) -> (Tensor, Tensor, Tensor);
weighted_gather(Tensor features, Tensor rows, Tensor weights) -> Tensor
"""
PINNED = [torch._C.parse_schema("mmsparse::" + " ".join(one.split())) for one in SCHEMAS.split(";")]


def assert_operators_pinned(program):
    """For the `module()` of an exported program."""
    graphs = [part.graph for part in program.modules() if hasattr(part, "graph")]
    targets = [node.target for graph in graphs for node in graph.nodes]
    held = {one.name() for one in targets if getattr(one, "namespace", None) == "mmsparse"}
    unpinned = held - {schema.name for schema in PINNED}
    assert held and not unpinned, f"add to SCHEMAS: {unpinned}"
