"""Writes operators that the exporter mistranslates in terms of others, by family.

A function takes the operator's arguments. It returns ``NotImplemented`` to keep the operator, for
the forms that are translated correctly.
"""

from tunebook._compiler.frontend.aten.decompositions import arithmetic, indexing, layers, reductions  # noqa: F401
