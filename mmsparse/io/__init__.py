"""Readers of the files that datasets are made of. Every error names its file."""

from mmsparse.io.scans import read_scan

__all__ = ["read_scan"]
