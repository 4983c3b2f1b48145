"""Reports on logs, and comparisons of two."""
