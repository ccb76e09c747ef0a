"""An ordinary torch or transformers model as sparseframe sees it: its layers, masks, filters and calls."""

from sparseframe import openmp as openmp  # whatever has loaded a model may then be forked
