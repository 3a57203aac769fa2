"""`train`: the one way to fit a network, from its first weights to its last warning."""

from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ann_accel.backends import Backend
from ann_accel.core.architecture import Architecture
from ann_accel.data.matrices import float_dtype
from ann_accel.data.targets import check_weights
from ann_accel.datasets.dataset import Dataset
from ann_accel.datasets.preprocessor import PreprocessorFit
from ann_accel.datasets.sampler import Sampler, SamplerState
from ann_accel.datasets.training_rows import TrainingRows
from ann_accel.training import lbfgs
from ann_accel.training.config import TrainConfig
from ann_accel.training.context import Context
from ann_accel.training.convergence import convergence_warning
from ann_accel.training.cost_model import TRAINING, Workload
from ann_accel.training.executor import choose_device
from ann_accel.training.predictor import FittedNetwork
from ann_accel.training.problem import Problem
from ann_accel.training.state import Parameters, TrainState, initial_parameters
from ann_accel.training.trainer import Trainer
from ann_accel.training.usage import Fitting, earlier_training_rows
from ann_accel.training.validation import ValidationSet

# A typical fit lasts so many times its patience, with early stopping and without.
STOPS_EARLY_AFTER, STOPS_AFTER = 3, 10


def train(
    network: Architecture,
    dataset: Dataset,
    config: TrainConfig,
    state: TrainState,
    context: Context,
) -> TrainState:
    """Train a network from a state, which is modified and returned.

    After KeyboardInterrupt, the state is fit to keep if its history `has_updated`.
    """
    if context.backend.may_move:
        context, dataset = place(network, dataset, config, state, context)
    group, is_new = context.group, not state.parameters
    dtype = _prepare_state(network, dataset, config, state, context)
    if context.checkpoint:
        context.checkpoint.resume(state, dataset, is_new)
    sampler = None
    if config.optimizer:
        holds_out = config.early_stopping and not dataset.validation
        sampler = dataset.sampler(config.validation_fraction if holds_out else None, state.random)
    state.n_rows = sum(group.all_gather((sampler or dataset).n_rows))

    try:
        with context.backend.library.scope(), Fitting():  # All of it shares one upload of X.
            rows = TrainingRows(dataset, sampler, group, state.n_rows)
            problem = _make_problem(network, rows, config, state, context, dtype)
            context.callback.on_train_begin(state, config.max_iter)
            if sampler:
                validation = _validation_set(problem, dataset, sampler, state)
                Trainer(problem, sampler, state, validation).run()
            else:
                lbfgs.minimize(problem, state)
            # Ranks on unlike processors round differently.
            state.parameters = group.broadcast(state.parameters)
            if text := convergence_warning(problem, dataset, state):
                state.warnings.append(ConvergenceWarning(text))
    finally:
        if not config.is_partial:  # The sample weights of a whole fit have a scale of their own.
            state.optimizer.weight_spread = ()
    if not config.is_resumable and isinstance(state.random, SamplerState):
        state.optimizer.moments, state.random = {}, state.random._replace(rows=None)
    return state


def place(
    network: Architecture,
    dataset: Dataset,
    config: TrainConfig,
    state: TrainState,
    context: Context,
) -> tuple[Context, Dataset]:
    """Settle backend="auto" for the likely length of a fit, or of `context.copies` such fits."""
    patiences = STOPS_EARLY_AFTER if config.early_stopping else STOPS_AFTER
    passes = int(min(config.max_iter, patiences * config.patience)) * context.copies
    step_rows = min(config.batch_size, dataset.n_rows) if config.optimizer else dataset.n_rows
    work = Workload(
        TRAINING, network, dataset.examples, training_dtype(dataset, config, state.parameters)
    )
    earlier = earlier_training_rows(network, state)
    backend, dataset = choose_device(context.backend, work, dataset, step_rows, passes, earlier)
    return context._replace(backend=backend), dataset


def training_dtype(dataset: Dataset, config: TrainConfig, parameters: Parameters) -> np.dtype[Any]:
    if config.dtype is not None:
        return config.dtype
    return float_dtype(next(iter(parameters.values()), dataset.examples.X).dtype)


def _prepare_state(
    network: Architecture,
    dataset: Dataset,
    config: TrainConfig,
    state: TrainState,
    context: Context,
) -> np.dtype[Any]:
    """Draw new parameters, or cast the old ones and their moments. Return their dtype."""
    group, dtype = context.group, training_dtype(dataset, config, state.parameters)
    if group.size > 1:
        names, examples = dataset.feature_names, dataset.examples
        shared = {"their layers": network.sizes, "their columns": [] if names is None else [*names]}
        targets = config.loss.output, examples.stepwise, examples.y.shape[1]
        group.check_equal(shared | {"their targets": targets})
        dtype = np.result_type(*group.all_gather(dtype))
    if not state.parameters:
        assert isinstance(state.random, np.random.RandomState)
        state.parameters = group.broadcast(initial_parameters(network, state.random, dtype))
        if config.output_bias is not None:
            layers = network.grouped(state.parameters)
            layers["weights"][-1][:], layers["bias"][-1][:] = 0.0, config.output_bias
        return dtype
    state.parameters = {name: np.asarray(array, dtype) for name, array in state.parameters.items()}
    state.optimizer = optimizer = group.broadcast(state.optimizer)
    optimizer.moments = {  # They are of no use if the user has since changed the layers.
        name: arrays if arrays[0].dtype is dtype else [np.asarray(a, dtype) for a in arrays]
        for name, arrays in optimizer.moments.items()
        if tuple([array.shape for array in arrays]) == network.shapes
    }
    return dtype


def problem_in_float64(
    network: Architecture,
    dataset: Dataset,
    config: TrainConfig,
    fitted: FittedNetwork,
    backend: Backend,
) -> tuple[Problem, Parameters]:
    """Return the cost that training a fitted network on would minimise, and its parameters."""
    dtype = np.dtype(np.float64)
    state = TrainState(np.random.RandomState(0), preprocessor=fitted.preprocessor)
    problem = _make_problem(network, TrainingRows(dataset), config, state, Context(backend), dtype)
    return problem, {name: np.asarray(array, dtype) for name, array in fitted.parameters.items()}


def _make_problem(
    network: Architecture,
    rows: TrainingRows,
    config: TrainConfig,
    state: TrainState,
    context: Context,
    dtype: np.dtype[Any],
) -> Problem:
    """Fit the state's preprocessor to the rows, and return the problem of the preprocessed rows."""
    fitted = PreprocessorFit(state.preprocessor, rows, config.preprocessing, config.is_partial)
    state.preprocessor = fitted.preprocessor
    state.warnings += fitted.warnings
    if fitted.has_rescaled and not state.history.losses:
        state.optimizer.moments = {}
    examples = state.preprocessor.examples(rows.dataset.examples, dtype)
    if rows.dataset.is_in_memory and context.group.size == 1:
        check_weights(examples.weight, dtype)
    return Problem(network, examples, dtype, config, context)


def _validation_set(
    problem: Problem, dataset: Dataset, sampler: Sampler, state: TrainState
) -> ValidationSet | None:
    if not (dataset.validation or problem.config.early_stopping):
        return None
    encoded, rows = (dataset.validation, None) if dataset.validation else sampler.held_out()
    preprocessed = problem.examples
    if encoded is not dataset.examples:
        preprocessed = state.preprocessor.examples(encoded, problem.dtype)
    return ValidationSet(encoded, preprocessed, rows, dataset.encoder)
