"""The rules that end minibatch training before `max_iter`. Each is asked after every epoch.

A rule takes the epoch's result, the state, the config and the callback, and returns True to stop.
What it has to remember between epochs goes into `OptimizerState`, which checkpoints hold.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ann_accel.training.callbacks import Callback
from ann_accel.training.config import TrainConfig
from ann_accel.training.state import HostArrays, TrainState, all_finite
from ann_accel.training.weighting import WeightSpread

# Finite numbers have diverged once (the loss over the very first batch's, the largest weight)
# passes one of these pairs. New data can raise the loss alone, and a log-loss is capped.
DIVERGED = ((1e8, 1e4), (2.0, 1e10))


class EpochResult(NamedTuple):
    """An epoch's outcome. Its losses are also the last entries in the state's history."""

    score: float  # the validation score under early stopping, and otherwise the negated loss
    has_diverged: bool
    parameters: Callable[[], HostArrays]  # fetches the current ones
    first_parameters: HostArrays | None  # those that the call started with, under early stopping


def divergence(
    epoch: EpochResult, state: TrainState, config: TrainConfig, callback: Callback
) -> bool:
    """Raise an error if training has diverged, unless early stopping has weights to go back to."""
    if not epoch.has_diverged:
        return False
    history, message = state.history, diverged_in_epoch(state, config, epoch.parameters())
    if not config.early_stopping:
        raise ValueError(message)
    has_best = bool(history.best_parameters)
    kept = "its best epoch's weights" if has_best else "the weights that it started with"
    history.warning = f"{message} The model keeps {kept}."
    history.best_parameters = history.best_parameters or epoch.first_parameters
    return True


def no_improvement(
    epoch: EpochResult, state: TrainState, config: TrainConfig, callback: Callback
) -> bool:
    """Stop once patience runs out, unless the adaptive schedule can cut the rate instead."""
    own = state.optimizer
    own.stale_epochs = stale_epochs(own.stale_epochs, own.score_to_beat, epoch.score, config.tol)
    own.score_to_beat = max(own.score_to_beat, epoch.score)
    if own.stale_epochs <= config.patience:
        return False
    rate = config.schedule.rate_after_cut(own.rate_cuts)
    ending = "Learning rate too small. Stopping." if own.rate_cuts else "Stopping."
    callback.log(
        f"{'Validation score' if config.early_stopping else 'Training loss'} did not improve more "
        f"than tol={config.tol:f} for {config.patience:.0f} consecutive epochs. "
        + (ending if rate is None else f"Setting learning rate to {rate:f}")
    )
    if rate is not None:
        # The score to beat starts again, or one lucky epoch would bring cut after cut.
        own.rate_cuts, own.stale_epochs, own.score_to_beat = own.rate_cuts + 1, 0, epoch.score
    return rate is None


STOPPING_RULES = [divergence, no_improvement]


def stale_epochs(stale: Any, best: Any, score: Any, tol: float) -> Any:
    """Return the epochs since a score last beat the best before it by `tol`.

    The arguments are numbers, or arrays with an entry for each unit of a perceptron.
    """
    return (stale + 1) * (score < best + tol)


def has_diverged(loss: float, first_loss: float, largest_weight: Callable[[], float]) -> bool:
    limits = [weight for growth, weight in DIVERGED if loss > growth * first_loss]
    return not math.isfinite(loss) or bool(limits and largest_weight() > min(limits))


def diverged_in_epoch(state: TrainState, config: TrainConfig, parameters: HostArrays) -> str:
    losses, advice = state.history.losses, config.advice
    if WeightSpread(*state.optimizer.weight_spread).expected:
        advice += " The sample or class weights are very uneven, which makes some steps large."
    return divergence_message(f"in epoch {len(losses)}", losses[-1], parameters, advice)


def divergence_message(when: str, loss: float, parameters: HostArrays, advice: str) -> str:
    weights = "" if all_finite(parameters) else "Solver produced non-finite parameter weights. "
    return (
        f"Training diverged {when}, with a loss of {loss:.3g}. {weights}The input data may "
        f"contain large values and need to be preprocessed. {advice}"
    )
