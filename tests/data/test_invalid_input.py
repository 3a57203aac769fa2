"""Input that cannot be trained on raises an error that says what is wrong with it."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

pl = pytest.importorskip("polars")

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

NAMES, MISSING = ["a", "b", "c"], "NaN|missing"


@pytest.fixture
def execution():
    """Input is checked before any backend sees it. Compiled code would check the least itself."""
    return {"jit": True}


def spoiled(array, value, dtype=None):
    array = np.array(array, dtype)
    array.flat[7] = value
    return array


def columns(X):
    return dict(zip(NAMES, X.T.tolist(), strict=True))


def with_null(X):
    return columns(spoiled(X, None, object))


def with_text(X):
    return columns(X) | {"c": ["red"] * 60}


def damaged_csr(X, part, value):
    matrix = scipy.sparse.csr_array(X)
    getattr(matrix, part)[7] = value
    return matrix


BAD_FEATURES = {
    "NaN": (lambda X: spoiled(X, np.nan), "X contains NaN"),
    "infinity": (lambda X: spoiled(X, -np.inf), "X contains infinity"),
    "float32 NaN": (lambda X: spoiled(X, np.nan, np.float32), "X contains NaN"),
    "sparse NaN": (lambda X: scipy.sparse.csr_array(spoiled(X, np.nan)), "X contains NaN"),
    "None in objects": (lambda X: spoiled(X, None, object), MISSING),
    "None in lists": (lambda X: spoiled(X, None, object).tolist(), MISSING),
    "NA in objects": (lambda X: pd.DataFrame(spoiled(X, pd.NA, object)), MISSING),
    "NA in nullable": (lambda X: pd.DataFrame(with_null(X), dtype="Int64"), MISSING),
    "pandas Arrow null": (lambda X: pd.DataFrame(with_null(X), dtype="double[pyarrow]"), MISSING),
    "polars null": (lambda X: pl.DataFrame(with_null(X)), MISSING),
    "Arrow null": (lambda X: pa.table(with_null(X)), MISSING),
    "masked": (lambda X: np.ma.masked_equal(X, 1), "X has masked"),
    "pandas text": (lambda X: pd.DataFrame(with_text(X)), "red"),
    "polars text": (lambda X: pl.DataFrame(with_text(X)), "red"),
    "Arrow text": (lambda X: pa.table(with_text(X)), "red"),
    "text array": (lambda X: np.full(X.shape, "red"), "red|string"),
    "complex": (lambda X: X + 1j, "Complex"),
    "sparse complex": (lambda X: scipy.sparse.csr_array(X + 1j), "Complex"),
    "missing date": (lambda X: spoiled(X, "NaT", "datetime64[D]"), "NaT|NaN|missing|date"),
    "ragged": (lambda X: [*X[1:].tolist(), [1.0]], "inhomogeneous"),
    "scalar": (lambda X: 1.0, "2D"),
    "vector": (lambda X: X[:, 0], "2D"),
    "three axes": (lambda X: X[:, :, None], "dim 3"),
    "no rows": (lambda X: X[:0], "0 sample"),
    "no columns": (lambda X: X[:, :0], "0 feature"),
    "no sparse rows": (lambda X: scipy.sparse.csr_array((0, 3)), "0 sample"),
    "column past the end": (lambda X: damaged_csr(X, "indices", 3), "damaged"),
    "negative column": (lambda X: damaged_csr(X, "indices", -1), "damaged"),
    "rows out of order": (lambda X: damaged_csr(X, "indptr", 10**6), "damaged"),
}


@pytest.mark.parametrize("case", BAD_FEATURES)
def test_bad_features(regressor, X, y, case):
    spoil, message = BAD_FEATURES[case]
    with pytest.raises(ValueError, match=message):
        regressor().fit(spoil(X), y)
    model = regressor().fit(X, y)
    with pytest.raises(ValueError, match=message):
        model.predict(spoil(X))


BAD_TARGETS = {
    "absent": (lambda y: None, "y is None"),
    "NaN": (lambda y: spoiled(y, np.nan), "y contains NaN"),
    "infinity": (lambda y: spoiled(y, np.inf), "y contains infinity"),
    "None": (lambda y: spoiled(y, None, object).tolist(), MISSING),
    "NA in objects": (lambda y: spoiled(y, pd.NA, object), MISSING),
    "NA in nullable": (lambda y: pd.Series(spoiled(y, np.nan), dtype="Int64"), MISSING),
    "NA in booleans": (lambda y: pd.Series(spoiled(y > 9, None, object), dtype="boolean"), MISSING),
    "NA in columns": (lambda y: pd.DataFrame([[0, 1]] * 59 + [[1, None]], dtype="Int64"), MISSING),
    "polars null": (lambda y: pl.Series(spoiled(y, None, object).tolist()), MISSING),
    "masked": (lambda y: np.ma.masked_greater(y, 9), "y has masked"),
    "complex": (lambda y: y + 1j, "Complex"),
    "too short": (lambda y: y[1:], "60, 59"),
    "too long": (lambda y: np.append(y, 0), "60, 61"),
    "empty": (lambda y: y[:0], "empty|0 sample"),
    "no columns": (lambda y: np.empty((60, 0)), "empty|0 feature"),
    "scalar": (lambda y: 1, "shape"),
    "three axes": (lambda y: y[:, None, None], "shape"),
    "ragged": (lambda y: [[0, 1]] * 59 + [[1]], "inhomogeneous"),
}


@pytest.mark.parametrize("kind", ["regressor", "classifier"])
@pytest.mark.parametrize("case", BAD_TARGETS)
def test_bad_targets(request, X, y, case, kind):
    spoil, message = BAD_TARGETS[case]
    with pytest.raises(ValueError, match=message):
        request.getfixturevalue(kind)().fit(X, spoil(y))


BAD_LABELS = {
    "fractions": (np.linspace(0, 1, 60), "continuous"),
    "strings and None": (["a", "b", None] * 20, MISSING),
    "strings and NaN": (pd.Series(["a", "b", np.nan] * 20), MISSING),
    "list of strings and NaN": (["a", "b", np.nan] * 20, MISSING),
    "missing category": (pd.Categorical(["a", "b", None] * 20), MISSING),
    "strings and numbers": (np.array(["a", 1] * 30, object), "only strings or only numbers"),
    "several classes a row": (np.arange(120).reshape(60, 2) % 3, "only 0 and 1"),
}


@pytest.mark.parametrize("case", BAD_LABELS)
def test_bad_labels(classifier, X, case):
    labels, message = BAD_LABELS[case]
    with pytest.raises(ValueError, match=message):
        classifier().fit(X, labels)


def test_text_is_no_regression_target(regressor, X):
    with pytest.raises(ValueError, match=r"red|string"):
        regressor().fit(X, ["red"] * 60)


def test_poisson_targets_must_not_be_negative(regressor, X, y):
    with pytest.raises(ValueError, match=r"poisson.*negative"):
        regressor(loss="poisson").fit(X, spoiled(y, -0.5))


BAD_WEIGHTS = {
    "negative": spoiled(np.ones(60), -1e-9),
    "NaN": spoiled(np.ones(60), np.nan),
    "infinite": spoiled(np.ones(60), np.inf),
    "None": spoiled(np.ones(60), None, object),
    "masked": np.ma.masked_equal(np.arange(60), 7),
    "all zero": np.zeros(60),
    "too short": np.ones(59),
    "matrix": np.ones((60, 2)),
}


@pytest.mark.parametrize("case", BAD_WEIGHTS)
def test_bad_weights(regressor, X, y, case):
    with pytest.raises(ValueError, match="sample_weight"):
        regressor().fit(X, y, BAD_WEIGHTS[case])


def test_numbers_too_large_for_the_precision(regressor, X, y):
    model = regressor(precision="float32")
    with pytest.raises(ValueError, match=r"X holds .* too large for float32"):
        model.fit(spoiled(X, 1e39), y)
    with pytest.raises(ValueError, match=r"y holds .* too large for float32"):
        model.fit(X, spoiled(y, -1e39))


def test_weights_too_large_for_the_precision(regressor, X, y):
    with pytest.raises(ValueError, match=r"sample_weight .* too large for float32"):
        regressor(precision="float32").fit(X, y, spoiled(np.ones(60), 1e39))


@pytest.mark.parametrize("container", [np.asarray, np.ndarray.tolist, scipy.sparse.csr_array])
def test_another_number_of_features(regressor, X, y, container):
    model, narrow = regressor().fit(X, y), container(X[:, :2])
    with pytest.raises(ValueError, match=r"2 features.*expecting 3"):
        model.predict(narrow)
    with pytest.raises(ValueError, match=r"2 features.*expecting 3"):
        model.partial_fit(narrow, y)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("names", ["cba", "abd"])
def test_other_feature_names(regressor, X, y, table, names):
    model = regressor().fit(table(columns(X)), y)
    renamed = table(dict(zip(names, X.T, strict=True)))
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(renamed)
    with pytest.raises(ValueError, match="feature names should match"):
        model.partial_fit(renamed, y)


def test_names_on_one_side_only_bring_a_warning(regressor, X, y):
    frame = pd.DataFrame(columns(X))
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        regressor().fit(frame, y).predict(X)
    with pytest.warns(UserWarning, match="fitted without feature names"):
        regressor().fit(X, y).predict(frame)
