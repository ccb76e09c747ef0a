"""int8 weights for int8 inputs, in any pattern: compressed rows whose entries are quads, four neighbouring inputs.

A quad is stored if any of its weights is, so blocks of 1 x 4 waste nothing. The indices are those of `csr`.
"""
