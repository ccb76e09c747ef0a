"""The sizes that the packing and the kernels both go by. They are the same on every processor."""

STRIP = 32  # outputs whose weights lie side by side
STEP = 16  # inputs that a strip's loop takes at once
RUN = 32  # inputs that share a step of rounding, unless a group of weights is shorter
LINE = 64  # bytes of one input's weights that are read at once
SKIPPING_ROWS = 4  # up to which the weights of inputs that are zero in all rows are not read
