"""Internal helpers for files and progress, shared by the toolkit."""
