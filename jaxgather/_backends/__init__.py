"""XLA, the CPU kernels and the CUDA kernels, behind the interface of `base.Backend`."""
