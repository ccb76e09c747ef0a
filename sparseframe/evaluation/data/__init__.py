"""Reads data, before there is a model."""
