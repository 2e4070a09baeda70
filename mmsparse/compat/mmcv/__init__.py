"""Stands in for the compiled part of mmcv, so that mmcv-lite has a working `mmcv.ops`."""
