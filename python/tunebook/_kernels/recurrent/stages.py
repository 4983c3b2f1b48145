"""The plain form of a recurrent kernel: a loop over the steps, so its code does not grow.

Each step has one or two *phases*. A phase is a matmul of a state with the recurrent weights, by
step, direction, sequence, gate and unit, and then element-wise stages by step, direction, sequence
and unit.
"""

KIND = "recurrent"
#: The hidden units are padded to blocks of this many, and the weights are stored by block.
BLOCK = 16
#: The axes of a phase's matmul.
STEP, DIRECTION, ROW, GATE, UNIT, DEPTH = range(6)
