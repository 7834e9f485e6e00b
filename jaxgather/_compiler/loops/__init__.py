"""Compiles the work around a gather or a scatter into vector loops for a CPU.

An array is read as a function from an index to a scalar *expression*, so it takes no memory. Only
*roots* are stored. Each becomes *stores* of expressions, and the stores that share their long axes
share a *nest* of loops. `generate.py` has the steps in order.
"""
