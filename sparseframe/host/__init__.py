"""The plugin host: hooks, the specs that they yield, and the registry. Imports neither torch nor Numba."""
