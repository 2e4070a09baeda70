"""Ops that treat each row of (N, C) features by itself."""
