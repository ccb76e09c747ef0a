"""Attention and recurrent modules whose weights are linear layers of their own, so that those can be compressed.

torch hands the weights of such a module to one function. A parted one calls its layers instead. The old names of its
parameters can still be read, and exports have them again.
"""

from sparseframe.model.parted import attention, recurrent
from sparseframe.model.parted.base import Parted, in_parts, join_all, layer_names, part_like

__all__ = ["Parted", "attention", "in_parts", "join_all", "layer_names", "part_like", "recurrent"]
