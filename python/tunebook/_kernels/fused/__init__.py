"""Kernels whose stages are computed inside one another: sums over pairs, and stencils."""
