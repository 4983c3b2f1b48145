"""Scales float32 data to whole numbers in each call, for layers that take fewer bits."""
