"""Filters that make zeros in the inputs of layers, and the layer that skips those zeros."""
