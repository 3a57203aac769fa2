"""Everyday mistakes get a message that names the column, and a remedy that works."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from ann_accel import MLPClassifier, MLPRegressor, Perceptron, RNNClassifier, TabularClassifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

FRAME = pd.DataFrame({"a": np.arange(6.0), "b": np.arange(6)})
Y = [0, 1] * 3
KINDS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "table": pa.table,
    "batch": pa.RecordBatch.from_pandas,
    "dataset": lambda frame: ds.dataset(pa.table(frame)),
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
}
COLUMNS = {
    "text": ["Oslo", "Rome"] * 3,
    "a stray cell": ["1", "2", None, "n/a", "5", "6"],
    "categories": pd.Categorical(["Oslo", "Rome"] * 3),
    "dates": pd.date_range("2020-01-01", periods=6),
    "dates with a zone": pd.date_range("2020-01-01", periods=6, tz="UTC"),
}


@pytest.mark.parametrize("model", [MLPClassifier(max_iter=1), Perceptron()], ids=repr)
@pytest.mark.parametrize(
    ("kind", "column"),
    # Polars converts its own dates to numbers.
    [(k, c) for k in KINDS for c in COLUMNS if not (k == "polars" and c.startswith("dates"))],
)
def test_a_column_that_is_not_numbers_is_named(model, kind, column):
    X = KINDS[kind](FRAME.assign(odd=COLUMNS[column]))
    with pytest.raises((TypeError, ValueError), match=r"column 'odd' holds .*TabularClassifier"):
        model.fit(X, Y)
    with pytest.raises((TypeError, ValueError), match="column 'odd' holds"):
        model.fit(FRAME.assign(odd=1), Y).predict(X)


def test_the_estimator_that_is_recommended_takes_such_columns():
    X = FRAME.assign(**COLUMNS)
    assert TabularClassifier(max_iter=1, n_ensemble=1).fit(X, Y).n_features_in_ == X.shape[1]


def test_text_is_located_in_lists_sequences_targets_and_weights():
    with pytest.raises(ValueError, match="X's column 1 holds 'n/a'"):
        MLPClassifier().fit([[1, 2], [3, "n/a"]], [0, 1])
    with pytest.raises(ValueError, match=r"X\[1\]'s column 'b' holds 'Oslo'"):
        RNNClassifier().fit([FRAME, FRAME.assign(b="Oslo")], [0, 1])
    with pytest.raises(ValueError, match=r"y holds '\$5'.*use a classifier"):
        MLPRegressor().fit(FRAME, ["$5"] * 6)
    with pytest.raises(ValueError, match="sample_weight holds 'heavy'"):
        MLPRegressor().fit(FRAME, Y, ["heavy"] * 6)


@pytest.mark.parametrize("sizes", [(8, 4), [8], 8])
def test_layer_sizes_in_the_place_of_the_loss(sizes):
    with pytest.raises(ValueError, match="write hidden_layer_sizes="):
        MLPRegressor(sizes).fit(FRAME, Y)


def test_padding_is_answered_with_a_list_of_sequences():
    padded = np.ones((6, 5, 2))
    padded[::2, 3:] = np.nan
    with pytest.raises(ValueError, match=r"step 3 of sequence 0.*pass a list"):
        RNNClassifier().fit(padded, Y)


def test_the_perceptron_says_how_to_fill_a_gap():
    with pytest.raises(ValueError, match=r"column 'a', row 0.*SimpleImputer"):
        Perceptron().fit(FRAME.assign(a=np.nan), Y)
