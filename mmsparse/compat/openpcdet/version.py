"""Stands in for `pcdet.version`, which OpenPCDet's setup.py writes."""

__version__ = "0.6.0"  # the release whose extensions these are
