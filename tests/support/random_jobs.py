"""Random networks, data and settings, for comparing a compiled backend with eager NumPy."""

import numpy as np
import scipy.sparse

from ann_accel.backends import eager
from ann_accel.backends.interface import Job, Steps
from ann_accel.core import optimizers, readouts
from ann_accel.core.activations import ACTIVATIONS, OUTPUTS
from ann_accel.core.losses import LOSSES
from ann_accel.core.multilayer import Model
from ann_accel.core.steps import Accumulate, Predict, Train, TrainInParts

WIDTHS = [1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 48, 64, 65, 80, 100, 129, 200, 257, 300]
# Adam's epsilon is large so that the rounding of a near-zero gradient cannot decide a step.
SETTINGS = {
    optimizers.SGD: [0.01, 0.9],
    optimizers.NESTEROV: [0.01, 0.9],
    optimizers.ADAM: [0.01, 0.9, 0.99, 1e-2],
}
READOUTS = [*OUTPUTS.values(), readouts.largest]
READOUTS += [
    r.log_probability for r in (readouts.SOFTMAX, readouts.ONE_VS_ALL, readouts.MULTILABEL)
]


def pick(random, options):
    options = list(options)
    return options[random.integers(len(options))]


def random_features(random, rows, width, dtype):
    X = random.normal(size=(rows, width))
    forms = [
        lambda: X.astype(pick(random, "fd")),
        lambda: np.asfortranarray(X, dtype),
        lambda: X.repeat(2, axis=1)[::-1, ::2],
        lambda: np.round(X).astype(pick(random, "bhiq")),
        lambda: np.abs(X).astype(pick(random, "BHIQ?")),
        lambda: scipy.sparse.csr_array(np.where(X > 0.5, X, 0).astype(dtype)),
    ]
    return pick(random, forms)()


def random_case(seed, sizes=None, batch=None, dtype=None):
    random = np.random.default_rng(seed)
    dtype = np.dtype(dtype or pick(random, "fd"))
    sizes = sizes or [pick(random, WIDTHS) for _ in range(random.integers(2, 6))]
    batch = batch or pick(random, [1, 2, 5, 23, 32, 97, 200, 301])
    rows = 2 * batch + int(random.integers(1, batch + 1))
    parameters = [
        (random.normal(size=shape) / np.sqrt(2 * sizes[i] + 2)).astype(dtype)
        for i in range(len(sizes) - 1)
        for shape in (sizes[i : i + 2], sizes[i + 1])
    ]
    zeros = [np.zeros_like(array) for array in parameters]
    activation = pick(random, [entry for entry in ACTIVATIONS.values() if entry.slope])
    model = Model(activation, pick(random, LOSSES.values()), capped=pick(random, [False, True]))
    X, labels = (
        random_features(random, rows, sizes[0], dtype),
        random.integers(sizes[-1], size=(rows, 1)),
    )
    data = [X, pick(random, [labels, np.eye(sizes[-1])[labels[:, 0]]])]
    data += pick(random, [[], [random.random((rows, 1))]])
    optimizer = pick(random, SETTINGS)
    state, scalars = (
        parameters + zeros * optimizer.n_moments,
        [0.1 / batch, 0.01, *SETTINGS[optimizer]],
    )
    function, state, data, table = [
        (Train(model, optimizer), state, data, [scalars] * 3),
        (
            TrainInParts(model, optimizer),
            state + zeros,
            data,
            [[*scalars, last] for last in (0, 1, 1)],
        ),
        (Accumulate(model), parameters + zeros, data, [scalars[:2]] * 3),
        (Predict(activation, pick(random, READOUTS)), parameters, [X], [[]] * 3),
    ][seed % 4]
    order, starts = pick(random, [None, random.permutation(rows)]), np.arange(3) * batch
    steps = Steps(order, starts, np.minimum(batch, rows - starts), np.array(table, dtype=float))
    return Job(function, state, data, len(table[0]), batch), steps


def results(loaded, steps, download=np.asarray):
    with loaded as running:
        return [download(running.run(steps)), *running.read(slice(None))]


def assert_matches_eager(load, job, steps, download=np.asarray, tolerance=None):
    expected = results(eager.load(eager.NUMPY, None, job), steps)
    tolerance = tolerance or (1e-4 if job.state[0].dtype == np.float32 else 1e-12)
    for a, b in zip(results(load(job), steps, download), expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert np.linalg.norm(a - b) <= tolerance * max(np.linalg.norm(b), 1e-3)
