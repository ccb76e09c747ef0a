"""Sparse weights in memory: layouts, the operators on them, and the layer that holds one."""
