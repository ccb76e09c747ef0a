"""Runs a stack of transformer blocks in one call of a kernel, and leaves the model's modules as they are."""
