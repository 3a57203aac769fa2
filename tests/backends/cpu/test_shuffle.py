import numpy as np
import pytest

from ann_accel.backends.cpu import shuffle


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.SFC64, np.random.PCG64])
@pytest.mark.parametrize("n_rows", [0, 1, 2, 3, 1024, 1025, 70_001])
def test_the_order_and_the_later_draws_are_numpys(monkeypatch, bits, n_rows):
    monkeypatch.setattr(shuffle, "FEWEST_ROWS", 0)
    ours, theirs = (np.random.RandomState(bits(n_rows)) for _ in range(2))
    rows, expected = np.arange(n_rows), np.arange(n_rows)
    for _ in range(3):
        shuffle.shuffle(ours, rows)
        theirs.shuffle(expected)
    np.testing.assert_array_equal(rows, expected)
    assert ours.random() == theirs.random()
