"""csrc/cpu: programs with and without its kernels."""
