"""The networks' parameters: what they accept, and what they mean to `training`."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple

import numpy as np
from sklearn.metrics import get_scorer_names

from ann_accel.backends import PRECISIONS
from ann_accel.core.activations import ACTIVATIONS
from ann_accel.core.losses import Loss
from ann_accel.core.optimizers import NESTEROV, OPTIMIZERS, SGD
from ann_accel.core.schedules import Schedule
from ann_accel.data.resident import all_to_host
from ann_accel.datasets.columns import Data
from ann_accel.datasets.loading import NO_VALIDATION, is_given
from ann_accel.datasets.preprocessor import PreprocessingConfig
from ann_accel.estimators.base import BaseModel
from ann_accel.estimators.sklearn_compat import Interval, NamesFrom, Options, StrOptions
from ann_accel.io.storage import PathLike
from ann_accel.training.config import TrainConfig

_COUNT = Interval(Integral, 1, None, closed="left")
_POSITIVE = Interval(Real, 0, None, closed="neither")
_NOT_NEGATIVE = Interval(Real, 0, None, closed="left")
_FRACTION = Interval(Real, 0, 1, closed="left")

# By whether the data is standardised, and whether the solver has a learning rate.
_AGAINST_DIVERGENCE = {
    (False, False): "Set standardize=True.",
    (False, True): "Set standardize=True. Otherwise, lower learning_rate_init.",
    (True, False): 'Try solver="adam".',
    (True, True): "Lower learning_rate_init.",
}

CONSTRAINTS: dict[str, list[Any]] = {
    "hidden_layer_sizes": ["array-like", _COUNT],
    "activation": [NamesFrom(lambda: (name for name, each in ACTIVATIONS.items() if each.slope))],
    "solver": [NamesFrom(lambda: [*OPTIMIZERS, "lbfgs"])],
    "batch_size": [StrOptions({"auto"}), _COUNT],
    "learning_rate": [StrOptions({"constant", "invscaling", "adaptive", "cosine"})],
    "momentum": [Interval(Real, 0, 1, closed="both")],
    "n_iter_no_change": [_COUNT, Options(Real, {np.inf})],
    "scoring": [StrOptions({"loss", *get_scorer_names()}), callable, None],
    "missing": [StrOptions({"error", "drop", "mean", "median"})],
    "max_time": [_POSITIVE, Options(Real, {np.inf}), None],
    "standardize": ["boolean"],
    "random_state": ["random_state"],
    "verbose": ["verbose"],
    "backend": [str],
    "precision": [StrOptions(set(PRECISIONS)), None],
    "jit": ["boolean", StrOptions({"auto"})],
    "n_threads": [_COUNT, None],
    "max_memory": [Interval(Real, 1 << 14, None, closed="left"), None],
    **{name: [_COUNT] for name in ("max_iter", "max_fun", "n_ensemble")},
    **{name: [_POSITIVE] for name in ("learning_rate_init", "epsilon")},
    **{name: [_NOT_NEGATIVE] for name in ("alpha", "power_t", "tol", "weight_decay")},
    **{name: [_FRACTION] for name in ("validation_fraction", "beta_1", "beta_2", "dropout")},
    **{n: ["boolean"] for n in ("shuffle", "warm_start", "nesterovs_momentum", "early_stopping")},
}


class FitArguments(NamedTuple):
    """The arguments of `fit` or `partial_fit`."""

    data: Data
    validation: Data = NO_VALIDATION
    is_partial: bool = False
    classes: Any = None
    checkpoint: PathLike | None = None
    checkpoint_seconds: float = 60.0
    comm: Any = None


@dataclass(kw_only=True, eq=False, repr=False)
class NetworkParameters(BaseModel):
    """The keyword parameters of every multilayer and recurrent estimator.

    Parameters
    ----------
    hidden_layer_sizes : sequence of int, default=(100,)
        The units in each hidden layer.
    activation : str, default="relu", or "tanh" in a recurrent network
        The hidden layers' activation: "relu", "tanh", "logistic", "identity", "leaky_relu", "elu",
        "silu" or "gelu".
    solver : {"adam", "sgd", "lbfgs"}, default="adam"
        L-BFGS takes all rows at once; the others take batches.
    alpha : float, default=0.0001
        The strength of the L2 term, which skips biases and is divided by the batch's weight.
    batch_size : int or "auto", default="auto"
        The rows in a batch. "auto" is 200 rows or 32 sequences, or all if there are fewer.
    learning_rate : {"constant", "invscaling", "adaptive", "cosine"}, default="constant"
        "cosine" lowers the rate of Adam or SGD to zero over `max_iter` epochs. The others are for
        SGD. "invscaling" divides the rate by `(samples seen + 1) ** power_t`.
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
        Whether to show a progress bar on a terminal, or print each epoch's loss elsewhere.
    warm_start : bool, default=False
        Whether `fit` carries on from the last call's weights, optimiser and row order.
        L-BFGS carries on from the weights alone, so short calls achieve less than one long one.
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
    n_ensemble : int, default=1
        How many networks to train, each from its own seed. Their predictions are averaged.
    scoring : "loss", str, callable or None, default=None
        What `early_stopping` judges by: the validation loss, or any scikit-learn scorer. None is
        the model's own `score`, or the loss if that is absolute, Huber or quantile.
    dropout : float, default=0.0
        The share of hidden units that each row loses in training.
    weight_decay : float, default=0.0
        Each update first multiplies the weights by `1 - rate * weight_decay`, as AdamW does.
    max_time : float or None, default=None
        The seconds after which a call stops training.
    missing : {"error", "drop", "mean", "median"}, default="error"
        What to do about missing values in X. "drop" trains on the complete rows, and fills with
        their medians in prediction.
    standardize : bool, default=False
        Whether to give each input, and each regression target, a mean of 0 and a variance of 1.
    backend : {"cpu", "cuda", "cuda:<number>", "auto"}, default="cpu"
        Where to compute. "auto" is CUDA where it is usable and the job is long enough to gain.
        "cuda" never falls back to the CPU.
    precision : {"float64", "float32", "tf32", "bfloat16"} or None, default=None
        None means float32 for float32 input, and float64 for any other. The last two are float32,
        except that compiled code rounds the operands of large products to that format: to either
        on a GPU, and to bfloat16 on a CPU with AVX-512 BF16.
    jit : bool or "auto", default="auto"
        Whether to compile. "auto" does where the job gains, which on CUDA is nearly always.
    n_threads : int or None, default=None
        The most CPU threads to use. None means every core that the process may use.
    max_memory : int or None, default=None
        The bytes of data on disk that a call may hold at once. None means 512 MiB, or a quarter
        of the memory that the process may use if that is less. It also bounds the row-major copy
        that training makes of a column-major X: a larger X is read where it lies.

    Attributes
    ----------
    coefs_, intercepts_ : list of ndarray
        Each layer's weights, of shape (fan_in, fan_out), and biases. They may be edited.
    estimators_ : list
        With `n_ensemble`: the networks. The weights, curves and statistics are then theirs.
    loss_ : float
        The last epoch's loss, or the final cost under L-BFGS.
    loss_curve_ : list of float
        Each epoch's loss.
    best_loss_ : float or None
        The lowest loss since `fit` was last called, or None with `early_stopping`.
    validation_scores_, best_validation_score_ : list of float and float, or None
        Each epoch's score on the validation rows, and the highest of the last call.
    validation_loss_curve_ : list of float
        With validation rows: each epoch's loss on them, without dropout or the L2 term.
    fill_values_, input_mean_, input_scale_ : ndarray
        With `missing` or `standardize`: what they do to each feature.
    excluded_columns_ : list of str
        The columns of X that the first fit read as y or `sample_weight`, if it named any.
    n_dropped_ : int
        With missing="drop": the incomplete rows that the last call left out.
    n_iter_, t_ : int
        The epochs of the last call, and the samples seen in all calls.
    n_features_in_, feature_names_in_, n_layers_, n_outputs_, out_activation_
        The network's shape, as in scikit-learn.
    """

    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 0.0001
    verbose: bool = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: int = 10
    max_fun: int = 15000
    n_ensemble: int = 1
    scoring: Any = None
    dropout: float = 0.0
    weight_decay: float = 0.0
    max_time: float | None = None
    missing: str = "error"
    standardize: bool = False
    backend: str = "cpu"
    precision: str | None = None
    jit: bool | str = "auto"
    n_threads: int | None = None
    max_memory: float | None = None

    _auto_batch_size: ClassVar = 200

    def _hidden_sizes(self) -> list[int]:
        return hidden_sizes(self.hidden_layer_sizes)

    def _batch_size(self) -> int:
        return self._auto_batch_size if isinstance(self.batch_size, str) else int(self.batch_size)

    def _check_call(self, call: FitArguments) -> None:
        """Refuse bad parameters, and those that do not go with each other or with the call."""
        self._validate_params()
        self._hidden_sizes()
        if not (isinstance(seconds := call.checkpoint_seconds, Real) and float(seconds) >= 0):
            raise ValueError(f"checkpoint_seconds must be a number, not negative: {seconds!r}.")
        if call.is_partial and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        if self.solver == "lbfgs":
            used = {"dropout": self.dropout, "weight_decay": self.weight_decay}
            used |= {"X_val": is_given(call.validation), "checkpoint": call.checkpoint is not None}
            if name := next(filter(used.get, used), None):
                raise ValueError(f'{name} needs solver="adam" or "sgd": L-BFGS has no epochs.')
        if self.weight_decay * self.learning_rate_init >= 1:
            raise ValueError(
                "weight_decay * learning_rate_init must be below 1, or every update would wipe out "
                "the weights."
            )

    def _make_config(self, loss: Loss, is_partial: bool) -> TrainConfig:
        optimizer, kind = OPTIMIZERS.get(self.solver), self.learning_rate
        if optimizer is SGD and self.nesterovs_momentum:
            optimizer = NESTEROV
        if optimizer and optimizer.is_adaptive and kind != "cosine":
            kind = "constant"
        defaults = optimizer.hyperparameters if optimizer else ()
        rate, max_iter = float(self.learning_rate_init), int(self.max_iter)
        clip_norm = getattr(self, "clip_norm", None)
        return TrainConfig(
            loss=loss,
            loss_setting=float(getattr(self, *loss.setting)) if loss.setting else 0.0,
            caps_loss=True,
            alpha=float(self.alpha),
            dropout=float(self.dropout),
            dtype=np.dtype(PRECISIONS[self.precision]) if self.precision else None,
            preprocessing=PreprocessingConfig(
                self.missing, self.standardize, getattr(self, "class_weight", None)
            ),
            optimizer=optimizer,
            hyperparameters=tuple([float(getattr(self, *each)) for each in defaults]),
            schedule=Schedule(rate, kind, float(self.power_t), max_iter),
            batch_size=self._batch_size(),
            shuffle=self.shuffle,
            weight_decay=float(self.weight_decay),
            clip_norm=clip_norm and float(clip_norm),
            max_iter=1 if is_partial else max_iter,
            max_fun=int(self.max_fun),
            tol=float(self.tol),
            patience=float(self.n_iter_no_change),
            early_stopping=self.early_stopping,
            validation_fraction=float(self.validation_fraction),
            scoring="loss" if self.scoring == "loss" else None,
            is_partial=is_partial,
            checks_for_plateau=True,
            advice=_AGAINST_DIVERGENCE[bool(self.standardize), bool(optimizer)],
        )


def hidden_sizes(sizes: Any) -> list[int]:
    if type(sizes) is tuple and set(map(type, sizes)) == {int} and min(sizes) > 0:
        return list(sizes)  # The general way would slow a one-row call.
    sizes = all_to_host(sizes)
    listed = list(sizes) if np.iterable(sizes) else [sizes]
    if not all(isinstance(size, Integral) and int(size) > 0 for size in listed):
        raise ValueError(f"hidden_layer_sizes must be > 0 and whole numbers, got {sizes!r}.")
    return [int(size) for size in listed]
