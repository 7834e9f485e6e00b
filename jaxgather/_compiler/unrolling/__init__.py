"""Unrolls short axes, such as corners and coordinates, so that XLA vectorises along the points.

The *points* of an array are the positions along its other axes. A *plane* is its slice at one
position of the unrolled axes: an array of shape `[n, 3]` has `n` points and three planes.
"""
