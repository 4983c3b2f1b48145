"""Turns anything that a user calls a model into a Relax module."""
