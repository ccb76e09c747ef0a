"""Linear layers with bfloat16 or int8 weights, sparse or dense."""
