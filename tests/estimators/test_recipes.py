"""Less common things that users of scikit-learn do, and expect to keep working."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import sklearn.neural_network
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale

from ann_accel import EpochCallback, MLPClassifier, MLPRegressor
from ann_accel.core.steps import Train
from ann_accel.data.targets import as_target_array
from ann_accel.datasets import sampler
from ann_accel.training import gradient, lbfgs, trainer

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


def test_lbfgs_learns_large_targets_from_float32(execution):
    X, y = load_diabetes(return_X_y=True)
    X, y = scale(X).astype(np.float32), y * 1e6
    model = MLPRegressor(solver="lbfgs", max_iter=30, random_state=0, **execution).fit(X, y)
    assert (model.score(X, y) > 0.5, model.coefs_[0].dtype) == (True, np.float32)


def test_weights_that_decay_below_float32(regressor, toy):
    model = regressor(alpha=0, shuffle=False, batch_size=5)
    model.fit(toy.X.astype(np.float32), toy.y, sample_weight=0.1 ** np.arange(60.0)[::-1])
    assert np.isfinite(model.loss_curve_).all()


def test_shuffling_can_be_turned_off_between_calls(regressor, toy):
    model = regressor(solver="sgd", momentum=0).partial_fit(toy.X, toy.y)
    fresh = regressor(solver="sgd", momentum=0, shuffle=False).partial_fit(toy.X, toy.y)
    fresh.coefs_, fresh.intercepts_ = model.coefs_, model.intercepts_
    model.set_params(shuffle=False).partial_fit(toy.X, toy.y)
    assert_array_equal(model.coefs_[0], fresh.partial_fit(toy.X, toy.y).coefs_[0])


def test_pickling_between_partial_fits_draws_nothing_again(monkeypatch, regressor, toy):
    model = regressor().partial_fit(toy.X, toy.y).partial_fit(toy.X, toy.y)
    shuffles, shuffle = [], sampler.RowOrder.shuffle
    monkeypatch.setattr(
        sampler.RowOrder, "shuffle", lambda *given: shuffles.append(shuffle(*given))
    )
    model = pickle.loads(pickle.dumps(model)).partial_fit(toy.X, toy.y)
    assert (model.t_, len(shuffles)) == (180, 1)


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


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_an_interrupt_before_the_first_step_changes_nothing(monkeypatch, regressor, toy, solver):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    model = regressor(solver=solver).fit(toy.X, toy.y)
    before = pickle.dumps(model)
    for module in (trainer, gradient):
        monkeypatch.setattr(module, "Executor", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(toy.X, -toy.y)
    assert pickle.dumps(model) == before


def test_sparse_label_marks_take_a_byte_each():
    marks = scipy.sparse.eye_array(5, format="csr")
    assert_array_equal(as_target_array(marks), np.eye(5, dtype=np.int8), strict=True)
    assert_array_equal(as_target_array(marks / 2), np.eye(5) / 2)


@pytest.mark.parametrize("early_stopping", [False, True])
def test_a_fit_that_goes_on_is_compiled_midway(
    monkeypatch, digits, distance, loads, early_stopping
):
    monkeypatch.setattr(
        trainer, "TRAINING", trainer.TRAINING._replace(compiling=0.02, compiling_matrix=0)
    )
    monkeypatch.setattr(
        trainer, "epochs_to_come", lambda losses, *_: 10**6 if len(losses) == 3 else 1
    )
    auto, eager = (
        MLPClassifier(max_iter=30, random_state=0, jit=jit, early_stopping=early_stopping).fit(
            *digits
        )
        for jit in ("auto", False)
    )
    assert [load.compiled for load in loads if isinstance(load.job.function, Train)] == [
        False,
        True,
        False,
    ]
    assert_allclose(auto.loss_curve_, eager.loss_curve_, rtol=1e-10)
    assert distance(auto, eager) < 1e-10


def test_lbfgs_is_compiled_once_it_has_gone_on(monkeypatch, digits, distance, loads):
    monkeypatch.setattr(lbfgs, "LIKELY_ITERATIONS", 1)
    monkeypatch.setattr(
        gradient, "TRAINING", gradient.TRAINING._replace(compiling=0.005, compiling_matrix=0)
    )
    auto, eager = (
        MLPClassifier(solver="lbfgs", max_iter=10, random_state=0, jit=jit).fit(*digits)
        for jit in ("auto", False)
    )
    assert [load.compiled for load in loads] == [False, True, False]
    assert distance(auto, eager) < 1e-10


def test_fit_keeps_a_subclasss_own_fitted_attributes(toy):
    class Centred(MLPRegressor):
        def fit(self, X, y):
            self.mean_ = y.mean()
            return super().fit(X, y - self.mean_)

    assert Centred(max_iter=1).fit(toy.X, toy.y).mean_ == toy.y.mean()
