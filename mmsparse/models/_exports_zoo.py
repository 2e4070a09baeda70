from mmsparse.models.center_head import CenterHead
from mmsparse.models.pillar_encoder import PillarEncoder

__all__ = ["CenterHead", "PillarEncoder"]
