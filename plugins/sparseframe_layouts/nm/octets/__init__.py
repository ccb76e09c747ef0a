"""int8 weights for int8 inputs, with at most four values among each octet of eight inputs, as 2:4 and 4:8 have.

Outputs are taken `nm.BLOCK` at a time, one to a vector lane, and a lane holds an octet's four values. Two octets make
a pair, whose positions share bytes: the first octet's are in the lower half of each. Both axes are padded with zeros.

| tensor    | order                            |
|-----------|----------------------------------|
| values    | block, pair, octet, output, slot |
| positions | block, pair, output, slot        |
"""
