"""Lowering: which back end and which of its kernels runs each job."""
