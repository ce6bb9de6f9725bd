"""Our kernels for GPUs, in Pallas. XLA compiles them through Triton."""
