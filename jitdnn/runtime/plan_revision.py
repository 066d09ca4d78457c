"""A count of the changes after which a problem may get another plan or another kernel.

Those are a change to the tuning records, and each call of a warm-up and its end. Whoever remembers
what a problem was lowered to keys that by `current`.
"""

current = 0


def advance() -> None:
    """Has every problem lowered again when it next comes."""
    global current
    current += 1
