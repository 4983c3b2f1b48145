"""The back end for GPUs: its limits and its sketches."""
