"""Matmuls on 16-bit integers, for int4 weights, for sparse inputs, and for a language model's prompt.

Each run of inputs is rounded to 16 bits, on a step of its own. Outputs lie in the lanes, and a lane multiplies a pair
of weights with a pair of inputs.
"""
