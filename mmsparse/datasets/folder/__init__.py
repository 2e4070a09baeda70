"""A folder of the user's own clouds and labels."""

from mmsparse.datasets.folder.dataset import FolderDataset

__all__ = ["FolderDataset"]
