"""The tables of int64 that Python fills in and the kernels read, and the sizes that both go by."""

from sparseframe.kernels import LANES
from sparseframe.kernels.processor import REGISTERS

WIDTHS = tuple(width for width in (4 * LANES, 2 * LANES, LANES) if width <= 32)
"""The tokens in a tile. 768 int8 features of 32 tokens fill three quarters of a small L1 cache."""

WIDEST = WIDTHS[0]
SLICES = {
    "dense": 8 if LANES == 16 else REGISTERS // 8,
    "shared": REGISTERS // 8,
    "scattered": REGISTERS // 8,
    "picked": 4,
    "matrix": 4,
    "whole": 32,
    "masked": 32,
}
"""For each form of a packed weight, the outputs whose sums are in registers together."""

WAITS_FOR_MEMORY = LANES == 16  # even in a wide tile; with narrower vectors the count of instructions is the limit
NARROW_BAND, WIDE_BAND = 32, 128  # outputs, in whole numbers of which threads share a matmul
PANEL = 192  # rows of the input that a pass of a matmul reads, each of one float or four codes for each token
AMX_PANEL = 1024  # inputs, for which a slice's weights fit the L1 cache
GROUP = 8  # tiles that AMX multiplies with each weight that it has fetched
INDEX_UNIT = WIDEST // 2  # a row's index is stored times this, so that x86 can scale it to any width's bytes

# A step: its function for each width, two buffers, whether it takes all of a task's tiles at once, whether only tiles
# with a sequence's first token need it, and then its own arguments. A buffer is a first row, and whether that lies in
# the memory that the tile keeps from block to block, or in that for passing values.
SOURCE, SOURCE_IS_KEPT, TARGET, TARGET_IS_KEPT, TAKES_GROUP, IS_FOR_FIRST_TOKENS, OWN = range(3, 10)
STEP_FIELDS = 26

# A matmul's own arguments: the sizes and arrays of its weight, and then what becomes of the results. The gate's rows
# lie that many after the target's, and zero means none. The activation takes three fields.
SLICE_COUNT, PANEL_COUNT, INPUTS, PANEL_INPUTS, FIRSTS, STARTS_OF_SLICES, HEADS, INDICES, VALUES = range(9)
ADDS, WRITES_KEPT, GATE, ACTIVATION = range(9, 13)

# A norm's own arguments. The epsilon is the bits of a float64.
FEATURES, CENTRES, EPSILON, NORM_WEIGHT, NORM_BIAS, NORM_ADDS = range(6)

# A task: a run of steps, a run of tiles, its share of each step's bands, and how many tasks must be done first.
FIRST_STEP, END_STEP, FIRST_TILE, TILES, PART, PARTS, BAND, WAITS_FOR, TASK_FIELDS = range(9)

# A call. The input and the output are each an address, and then the strides of a sequence and of a position.
INPUT = 0
OUTPUT = 3
TOKENS = 6
SEQUENCE_OF = 7  # for each token
POSITION_OF = 8
STARTS = 9  # each sequence's first token, and the end
KEYS = 10  # how many of each sequence's tokens are keys; they come first
KEPT = 11
KEPT_ROWS = 12
PASSING = 13  # zero if each thread has that memory in its scratch
PASSING_ROWS = 14
STEPS = 15
TASKS = 16
YIELD = 17  # a C function that lets another thread run
LAST_WIDTH = 18  # that of the last tile, which alone can be narrow
DONE = 28  # on a cache line of its own
OPERANDS = 40

# What follows for each attention. The bias is an address or zero, and then the strides of a sequence, a head, a query
# and a key. The cosines and the sines are each an address, and then the strides of a sequence and of a position.
# A cache's keys and values are each an address, and then the strides of a sequence, a head and a position.
BIAS = 0
COSINES = 5
SINES = 8
CACHED_KEYS = 11
CACHED_VALUES = 15
OPERAND_FIELDS = 19
