"""The estimators inside scikit-learn's checks and tools, and through pickle and joblib."""

import pickle

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neural_network
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from ann_accel import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

QUICK = {"hidden_layer_sizes": (8,), "learning_rate_init": 0.05, "max_iter": 30}


@parametrize_with_checks([MLPClassifier(**QUICK), MLPRegressor(**QUICK)])
def test_scikit_learns_estimator_checks(execution, estimator, check):
    check(clone(estimator).set_params(**execution))


def test_grid_search_over_a_pipeline_scores_as_scikit_learns_does(execution, toy):
    options = {"hidden_layer_sizes": (4,), "max_iter": 5, "random_state": 0}
    grid = {"mlpregressor__learning_rate_init": [1e-4, 0.1], "mlpregressor__alpha": [0.0, 10.0]}
    ours, theirs = (
        GridSearchCV(make_pipeline(StandardScaler(), model), grid, cv=3).fit(toy.X, toy.y)
        for model in (MLPRegressor(**options, **execution), neural_network.MLPRegressor(**options))
    )
    assert ours.best_params_ == theirs.best_params_
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])
    assert_allclose(ours.predict(toy.X), theirs.predict(toy.X))


def test_a_pipeline_passes_sample_weights_on(regressor, toy, distance):
    weight = np.linspace(0.1, 2, 60)
    pipeline = make_pipeline(regressor()).fit(toy.X, toy.y, mlpregressor__sample_weight=weight)
    assert distance(pipeline[-1], regressor().fit(toy.X, toy.y, weight)) == 0


def test_a_clone_has_the_parameters_but_nothing_learned(classifier, toy, distance):
    model = classifier(warm_start=True, n_threads=1, precision="float64").fit(toy.X, toy.labels)
    twin = clone(model)
    assert twin.get_params() == model.get_params()
    assert not hasattr(twin, "coefs_")
    assert distance(twin.fit(toy.X, toy.labels), model) == 0


@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs"])
def test_a_pickle_predicts_the_same(classifier, toy, solver):
    model = classifier(solver=solver).fit(toy.X, toy.labels)
    loaded = pickle.loads(pickle.dumps(model))
    assert_array_equal(loaded.predict_proba(toy.X), model.predict_proba(toy.X))


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs"])
def test_a_memory_mapped_model_predicts_and_trains(regressor, toy, tmp_path, solver, mode):
    model, path = regressor(solver=solver, warm_start=True).fit(toy.X, toy.y), tmp_path / "model"
    joblib.dump(model, path)
    saved, mapped = path.read_bytes(), joblib.load(path, mmap_mode=mode)
    assert isinstance(mapped.coefs_[0], np.memmap)
    assert_array_equal(mapped.predict(toy.X), model.predict(toy.X))
    mapped.fit(toy.X, toy.y)
    assert_array_equal(mapped.predict(toy.X), model.fit(toy.X, toy.y).predict(toy.X))
    assert path.read_bytes() == saved
