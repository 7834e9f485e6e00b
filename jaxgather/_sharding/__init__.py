"""A job on several devices, as one job for each shard."""
