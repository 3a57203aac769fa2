"""Fitted attributes that a user sets or edits."""

import numpy as np
import pytest
import sklearn.neural_network
from numpy.testing import assert_allclose, assert_array_equal

from ann_accel import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def targets(toy):
    return {"binary": toy.labels > 0, "multiclass": toy.labels, "multilabel": toy.X > 0}


@pytest.mark.parametrize("kind", ["binary", "multiclass", "multilabel"])
def test_a_model_assembled_from_public_attributes_and_read_for_its_logits(execution, toy, kind):
    theirs = sklearn.neural_network.MLPClassifier(4, max_iter=5, random_state=0)
    ours, learned = MLPClassifier(4, **execution), vars(theirs.fit(toy.X, targets(toy)[kind]))
    vars(ours).update({name: value for name, value in learned.items() if name.endswith("_")})
    assert_array_equal(ours.predict(toy.X), theirs.predict(toy.X))
    assert_allclose(ours.predict_proba(toy.X), theirs.predict_proba(toy.X))
    ours.out_activation_ = theirs.out_activation_ = "identity"
    assert_allclose(ours.predict_proba(toy.X), theirs.predict_proba(toy.X))


def test_a_regressor_with_rectified_outputs(regressor, toy):
    model = regressor().fit(toy.X, toy.y)
    linear, model.out_activation_ = model.predict(toy.X), "relu"
    assert linear.min() < 0
    assert_allclose(model.predict(toy.X), np.maximum(linear, 0))


def test_fit_keeps_a_subclasss_own_fitted_attributes(toy):
    class Centred(MLPRegressor):
        def fit(self, X, y):
            self.mean_ = y.mean()
            return super().fit(X, y - self.mean_)

    assert Centred(max_iter=1).fit(toy.X, toy.y).mean_ == toy.y.mean()
