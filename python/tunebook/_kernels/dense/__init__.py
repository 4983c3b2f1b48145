"""Matmuls, convolutions and pools, in register tiles whose loops we write ourselves."""
