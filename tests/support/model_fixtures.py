"""Fixtures for tests that fit a model. `tests/conftest.py` loads this file as a plugin."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.datasets import load_digits

from ann_accel import backends
from ann_accel.training import usage
from ann_accel.training.callbacks import Callback


@pytest.fixture(autouse=True)
def forget_usage():
    """Starts each test as a new process would, with no rows counted towards compiling.

    Call the fixture to forget them again.
    """
    usage._usage.cache_clear()
    return usage._usage.cache_clear


@pytest.fixture
def toy():
    """60 standard normal rows, a linear target, and that target cut into three equal classes."""
    X = np.random.RandomState(0).standard_normal((60, 3))
    y = X @ [1.0, 2.0, 3.0]
    return SimpleNamespace(X=X, y=y, labels=y.argsort().argsort() // 20)


@pytest.fixture
def digits():
    X, y = load_digits(return_X_y=True)
    return X / 16, y


@pytest.fixture
def weights():
    """Copies all of a model's weights into one vector."""
    return lambda model: np.concatenate([a.ravel() for a in model.coefs_ + model.intercepts_])


@pytest.fixture
def distance(weights):
    """Gives the relative L2 error of one model's weights against another's."""

    def between(model, reference):
        ours, theirs = (weights(m).astype(np.float64) for m in (model, reference))
        return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)

    return between


@pytest.fixture
def loads(monkeypatch):
    """Lists each job that reaches a backend, with how it was to run."""
    seen, real_loader = [], backends.Backend.loader

    def loader(backend, compiled):
        def load(job):
            seen.append(SimpleNamespace(job=job, compiled=compiled))
            return real_loader(backend, compiled)(job)

        return load

    monkeypatch.setattr(backends.Backend, "loader", loader)
    return seen


@pytest.fixture
def epoch_clock(monkeypatch):
    """A callback that takes over the monotonic clock, and makes each epoch last one second."""

    class EpochClock(Callback):
        seconds = 0.0

        def on_epoch_begin(self):
            self.seconds += 1

    clock = EpochClock()
    monkeypatch.setattr(time, "monotonic", lambda: clock.seconds)
    return clock
