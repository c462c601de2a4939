"""The two tools. The model is told each function's name, type hints and docstring."""

TREES = {"fig": 31, "pear": 48, "plum": 17, "lime": 62}
ROWS = {"fig": 5, "pear": 9, "plum": 2, "lime": 7}


def count(fruit: str) -> int:
    """Tells how many trees of a fruit the orchard has.

    Args:
        fruit: The fruit's name, in the singular and in lower case.
    """
    # An unknown fruit raises, and the model reads the error as the tool's result.
    return TREES[fruit]


def find(fruit: str) -> int:
    """Tells the number of the row in which a fruit grows.

    Args:
        fruit: The fruit's name, in the singular and in lower case.
    """
    return ROWS[fruit]
