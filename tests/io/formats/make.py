"""Makes the pickles and checkpoints of a release, and records what that release does with them.

Run it with the release's own code first on the path. For 0.1, that is commit f61a6a4:

    git archive f61a6a4 ann_accel | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release python tests/io/formats/make.py 0.1

`test_release_files.py` reads the cases from here. Neither they nor their files may change.
"""

import itertools
import pickle
import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import ann_accel as ann

# A checkpoint holds a hash of its data, so these are exact in binary on every processor.
X = np.random.RandomState(0).randint(-16, 17, (120, 3)) / 8
Y, CODES = X @ [1, 2, -1], X.argmax(axis=1)
LABELS = np.array(["é", "b", "007"])[CODES]
FRAME = pd.DataFrame(np.where(np.eye(120, 3), np.nan, X), columns=["größe", "b", "c"])
TABLE = FRAME.assign(
    kind=[f"k{i % 15}" for i in range(120)],
    day=np.arange(120).astype("M8[D]"),
    text=[f"{i % 7}.5" for i in range(120)],
    constant=1,
)
SEQUENCES = [X[i : i + 1 + i % 4] for i in range(30)]
SEEDED = {"random_state": 0, "jit": False}
SMALL = SEEDED | {"hidden_layer_sizes": (4,), "max_iter": 4, "learning_rate_init": 0.02}
TINY = SMALL | {"batch_size": 16}
PREPARED = {"missing": "median", "standardize": True, "dropout": 0.1}
SGD = {"solver": "sgd", "learning_rate": "invscaling"}
PERCEPTRON = {"jit": False, "max_iter": 3, "tol": None}
WEIGHTS = (
    "coefs_",
    "recurrent_coefs_",
    "intercepts_",
    "coef_",
    "intercept_",
    "thetas",
    "loss_curve_",
)


def mlp_classifier(**options):
    return ann.MLPClassifier(**TINY | options)


def mlp_regressor(**options):
    return ann.MLPRegressor(**TINY | options)


# A name, and a function that returns a new estimator, X and y. Those named "partial" are pickled
# between calls to `partial_fit`, those named "unfitted" as they are, and the others after `fit`.
PICKLES = {
    "classifier": lambda: (mlp_classifier(), X, LABELS),
    "classifier-frame": lambda: (mlp_classifier(**PREPARED, early_stopping=True), FRAME, LABELS),
    "classifier-multilabel": lambda: (mlp_classifier(warm_start=True), X, X > 0),
    "classifier-partial": lambda: (mlp_classifier(**PREPARED), FRAME, CODES > 0),
    "classifier-ensemble": lambda: (mlp_classifier(n_ensemble=2), X, CODES),
    "classifier-callback": lambda: (
        mlp_classifier().set_callbacks(ann.EpochCallback(bool)),  # It stops after every epoch.
        X,
        CODES,
    ),
    "classifier-unfitted": lambda: (mlp_classifier(), X, CODES),
    "regressor-sgd": lambda: (mlp_regressor(**SGD, loss="huber"), X.astype("f"), X[:, :2]),
    "regressor-lbfgs": lambda: (mlp_regressor(solver="lbfgs"), X, Y),
    "regressor-warm": lambda: (
        mlp_regressor(**PREPARED, early_stopping=True, warm_start=True),
        FRAME,
        Y,
    ),
    "regressor-partial": lambda: (mlp_regressor(**SGD), X, Y),
    "regressor-generator": lambda: (mlp_regressor(random_state=np.random.RandomState(1)), X, Y),
    "perceptron": lambda: (ann.Perceptron(jit=False, early_stopping=True), FRAME[3:], LABELS[3:]),
    "perceptron-sparsified": lambda: (ann.Perceptron(**PERCEPTRON, penalty="l1"), X, CODES),
    "perceptron-partial": lambda: (ann.Perceptron(**PERCEPTRON), X, CODES > 0),
    "elman": lambda: (ann.RNNClassifier(**TINY, early_stopping=True), SEQUENCES, CODES[:30] > 0),
    "elman-partial": lambda: (
        ann.RNNRegressor(**TINY | {"hidden_layer_sizes": (3, 2)}, dropout=0.1),
        SEQUENCES,
        Y[:30],
    ),
    "elman-per-step": lambda: (
        ann.RNNClassifier(**TINY),
        SEQUENCES,
        [steps.argmax(axis=1) for steps in SEQUENCES],
    ),
    "jordan-per-step": lambda: (
        ann.RNNRegressor(**TINY, feedback="output", standardize=True),
        SEQUENCES,
        SEQUENCES,
    ),
    "tabular-classifier": lambda: (ann.TabularClassifier(**SMALL, n_ensemble=2), TABLE, LABELS),
    "tabular-regressor": lambda: (ann.TabularRegressor(**SMALL), TABLE[:40], Y[:40]),
    "network": lambda: (ann.Network([3, 2, 3], **SEEDED), X, np.eye(3)[CODES]),
    "pipeline": lambda: (make_pipeline(StandardScaler(), mlp_classifier()), X, LABELS),
}
# Each function also returns the other arguments of `fit`. The fit crashes in its third epoch, or
# in that of the second network.
CHECKPOINTS = {
    "early-stopping": lambda: (mlp_classifier(**PREPARED, early_stopping=True), FRAME, LABELS, {}),
    "validation-set": lambda: (
        mlp_regressor(**SGD, early_stopping=True),
        X[:90],
        Y[:90],
        {"X_val": X[90:], "y_val": Y[90:]},
    ),
    "recurrent": lambda: (ann.RNNRegressor(**TINY), SEQUENCES, SEQUENCES, {}),
    "ensemble": lambda: (mlp_regressor(n_ensemble=3), X, Y, {}),
}


def outputs(model, X):
    """Return the model's most detailed predictions for the first rows, as one flat array."""
    names = ("predict_proba", "decision_function", "predict", "forward")
    method = next(getattr(model, name) for name in names if hasattr(model, name))
    return np.concatenate([np.ravel(row) for row in method(X)[:12]])


def weights(model):
    """Return all of the model's weights and its loss curve, as one flat array."""
    if isinstance(model, Pipeline):
        return weights(model[-1])
    if members := getattr(model, "estimators_", None):
        return np.concatenate([weights(member) for member in members])
    return np.concatenate([np.ravel(part) for name in WEIGHTS for part in getattr(model, name, ())])


def fit(model, X, y):
    if isinstance(model, ann.Network):
        return model.fit(X, y, solver="gd", max_iter=4)
    return model.fit(X, y)


def train_on(name, model, X, y):
    """Train the model further, by `partial_fit` or by a warm start."""
    if "sparsified" in name:
        model.densify()
    if "partial" in name:
        return model.partial_fit(X, y).partial_fit(X, y)
    if not isinstance(model, ann.Network):
        (model[-1] if isinstance(model, Pipeline) else model).set_params(warm_start=True)
    return fit(model, X, y)


def write_pickle(folder, name, expected):
    model, X, y = PICKLES[name]()
    if "partial" in name:
        classes = {"classes": np.unique(y)} if is_classifier(model) else {}
        model.partial_fit(X, y, **classes).partial_fit(X, y)
    elif "unfitted" not in name:
        fit(model, X, y)
    if "sparsified" in name:
        model.sparsify()
    if "unfitted" not in name:
        expected[f"{name}.outputs"] = outputs(model, X)  # This also fills any caches.
    if name == "pipeline":
        joblib.dump(model, folder / f"{name}.joblib")
    else:
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(model))
    if "tabular" not in name:
        expected[f"{name}.weights"] = weights(train_on(name, model, X, y))


def write_checkpoint(folder, name, expected):
    model, X, y, options = CHECKPOINTS[name]()
    epochs = itertools.count(-6 if name == "ensemble" else -2)
    model.set_callbacks(ann.EpochCallback(lambda _: 1 / next(epochs) > 0))
    with suppress(ZeroDivisionError):
        model.fit(X, y, checkpoint=folder / f"{name}.checkpoint", checkpoint_seconds=0, **options)
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(folder, scratch, dirs_exist_ok=True)
        path = Path(scratch, f"{name}.checkpoint")
        model = CHECKPOINTS[name]()[0].fit(X, y, checkpoint=path, **options)
    expected[f"{name}.resumed"] = weights(model)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    (folder := Path(__file__).with_name(sys.argv[1])).mkdir()
    expected = {}
    for name in PICKLES:
        write_pickle(folder, name, expected)
    for name in CHECKPOINTS:
        write_checkpoint(folder, name, expected)
    np.savez_compressed(folder / "expected.npz", **expected)
