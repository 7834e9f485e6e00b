"""Tools that work on a whole function: `accelerate` and `explain`."""
