"""`compress` and `quantize`, which swap layers for smaller and faster ones."""
