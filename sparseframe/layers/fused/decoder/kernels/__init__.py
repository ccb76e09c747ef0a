"""The kernels for a few tokens, each of which is a row of features. Importing one imports Numba."""
