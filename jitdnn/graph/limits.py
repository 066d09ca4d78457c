"""The limits on a traced function, which lie well above what real models need.

Its arrays have the limit of every tensor, `MAX_RANK`. An expression may be of any depth.
"""

# Equations in one trace, with its views and those of its gradients. It ends a loop without end.
MOST_OPERATIONS = 250_000
# Arrays and numbers in one nest of arguments or results.
MOST_LEAVES = 100_000
# Dicts, lists and tuples round a leaf, and calls of `jit`, `grad` and `vjp` inside each other.
# Each level takes a few of the 1,000 frames that Python allows.
DEEPEST_TREE, DEEPEST_CALL = 100, 64
