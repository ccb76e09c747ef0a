"""torch's five sparse layouts, and the strips that they run on. The backward pass of every layout uses strips too.

A strip is up to four entries of one input at neighbouring outputs, as a column of a block has them; without blocks it
is one entry. Strips are sorted by panel of inputs and then by output. Both gradients come from a second such order,
that of the transposed weight.
"""

CHUNK = 64  # outputs that are moved into or out of a tile at once
