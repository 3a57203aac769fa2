"""Labels, regression targets and sample weights, in every container."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from sklearn.exceptions import DataConversionWarning

from ann_accel.data import labels, matrices
from ann_accel.data.targets import as_target_array

pl = pytest.importorskip("polars")

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

WORDS, HUGE, FLAGS = ["ant", "bee", "émeu"], [2**60, 2**60 + 1, 2**60 + 2], [False, True]


def series(dtype):
    return lambda values: pd.Series(values, np.arange(60)[::-1], dtype)


# Each case is the sorted classes, and what puts a list of them in a container.
LABELS = {
    "list of strings": (WORDS, list),
    "string array": (WORDS, np.array),
    "object array": (WORDS, lambda v: np.array(v, object)),
    "variable-width strings": (WORDS, lambda v: np.array(v, np.dtypes.StringDType())),
    "pandas strings": (WORDS, series("string")),
    "pandas Arrow strings": (WORDS, series(pd.ArrowDtype(pa.string()))),
    "pandas categories": (WORDS, series(pd.CategoricalDtype(["unused", *WORDS[::-1]]))),
    "polars strings": (WORDS, pl.Series),
    "polars categories": (WORDS, lambda v: pl.Series(v, dtype=pl.Categorical)),
    "Arrow strings": (WORDS, lambda v: pa.chunked_array([v[:7], v[7:]])),
    "Arrow dictionary": (WORDS, lambda v: pa.array(v).dictionary_encode()),
    "negative integers": ([-128, 0, 127], lambda v: np.array(v, np.int8)),
    "swapped integers": ([1, 256, 300], lambda v: np.array(v, np.dtype("i4").newbyteorder())),
    "integer categories": ([5, 7, 9], series("category")),
    "whole floats": ([-1.0, 0.0, 4.0], np.array),
    "huge integers": (HUGE, np.array),
    "huge unsigned": ([1, 2**64 - 2, 2**64 - 1], lambda v: np.array(v, np.uint64)),
    "huge nullable": (HUGE, series("Int64")),
    "huge pandas Arrow": (HUGE, series("int64[pyarrow]")),
    "huge polars": (HUGE, pl.Series),
    "huge objects": (HUGE, lambda v: np.array(v, object)),
    "huge unsigned objects": ([1, 2**64 - 2, 2**64 - 1], lambda v: np.array(v, object)),
    "booleans": (FLAGS, np.array),
    "nullable booleans": (FLAGS, series("boolean")),
    "pandas Arrow booleans": (FLAGS, series("bool[pyarrow]")),
    "polars booleans": (FLAGS, pl.Series),
}


@pytest.mark.parametrize("case", LABELS)
def test_labels_keep_their_values_and_type(classifier, X, y, assert_same_model, case):
    classes, container = LABELS[case]
    numbers = y.astype(int) % len(classes)
    values = [classes[number] for number in numbers]
    given = container(values.copy())
    model, reference = classifier().fit(X, given), classifier().fit(X, numbers)
    assert model.classes_.tolist() == classes
    assert_same_model(model, reference)
    predicted = model.predict(X).tolist()
    assert predicted == [classes[number] for number in reference.predict(X)]
    assert {type(label) for label in predicted} == {type(classes[0])}
    assert np.asarray(given).tolist() == values


@pytest.mark.parametrize("dtype", ["Int64", "int64[pyarrow]"])
def test_huge_labels_survive_in_a_single_column_frame(classifier, X, dtype):
    with pytest.warns(DataConversionWarning):
        model = classifier().fit(X, pd.DataFrame({"label": HUGE * 20}, dtype=dtype))
    assert model.classes_.tolist() == HUGE


@pytest.mark.parametrize("case", ["pandas categories", "huge nullable", "nullable booleans"])
def test_score_and_partial_fit_take_the_same_labels(classifier, X, case):
    classes, container = LABELS[case]
    values = classes * (60 // len(classes))
    model = classifier().partial_fit(X, container(values), classes=classes)
    assert model.score(X, container(values)) == np.mean(model.predict(X) == np.array(values))


def test_labels_are_encoded_across_chunks(monkeypatch):
    monkeypatch.setattr(labels, "CHUNK_NUMBERS", 7)
    monkeypatch.setattr(matrices, "CHUNK_NUMBERS", 7)
    y = np.random.RandomState(0).permutation(300) * 2
    found = labels.find_classes(y)
    assert_array_equal(found, np.arange(300) * 2)
    assert_array_equal(labels.encode(y, found, np.arange(600))[:, 0], y)


MATRICES = {
    "lists": np.ndarray.tolist,
    "booleans": lambda Y: Y.astype(bool),
    "float32": lambda Y: Y.astype(np.float32),
    "Fortran order": np.asfortranarray,
    "pandas": pd.DataFrame,
    "pandas nullable": lambda Y: pd.DataFrame(Y).astype("boolean"),
    "polars": pl.DataFrame,
    "Arrow": lambda Y: pa.table(list(Y.T), names=["a", "b", "c"]),
    "sparse": scipy.sparse.csr_matrix,
}


@pytest.mark.parametrize("container", MATRICES)
def test_multilabel_targets(classifier, X, assert_same_model, container):
    Y = (X > 1).astype(int)
    model, reference = classifier().fit(X, MATRICES[container](Y)), classifier().fit(X, Y)
    assert_same_model(model, reference)
    predicted = model.predict(X)
    predicted = predicted.toarray() if container == "sparse" else predicted
    assert_array_equal(predicted, reference.predict_proba(X) > 0.5)
    assert model.classes_.tolist() == [0, 1, 2]


@pytest.mark.parametrize("container", MATRICES)
def test_several_regression_targets(regressor, X, assert_same_model, container):
    Y = (X > 1).astype(np.float64)
    model = regressor().fit(X, MATRICES[container](Y))
    assert_same_model(model, regressor().fit(X, Y))
    assert model.predict(X).shape == (60, 3)


VECTORS = {
    "list": np.ndarray.tolist,
    "uint8": lambda v: v.astype(np.uint8),
    "float16": lambda v: v.astype(np.float16),
    "float32": lambda v: v.astype(np.float32),
    "swapped": lambda v: v.astype(v.dtype.newbyteorder()),
    "objects": lambda v: v.astype(object),
    "negative stride": lambda v: v[::-1].copy()[::-1],
    "read-only": lambda v: np.frombuffer(v.tobytes()),
    "pandas": series("float64"),
    "pandas nullable": series("Int64"),
    "pandas Arrow": series("double[pyarrow]"),
    "polars": pl.Series,
    "Arrow": pa.array,
}


@pytest.mark.parametrize("container", VECTORS)
def test_regression_targets_and_weights(regressor, X, y, assert_same_model, container):
    weight = 80 * X[:, 0]  # A batch's sum overflows the narrowest dtype.
    given = [VECTORS[container](vector.copy()) for vector in (y, weight)]
    assert_same_model(regressor().fit(X, *given), regressor().fit(X, y, weight))
    assert_array_equal([np.asarray(vector) for vector in given], [y, weight])


def test_a_column_of_targets_is_flattened_with_a_warning(regressor, X, y, assert_same_model):
    with pytest.warns(DataConversionWarning, match="column-vector"):
        model = regressor().fit(X, y[:, None])
    assert_same_model(model, regressor().fit(X, y))
    assert model.predict(X).shape == (60,)


@pytest.mark.parametrize("weight", [3, 1e-20, 1e20, True])
def test_one_weight_for_all_rows_only_scales_the_l2_term(
    regressor, X, y, assert_same_model, weight
):
    assert_same_model(
        regressor(alpha=float(weight)).fit(X, y, weight), regressor(alpha=1).fit(X, y)
    )


def test_a_whole_weight_repeats_its_row(regressor, X, y, assert_same_model):
    counts = X[:, 0].astype(int)
    repeated = regressor(batch_size="auto").fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_same_model(regressor(batch_size="auto").fit(X, y, counts), repeated)


def test_sparse_label_marks_take_a_byte_each():
    marks = scipy.sparse.eye_array(5, format="csr")
    assert_array_equal(as_target_array(marks), np.eye(5, dtype=np.int8), strict=True)
    assert_array_equal(as_target_array(marks / 2), np.eye(5) / 2)
