import pickle

import numpy as np
import pytest

from common.errors import UserError
from tasks.vision.pickles import read_pickle


class Reduced:
    """Pickles as the given call and state."""

    def __init__(self, *parts):
        self.parts = parts

    def __reduce__(self):
        return self.parts


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_plain_arrays_come_back(protocol, tmp_path):
    arrays = [np.arange(6, dtype=">f4").reshape(2, 3).T, np.array(["ab", "c"]), np.array([{}, 1]), np.float64(2)]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(arrays, protocol))
    for found, expected in zip(read_pickle(tmp_path / "a.pkl"), arrays, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_bytes_are_never_taken_for_objects(tmp_path):
    unflagged = Reduced(np.dtype, ("O", False, True), (3, "|", None, None, None, -1, -1, 0))
    (tmp_path / "a.pkl").write_bytes(
        pickle.dumps(Reduced(*np.empty(0).__reduce__()[:2], (1, (1,), unflagged, False, bytes(8))))
    )
    with pytest.raises(UserError, match="Cannot read the pickle"):
        read_pickle(tmp_path / "a.pkl")
