"""Tables whose columns have roles: targets and weights by name, and a stored pandas index."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ann_accel
from ann_accel import MLPClassifier, MLPRegressor, Perceptron, RNNClassifier, check_gradients

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(90, 3)), columns=["a", "b", "c"])
LABEL = np.where(X["a"] > 0, "up", "down")
WEIGHT = RANDOM.uniform(1, 2, len(X))
FRAME = X.assign(label=LABEL, w=WEIGHT)[["a", "label", "b", "w", "c"]]
SMALL = {"hidden_layer_sizes": (4,), "max_iter": 3, "random_state": 0}
CLASSIFIERS = {"mlp": lambda: MLPClassifier(**SMALL), "perceptron": Perceptron}
ARROW = {
    "table": lambda table: table,
    "batch": lambda table: table.combine_chunks().to_batches()[0],
    "dataset": ds.dataset,
    "reader": lambda table: table.to_reader(max_chunksize=40),
    "scanner": lambda table: ds.dataset(table).scanner(),
}
OTHERS = {
    "polars": pl.from_arrow,
    "lazy": lambda table: pl.from_arrow(table).lazy(),
    "pandas": lambda table: table.to_pandas(ignore_metadata=True),
}
KINDS = ARROW | OTHERS
SHUFFLED = RANDOM.permutation(len(X))
INDEXES = {
    "unnamed": pd.Index(SHUFFLED),
    "text": pd.Index([f"row {i}" for i in SHUFFLED]),
    "levels": pd.MultiIndex.from_arrays([SHUFFLED, SHUFFLED * 0.5]),
    "named": pd.Index(SHUFFLED, name="id"),
    "named levels": pd.MultiIndex.from_arrays([SHUFFLED, LABEL], names=["id", None]),
}


@pytest.fixture(params=KINDS)
def given(request):
    """Turns a pandas frame into each kind of table."""
    return lambda frame: KINDS[request.param](pa.table(frame))


def outputs(model, X):
    return model.decision_function(X) if isinstance(model, Perceptron) else model.predict_proba(X)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_names_give_the_model_of_separate_arrays(given, name):
    model = CLASSIFIERS[name]().fit(given(FRAME), "label", sample_weight="w")
    expected = CLASSIFIERS[name]().fit(X, LABEL, sample_weight=WEIGHT)
    model.partial_fit(given(FRAME.iloc[:, ::-1]), ["label"], sample_weight="w")
    expected.partial_fit(X, LABEL, sample_weight=WEIGHT)
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
    assert model.excluded_columns_ == ["label", "w"]
    for frame in (X, FRAME, FRAME.iloc[:, ::-1]):
        assert_allclose(outputs(model, given(frame)), outputs(expected, X))
    for each in (model, expected):
        assert_allclose(each.score(given(FRAME), "label", "w"), expected.score(X, LABEL, WEIGHT))


def test_only_the_weights_are_named(given):
    model = MLPClassifier(**SMALL).fit(given(X.assign(w=WEIGHT)), list(LABEL), "w")
    assert_allclose(model.coefs_[0], MLPClassifier(**SMALL).fit(X, LABEL, WEIGHT).coefs_[0])


def test_several_targets_and_a_validation_set_by_name(given):
    frame = X.assign(y=X["a"] * 2, z=-X["b"], w=WEIGHT)
    y, names = frame[["y", "z"]], ["y", "z"]
    validation = {"X_val": given(frame[60:]), "y_val": names, "sample_weight_val": "w"}
    model = MLPRegressor(**SMALL).fit(given(frame[:60]), names, "w", **validation)
    validation = {"X_val": X[60:], "y_val": y[60:], "sample_weight_val": WEIGHT[60:]}
    expected = MLPRegressor(**SMALL).fit(X[:60], y[:60], WEIGHT[:60], **validation)
    assert_allclose(model.validation_scores_, expected.validation_scores_)
    assert_allclose(model.score(given(frame[:2]), names), expected.score(X[:2], y[:2]))
    assert check_gradients(model, given(frame[:5]), names).relative_error < 1e-6


def test_labels_that_are_also_column_names_stay_labels():
    frame = pd.DataFrame({"spam": [1.0, 0.0], "ham": [0.0, 1.0]})
    model = Perceptron().fit(frame, ["spam", "ham"])
    assert model.partial_fit(frame[:1], ["spam"]).predict(frame).tolist() == ["spam", "ham"]


def test_a_model_fitted_by_name_reads_by_name_after_saving_but_not_after_a_plain_fit(tmp_path):
    model = MLPClassifier(**SMALL).fit(FRAME, "label", "w")
    model.save(tmp_path / "model")
    for each in (ann_accel.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(each.predict_proba(FRAME), model.predict_proba(X))
    with pytest.raises(ValueError, match="same order"):
        model.fit(X, LABEL).predict(X[["c", "b", "a"]])


def test_a_pandas_frame_may_have_numbered_columns_or_its_labels_in_the_index():
    expected = MLPClassifier(**SMALL).fit(X, LABEL).predict_proba(X)
    numbered = pd.DataFrame(X.to_numpy()).assign(label=LABEL)
    for frame in (numbered, X.assign(label=LABEL).set_index("label")):
        assert_allclose(MLPClassifier(**SMALL).fit(frame, "label").predict_proba(frame), expected)


def test_a_wrong_name_is_named(given):
    with pytest.raises(ValueError, match=r"no column 'lable'\. Did you mean 'label'"):
        MLPClassifier().fit(given(FRAME), "lable")
    with pytest.raises(ValueError, match="no column 'weight'"):
        Perceptron().fit(given(FRAME), "label", sample_weight="weight")
    with pytest.raises(ValueError, match="no column 'b'"):
        Perceptron().fit(given(FRAME), "label").predict(given(FRAME.drop(columns="b")))
    with pytest.raises(ValueError, match="no column to use as a feature"):
        Perceptron().fit(given(FRAME[["label"]]), "label")


def test_a_name_needs_a_table():
    with pytest.raises(ValueError, match="y='label' names a column, but X is of type ndarray"):
        MLPClassifier().fit(X.to_numpy(), "label")


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize(
    ("kind", "index"),
    # Other libraries drop the metadata that tells a named index from a column.
    [(k, i) for k in KINDS for i in INDEXES if k in ARROW or not i.startswith("named")],
)
def test_a_stored_index_is_not_a_feature(kind, index, name):
    def stored(frame):
        return KINDS[kind](pa.table(frame.set_axis(INDEXES[index])))

    expected = CLASSIFIERS[name]().fit(X, LABEL)
    by_name = CLASSIFIERS[name]().fit(stored(X.assign(label=LABEL)), "label")
    for model in (CLASSIFIERS[name]().fit(stored(X), LABEL), by_name, expected):
        assert model.feature_names_in_.tolist() == ["a", "b", "c"]
        assert_allclose(outputs(model, stored(X)), outputs(expected, X))
        assert model.score(stored(X), LABEL) == pytest.approx(expected.score(X, LABEL))


@pytest.mark.parametrize("kind", ["table", "batch", "polars"])
def test_a_stored_index_is_not_a_feature_of_a_sequence_or_a_target(kind):
    frames = [X[:3], X.iloc[[9, 4, 5]], X.iloc[[20, 11, 12, 30]]]  # The first stores no index.
    tables = [KINDS[kind](pa.table(frame)) for frame in frames]
    model, expected = (RNNClassifier(**SMALL).fit(each, [0, 1, 0]) for each in (tables, frames))
    assert_allclose(model.predict_proba(tables), expected.predict_proba(frames))
    y = KINDS[kind](pa.table(X[["a", "b"]].set_axis(SHUFFLED)))
    assert MLPRegressor(**SMALL).fit(X, y).n_outputs_ == 2


@pytest.mark.parametrize("first_has_index", [False, True])
def test_parquet_files_of_which_only_some_store_an_index(tmp_path, first_has_index):
    parts = [FRAME[:40], FRAME[40:]]
    parts[not first_has_index] = parts[not first_has_index].rename(lambda i: i**2)
    for number, part in enumerate(parts):
        part.to_parquet(tmp_path / f"{number}.parquet")
    model = MLPClassifier(**SMALL).fit(ds.dataset(tmp_path), "label", "w")
    assert_allclose(model.coefs_[0], MLPClassifier(**SMALL).fit(X, LABEL, WEIGHT).coefs_[0])


def test_a_named_index_is_found_where_only_the_files_describe_it(tmp_path):
    pq.write_table(table := pa.table(FRAME.set_axis(INDEXES["named"])), tmp_path / "0.parquet")
    bare = ds.dataset(tmp_path, schema=table.schema.remove_metadata())
    computed = ds.dataset(tmp_path).scanner(columns={n: ds.field(n) for n in table.column_names})
    for data in (bare, computed):
        assert Perceptron().fit(data, "label", sample_weight="w").n_features_in_ == 3


@pytest.mark.parametrize("index", ["unnamed", "named"])
def test_a_model_that_has_the_index_among_its_features_still_gets_it(given, index):
    frame = X.set_axis(INDEXES[index])
    table = pa.table(frame)
    matrix = np.column_stack([X, SHUFFLED])
    model = MLPClassifier(**SMALL).fit(matrix, LABEL)
    expected = model.predict_proba(matrix)
    assert_allclose(model.predict_proba(ARROW["batch"](table)), expected)
    model.feature_names_in_ = np.array(table.column_names, dtype=object)
    assert_allclose(model.predict_proba(given(frame)), expected)
