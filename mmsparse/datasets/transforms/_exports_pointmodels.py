from mmsparse.datasets.transforms.points import DropColor, JitterPoints, RandomBlock

__all__ = ["DropColor", "JitterPoints", "RandomBlock"]
