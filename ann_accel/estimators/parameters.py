"""The multilayer estimators' parameters: what they accept, and what they mean to `training`."""

import warnings
from numbers import Integral, Real
from textwrap import indent
from typing import Any

import numpy as np
from sklearn.utils._param_validation import Interval, Options, StrOptions

from ann_accel.backends import PRECISIONS
from ann_accel.core.activations import ACTIVATIONS
from ann_accel.training.epochs import Settings
from ann_accel.training.rules import Adam, Descent, Rule

AUTO_BATCH_SIZE = 200

_COUNT = Interval(Integral, 1, None, closed="left")
_POSITIVE = Interval(Real, 0, None, closed="neither")
_NOT_NEGATIVE = Interval(Real, 0, None, closed="left")
_FRACTION = Interval(Real, 0, 1, closed="left")

CONSTRAINTS: dict[str, list[Any]] = {
    "hidden_layer_sizes": ["array-like", _COUNT],
    "activation": [StrOptions({name for name, entry in ACTIVATIONS.items() if entry.slope})],
    "solver": [StrOptions({"adam", "sgd", "lbfgs"})],
    "batch_size": [StrOptions({"auto"}), _COUNT],
    "learning_rate": [StrOptions({"constant", "invscaling", "adaptive"})],
    "momentum": [Interval(Real, 0, 1, closed="both")],
    "n_iter_no_change": [_COUNT, Options(Real, {np.inf})],
    "random_state": ["random_state"],
    "verbose": ["verbose"],
    "backend": [str],
    "precision": [StrOptions(set(PRECISIONS)), None],
    "jit": ["boolean", StrOptions({"auto"})],
    "n_threads": [_COUNT, None],
    **{name: [_COUNT] for name in ("max_iter", "max_fun")},
    **{name: [_POSITIVE] for name in ("learning_rate_init", "epsilon")},
    **{name: [_NOT_NEGATIVE] for name in ("alpha", "power_t", "tol")},
    **{name: [_FRACTION] for name in ("validation_fraction", "beta_1", "beta_2")},
    **{n: ["boolean"] for n in ("shuffle", "warm_start", "nesterovs_momentum", "early_stopping")},
}

_SHARED_DOC = """\
hidden_layer_sizes : sequence of int, default=(100,)
    The units in each hidden layer. It may be empty.
activation : {"relu", "tanh", "logistic", "identity"}, default="relu"
    The hidden layers' activation.
solver : {"adam", "sgd", "lbfgs"}, default="adam"
    L-BFGS takes all rows at once; the others take batches.
alpha : float, default=0.0001
    The strength of the L2 term, which skips biases and is divided by the batch's weight.
batch_size : int or "auto", default="auto"
    The rows in a batch. "auto" is 200, or all rows if there are fewer.
learning_rate : {"constant", "invscaling", "adaptive"}, default="constant"
    SGD's schedule. "invscaling" divides the rate by `(samples seen + 1) ** power_t`.
    "adaptive" divides it by five wherever training would otherwise stop.
learning_rate_init : float, default=0.001
    The rate of SGD or Adam.
power_t : float, default=0.5
    The exponent of "invscaling".
max_iter : int, default=200
    The most epochs, or L-BFGS iterations, in one call to `fit`.
shuffle : bool, default=True
    Whether each epoch takes the rows in a new order.
random_state : int, RandomState or None, default=None
    Seeds the first weights, the validation split and the shuffles.
tol : float, default=0.0001
    The least gain that counts as progress. For L-BFGS, the gradient at which it stops.
verbose : bool, default=False
    Whether to print each epoch's loss.
warm_start : bool, default=False
    Whether `fit` carries on from the last call's weights, optimiser and row order.
momentum : float, default=0.9
    SGD's momentum.
nesterovs_momentum : bool, default=True
    Whether SGD's momentum is Nesterov's.
early_stopping : bool, default=False
    Whether to hold rows out, stop on their score, and keep the best epoch's weights.
validation_fraction : float, default=0.1
    The share of rows that `early_stopping` holds out.
beta_1 : float, default=0.9
    The decay of Adam's mean gradient.
beta_2 : float, default=0.999
    The decay of Adam's mean squared gradient.
epsilon : float, default=1e-8
    Keeps Adam's denominator away from zero.
n_iter_no_change : int, default=10
    Training stops after more than this many epochs in a row without progress.
max_fun : int, default=15000
    The most evaluations of the cost that L-BFGS may make.
backend : {"cpu", "cuda", "cuda:<number>", "auto"}, default="cpu"
    Where to compute. "auto" is CUDA where it is usable; "cuda" never falls back.
precision : {"float64", "float32", "tf32", "bfloat16"} or None, default=None
    None means float32 for float32 input, and float64 for any other. The last two are float32,
    except that compiled CUDA code rounds the operands of large products to that format.
jit : bool or "auto", default="auto"
    Whether to compile. "auto" does on a CPU, when the job is large enough to gain.
n_threads : int or None, default=None
    The most CPU threads to use. None means every core that the process may use.

Attributes
----------
coefs_, intercepts_ : list of ndarray
    Each layer's weights, of shape (fan_in, fan_out), and biases. They may be edited.
loss_ : float
    The last epoch's loss, or the final cost under L-BFGS.
loss_curve_ : list of float
    Each epoch's loss.
best_loss_ : float or None
    The lowest loss since `fit` was last called, or None with `early_stopping`.
validation_scores_, best_validation_score_ : list of float and float, or None
    Each epoch's `score` on the held-out rows, and the highest of the last call.
n_iter_, t_ : int
    The epochs of the last call, and the samples seen in all calls.
n_features_in_, feature_names_in_, n_layers_, n_outputs_, out_activation_
    The network's shape, as in scikit-learn."""


def documented(cls: Any) -> Any:
    """Fill `{shared}` in a class's docstring with the common parameters and attributes."""
    margin = "" if "\n{shared}" in (cls.__doc__ or "") else "    "  # Python 3.13 dedents.
    cls.__doc__ = (cls.__doc__ or "").replace("{shared}", indent(_SHARED_DOC, margin).lstrip())
    return cls


def hidden_sizes(sizes: Any) -> list[int]:
    listed = list(sizes) if np.iterable(sizes) else [sizes]
    if not all(isinstance(size, Integral) and int(size) > 0 for size in listed):
        raise ValueError(f"hidden_layer_sizes must be > 0 and whole numbers, got {sizes!r}.")
    return [int(size) for size in listed]


def epoch_settings(mlp: Any, n_rows: int, max_epochs: int) -> Settings:
    rule: Rule
    rate = float(mlp.learning_rate_init)
    if mlp.solver == "adam":
        rule = Adam(rate, float(mlp.beta_1), float(mlp.beta_2), float(mlp.epsilon))
    else:
        momentum, power = float(mlp.momentum), float(mlp.power_t)
        rule = Descent(rate, momentum, mlp.nesterovs_momentum, mlp.learning_rate, power)
    if mlp.batch_size != "auto" and mlp.batch_size > n_rows:
        message = f"`batch_size` is larger than the {n_rows} rows. It is going to be clipped."
        warnings.warn(message, stacklevel=5)
    size = int(min(AUTO_BATCH_SIZE if mlp.batch_size == "auto" else mlp.batch_size, n_rows))
    tol, patience = float(mlp.tol), float(mlp.n_iter_no_change)
    return Settings(rule, size, int(max_epochs), mlp.shuffle, tol, patience, mlp.verbose)
