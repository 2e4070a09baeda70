"""The same spconv 1.x by its own names, as BEVFusion and mmdetection3d 0.x carry it."""

from ..extensions import lacking
from . import spconv

__getattr__ = lacking("sparse_conv_ext")

get_indice_pairs_2d = get_indice_pairs_3d = get_indice_pairs_4d = spconv.get_indice_pairs_3d_forward
get_indice_pairs_grid_2d = get_indice_pairs_grid_3d = spconv.get_indice_pairs_3d_backward
indice_conv_fp32 = indice_conv_half = spconv.indice_conv_forward
indice_conv_backward_fp32 = indice_conv_backward_half = spconv.indice_conv_backward
fused_indice_conv_fp32 = fused_indice_conv_half = spconv.fused_indice_conv_forward
indice_maxpool_fp32 = indice_maxpool_half = spconv.indice_maxpool_forward
indice_maxpool_backward_fp32 = indice_maxpool_backward_half = spconv.indice_maxpool_backward
