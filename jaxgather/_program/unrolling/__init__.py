"""Unrolls short axes, such as corners and coordinates, so that XLA vectorises along the points."""
