"""Keeps the rewrites that suit a CPU away from a GPU or a TPU, where they may do harm."""
