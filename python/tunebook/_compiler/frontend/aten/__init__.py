"""Translates a program's ATen operators to ONNX. These modules import PyTorch, so load them late.

PyTorch's own translations aim at ordinary values, and many are wrong for others. So only those in
``trusted`` are used. ``decompositions`` and ``translations`` replace the faulty ones, ``guards``
keeps the program's conditions on sizes, and ``export`` puts them all together.
"""
