"""Tools that work on a whole function: `accelerate`, `autotune` and `explain`."""
