"""Zeros in the inputs of layers: the hooks that make them, and the layer that they make faster."""
