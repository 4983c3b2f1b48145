"""The loop that joins search, kernels, measuring and the database."""
