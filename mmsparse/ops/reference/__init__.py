"""A short plain-torch twin of every op: its specification, and the oracle of its tests."""
