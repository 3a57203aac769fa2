"""The settings of one call to the trainer."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.core.losses import LOSSES, Loss
from ann_accel.core.optimizers import ADAM, Optimizer
from ann_accel.core.schedules import Schedule
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.preprocessor import PreprocessingConfig
from ann_accel.training.state import Parameters

# Given the validation rows on the host, returns the function that scores parameters on them.
Scorer = Callable[[Examples], Callable[[Parameters], float]]


class TrainConfig(NamedTuple):
    """A field that shares its name with one of the estimators' parameters means the same."""

    loss: Loss = LOSSES["squared_error"]
    loss_setting: float = 0.0  # such as the quantile
    caps_loss: bool = False  # whether a reported log-loss is capped, as scikit-learn's is
    alpha: float = 0.0
    dropout: float = 0.0  # the rate of the network's dropout layers
    dtype: np.dtype[Any] | None = None  # None: that of the weights, or of X for new weights
    preprocessing: PreprocessingConfig = PreprocessingConfig()
    output_bias: NDArray[Any] | None = None  # if given, a new network starts by predicting this

    optimizer: Optimizer | None = ADAM  # None: L-BFGS
    hyperparameters: tuple[float, ...] = ()  # the optimiser's; empty for its defaults
    schedule: Schedule = Schedule(0.001)
    batch_size: int = 200
    shuffle: bool = False
    weight_decay: float = 0.0
    clip_norm: float | None = None

    max_iter: int = 200
    max_fun: int = 15_000
    tol: float = 0.0
    patience: float = math.inf  # the epochs in a row without progress that training survives
    early_stopping: bool = False
    validation_fraction: float | None = None
    scoring: Scorer | str | None = None  # or "loss", or None for the encoder's own score

    is_partial: bool = False  # whether this is one of a series of calls, as to `partial_fit`
    is_resumable: bool = True  # whether the state keeps the moments and the row order
    checks_for_plateau: bool = False  # whether to warn of a classifier that predicts one class
    advice: str = "Scale the data."  # against divergence, in the words of the caller's interface
