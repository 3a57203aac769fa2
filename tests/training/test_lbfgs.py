"""The L-BFGS solver."""

import numpy as np
import pytest
import sklearn.neural_network
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale

from ann_accel import EpochCallback, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_lbfgs_learns_large_targets_from_float32(execution):
    X, y = load_diabetes(return_X_y=True)
    X, y = scale(X).astype(np.float32), y * 1e6
    model = MLPRegressor(solver="lbfgs", max_iter=30, random_state=0, **execution).fit(X, y)
    assert (model.score(X, y) > 0.5, model.coefs_[0].dtype) == (True, np.float32)


def test_warm_lbfgs_fits_start_the_optimiser_anew_as_scikit_learns_do(execution, toy, distance):
    options = {"hidden_layer_sizes": (4,), "solver": "lbfgs", "random_state": 0}
    ours = MLPRegressor(max_iter=1, warm_start=True, **options, **execution)
    theirs = sklearn.neural_network.MLPRegressor(max_iter=1, warm_start=True, **options)
    for model in [ours, theirs] * 5:
        model.fit(toy.X, toy.y)
    assert distance(ours, theirs) < 1e-8


def test_a_callback_sees_the_models_of_shorter_lbfgs_fits(regressor, toy, distance):
    seen = []
    regressor(solver="lbfgs").set_callbacks(EpochCallback(seen.append)).fit(toy.X, toy.y)
    shorter = [regressor(solver="lbfgs", max_iter=n).fit(toy.X, toy.y) for n in range(1, 6)]
    assert [distance(*pair) for pair in zip(seen, shorter, strict=True)] == [0] * 5
