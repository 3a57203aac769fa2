"""`standardize` and `missing` over a series of calls."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import ann_accel
from ann_accel import MLPRegressor, RNNRegressor, check_gradients

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
Z = np.random.default_rng(0).normal(size=(1500, 3))
SCALES, OFFSETS = np.array([1, 0.001, 5000]), np.array([0, 7, 0])
SETTINGS = {"hidden_layer_sizes": 16, "standardize": True, "random_state": 0}
SETTINGS |= {"learning_rate_init": 0.01}


def streamed(model, X, y, size):
    for first in range(0, len(y), size):
        model.partial_fit(X[first : first + size], y[first : first + size])
    return model


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
@pytest.mark.parametrize(("size", "start"), [(1, 1), (10, 0), (100, 0), (100, 1e-4)])
def test_a_stream_learns_whatever_its_first_call_held(size, start, form):
    """The last column starts out at `start` times its later spread."""
    z = Z.copy()
    z[:100, 2] *= start
    X, y = form(z * SCALES + OFFSETS), 300 * z.sum(axis=1) + 1000
    model = streamed(MLPRegressor(**SETTINGS, batch_size=min(size, 10)), X, y, size)
    assert model.score(X, y) > 0.95
    assert model.input_scale_[2] == pytest.approx(5000 * z[:, 2].std(), rel=0.05)


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_single_rows_end_with_the_statistics_of_one_fit(loss):
    X, y, weight = Z[:60] * SCALES + OFFSETS, np.exp(Z[:60, 0]), 1 + abs(Z[:60, 1])
    X[::4, 1] = np.nan
    whole = MLPRegressor(**SETTINGS, missing="mean", loss=loss, max_iter=1).fit(X, y, weight)
    model = MLPRegressor(**SETTINGS, missing="mean", loss=loss)
    with pytest.warns(UserWarning, match="no value"):
        model.partial_fit(X[:1], y[:1], weight[:1])
    for i in range(1, 40):
        model.partial_fit(X[i : i + 1], y[i : i + 1], weight[i : i + 1])
    model.partial_fit(X[40:], y[40:], weight[40:])  # This also takes in the pending rows.
    for name in ("fill_values_", "input_mean_", "input_scale_", "target_mean_", "target_scale_"):
        assert_allclose(getattr(model, name), getattr(whole, name), rtol=1e-7)


@pytest.mark.parametrize("standardize", [False, True])
def test_a_column_that_was_empty_is_used_once_it_has_values(standardize):
    X = Z.copy()
    X[:100, 2] = np.nan
    model = MLPRegressor(**SETTINGS | {"standardize": standardize}, missing="median", batch_size=10)
    with pytest.warns(UserWarning, match="no value"):
        streamed(model, X, np.nan_to_num(X[:, 2]), 100)
    assert model.score(Z, Z[:, 2]) > 0.95
    assert abs(model.fill_values_[2] - np.median(Z[100:, 2])) < 0.05


def test_after_a_fit_only_its_constant_columns_change():
    X = Z * [1, 1, 0]
    model = MLPRegressor(**SETTINGS, max_iter=1).fit(X, Z[:, 0])
    before = model.input_scale_, model.target_scale_
    check_gradients(model, Z[:5], Z[:5, 0])
    assert_array_equal(model.input_scale_, before[0])
    model.partial_fit(1000 * Z, 1000 * Z[:, 0])
    assert_array_equal(model.input_scale_[:2], before[0][:2])
    assert_array_equal(model.target_scale_, before[1])
    assert model.input_scale_[2] == pytest.approx(np.r_[X[:, 2], 1000 * Z[:, 2]].std())


@pytest.mark.parametrize("n_ensemble", [1, 2])
def test_a_stream_goes_on_after_saving(tmp_path, n_ensemble):
    X, y = (Z * SCALES).reshape(-1, 3, 3)[:40], Z[:40, 0]
    model = streamed(RNNRegressor(**SETTINGS, n_ensemble=n_ensemble), X[:2], y[:2], 1)
    model.save(tmp_path / "model")
    copies = [ann_accel.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), model]
    loaded, unpickled, original = (streamed(each, X, y, 1).predict(X) for each in copies)
    assert_array_equal(loaded, original)
    assert_array_equal(unpickled, original)


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize("in_targets", [False, True])
def test_one_outlier_leaves_a_streams_statistics_alone(size, in_targets):
    X, y = Z.copy(), Z.sum(axis=1)
    (y if in_targets else X[:, 0])[1300] = 9999
    model = streamed(
        MLPRegressor(**SETTINGS), X[1000 * (size == 1) :], y[1000 * (size == 1) :], size
    )
    assert model.input_scale_[0] == pytest.approx(1, rel=0.2)
    assert model.target_scale_[0] == pytest.approx(3**0.5, rel=0.2)


def test_a_stream_follows_a_spread_that_leaps_late():
    z = np.random.default_rng(1).normal(size=(6000, 3))
    z[:1500, 2] *= 1e-5
    model = streamed(MLPRegressor(**SETTINGS, batch_size=20), z, z.sum(axis=1), 100)
    assert model.score(Z, Z.sum(axis=1)) > 0.95
