from mmsparse.datasets.folder import FolderDataset

__all__ = ["FolderDataset"]
