"""Packed N:M: exactly N values for every M inputs, and each one's position within its group in a few bits.

Outputs are taken `BLOCK` at a time and lie side by side, one to a vector lane. A 32-bit word holds the positions of
as many whole groups of one output as fit. Both axes are padded with zeros to whole blocks and words.

| tensor    | order                                  |
|-----------|----------------------------------------|
| values    | block, word, group, slot (N), output   |
| positions | block, word, output                    |
| pattern   | N, M                                   |
"""

BLOCK = 16
TALLEST_PERMUTING_TILE = 12
