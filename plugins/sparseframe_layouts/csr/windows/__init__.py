"""Low-precision weights in any pattern: `BLOCK` outputs walk along the inputs together, one to a vector lane.

A step has a window of `WIDTH` inputs, which AVX-512 selects from with one permute. It starts at the next input of the
output that is furthest behind. Each output takes its next value if that lies in the window, and a zero if not.
Each `CHUNK` of outputs is sorted by length, so that few wait for the others in their block.

| index     | holds                                                                         |
|-----------|-------------------------------------------------------------------------------|
| starts    | where each block's words start; a word is `STEPS` steps                       |
| bases     | for each step, the first input of its window                                  |
| positions | for each word and lane, the index of each step's value in its window          |
| order     | for each lane of each block, its output within the chunk                      |
"""

BLOCK = 16
CHUNK = 64
WIDTH = 32
BITS = 5  # of a position
STEPS = 6
