"""To and from scikit-learn's classes, and through them to ONNX."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neural_network
from sklearn.exceptions import NotFittedError

from ann_accel import MLPClassifier, MLPRegressor
from ann_accel.estimators import multilayer

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

TINY = {"hidden_layer_sizes": (5, 4), "max_iter": 3, "random_state": 0}
TASKS = {
    "classes": (MLPClassifier, {}, lambda toy: np.array(list("abc"))[toy.labels]),
    "two classes": (MLPClassifier, {"solver": "lbfgs"}, lambda toy: toy.labels % 2 + 5),
    "labels": (MLPClassifier, {}, lambda toy: (toy.X > 0).astype(int)),
    "one target": (MLPRegressor, {"activation": "tanh"}, lambda toy: 100 * toy.y + 7),
    "targets": (MLPRegressor, {"early_stopping": True}, lambda toy: toy.X * [1, 10, 100]),
    "counts": (MLPRegressor, {"loss": "poisson"}, lambda toy: 9 * toy.labels),
}
EXTRAS = [{}, {"standardize": True, "learning_rate": "cosine"}, {"missing": "median"}]


def assert_same_predictions(a, b, X):
    if hasattr(a, "predict_proba"):
        assert_array_equal(a.predict(X), b.predict(X))
    method = "predict_proba" if hasattr(a, "predict_proba") else "predict"
    assert_allclose(getattr(a, method)(X), getattr(b, method)(X), rtol=1e-9)


@pytest.mark.parametrize("task", TASKS)
def test_from_sklearn(execution, toy, task):
    kind, options, targets = TASKS[task]
    X = pd.DataFrame(toy.X, columns=list("abc"))
    theirs = getattr(neural_network, kind.__name__)(**TINY, **options).fit(X, targets(toy))
    ours, before = kind.from_sklearn(theirs, **execution), theirs.coefs_[0].copy()
    assert_same_predictions(ours, theirs, X)
    assert ours.get_params().items() >= (theirs.get_params() | execution).items()
    ours.set_params(warm_start=True).fit(X, targets(toy))
    assert_array_equal(theirs.coefs_[0], before)
    assert abs(ours.coefs_[0] - before).max() > 0


@pytest.mark.parametrize("extras", EXTRAS, ids=str)
@pytest.mark.parametrize("task", TASKS)
def test_to_sklearn(toy, task, extras):
    kind, options, targets = TASKS[task]
    X = pd.DataFrame(toy.X * 5 + 3, columns=list("abc"))
    X.iloc[0, 0] = np.nan if "missing" in extras else 1
    ours = kind(**TINY, **options, **extras).fit(X, targets(toy))
    theirs = ours.to_sklearn()
    assert type(theirs).__module__.startswith("sklearn.")
    assert_same_predictions(ours, theirs, X)
    if "missing" not in extras:
        theirs.set_params(warm_start=True).fit(X, targets(toy))  # It is a whole model.


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("extras", EXTRAS, ids=str)
@pytest.mark.parametrize("task", ["classes", "two classes", "labels", "one target", "targets"])
def test_onnx(toy, task, extras):
    kind, options, targets = TASKS[task]
    X = (toy.X * 5 + 3).astype(np.float32)
    X[0, 0] = np.nan if "missing" in extras else 1
    ours = kind(**TINY, **options, **extras).fit(X, targets(toy))
    # Its releases lag behind scikit-learn's, and then cannot be imported.
    skl2onnx = pytest.importorskip("skl2onnx", exc_type=ImportError)
    plain = {"zipmap": False} if kind is MLPClassifier else None
    graph = skl2onnx.to_onnx(ours.to_sklearn(), X[:1], options=plain)
    outputs = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"X": X})
    expected = ours.predict_proba(X) if kind is MLPClassifier else ours.predict(X)
    assert_allclose(outputs[-1].reshape(expected.shape), expected, rtol=1e-3, atol=1e-4)


def test_sparse_labels_come_back_sparse(toy):
    ours = MLPClassifier(**TINY).fit(toy.X, scipy.sparse.csr_array(toy.X > 0))
    assert scipy.sparse.issparse(MLPClassifier.from_sklearn(ours.to_sklearn()).predict(toy.X))


def test_what_cannot_be_converted_is_refused(toy):
    for options, message in [({"activation": "gelu"}, "gelu"), ({"loss": "one_vs_all"}, "softmax")]:
        with pytest.raises(ValueError, match=message):
            MLPClassifier(**TINY, **options).fit(toy.X, toy.labels).to_sklearn()
    with pytest.raises(TypeError, match="MLPClassifier"):
        MLPClassifier.from_sklearn(neural_network.MLPRegressor())
    with pytest.raises(NotFittedError):
        MLPClassifier.from_sklearn(neural_network.MLPClassifier())


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
@pytest.mark.parametrize(("name", "default"), [("novelty", np.nan), ("missing", "ignore")])
def test_a_parameter_that_scikit_learn_adds_may_stay_at_its_default(
    monkeypatch, toy, kind, name, default
):
    released = kind._theirs()
    names = [*released._get_param_names(), name]
    later = type("Later", (released,), {name: default, "_get_param_names": lambda _: names})
    monkeypatch.setattr(multilayer, released.__name__, later)
    theirs = later(**TINY).fit(toy.X, toy.labels)
    ours = kind.from_sklearn(theirs)
    assert_same_predictions(ours, theirs, toy.X)
    assert ours.missing == "error"
    assert_same_predictions(back := ours.to_sklearn(), theirs, toy.X)
    assert getattr(back, name) is default
    with pytest.raises(ValueError, match=rf"{name}=2.*set_params\({name}={default!r}\)"):
        kind.from_sklearn(theirs.set_params(**{name: 2}))
