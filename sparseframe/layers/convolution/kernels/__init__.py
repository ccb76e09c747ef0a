"""The kernels of convolutions. Importing one imports Numba.

The pixels of all images are cut into tiles, and lie across the vector lanes. A tile has one row of them for each
channel. A step is a C function that makes one tile, and its first parameters are always the same: the `tile`'s number,
the count of `images`, a `source`, a `target`, an `other` buffer, and `scratch`.
"""
