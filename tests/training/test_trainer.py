"""`train`, called as an estimator would call it."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from small_problem import X, Y, context, dataset, first_parameters, new_state, outputs, trained

from ann_accel.core.losses import Loss, squared_error
from ann_accel.core.optimizers import ADAM, SGD
from ann_accel.core.schedules import Schedule
from ann_accel.datasets.dataset import ArrayDataset
from ann_accel.datasets.examples import Examples
from ann_accel.training import batches
from ann_accel.training.callbacks import Callback
from ann_accel.training.context import Deadline
from ann_accel.training.state import History


def numpy_training(epochs, shuffle, rate, momentum, alpha):
    """Return each epoch's loss, and the last parameters, of SGD with momentum."""
    random = np.random.RandomState(0)
    shapes = [((3, 4), 7), (4, 7), ((4, 1), 5), (1, 5)]  # with each layer's fan-in plus fan-out
    parameters = [random.uniform(-((6 / n) ** 0.5), (6 / n) ** 0.5, shape) for shape, n in shapes]
    velocities, order, losses = [0.0] * 4, np.arange(60), np.zeros(epochs)
    for epoch in range(epochs):
        if shuffle:
            random.shuffle(order)
        for rows in np.split(order, [16, 32, 48]):
            (W1, b1, W2, b2), x = parameters, X[rows]
            hidden = np.tanh(x @ W1 + b1)
            error = hidden @ W2 + b2 - Y[rows]
            losses[epoch] += ((error**2).sum() + alpha * ((W1**2).sum() + (W2**2).sum())) / 2 / 60
            delta = error @ W2.T * (1 - hidden**2)
            sums = (
                x.T @ delta + alpha * W1,
                delta.sum(0),
                hidden.T @ error + alpha * W2,
                error.sum(0),
            )
            for i, total in enumerate(sums):
                velocities[i] = momentum * velocities[i] - rate * total / len(rows)
                parameters[i] = parameters[i] + velocities[i]
    return losses, parameters


def flat(arrays):
    return np.concatenate(list(arrays), axis=None)


def next_call(state):
    state.history = History()
    return state


@pytest.mark.parametrize("shuffle", [False, True])
def test_ten_epochs_follow_a_numpy_loop(execution, shuffle):
    settings = {"optimizer": SGD, "hyperparameters": (0.8,), "alpha": 0.3, "shuffle": shuffle}
    state = trained(context(**execution), max_iter=10, **settings)
    losses, parameters = numpy_training(10, shuffle, rate=0.05, momentum=0.8, alpha=0.3)
    assert_allclose(state.history.losses, losses, rtol=1e-11)
    assert_allclose(flat(state.parameters.values()), flat(parameters), rtol=1e-10)
    assert list(state.parameters) == ["0.weights", "0.bias", "1.weights", "1.bias"]
    assert (state.optimizer.updates, state.optimizer.samples, state.n_rows) == (40, 600, 60)


@pytest.mark.parametrize(
    ("optimizer", "kind"), [(ADAM, "constant"), (ADAM, "cosine"), (SGD, "invscaling")]
)
def test_training_a_state_further_equals_one_longer_call(execution, optimizer, kind):
    within = context(**execution)
    settings = {"optimizer": optimizer, "schedule": Schedule(0.05, kind, period=5), "shuffle": True}
    whole, first = trained(within, **settings), trained(within, max_iter=2, **settings)
    losses = first.history.losses
    second = trained(within, next_call(first), max_iter=3, **settings)
    assert losses + second.history.losses == whole.history.losses
    assert_equal(second.parameters, whole.parameters)
    assert_equal(vars(second.optimizer), vars(whole.optimizer))


def test_the_arrays_that_a_state_started_with_are_not_modified(execution):
    state = trained(within := context(**execution))
    before = state.arrays()
    copy = flat(before)
    assert trained(within, next_call(state)) is state
    assert_equal(flat(before), copy)
    assert (state.parameters["0.weights"] != before[0]).all()


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_an_interrupt_within_a_step_keeps_the_steps_before_it(steps):
    calls, state = itertools.count(), new_state()

    def interrupted(xp, z, y):
        if next(calls) == steps:
            raise KeyboardInterrupt
        return squared_error(xp, z, y)

    with pytest.raises(KeyboardInterrupt):
        trained(state=state, loss=Loss(interrupted, "identity"))
    assert (state.optimizer.updates, state.history.has_updated) == (steps, steps > 0)
    if not steps:
        assert_equal(state.parameters, first_parameters())
        return
    rows = slice(16 * steps)
    expected = trained(data=ArrayDataset(Examples(X[rows], Y[rows])), max_iter=1)
    assert_equal(state.parameters, expected.parameters)
    assert_equal(state.optimizer.moments, expected.optimizer.moments)


def test_an_interrupt_between_epochs_leaves_a_state_that_trains_on(execution):
    class Interrupting(Callback):
        def on_epoch_end(self, state, parameters):
            if len(state.history.losses) == 2:
                raise KeyboardInterrupt

    within, state = context(**execution), new_state()
    with pytest.raises(KeyboardInterrupt):
        trained(within._replace(callback=Interrupting()), state, shuffle=True)
    trained(within, next_call(state), max_iter=3, shuffle=True)
    assert_equal(state.parameters, trained(within, shuffle=True).parameters)


class Recorder(Callback):
    def __init__(self, last_epoch=None):
        self.events, self.parameters, self._last_epoch = [], [], last_epoch

    def on_train_begin(self, state, max_epochs):
        self.events.append(("train_begin", max_epochs))

    def on_epoch_begin(self):
        self.events.append("epoch_begin")

    def on_progress(self, share):
        self.events.append(("progress", share))

    def log(self, message, is_routine=False):
        self.events.append(("log", message.split()[0], is_routine))

    def on_epoch_end(self, state, parameters):
        self.events.append(("epoch_end", len(state.history.losses)))
        self.parameters.append(parameters())
        return len(self.parameters) == self._last_epoch


def test_a_callback_gets_the_events_in_order(execution, monkeypatch):
    monkeypatch.setattr(batches, "BLOCK_BATCHES", 1)
    recorder, data = Recorder(), dataset(held_out=np.arange(20))
    trained(context(**execution, callback=recorder), data=data, max_iter=2, early_stopping=True)
    epoch = ["epoch_begin", ("progress", 0.4), ("progress", 0.8)]
    epoch += [("log", "Iteration", True), ("log", "Validation", True)]
    assert recorder.events == [
        ("train_begin", 2),
        *epoch,
        ("epoch_end", 1),
        *epoch,
        ("epoch_end", 2),
    ]


@pytest.mark.parametrize("optimizer", [ADAM, None], ids=["adam", "lbfgs"])
def test_a_callback_sees_each_epochs_parameters_and_can_stop(execution, optimizer):
    within, recorder = context(**execution), Recorder(last_epoch=3)
    state = trained(within._replace(callback=recorder), optimizer=optimizer)
    shorter = [trained(within, optimizer=optimizer, max_iter=n).parameters for n in (1, 2, 3)]
    assert_equal(recorder.parameters, shorter)
    assert_equal(state.parameters, shorter[-1])
    assert (state.history.was_stopped, state.warnings) == (True, [])


@pytest.mark.parametrize("optimizer", [ADAM, None], ids=["adam", "lbfgs"])
def test_a_deadline_ends_training_with_the_epoch_that_passes_it(epoch_clock, optimizer):
    state = trained(context(callback=epoch_clock, deadline=Deadline(2.5)), optimizer=optimizer)
    assert_equal(state.parameters, trained(optimizer=optimizer, max_iter=3).parameters)
    assert ["max_time" in str(warning) for warning in state.warnings] == [True]


def test_a_deadline_cuts_a_long_epoch_short(epoch_clock, monkeypatch):
    monkeypatch.setattr(batches, "BLOCK_BATCHES", 1)
    state = trained(context(callback=epoch_clock, deadline=Deadline(1.5)))
    assert (state.optimizer.updates, state.optimizer.samples) == (4 + 1, 60 + 16)
    assert (len(state.history.losses), state.history.was_cut_short) == (2, True)


def test_held_out_rows_are_scored_and_not_trained_on(execution):
    within = context(**execution)
    state = trained(within, data=dataset(np.arange(12)), early_stopping=True, scoring="loss")
    assert np.argmax(state.history.scores) == 4
    without = trained(within, data=ArrayDataset(Examples(X[12:], Y[12:])))
    assert_equal(state.parameters, without.parameters)
    loss = ((outputs(state.parameters) - Y)[:12] ** 2).mean() / 2
    assert state.history.validation_losses[-1] == pytest.approx(loss, rel=1e-12)


def test_a_state_that_trains_on_takes_the_new_datasets_held_out_rows():
    state = trained(data=dataset(np.arange(12)), early_stopping=True)
    trained(state=next_call(state), data=dataset(np.arange(20)), early_stopping=True)
    assert state.n_rows == 40
