import numpy as np
import pytest
from numpy.testing import assert_equal
from sklearn.model_selection import train_test_split

from ann_accel.datasets.split import Split, divide


@pytest.mark.parametrize("seed", range(60))
def test_the_rows_and_the_draws_are_scikit_learns(seed):
    random = np.random.default_rng(seed)
    counts = random.choice([20, 20, 25, 33, 100], size=random.integers(2, 7))
    labels = random.permutation(np.repeat(np.arange(len(counts), dtype="u1"), counts))
    strata, fraction = labels if seed % 4 else None, random.choice([0.1, 0.25, 0.5])
    ours, theirs = np.random.RandomState(seed), np.random.RandomState(seed)
    expected = train_test_split(
        np.arange(len(labels)), test_size=fraction, stratify=strata, random_state=theirs
    )
    assert_equal(divide(Split(len(labels), fraction, strata), ours), expected)
    assert ours.rand() == theirs.rand()


@pytest.mark.parametrize("counts", [[80, 19, 1], [1] * 50 + [50], [2] * 50, [1] * 100, [100]])
def test_every_row_is_on_one_side_and_classes_are_kept_where_they_can_be(counts):
    strata = np.repeat(np.arange(len(counts)), counts)
    training, validation = divide(Split(100, 0.1, strata), np.random.RandomState(0))
    assert len(validation) == 10
    assert sorted([*training, *validation]) == list(range(100))
    assert len(set(strata[training])) == min(len(counts), 90)
