"""The kernels of a fused stack. Importing one imports Numba.

A tile is up to 32 tokens, which lie across the vector lanes from the first step to the last. A buffer has one row of
them for each feature, so norms, softmax and rounding need no sums across lanes. Each step is a C function of its own,
compiled for one tile width, and `runner` calls them in the order of a program's table.
"""
