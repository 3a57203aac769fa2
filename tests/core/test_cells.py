"""A new recurrent cell is one class: these two train, stack and compile with no other change."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ann_accel.backends import select
from ann_accel.core.activations import ACTIVATIONS, logistic
from ann_accel.core.cells import Cell
from ann_accel.core.layers import Dense, Parameter
from ann_accel.core.recurrent import recurrent
from ann_accel.datasets.dataset import ArrayDataset
from ann_accel.datasets.examples import Examples
from ann_accel.gradient_check import check_problem
from ann_accel.training.config import TrainConfig
from ann_accel.training.context import Context
from ann_accel.training.fit import train
from ann_accel.training.problem import Problem
from ann_accel.training.state import TrainState


class Gated(Cell):
    """The sums of all the gates come from x in one product, and from the output in another."""

    gates = 0

    def parameters(self):
        width = self.gates * self.units
        feedback = Parameter("feedback", (self.units, width), True, 0.5, is_recurrent=True)
        return *Dense(self.fan_in, width).parameters(), feedback

    def split(self, sums):
        return [sums[:, i * self.units : (i + 1) * self.units] for i in range(self.gates)]

    def input_error(self, xp, p, deltas):
        return deltas[0] @ p["weights"].T

    def gradient(self, xp, p, x, cache, deltas):
        from_x, from_h, h = deltas[0], deltas[-1], cache[1]
        return {"weights": x.T @ from_x, "bias": xp.sum(from_x, axis=0), "feedback": h.T @ from_h}


class GRU(Gated):
    gates = 3

    def forward(self, xp, p, x, state):
        (h,) = state
        (xr, xu, xn), (hr, hu, hn) = self.split(Dense.apply(p, x)), self.split(h @ p["feedback"])
        reset, update = logistic(xp, xr + hr), logistic(xp, xu + hu)
        new = xp.tanh(xn + reset * hn)
        output = new + update * (h - new)
        return [output], [output, h, reset, update, new, hn]

    def backward(self, xp, p, cache, errors):
        (_, h, reset, update, new, hn), (error,) = cache, errors
        dn = error * (1.0 - update) * (1.0 - new * new)
        dr, du = dn * hn * reset * (1.0 - reset), error * (h - new) * update * (1.0 - update)
        from_x, from_h = (xp.concat([dr, du, last], axis=1) for last in (dn, dn * reset))
        return [from_x, from_h], [error * update + from_h @ p["feedback"].T]


class LSTM(Gated):
    gates = 4

    def state_widths(self):
        return [self.units, self.units]

    def forward(self, xp, p, x, state):
        h, c = state
        *sums, z = self.split(Dense.apply(p, x) + h @ p["feedback"])
        (i, f, o), g = (logistic(xp, each) for each in sums), xp.tanh(z)
        memory = f * c + i * g
        squashed = xp.tanh(memory)
        return [o * squashed, memory], [o * squashed, h, c, i, f, o, g, squashed]

    def backward(self, xp, p, cache, errors):
        (_, _, c, i, f, o, g, squashed), (dh, dc) = cache, errors
        dc = dc + dh * o * (1.0 - squashed * squashed)
        gates = [dc * g * i * (1.0 - i), dc * c * f * (1.0 - f), dh * squashed * o * (1.0 - o)]
        delta = xp.concat([*gates, dc * i * (1.0 - g * g)], axis=1)
        return [delta], [delta @ p["feedback"].T, dc * f]


@pytest.mark.parametrize(("cell", "stepwise"), [(GRU, True), (LSTM, False)])
def test_a_new_cell_has_the_right_gradient_on_every_backend(execution, cell, stepwise):
    random = np.random.default_rng(0)
    bounds = np.append(0, random.integers(1, 6, 9).cumsum())
    X, y = (
        random.normal(size=(bounds[-1], 3)),
        random.normal(size=(bounds[-1] if stepwise else 9, 2)),
    )
    examples = Examples(X, y, bounds=bounds, stepwise=stepwise)
    network = recurrent((3, 5, 4, 2), ACTIVATIONS["tanh"], None, stepwise, True, cell)
    config = TrainConfig(alpha=0.1, dropout=0.25, batch_size=4, max_iter=2)
    context, eager = (
        Context(select(execution.get("backend", "cpu"), execution["jit"])),
        select("cpu", False),
    )
    actual, expected = (
        train(network, ArrayDataset(examples), config, TrainState(np.random.RandomState(0)), where)
        for where in (context, Context(eager))
    )
    for name, array in expected.parameters.items():
        assert_allclose(actual.parameters[name], array, atol=1e-10)
    problem = Problem(network, examples, X.dtype, config, Context(eager))
    assert check_problem(problem, actual.parameters, max_parameters=10).relative_error < 1e-7
