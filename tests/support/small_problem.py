"""A small regression problem in the trainer's own terms, for tests that use no estimator."""

import numpy as np

from ann_accel.backends import select
from ann_accel.core.activations import ACTIVATIONS
from ann_accel.core.schedules import Schedule
from ann_accel.core.sequential import multilayer
from ann_accel.datasets.dataset import ArrayDataset
from ann_accel.datasets.examples import Examples
from ann_accel.training.config import TrainConfig
from ann_accel.training.context import Context
from ann_accel.training.fit import train
from ann_accel.training.state import TrainState, initial_parameters

X = np.random.RandomState(0).standard_normal((60, 3))
Y = X @ [[1.0], [2.0], [3.0]]
NETWORK = multilayer((3, 4, 1), ACTIVATIONS["tanh"])
CONFIG = TrainConfig(schedule=Schedule(0.05), batch_size=16, max_iter=5)  # four steps an epoch


def dataset(held_out=None):
    return ArrayDataset(Examples(X, Y), held_out=held_out)


def new_state(seed=0):
    return TrainState(np.random.RandomState(seed))


def first_parameters(seed=0):
    """Return the parameters that training draws for `new_state(seed)`."""
    return initial_parameters(NETWORK, np.random.RandomState(seed), X.dtype)


def context(backend="cpu", jit=False, n_threads=None, **fields):
    """Its first arguments are those that the `execution` fixture gives."""
    return Context(select(backend, jit, n_threads), **fields)


def trained(within=None, state=None, data=None, **settings):
    """Call `train`, with the settings in place of `CONFIG`'s."""
    config = CONFIG._replace(**settings)
    return train(NETWORK, data or dataset(), config, state or new_state(), within or context())


def outputs(parameters, X=X):
    """Compute the network's outputs without the package."""
    W1, b1, W2, b2 = parameters.values()
    return np.tanh(X @ W1 + b1) @ W2 + b2
