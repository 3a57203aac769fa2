"""Which rows early stopping holds out."""

import numpy as np
import pytest
from numpy.testing import assert_equal
from sklearn.model_selection import train_test_split

from ann_accel.datasets.split import Split, divide

runs_out = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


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


def trained_rows(classifier, labels, **options):
    """Give each row a feature of its own: only the rows that are trained on move its weights."""
    options = {"hidden_layer_sizes": (), "alpha": 0.0, "early_stopping": True} | options
    slow, fast = (
        classifier(max_iter=1, learning_rate_init=rate, **options).fit(np.eye(60), labels)
        for rate in (0.001, 0.002)
    )
    return (slow.coefs_[0] != fast.coefs_[0]).any(axis=1)


@runs_out
@pytest.mark.parametrize("seed", range(5))
def test_a_rare_third_class_is_stratified(classifier, seed):
    labels = np.repeat([0, 1, 2], [28, 28, 4])
    trained = trained_rows(classifier, labels, validation_fraction=0.25, random_state=seed)
    assert np.bincount(labels[~trained]).tolist() == [7, 7, 1]


@runs_out
@pytest.mark.parametrize("seed", range(5))
def test_the_only_row_of_a_class_is_trained_on(classifier, seed):
    labels = np.repeat([0, 1, 2], [30, 29, 1])
    trained = trained_rows(classifier, labels, validation_fraction=0.5, random_state=seed)
    assert np.bincount(labels[~trained], minlength=3).tolist() == [15, 15, 0]


@runs_out
def test_more_classes_than_held_out_rows_still_split(classifier):
    assert trained_rows(classifier, np.arange(60) % 10).sum() == 54


def test_too_few_held_out_rows_are_refused(regressor, toy):
    with pytest.raises(ValueError, match="validation_fraction"):
        regressor(early_stopping=True, validation_fraction=0.01).fit(toy.X, toy.y)
