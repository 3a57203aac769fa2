"""The reader's checks and copies of X, including the check that is left to compiled code."""

import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from ann_accel import EpochCallback, MLPClassifier, MLPRegressor, Perceptron
from ann_accel.core.steps import CheckFinite
from ann_accel.datasets import reader

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(700, 19))
y = X[:, :3].argmax(axis=1)
# This is so large that it is checked during the prediction.
LARGE = np.tile(X, (reader.CACHED_BYTES // X.nbytes + 1, 1))
MODELS = {
    "relu": lambda: MLPClassifier(max_iter=2),
    "saturating": lambda: MLPRegressor(activation="tanh", max_iter=2, standardize=True),
    "ensemble": lambda: MLPClassifier(max_iter=2, n_ensemble=2),
    "perceptron": Perceptron,
}


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]().fit(X, y)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_late_check_names_the_same_cell(model, jit, order, value, word):
    spoiled = np.array(LARGE, order=order)
    spoiled[-1, 18] = value
    with pytest.raises(ValueError, match=f"contains {word}, in column 18, row {len(LARGE) - 1}"):
        model.set_params(jit=jit).predict(spoiled)


def test_a_late_check_changes_no_answer(model, loads):
    late = model.set_params(jit=True).predict(LARGE)[: len(X)]
    assert all(isinstance(load.job.function, CheckFinite) for load in loads)
    np.testing.assert_array_equal(model.predict(X), late)
    assert not isinstance(loads[-1].job.function, CheckFinite)


def test_finite_inputs_whose_sums_overflow_are_not_refused(model):
    assert len(model.set_params(jit=True).predict(np.full_like(LARGE, 1e308))) == len(LARGE)


@pytest.mark.parametrize(("max_memory", "is_copied"), [(None, True), (X.nbytes - 1, False)])
def test_a_frame_is_trained_on_by_rows_if_the_copy_fits(loads, max_memory, is_copied, distance):
    model, expected = (
        MLPClassifier(max_iter=2, random_state=0, max_memory=max_memory).fit(data, y)
        for data in (pd.DataFrame(dict(enumerate(X.T))), X)
    )
    assert loads[0].job.data[0].flags.c_contiguous == is_copied
    assert distance(model, expected) == 0


def test_other_columns_are_still_refused():
    frame = pd.DataFrame(X).add_prefix("x")
    model = MLPClassifier(max_iter=1).fit(frame, y)
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame.iloc[:, ::-1])
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        model.predict(scipy.sparse.csr_array(X))


@pytest.mark.parametrize("index", [-1, 19, np.iinfo(np.int32).min])
def test_a_sparse_index_out_of_bounds_is_refused(index):
    damaged = scipy.sparse.csr_array(X)
    damaged.indices[-1] = index
    with pytest.raises(ValueError, match="damaged sparse matrix"):
        MLPClassifier(max_iter=1, jit=True).fit(damaged, y)


def test_a_fit_keeps_its_own_hold_on_a_sparse_matrixs_arrays():
    def replace_arrays(_):
        given.data = given.data * 0
        assert first() is not None

    given = scipy.sparse.csr_array(X)
    first = weakref.ref(given.data if given.data.base is None else given.data.base)
    model = MLPClassifier(max_iter=3, random_state=0, jit=True)
    expected = model.fit(given, y).loss_curve_
    assert model.set_callbacks(EpochCallback(replace_arrays)).fit(given, y).loss_curve_ == expected


def test_a_flag_that_a_sparse_matrix_has_cached_is_not_trusted():
    given = scipy.sparse.csr_array(X[:50])
    assert given.has_canonical_format
    given.indices //= 2
    model = Perceptron(max_iter=2, tol=None, jit=False)
    np.testing.assert_array_equal(*(model.fit(a, y[:50]).coef_ for a in (given, given.copy())))


def test_uint8_features_reach_the_backend_unconverted(regressor, toy, loads):
    X = np.random.RandomState(0).randint(256, size=(300, 3), dtype=np.uint8)
    regressor().fit(X[:60], toy.y).predict(X)
    assert [np.shares_memory(load.job.data[0], X) for load in loads] == [True, True]
