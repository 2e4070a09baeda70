"""torchsparse's helpers for loading data."""
