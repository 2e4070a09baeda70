"""Fast sparse 3D operators for PyTorch, and a small toolkit for LiDAR models."""

__version__ = "0.1.0"
