"""Compressed sparse rows, cut up for the cache and for vector lanes.

The weight is cut into cells of `WINDOW` outputs by a panel of inputs, so that one byte can index either. Within a cell
the rows are sorted by length and taken `SLICE` at a time. A slice stores the first entry of each of its rows, then
the second of each, and so on, with short rows padded. Neighbours in that order are nearly equal in length, so the
padding is a few percent, and every loop serves a whole slice.

| index   | holds                                                              |
|---------|--------------------------------------------------------------------|
| cells   | where each cell's slices start; cells go panel by panel            |
| starts  | where each slice's values start                                    |
| targets | for each row of each slice, its output within the window           |
| columns | for each value, its input within the panel, or `PADDING`           |
"""

SLICE = 8
WINDOW = 128
PANEL = 192  # times a tile of 32 rows is 24 KiB, which stays in the L1 cache
PADDING = 255  # the kernel keeps this input at zero
BYTE_RANGE = 256
