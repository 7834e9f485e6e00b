"""Explicit mesh axes: a job as one job for each shard."""
