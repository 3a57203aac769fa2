"""Parameters that are refused, adjusted or that override the data's dtype."""

import numpy as np
import pytest

from ann_accel import MLPClassifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("precision", [None, "float32", "float64"])
@pytest.mark.parametrize("given", ["float32", "float64"])
def test_precision_overrides_the_inputs_dtype(regressor, toy, distance, given, precision):
    X, dtype = toy.X.astype(given), precision or given
    model = regressor(precision=precision).fit(X, toy.y)
    arrays = [*model.coefs_, *model.intercepts_, model.predict(X)]
    assert {array.dtype.name for array in arrays} == {dtype}
    assert distance(model, regressor().fit(X.astype(dtype), toy.y)) == 0


def test_precision_can_change_for_a_warm_fit(regressor, toy, distance):
    model = regressor(precision="float32", warm_start=True).fit(toy.X, toy.y)
    model.set_params(precision="float64").fit(toy.X, toy.y)
    assert model.coefs_[0].dtype == np.float64
    assert 0 < distance(model, regressor(max_iter=10).fit(toy.X, toy.y)) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_weight": {"0": 2}}, "class_weight names"),
        ({"class_weight": {0: -1}}, "none negative"),
        ({"dropout": 1.0}, "dropout"),
        ({"dropout": 0.1, "solver": "lbfgs"}, "dropout needs"),
        ({"weight_decay": 0.1, "solver": "lbfgs"}, "weight_decay needs"),
        ({"weight_decay": 1e3}, "wipe out the weights"),
        ({"max_time": 0}, "max_time"),
        ({"scoring": "nonsense"}, "scoring"),
        ({"missing": "zero"}, "missing"),
    ],
)
def test_bad_settings(toy, options, message):
    MLPClassifier(max_iter=1).fit(toy.X, toy.labels)  # Settings that passed must not excuse others.
    with pytest.raises(ValueError, match=message):
        MLPClassifier(max_iter=1, **options).fit(toy.X, toy.labels)


def test_an_enormous_batch_size_means_all_rows(regressor, toy, distance):
    with pytest.warns(UserWarning, match="batch_size.*clipped"):
        model = regressor(batch_size=10**30).fit(toy.X, toy.y)
    assert distance(model, regressor(batch_size=60).fit(toy.X, toy.y)) == 0
