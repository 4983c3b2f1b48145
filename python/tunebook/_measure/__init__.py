"""Workers that build, check and time kernels."""
