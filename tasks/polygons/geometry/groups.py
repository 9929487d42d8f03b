"""Things that are linked in pairs, sorted into groups."""

import numpy as np


def linked_groups(one: np.ndarray, other: np.ndarray, count: int) -> np.ndarray:
    """The number of the group of each of `count` things, if each of `one` is linked to its partner in `other`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(one), bool), (one, other)), shape=(count, count))
    return connected_components(links, directed=False)[1]
