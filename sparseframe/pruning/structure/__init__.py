"""Removing heads, neurons and whole halves of blocks."""
