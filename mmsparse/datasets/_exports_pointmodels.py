from mmsparse.datasets.s3dis import S3DISDataset

__all__ = ["S3DISDataset"]
