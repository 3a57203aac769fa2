"""What to warn of when a fit has ended without an error."""

import numpy as np

from ann_accel.backends import select
from ann_accel.core.steps import Predict
from ann_accel.data.resident import is_cupy
from ann_accel.datasets.dataset import Dataset
from ann_accel.datasets.encoders import ClassEncoder
from ann_accel.training.executor import run_forward
from ann_accel.training.problem import Problem
from ann_accel.training.state import TrainState

SAMPLED_ROWS = 256  # nearly always enough to see that a model predicts more than one class
GLANCED_ROWS = 16  # usually enough, and then a GPU needs no program for this


def convergence_warning(problem: Problem, dataset: Dataset, state: TrainState) -> str | None:
    history, config, encoder = state.history, problem.config, dataset.encoder
    if history.was_stopped or (config.is_partial and not history.was_cut_short):
        return None  # A partial fit is meant to run for only one epoch.
    has_all_rows = dataset.is_in_memory and problem.context.group.size == 1
    if history.warning or config.is_partial or not (config.checks_for_plateau and has_all_rows):
        return history.warning
    if isinstance(encoder, ClassEncoder) and _predicts_one_class(problem, encoder, state):
        return (
            "Training stopped on a plateau: the model predicts one class for every training row. "
            "Scale the inputs, raise learning_rate_init or n_iter_no_change, or lower tol."
        )
    return None


def _predicts_one_class(problem: Problem, encoder: ClassEncoder, state: TrainState) -> bool:
    if encoder.is_multilabel or len(encoder.classes) < 2:
        return False
    network, backend = problem.network, problem.context.backend
    inputs, parameters = problem.examples._replace(y=None, weight=None), state.parameters.values()
    function = Predict(network, encoder.decision(problem.config.loss.output))
    tries = [(backend, SAMPLED_ROWS), (backend, None)]
    if backend.is_gpu and not is_cupy(inputs.X):
        tries.insert(0, (select("cpu", jit=False), GLANCED_ROWS))
    for where, count in tries:
        rows = np.arange(0, inputs.n_rows, max(1, inputs.n_rows // count)) if count else None
        decisions = run_forward(where, function, network, [*parameters], inputs, rows)
        if decisions.min() < decisions.max():
            return False
    return True
