"""The compressed layers: their formats in memory, their operators and their kernels."""
