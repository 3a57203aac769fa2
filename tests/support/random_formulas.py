"""Step functions such as users write: random compositions, and an LSTM with fused gates."""

import numpy as np
from random_jobs import WIDTHS, pick

from ann_accel.backends.interface import Job, SequenceLayout, Steps


def random_steps(random, rows, batch):
    starts = np.arange(0, rows, batch)
    counts = np.minimum(batch, rows - starts)
    return Steps(random.permutation(rows), starts, counts, random.random((len(starts), 1)))


def resized(xp, random, x, size, axis=-1):
    """Return `size` columns or rows, joined from random slices of x."""
    parts = []
    while size:
        length = int(random.integers(1, min(size, x.shape[axis]) + 1))
        length = min(size, x.shape[axis]) if len(parts) > 1 else length
        start = int(random.integers(x.shape[axis] - length + 1))
        parts.append(x[..., start : start + length] if axis else x[start : start + length, ...])
        size -= length
    return xp.concat(parts, axis=axis)


def random_layer(xp, random, x, state, scalar, over_batch):
    """Return a random function of x and the state, at most as large as its arguments."""
    matrix, vector, _ = state
    width, new_width = x.shape[1], pick(random, WIDTHS[:-3])
    column = int(random.integers(width))

    def weights(height, width):
        return resized(xp, random, resized(xp, random, matrix, width), height, 0) / height

    layers = [
        lambda: resized(xp, random, x, new_width),
        lambda: xp.concat([xp.sin(x), xp.ones_like(x[:, :1]), xp.zeros_like(x)], axis=1),
        lambda: x @ weights(width, new_width),
        lambda: x @ weights(new_width, width).T,
        lambda: xp.clip(x + resized(xp, random, vector, width)[None, :], -1.0, 1.0 + scalar),
        lambda: x * xp.cos(x[:, column, None]),
        lambda: xp.stack([xp.mean(x, axis=1), xp.min(x, axis=1), x[:, column]], axis=1),
        lambda: (x - xp.mean(x, axis=1)[:, None]) / (1.0 + xp.std(x, axis=1, keepdims=True)),
        lambda: xp.where((x > 0.0) & ~xp.isnan(x), (abs(x) + 1.0) ** scalar - 1.0, x),
        lambda: xp.logaddexp(x, xp.sinh(xp.tanh(x))) - 0.5,
    ]
    if over_batch:
        layers.append(lambda: (x - xp.mean(x, axis=0)) / xp.sqrt(1.0 + xp.var(x, axis=0)))
        layers.append(lambda: x + xp.mean(x) + 1.0 / x.shape[0])
    return pick(random, layers)()


def random_formula_case(seed, recurrent=False):
    """Return a job that runs random layers, and adds a product of their result to its state."""
    random = np.random.default_rng(seed)
    dtype, batch = pick(random, "fd"), pick(random, [1, 5, 23, 53 if recurrent else 200])
    rows, (features, units, *shape) = 2 * batch + 3, (pick(random, WIDTHS[:-3]) for _ in range(4))

    def function(xp, state, data, scalars):
        choices = np.random.default_rng(seed)

        def layers(x, over_batch):
            for _ in range(3):
                x = random_layer(xp, choices, x, state, scalars[0], over_batch)
            return xp.tanh(resized(xp, choices, x, units))

        def step(carried, inputs):
            nonlocal choices
            choices = np.random.default_rng(seed + 1)  # Every time step does the same.
            hidden = layers(xp.concat([*inputs, *carried], axis=1), False)
            return [hidden], [[hidden]]

        x = data[0]
        if recurrent:
            last, (every,) = xp.scan(step, [units], [data], reverse=seed % 3 == 0)
            x = (last if seed % 2 else every)[0]
        y = layers(x, over_batch=not recurrent or seed % 2)
        total = state[2] + resized(xp, choices, y.T @ y, units) / y.shape[0]
        return [*state[:2], total], y

    state = [random.normal(size=size).astype(dtype) for size in (shape, shape[0], (units, units))]
    bounds = np.append(0, random.integers(1, 6, rows).cumsum())
    X = random.normal(size=(bounds[-1] if recurrent else rows, features))
    sequences = SequenceLayout(bounds, (True,)) if recurrent else None
    return Job(function, state, [X], 1, batch, sequences), random_steps(random, rows, batch)


def lstm_step(xp, state, data, scalars):
    """One step of gradient descent, which brings an LSTM's last hidden state toward a target."""
    (weights, bias), (X, y) = state, data
    units = y.shape[1]

    def forward(carried, inputs):
        h, c = carried
        joined = xp.concat([inputs[0], h], axis=1)
        z = joined @ weights + bias
        i, f, o = (1.0 / (1.0 + xp.exp(-z[:, k * units : (k + 1) * units])) for k in range(3))
        g = xp.tanh(z[:, 3 * units :])
        squashed = xp.tanh(f * c + i * g)
        return [o * squashed, f * c + i * g], [[joined], [i, f, o, g, c, squashed]]

    def backward(carried, saved):
        (dh, dc), (i, f, o, g, c, squashed) = carried, saved
        dc = dc + dh * o * (1.0 - squashed**2)
        gates = [(dc * g, i), (dc * c, f), (dh * squashed, o)]
        dz = xp.concat([*(d * a * (1.0 - a) for d, a in gates), dc * i * (1.0 - g**2)], axis=1)
        return [(dz @ weights.T)[:, -units:], dc * f], [[dz]]

    (h, _), ([joined], saved) = xp.scan(forward, [units, units], [[X]])
    _, ([dz],) = xp.scan(backward, [(h - y) / y.shape[0], units], [saved], reverse=True)
    new = [weights - scalars[0] * (joined.T @ dz), bias - scalars[0] * xp.sum(dz, axis=0)]
    return new, 0.5 * xp.mean(xp.sum(xp.square(h - y), axis=1))


def lstm_case(features, units, batch, dtype):
    random, rows = np.random.default_rng(0), 2 * batch + 1
    bounds = np.append(0, random.integers(1, 6, rows).cumsum())
    shapes = [(features + units, 4 * units), 4 * units]
    state = [(random.normal(size=shape) / np.sqrt(units)).astype(dtype) for shape in shapes]
    data = [random.normal(size=(bounds[-1], features)), random.uniform(-1, 1, (rows, units))]
    job = Job(lstm_step, state, data, 1, batch, SequenceLayout(bounds, (True, False)))
    return job, random_steps(random, rows, batch)
