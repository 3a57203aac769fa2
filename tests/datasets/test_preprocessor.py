"""`missing` and `standardize`, against scikit-learn's transformers in front of a plain model."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ann_accel import MLPRegressor, check_gradients
from ann_accel.data import statistics

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def incomplete(toy):
    """Columns of different scales, with zeros and gaps. Rows 0, 7, ... lack a value."""
    X = np.where(toy.X > -0.3, toy.X * [1, 50, 0.1] + [3, -20, 0], 0)
    X[np.arange(0, 60, 7), np.arange(9) % 3] = np.nan
    return X


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("missing", ["mean", "median"])
@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_it_equals_a_pipeline(classifier, toy, incomplete, form, missing, standardize, solver):
    given = form(incomplete)
    ours = classifier(missing=missing, standardize=standardize, solver=solver).fit(
        given, toy.labels
    )
    front = [SimpleImputer(strategy=missing), *[StandardScaler()] * standardize]
    theirs = make_pipeline(*front, classifier(solver=solver)).fit(incomplete, toy.labels)
    assert_allclose(ours.predict_proba(given), theirs.predict_proba(incomplete), atol=1e-9)
    assert np.isnan(given.sum())


def test_a_regressors_targets_are_scaled_and_restored(regressor, toy):
    y = np.c_[toy.y * 1e4 + 1e6, toy.y**2]
    ours, scaler = regressor(standardize=True).fit(toy.X, y), StandardScaler().fit(y)
    theirs = make_pipeline(StandardScaler(), regressor()).fit(toy.X, scaler.transform(y))
    assert_allclose(ours.predict(toy.X), scaler.inverse_transform(theirs.predict(toy.X)))
    assert check_gradients(ours, toy.X, y).relative_error < 1e-8


def test_poisson_targets_stay_positive(regressor, toy):
    small, large = (
        regressor(loss="poisson", standardize=True).fit(toy.X, toy.labels * k).predict(toy.X)
        for k in (1, 1000)
    )
    assert small.min() > 0
    assert_allclose(large, 1000 * small)


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_drop_trains_on_the_complete_rows_and_answers_for_all(
    classifier, toy, incomplete, form, distance
):
    labels = np.array(["a", "b", "c"], object)[toy.labels]
    labels[0], labels[1] = "only in a dropped row", None
    kept = ~np.isnan(incomplete).any(axis=1) & (np.arange(60) != 1)
    with pytest.warns(UserWarning, match="left out 10 of 60 rows"):
        ours = classifier(missing="drop").fit(form(incomplete), labels, np.arange(60) * 0 + 2)
    clean = classifier().fit(incomplete[kept], labels[kept], 2)
    assert (ours.n_dropped_, distance(ours, clean) < 1e-12) == (10, True)
    filled = np.where(np.isnan(incomplete), np.median(incomplete[kept], axis=0), incomplete)
    assert_allclose(ours.predict_proba(form(incomplete)), clean.predict_proba(filled), atol=1e-12)


def test_a_wholly_dropped_call(regressor, toy, incomplete, weights):
    with pytest.raises(ValueError, match="Every row"):
        regressor(missing="drop").fit(incomplete[::7], toy.y[::7])
    model = regressor(missing="drop").fit(toy.X, toy.y)
    before = weights(model)
    with pytest.warns(UserWarning, match="1 of 1"):
        model.partial_fit(incomplete[:1], toy.y[:1])
    assert_array_equal(weights(model), before)


def columns(X):
    return {
        name: [None if v != v else v for v in c.tolist()]
        for name, c in zip("abc", X.T, strict=True)
    }


FORMS = {
    "pandas": lambda X: pd.DataFrame(columns(X)),
    "nullable": lambda X: pd.DataFrame(columns(X), dtype="Float64"),
    "objects": lambda X: pd.DataFrame(columns(X), dtype="Float64").astype(object),
    "polars": lambda X: pl.DataFrame(columns(X)),
    "arrow": lambda X: pa.table(columns(X)),
    "lists": lambda X: [list(row) for row in zip(*columns(X).values(), strict=True)],
    "masked": lambda X: np.ma.array(np.nan_to_num(X), mask=np.isnan(X)),
    "sparse": scipy.sparse.csr_array,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_gap_is_named_or_filled(toy, incomplete, form, distance):
    column = "1" if form in ("lists", "masked", "sparse") else "'b'"
    with pytest.raises(ValueError, match=f'NaN, in column {column}, row 6.*missing="mean"'):
        MLPRegressor().fit(FORMS[form](incomplete[1:]), toy.y[1:])
    model, clean = (MLPRegressor(missing="mean", max_iter=2, random_state=0) for _ in "ab")
    assert distance(model.fit(FORMS[form](incomplete), toy.y), clean.fit(incomplete, toy.y)) < 1e-12


def test_infinity_and_missing_targets_are_never_filled(regressor, toy, incomplete):
    with pytest.raises(ValueError, match="y contains NaN"):
        regressor(missing="mean").fit(toy.X, incomplete[:, 0])
    incomplete[9, 2] = np.inf
    with pytest.raises(ValueError, match=r"infinity.*column 2, row 9"):
        regressor(missing="mean").fit(incomplete, toy.y)


def test_statistics_come_from_training_rows_only(regressor, toy, incomplete):
    model = regressor(missing="median", standardize=True, early_stopping=True).fit(
        incomplete, toy.y
    )
    random = np.random.RandomState(0)
    random.uniform(size=3 * 4 + 4 + 4 + 1)  # the first weights
    rows, _ = train_test_split(np.arange(60), test_size=0.1, random_state=random)
    assert_allclose(model.fill_values_, np.nanmedian(incomplete[rows], axis=0))
    assert_allclose(
        [model.target_mean_[0], model.target_scale_[0]], [toy.y[rows].mean(), toy.y[rows].std()]
    )
    given = regressor(standardize=True).fit(toy.X, toy.y, X_val=toy.X + 99, y_val=toy.y)
    assert_allclose(given.input_mean_, toy.X.mean(axis=0))


@pytest.mark.parametrize("missing", ["mean", "median"])
@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_a_weight_counts_as_repeats_in_any_chunks(monkeypatch, toy, incomplete, form, missing):
    model, counts = MLPRegressor(missing=missing, standardize=True, max_iter=1), np.arange(60) % 4
    expected = vars(model.fit(incomplete.repeat(counts, axis=0), toy.y.repeat(counts)))
    monkeypatch.setattr(statistics, "CHUNK_NUMBERS", 1)
    monkeypatch.setattr(statistics, "MEDIAN_NUMBERS", 1)
    model.fit(form(incomplete), toy.y, counts)
    for name in ("fill_values_", "input_mean_", "input_scale_", "target_scale_"):
        assert_allclose(getattr(model, name), expected[name])


def test_later_calls_keep_the_statistics_of_a_fair_first_call(regressor, toy):
    model = regressor(standardize=True).partial_fit(toy.X, toy.y).partial_fit(toy.X + 5, toy.y)
    assert_allclose(model.input_mean_, toy.X.mean(axis=0))
    with pytest.raises(ValueError, match="standardize"):
        model.set_params(standardize=False).partial_fit(toy.X, toy.y)
    assert not hasattr(model.fit(toy.X, toy.y), "input_mean_")


def test_constant_and_empty_columns(regressor, toy):
    X = np.c_[toy.X, np.full(60, 0.1), np.full(60, np.nan)]
    with pytest.warns(UserWarning, match=r"columns \[4\] have no value"):
        model = regressor(missing="mean", standardize=True).fit(X, toy.y)
    assert model.input_scale_[3] == 1
    assert_array_equal(model.predict(np.nan_to_num(X, nan=1e6)), model.predict(X))


def test_a_large_offset_survives_float32(regressor, toy):
    near, far = (
        regressor(standardize=True, precision="float32").fit(X, toy.y).predict(X)
        for X in (toy.X, toy.X + 1e9)
    )
    assert_allclose(far, near, atol=1e-4)


def test_a_large_target_offset_survives_float32(regressor, toy):
    X = toy.X.astype(np.float32)
    near, far = (regressor(standardize=True).fit(X, toy.y + k).predict(X) - k for k in (0, 1e9))
    assert_allclose(far, near, atol=1e-4)
    assert near.dtype == np.float32


@pytest.mark.parametrize(
    "form",
    [
        lambda y: pd.Series(y, dtype="Int64"),
        pl.Series,
        pa.array,
        lambda y: np.ma.masked_equal([0, *y[1:]], 0),
    ],
)
def test_drop_keeps_the_other_labels_as_they_are(classifier, toy, form):
    labels = [None, *(toy.labels[1:] + 2**60).tolist()]
    with pytest.warns(UserWarning, match="1 of 60"):
        model = classifier(missing="drop").fit(toy.X, form(labels))
    assert_array_equal(model.classes_, np.arange(3) + 2**60, strict=True)


def test_drop_names_a_lost_class_and_an_empty_column(classifier, toy):
    with pytest.warns(UserWarning, match=r"every row of the classes \[2\]"):
        classifier(missing="drop").fit(
            np.where(toy.labels[:, None] == 2, np.nan, toy.X), toy.labels
        )
    with pytest.raises(ValueError, match="column 3 has none"):
        classifier(missing="drop").fit(np.c_[toy.X, toy.y * np.nan], toy.labels)
    with pytest.raises(ValueError, match=r'y contains NaN.*row 59.*"drop"'):
        classifier().fit(toy.X, np.append(toy.labels[1:], np.nan))
