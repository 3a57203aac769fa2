"""The same training run in each library, with an L2 term and a shuffle every epoch.

`MODELS` makes a model for a workload. Each has `fit`, which takes host arrays and starts from new
weights, and then `loss_`, the last epoch's mean. PyTorch and JAX are imported only when used.
"""

import warnings
from functools import partial
from importlib import import_module

import sklearn.neural_network
from sklearn.exceptions import ConvergenceWarning

import ann_accel


def estimator(library, work, **extras):
    kind = library.MLPRegressor if work.regression else library.MLPClassifier
    return kind(
        hidden_layer_sizes=work.layers[1:-1],
        activation=work.activation,
        solver=work.solver,
        batch_size=work.batch,
        max_iter=work.epochs,
        n_iter_no_change=work.epochs,
        random_state=0,
        **extras,
    )


def ours(work, **extras):
    """On a GPU, jit="auto" would run eagerly."""
    settings = {"backend": work.device, "jit": "auto" if work.device == "cpu" else True}
    if work.precision not in ("float32", "float64"):
        settings["precision"] = work.precision
    return estimator(ann_accel, work, **settings | extras)


def _in_torch(mode, work):
    return import_module("torch_peer").TorchMLP(work, mode)


MODELS = {
    "ann_accel": ours,
    "ann_accel.cpu": lambda work: ours(work._replace(device="cpu")),
    "scikit-learn": partial(estimator, sklearn.neural_network),
    "torch": partial(_in_torch, "eager"),
    "torch.compile": partial(_in_torch, "compile"),
    "torch.graph": partial(_in_torch, "graph"),
    "jax": lambda work: import_module("jax_peer").JaxMLP(work),
}
PEERS = {
    "cpu": ["scikit-learn", "torch", "torch.compile", "jax"],
    "cuda": ["torch", "torch.compile", "torch.graph", "jax"],
}


def model_for(name, work, **extras):
    return MODELS[name](work, **extras)


def final_loss(name, work, X, y, **extras):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return model_for(name, work, **extras).fit(X, y).loss_


fit_ours = partial(final_loss, "ann_accel")
