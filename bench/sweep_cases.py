"""The sweep's cases: shapes drawn from a seed, each with its data and its contenders."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import peers
import recurrent_peers
import scipy.sparse
import sequence_data
import sklearn.linear_model
from catboost import CatBoostClassifier, CatBoostRegressor
from workloads import Workload

import ann_accel

THEIR_ACTIVATIONS = ["identity", "logistic", "tanh", "relu"]
ACTIVATIONS = [*THEIR_ACTIVATIONS, "leaky_relu", "elu", "silu", "gelu"]
FORMS = ["dense", "dense", "sparse", "frame"]
FIT_SECONDS = 0.3, 3.0  # Fits are sized so that scikit-learn would take about this long.
MOST_NUMBERS = 16_000_000  # in the data that is trained on
MILLION = 1_000_000


class Case(NamedTuple):
    kind: str
    name: str
    X: object
    y: object
    models: dict  # for each contender, what makes an unfitted model
    bulk_rows: int  # a million, unless that would take many gigabytes or seconds
    work: Workload = None


def spread(random, low, high):
    """Draw a whole number with an even logarithm."""
    return round(math.exp(random.uniform(math.log(low), math.log(high))))


def pick(random, options):
    return options[random.integers(len(options))]


def in_form(random, X, form):
    if form == "frame":
        return pd.DataFrame(X, columns=[f"x{i}" for i in range(X.shape[1])])
    if form == "sparse":
        entries = max(1.0, min(spread(random, 3, 100), X.shape[1] / 4))
        return scipy.sparse.csr_array(X * (random.random(X.shape, "f") < entries / X.shape[1]))
    return X


def bulk_rows(layers):
    multiply_adds = int(np.dot(layers[:-1], layers[1:]))
    return min(MILLION, 64 * MILLION // max(layers), 15_000 * MILLION // multiply_adds)


def with_every_class(y, classes):
    y[:classes] = np.arange(classes)
    return y


def random_workload(random, device):
    regression = random.random() < 0.3
    outputs = pick(random, [1, 1, 3]) if regression else spread(random, 2, 1000)
    hidden = [spread(random, 3, 600) for _ in range(random.integers(9))]
    layers = (spread(random, 1, 10_000), *hidden, outputs)
    batch, solver = spread(random, 1, 8192), pick(random, ["adam", "adam", "sgd", "lbfgs"])
    activation = pick(random, ACTIVATIONS if random.random() < 0.4 else THEIR_ACTIVATIONS)
    precision, epochs = pick(random, ["float32", "float64"]), spread(random, 3, 30)

    weights, seconds = (
        np.dot(layers[:-1], layers[1:]),
        math.exp(random.uniform(*np.log(FIT_SECONDS))),
    )
    per_row, per_step = weights * 6e-11 + sum(layers) * 3e-9, len(layers) * 3e-5 + weights * 5e-9
    if solver == "lbfgs":
        batch, epochs = 1, 20
        total = seconds / per_row / 2
    else:
        batch = min(batch, MOST_NUMBERS // max(layers) // 2)
        total = seconds / (per_row + per_step / batch)
    rows = max(min(total / epochs, MOST_NUMBERS / max(layers)), 2 * outputs, 100)
    rows = max(math.ceil(rows / batch), 2) * batch
    epochs = epochs if solver == "lbfgs" else math.ceil(total / rows)
    return Workload(layers, batch, rows, epochs, precision, device, activation, solver, regression)


def multilayer(random, device):
    work, form = random_workload(random, device), pick(random, FORMS)
    X, y = work.data()
    y = y if work.regression else with_every_class(y, work.layers[-1])
    names = ["ann_accel", "jax"]
    if work.solver != "lbfgs":
        names += ["torch", "torch.graph"] if device == "cuda" else ["torch"]
    if work.activation in THEIR_ACTIVATIONS:
        names.append("scikit-learn")
    models = {name: partial(peers.model_for, name, work) for name in names}
    name = f"{work} {work.activation} {work.solver} {form}, {work.rows} x {work.epochs}"
    kind = "MLPRegressor" if work.regression else "MLPClassifier"
    return Case(kind, name, in_form(random, X, form), y, models, bulk_rows(work.layers), work)


def perceptron(random, device):
    layers, form = (spread(random, 1, 10_000), spread(random, 2, 100)), pick(random, FORMS)
    precision = pick(random, ["float32", "float64"])
    rows = spread(random, 200, max(201, min(200_000, 4 * MOST_NUMBERS // math.prod(layers))))
    X, y = Workload(layers, 1, min(rows, MOST_NUMBERS // layers[0]), 1, precision).data()
    settings = {"max_iter": 10, "tol": None, "penalty": pick(random, [None, None, "l2", "l1"])}
    models = {
        "ann_accel": partial(ann_accel.Perceptron, backend=device, **settings),
        "scikit-learn": partial(sklearn.linear_model.Perceptron, **settings),
    }
    name = f"{layers[0]}-{layers[1]} {precision} {settings['penalty']} {form}, {len(y)} x 10"
    y = with_every_class(y, layers[1])
    return Case("Perceptron", name, in_form(random, X, form), y, models, bulk_rows(layers))


def recurrent(random, device):
    features, units, longest = (spread(random, *ends) for ends in ((1, 200), (3, 300), (2, 100)))
    batch, n = spread(random, 4, 512), spread(random, 1000, 4000)
    X, y = sequence_data.synthetic(n, int(random.integers(1, longest + 1)), longest, features)
    seconds = n * longest * (units * (units + features) * 1e-10 + 3e-5 / batch)
    settings = units, batch, math.ceil(1 / seconds)
    models = {name: partial(make, *settings) for name, make in recurrent_peers.MODELS.items()}
    models["ann_accel"] = partial(models["ann_accel"], backend=device)
    if device == "cuda":  # This peer is written for a CPU.
        del models["torch"]
    name = f"up to {longest} steps of {features}, {units}/{batch}, {n} x {settings[2]}"
    return Case("RNNClassifier", name, X, y, models, bulk_rows([features, units, units]) // longest)


def tabular(random, device):
    """CatBoost is another kind of model, so the work is not equal: both are at their defaults."""
    width, rows, regression = (
        spread(random, 3, 60),
        spread(random, 300, 20_000),
        random.random() < 0.5,
    )
    X, y = Workload((width, 1 if regression else 3), 1, rows, 1, regression=regression).data()
    frame = in_form(random, X, "frame").assign(x0=[f"c{code:.0f}" for code in 4 * X[:, 0]])
    ours = ann_accel.TabularRegressor if regression else ann_accel.TabularClassifier
    theirs = CatBoostRegressor if regression else CatBoostClassifier
    models = {
        "ann_accel": partial(ours, backend=device, random_state=0),
        "catboost": partial(theirs, cat_features=["x0"], verbose=False, allow_writing_files=False),
    }
    return Case(ours.__name__, f"{rows} rows of {width}", frame, y, models, 100_000)


KINDS = {
    "multilayer": multilayer,
    "perceptron": perceptron,
    "recurrent": recurrent,
    "tabular": tabular,
}
