"""Stands in for the compiled parts of the PAConv repository."""
