"""The calls that the sweep times.

Each takes a case, a contender's name, its fitted model and a scratch folder. It returns what is to
be timed, or None if that contender has no such call.
"""

import copy
import os
from functools import partial

import jax
import joblib
import numpy as np
import onnxruntime
import pandas as pd
import scipy.sparse
from jax_peer import JaxMLP
from workloads import ALPHA, first_weights, plain

import ann_accel

NETWORK_ROWS, CHECKED_ROWS, CHECKED_ENTRIES = 5000, 10, 20


class Onnx:
    """A scikit-learn network under ONNX Runtime, which computes in float32."""

    def __init__(self, model):
        import skl2onnx  # Version 1.20 cannot be imported beside scikit-learn 1.10.

        example, options = np.zeros((1, model.n_features_in_), "f"), None
        if hasattr(model, "classes_"):
            options = {"zipmap": False}
        self.graph = skl2onnx.to_onnx(model, example, options=options).SerializeToString()
        self.session = None

    def __getstate__(self):
        return {"graph": self.graph, "session": None}

    def predict(self, X):
        if not self.session:
            options = onnxruntime.SessionOptions()
            options.log_severity_level = 3
            self.session = onnxruntime.InferenceSession(self.graph, options)
        return self.session.run([self.session.get_outputs()[0].name], {"X": plain(X)})[0]


def rows_of(values, n):
    """Return n rows, going round again if there are fewer."""
    if isinstance(values, list):
        return [values[i % len(values)] for i in range(n)]
    rows = np.arange(n) % values.shape[0]
    return values.iloc[rows].copy() if isinstance(values, pd.DataFrame) else values[rows]


def is_estimator(model):
    return hasattr(model, "get_params")


def inputs(model, X):
    """PyTorch and JAX get sparse data as a dense array, which is made before the clock starts."""
    return plain(X) if scipy.sparse.issparse(X) and not is_estimator(model) else X


def fit(case, who, model, folder):
    return who in case.models and partial(case.models[who]().fit, inputs(model, case.X), case.y)


def stream(case, who, model, folder):
    """scikit-learn reads the mapped file in place, and we are given a tenth of its size."""
    if not (case.work and is_estimator(model) and isinstance(case.X, np.ndarray)):
        return None
    np.save(path := folder / f"{who}.{os.getpid()}.npy", case.X)
    model = case.models[who]()
    if who == "ann_accel":
        model.set_params(max_memory=max(case.X.nbytes // 10, 1 << 20))
    return partial(model.fit, np.load(path, mmap_mode="r"), case.y)


def partial_fit(n, case, who, model, folder):
    if not hasattr(model, "partial_fit") or (case.work and case.work.solver == "lbfgs"):
        return None
    X, y = inputs(model, rows_of(case.X, n)), rows_of(case.y, n)
    return partial(copy.deepcopy(model).partial_fit, X, y)


def predict(n, case, who, model, folder):
    return partial(model.predict, inputs(model, rows_of(case.X, n or case.bulk_rows)))


def score(case, who, model, folder):
    return is_estimator(model) and partial(model.score, case.X, case.y)


def _dump(model, path):
    with path.open("wb") as file:
        joblib.dump(model, file)
        file.flush()
        os.fsync(file.fileno())


def save(case, who, model, folder):
    """The peer is joblib, synced to the disk as our files are."""
    if who == "ann_accel":
        return partial(model.save, folder / who)
    return is_estimator(model) and partial(_dump, model, folder / who)


def load(case, who, model, folder):
    if write := save(case, who, model, folder):
        write()
        return partial(ann_accel.load if who == "ann_accel" else joblib.load, folder / who)
    return None


def _textbook(case, n):
    """Return the case's network in float64: ours, JAX's, their weights, and some rows."""
    work = case.work._replace(precision="float64", solver="adam")
    loss = (
        "squared_error" if work.regression else "one_vs_all" if work.sizes[-1] == 1 else "log_loss"
    )
    network = ann_accel.Network(work.sizes, work.activation, loss, backend=work.device)
    X, y = plain(rows_of(case.X, n)).astype(float), rows_of(case.y, n)
    Y = y if work.regression or work.sizes[-1] == 1 else np.eye(work.sizes[-1])[y]
    return network, JaxMLP(work), first_weights(work), (X, y, Y)


def network_gradient(case, who, model, folder):
    if not (case.work and who in ("ann_accel", "jax")):
        return None
    network, peer, weights, (X, y, Y) = _textbook(case, min(NETWORK_ROWS, case.bulk_rows // 20))
    if who == "ann_accel":
        return partial(network.gradient, X, Y, ALPHA)
    return lambda: jax.block_until_ready(peer.call("gradient", weights, X, y))


def check_gradients(case, who, model, folder):
    """JAX takes the gradient, and as many central differences of its compiled cost."""
    if not (case.work and who in ("ann_accel", "jax")):
        return None
    network, peer, weights, (X, y, Y) = _textbook(case, CHECKED_ROWS)
    if who == "ann_accel":
        return partial(
            ann_accel.check_gradients, network, X, Y, ALPHA, max_parameters=CHECKED_ENTRIES
        )

    def differences():
        peer.call("gradient", weights, X, y)
        for array in weights:
            for index in range(min(array.size, CHECKED_ENTRIES)):
                for shift in (1e-5, -2e-5):
                    array.flat[index] += shift
                    float(peer.call("cost", weights, X, y))

    return differences


CALLS = {
    "fit": fit,
    "stream": stream,
    "partial_fit 1": partial(partial_fit, 1),
    "partial_fit 1000": partial(partial_fit, 1000),
    "predict 1": partial(predict, 1),
    "predict 1000": partial(predict, 1000),
    "predict bulk": partial(predict, None),
    "score": score,
    "save": save,
    "load": load,
    "Network": network_gradient,
    "check_gradients": check_gradients,
}


def fitted_models(case, wanted):
    models = {who: make().fit(case.X, case.y) for who, make in case.models.items() if wanted(who)}
    exportable = case.work and case.work.dtype == np.float32 and not scipy.sparse.issparse(case.X)
    if exportable and "scikit-learn" in models and wanted("onnxruntime"):
        models["onnxruntime"] = Onnx(models["scikit-learn"])
    return models
