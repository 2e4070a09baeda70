from mmsparse.models.paconv_net import PAConvNet
from mmsparse.models.point_transformer import PointTransformer
from mmsparse.models.point_transformer_v3 import PointTransformerV3
from mmsparse.models.stratified_transformer import StratifiedTransformer

__all__ = ["PAConvNet", "PointTransformer", "PointTransformerV3", "StratifiedTransformer"]
