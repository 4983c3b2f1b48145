"""Carries schedules from the kernels that were tuned to those that were not."""
