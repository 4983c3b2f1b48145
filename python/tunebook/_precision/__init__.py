"""Chooses each layer's number format, so that a model is as fast as ``max_error`` allows.

``search`` finds the plan. It asks ``speeds`` what each format saves, and the ``jury`` whether a
library is exact enough. Libraries and references run in a ``runner``'s process.
"""
