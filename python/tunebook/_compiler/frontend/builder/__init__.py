"""Builds a Relax function from array code, and works out at once whatever is known already.

``tensor`` is the value that converters compute with, and ``arrays`` holds its
operations. ``graph`` emits them, ``kernels`` and ``control`` emit what Relax has no operator for,
and ``sizes`` reasons about sizes that are only known when the model runs.
"""
