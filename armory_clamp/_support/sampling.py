"""Choosing a few frames of many."""


def spread(count: int, most: int) -> list[int]:
    """Up to `most` indices, evenly over `count`."""
    taken = min(count, most)
    return [index * count // taken for index in range(taken)]
