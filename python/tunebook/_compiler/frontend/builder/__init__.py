"""Builds a Relax function from array code, and works out at once whatever is known already.

``tensor`` has the value that converters compute with, and the graph that it belongs to. Above it,
``arrays`` has its operations, and ``kernels``, ``checks`` and ``control`` emit what Relax has no
operator for. Below it, ``emitter``, ``broadcasts``, ``folding`` and ``sizes`` use no tensors.
"""
