"""Compressed convolutions, and running the modules around them in the same kernels."""
