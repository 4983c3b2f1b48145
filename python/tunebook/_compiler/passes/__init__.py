"""Rewrites of graphs and kernels, one to a file. ``pipeline`` puts them in order."""
