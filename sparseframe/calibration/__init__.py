"""Runs a model on data block by block, and gathers what its layers read."""
